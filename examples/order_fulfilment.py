"""An order that waits for its payment, and undoes itself if the payment or the shipment fails."""

import asyncio

from pydantic import BaseModel

from delta_agents import (
    ActionError,
    Agent,
    Delta,
    Phase,
    Step,
    WaitForSignal,
    Workflow,
    action,
)

PAYMENT_TIMEOUT_MS = 3 * 24 * 60 * 60 * 1000
stock = {"kettle": 3}


class Order(BaseModel):
    order_id: str
    item: str
    country: str


class Payment(BaseModel):
    authorization: str


@action
def release_stock(order_id: str, item: str) -> None:
    stock[item] += 1
    print(f"{order_id}: released the {item}")


@action(compensate=release_stock)
def reserve_stock(order_id: str, item: str) -> None:
    if not stock.get(item):
        raise ActionError(f"No {item} is in stock.")
    stock[item] -= 1
    print(f"{order_id}: reserved a {item}")


@action
def refund_payment(order_id: str, result: str) -> None:
    """`result` is what `capture_payment` returned."""
    print(f"{order_id}: refunded {result}")


@action(compensate=refund_payment)
def capture_payment(order_id: str, authorization: str) -> str:
    charge_id = f"charge-{authorization}"
    print(f"{order_id}: captured {charge_id}")
    return charge_id


@action
def ship_order(order_id: str, country: str) -> None:
    if country == "AQ":
        raise ActionError(f"No courier delivers to {country}.")
    print(f"{order_id}: shipped to {country}")


wait_for_payment = WaitForSignal("paid", timeout_ms=PAYMENT_TIMEOUT_MS, type=Payment)
capture = Step(
    capture_payment,
    lambda run: {"order_id": run.input.order_id, "authorization": run["paid"].authorization},
)
fulfil = Workflow(
    "fulfil",
    [
        Phase("reserve", [reserve_stock]),
        Phase("pay", [wait_for_payment, capture]),
        Phase("ship", [ship_order]),
    ],
    input=Order,
)
warehouse = Agent(
    "warehouse", actions=[reserve_stock, capture_payment, ship_order], workflows=[fulfil]
)
app = Delta([warehouse])


async def main() -> None:
    async with app.replace(store=":memory:") as delta:
        for order_id, country, authorization in [
            ("ORD-1", "NL", "a1"),
            ("ORD-2", "AQ", "a2"),
            ("ORD-3", "NL", None),
        ]:
            order = Order(order_id=order_id, item="kettle", country=country)
            result = await delta.send(workflow="fulfil", input=order, key=order_id)
            print(f"{order_id}: {result.status} for the payment")
            if authorization:  # In production, the payment provider's webhook sends this.
                await delta.send_signal(result, "paid", Payment(authorization=authorization))
            else:  # The timeout would undo the same steps, three days later.
                await delta.abort(result, reason="The customer cancelled.")
            result = await delta.wait(result)
            print(f"{order_id}: {result.status}, undone: {[each.action for each in result.undone]}")
    print(f"stock: {stock}")


if __name__ == "__main__":
    asyncio.run(main())
