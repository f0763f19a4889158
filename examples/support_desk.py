"""A support desk that serves two customers at once, each with a team of their own.

Triage talks to the customer and cannot refund. Billing can, but only that customer's orders, and
above 50 USD only with a person's approval.

    python examples/support_desk.py
    MODEL=openai:gpt-6-luna python examples/support_desk.py
"""

import asyncio
import json
import os
import re
from decimal import Decimal

from pydantic import BaseModel

from delta_agents import ActionError, Agent, Budget, Context, Delta, action, tool
from delta_agents.testing import ScriptedModel, call


class Customer(BaseModel):
    id: str


class Order(BaseModel):
    item: str
    refundable: Decimal


ORDERS = {
    ("cus_1", "ORD-42"): Order(item="espresso machine", refundable=Decimal("120.00")),
    ("cus_2", "ORD-43"): Order(item="milk jug", refundable=Decimal("18.50")),
}
"""Stands in for the shop's database."""


def own_order(ctx: Context[Customer], order_id: str) -> Order:
    # The customer comes from `deps`, so no prompt can reach somebody else's order.
    order = ctx.resources.get((ctx.deps.id, order_id))
    if order is None:
        raise ActionError(f"This customer has no order {order_id}.")
    return order


@tool
async def lookup_order(ctx: Context[Customer], order_id: str) -> Order:
    """Look up an order, and how much of it can be refunded in US dollars."""
    return own_order(ctx, order_id)


@action(
    requires=[lookup_order],
    approval=lambda args: args["amount"] > 50,
    trusted_arguments=["order_id", "amount"],
)
async def refund(ctx: Context[Customer], order_id: str, amount: Decimal) -> str:
    """Refund an order, in US dollars."""
    order = own_order(ctx, order_id)
    if not 0 < amount <= order.refundable:
        raise ActionError(f"Only {order.refundable} USD of {order_id} can be refunded.")
    order.refundable -= amount
    await ctx.send_message(f"{order_id} was refunded. Expect the {order.item} back.", to="returns")
    return f"Refunded {amount:.2f} USD for {order_id}."


AGENTS = [
    Agent(
        "triage",
        "You answer customers. Delegate refunds to billing, naming the order.",
        description="Answers customers.",
        team="support",
        history=True,
    ),
    Agent(
        "billing",
        "Look up the order, refund what can be refunded, and report in one sentence.",
        description="Refunds orders.",
        team="support",
        tools=[lookup_order],
        actions=[refund],
    ),
    Agent(
        "returns",
        "Say which goods are expected back, going by your mail.",
        description="Tracks returned goods.",
        team="support",
    ),
]


def choose_reply(request):
    """Plays the model, so that the example runs without a key."""
    if request.agent == "returns":
        return " ".join(re.findall(r"Expect the .*? back\.", request.messages[-1].text)) or "None."
    # With history, the current turn starts at the last thing that the customer said.
    start = max(
        index
        for index, message in enumerate(request.messages)
        if message.role == "user" and not message.text.startswith(("Teammates:", "Mail,"))
    )
    order = re.search(r"ORD-\d+", request.messages[start].text)
    results = [message for message in request.messages[start:] if message.role == "tool"]
    if not order:
        return "Which order is this about?"
    if request.agent == "triage" and not results:
        return call("delegate", agent="billing", goal=f"Refund {order[0]} in full.")
    if request.agent == "billing" and not results:
        return call("lookup_order", order_id=order[0])
    if request.agent == "billing" and len(results) == 1 and results[0].text.startswith("{"):
        return call("refund", order_id=order[0], amount=json.loads(results[0].text)["refundable"])
    return results[-1].text


app = Delta(
    AGENTS,
    os.environ.get("MODEL") or ScriptedModel(choose_reply),
    default_budget=Budget(tokens=30_000, duration_ms=120_000),
    resources=ORDERS,
)


async def serve_customer(delta: Delta, customer: Customer, *goals: str) -> None:
    for goal in goals:
        print(f"{customer.id} asks: {goal}")
        result = await delta.send(goal, agent="triage", key=customer.id, deps=customer)
        while result.pending_approvals:
            # A real desk would leave this to a person, who may take days.
            approval = result.pending_approvals[0]
            print(f"{customer.id} waits for approval of {approval.action} {approval.arguments}")
            await delta.approve(approval.id, by="example")
            result = await delta.wait(result)
        answer = result.raise_for_status().output
        print(f"{customer.id} hears: {answer} ({result.spent.tokens:,} tokens)")
    expected = await delta.send("What is on its way back?", agent="returns", key=customer.id)
    print(f"{customer.id} returns: {expected.raise_for_status().output}")


async def main() -> None:
    async with app.replace(store=":memory:") as delta:
        await asyncio.gather(
            serve_customer(
                delta, Customer(id="cus_1"), "ORD-42 arrived damaged. Please refund it."
            ),
            serve_customer(
                delta, Customer(id="cus_2"), "Refund ORD-42 to me.", "Sorry, I meant ORD-43."
            ),
        )


if __name__ == "__main__":
    asyncio.run(main())
