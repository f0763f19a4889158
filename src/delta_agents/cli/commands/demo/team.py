"""The demo's agents and actions. They are the same whether its model is scripted or real."""

from decimal import Decimal

from delta_agents import ActionError, Agent, action, tool

ORDERS = {
    "ORD-42": {"item": "espresso machine", "paid": "120.00", "status": "arrived damaged"},
    "ORD-57": {"item": "coffee grinder", "paid": "45.00", "status": "out for delivery"},
    "ORD-63": {"item": "milk jug", "paid": "18.50", "status": "arrived dented"},
    "ORD-78": {"item": "pour-over kettle", "paid": "89.00", "status": "lost in transit"},
}
APPROVAL_ABOVE = 50


def _get_order(order_id: str) -> dict[str, str]:
    if order_id not in ORDERS:
        raise ActionError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@action(idempotent=True)
async def lookup_order(order_id: str) -> dict[str, str]:
    """Look up what an order cost and where it is."""
    return _get_order(order_id)


@action(requires=[lookup_order], approval=lambda args: args["amount"] > APPROVAL_ABOVE)
async def refund(order_id: str, amount: Decimal) -> str:
    """Refund an order, in US dollars."""
    paid = Decimal(_get_order(order_id)["paid"])
    if not 0 < amount <= paid:
        raise ActionError(f"A refund of this order must be above 0 and at most {paid}.")
    return f"Refunded {amount:.2f} USD for {order_id}."


@tool
async def track_parcel(order_id: str) -> str:
    """Say where an order is."""
    order = _get_order(order_id)
    return f"{order_id} ({order['item']}): {order['status']}."


@tool
async def read_reviews(page: int) -> str:
    """Read one page of product reviews."""
    reviews = " ".join(f"Review {page}.{n}: makes a fine cup, a little loud." for n in range(4))
    return f"{reviews} There are more on page {page + 1}."


AGENTS = (
    Agent(
        "triage",
        "You answer customers. Delegate refunds to billing and questions about deliveries to "
        "shipping, naming the order. Then answer in one sentence.",
        description="Answers customers.",
        team="support",
    ),
    Agent(
        "billing",
        "Look up the order, refund what was paid, and report what happened in one sentence.",
        description="Refunds orders.",
        actions=[lookup_order, refund],
        team="support",
    ),
    Agent(
        "shipping",
        "Track the parcel, and report in one sentence.",
        description="Tracks parcels.",
        tools=[track_parcel],
        team="support",
    ),
    Agent(
        "concierge",
        "You chat with a customer about their orders. Answer in one sentence.",
        description="Holds conversations.",
        tools=[track_parcel],
        team="chat",
        history=True,
    ),
    Agent(
        "researcher",
        "Call read_reviews for page 1, then for each next page. Never answer while there are more.",
        description="Reads reviews.",
        tools=[read_reviews],
        team="research",
    ),
)
