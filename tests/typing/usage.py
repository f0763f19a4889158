"""Input of the type checkers. Each `type: ignore` marks a line that both must reject."""

from decimal import Decimal
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from delta_agents import Agent, Context, Delta, Result, SyncDelta, action, tool


class Ticket(BaseModel):
    priority: int


@action
def refund(order_id: str, amount: Decimal) -> bool:
    return True


@action(risk=2)
async def notify(ctx: Context[Ticket], text: str) -> int:
    return ctx.deps.priority


@tool(max_calls=3)
def find_orders(customer: str, *, limit: int = 5) -> list[str]:
    return []


support = Agent("support", output_type=Ticket, actions=[refund, notify], tools=[find_orders])
writer = Agent("writer")
counter = Agent("counter", output_type=list[int])
router = Agent("router", output_type=Ticket | Literal["spam"])


async def use_async_engine(ctx: Context[Ticket]) -> None:
    delta = Delta([support, writer, counter, router])
    result = await delta.send("Hi", agent=support)
    assert_type(result.output, Ticket)
    assert_type(result.raise_for_status().output, Ticket)
    print(result.output.urgency)  # type: ignore[attr-defined]
    assert_type((await delta.send("Hi", agent=writer)).output, str)
    assert_type((await delta.send("Hi", agent=counter, key="a")).output, list[int])
    assert_type((await delta.send("Hi", agent=router)).output, Ticket | Literal["spam"])
    assert_type((await delta.send("Hi", agent="support")).output, Any)
    assert_type((await delta.send("Hi")).output, Any)
    submitted = await delta.submit("Hi", agent=support)
    assert_type((await delta.wait(submitted)).output, Ticket)
    assert_type((await delta.retry(submitted)).output, Ticket)
    async for item in delta.stream("Hi", agent=support):
        if isinstance(item, Result):
            assert_type(item.output, Ticket)
    async for item in delta.attach_stream(await delta.submit("Hi", agent=support)):
        if isinstance(item, Result):
            assert_type(item.output, Ticket)
    await delta.tasks(agent=support)
    await delta.get_history(support, key="a")
    await delta.message("Hi", to=support, sender=writer)
    await delta.send("Hi", agent=3)  # type: ignore[arg-type]
    assert_type(await notify(ctx, "Hi"), int)


def use_sync_engine() -> None:
    delta = SyncDelta([support, writer])
    assert_type(delta.send("Hi", agent=support).output, Ticket)
    assert_type(delta.send("Hi", agent=writer).output, str)
    assert_type(delta.send("Hi", agent="support").output, Any)
    assert_type(delta.wait(delta.submit("Hi", agent=support)).output, Ticket)
    for item in delta.stream("Hi", agent=support):
        if isinstance(item, Result):
            assert_type(item.output, Ticket)
    delta.send("Hi", key=3)  # type: ignore[arg-type]


def call_actions() -> None:
    assert_type(refund("A1", Decimal(5)), bool)
    assert_type(find_orders("Ada", limit=2), list[str])
    refund("A1", "five")  # type: ignore[arg-type]
    find_orders()  # type: ignore[call-arg]
