"""The system prompt (6 kB) and the 14 tools of the conversation workloads."""

from typing import Any, Literal

from common import TOOLS

_POLICY = """\
## {product}
Look up the order before you discuss {product}, and quote its number in your answer. The customer
may return an item within {days} days of delivery if it is complete and undamaged. After that,
offer a repair under the warranty. Check the stock before you promise a replacement, and give the
carrier's delivery estimate, not your own. If a refund exceeds {limit} euros, open a ticket and
tell the customer when to expect a reply. Never ask for a full card number or a password. If a
tool returns an error, say what failed and what the customer can do next.
"""
_PRODUCTS = "Tents Backpacks Boots Jackets Stoves Lanterns Kayaks Helmets Ropes Bicycles Skis"

SUPPORT_INSTRUCTIONS = "You answer the customers of an outdoor equipment shop.\n" + "\n".join(
    _POLICY.format(product=product, days=14 + 7 * index, limit=50 + 25 * index)
    for index, product in enumerate(_PRODUCTS.split())
)


async def get_order(order_id: str, include_items: bool = True) -> dict[str, Any]:
    """Return the status, the delivery address and optionally the items of an order."""
    return {"id": order_id, "status": "shipped"}


async def list_orders(customer_id: str, limit: int = 10) -> list[str]:
    """List the order numbers of a customer, newest first."""
    return []


async def search_products(query: str, max_price: float | None = None) -> list[str]:
    """Search the catalog by keywords, optionally below a price in euros."""
    return []


async def get_stock(product_id: str, warehouse: Literal["north", "south"]) -> int:
    """Return how many units of a product a warehouse can ship today."""
    return 1


async def track_parcel(tracking_number: str, carrier: str) -> str:
    """Return the carrier's latest scan and delivery estimate for a parcel."""
    return "in transit"


async def update_address(order_id: str, street: str, city: str, postal_code: str) -> bool:
    """Change the delivery address of an order that has not shipped."""
    return True


async def create_return(order_id: str, product_ids: list[str], reason: str) -> str:
    """Register a return and send the customer a shipping label."""
    return "registered"


async def issue_refund(order_id: str, amount: float, reason: str) -> str:
    """Refund an amount in euros to the order's payment method."""
    return "refunded"


async def open_ticket(subject: str, body: str, priority: Literal["low", "high"] = "low") -> str:
    """Open a ticket for the support staff and return its status."""
    return "open"


SUPPORT_TOOLS = [
    *TOOLS,
    get_order,
    list_orders,
    search_products,
    get_stock,
    track_parcel,
    update_address,
    create_return,
    issue_refund,
    open_ticket,
]
