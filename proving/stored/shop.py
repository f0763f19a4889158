"""The team behind the kept stores, and the work that it leaves unfinished, one kind to a key."""

import asyncio
from dataclasses import dataclass, field

from delta_agents import (
    Account,
    Agent,
    Attachment,
    Budget,
    Context,
    Cost,
    Delta,
    Money,
    Phase,
    Price,
    Result,
    Step,
    Workflow,
    action,
)
from delta_agents.models.messages import Request
from delta_agents.testing import ScriptedModel, call

BUDGET = Budget(tokens=100_000, money=Money(5, "USD"))
_CENTURY_MS = 100 * 365 * 86_400_000
_CALLS = {
    "Note": [call("remember", text="The customer likes green tea")],
    "Refund": [call("pay", ref="fee"), call("refund", amount=90)],
    "Pay": [call("pay", ref="hang")],
    "Look": [call("look", ref="hang")],
    "Overspend": [call("pay", ref="first"), call("pay", ref="second")],
}


@dataclass
class World:
    hangs: bool
    """Whether the calls that are to be interrupted never return."""
    hanging: int = 0
    done: list[tuple[str | None, str, str]] = field(default_factory=list)
    """The key, action and argument of each call."""

    async def block_forever(self) -> None:
        if self.hangs:
            self.hanging += 1
            await asyncio.Event().wait()

    async def record_call(self, ctx: Context, name: str, argument: str) -> None:
        self.done.append((ctx.key, name, argument))
        if argument == "hang":
            await self.block_forever()


@action(estimated_cost=Cost(money=Money(1, "USD")))
async def pay(ctx: Context, ref: str) -> str:
    await ctx.resources.record_call(ctx, "pay", ref)
    return f"paid {ref}"


@action(idempotent=True)
async def look(ctx: Context, ref: str) -> str:
    await ctx.resources.record_call(ctx, "look", ref)
    return ctx.idempotency_key


@action(approval=True)
async def refund(ctx: Context, amount: int) -> str:
    await ctx.resources.record_call(ctx, "refund", str(amount))
    return f"refunded {amount} to {ctx.deps['customer']}"


def create_engine(store: str, world: World) -> Delta:
    async def choose_reply(request: Request) -> object:
        """Makes its goal's calls in turn, and then answers with all that it was told."""
        goal = request.messages[0].text.split()[0]
        if goal == "Think":
            await world.block_forever()
        calls = _CALLS.get(goal, [])
        if request.agent == "lead" and calls:
            calls = [call("delegate", agent="clerk", goal=goal)]
        turn = sum(bool(each.calls) for each in request.messages)
        return calls[turn] if turn < len(calls) else "\n".join(m.text for m in request.messages)

    steps = [
        Step(pay, {"ref": "deposit"}),
        Step(look, {"ref": "hang"}),
        Step(pay, {"ref": "rest"}, name="rest"),
    ]
    settle = Workflow("settle", [Phase("open", steps[:1]), Phase("close", steps[1:])])
    clerk = Agent("clerk", actions=[pay, look, refund], workflows=[settle], memory=True)
    return Delta(
        [Agent("lead"), clerk], ScriptedModel(choose_reply, price=Price(input=1, output=4)), store,
        default_budget=BUDGET, accounts=[Account("shop", Budget(tokens=10**7))], resources=world,
        approval_timeout_ms=_CENTURY_MS,
    )  # fmt: skip


async def take_note(delta: Delta) -> Result:
    return await delta.send("Note", agent="clerk", key="finished", idempotency_key="note-1")


async def start_work(delta: Delta, world: World) -> None:
    """Returns once four calls hang."""
    await take_note(delta)
    await delta.send(
        "Overspend", agent="clerk", key="failed", budget=Budget(money=Money("1.5", "USD"))
    )

    blocked = {"agent": "lead", "key": "blocked", "account": "shop", "deps": {"customer": "c-7"}}
    await delta.send("Refund", **blocked)
    await delta.submit("Read", attachments=[Attachment(b"Invoice 881", "invoice.txt")], **blocked)
    await delta.message("Be brief", to="clerk", key="blocked")

    paused = await delta.send("Refund", agent="clerk", key="paused", deps={"customer": "c-8"})
    await delta.pause(paused.task_id)
    await delta.approve(paused.pending_approvals[0].id, by="ops", arguments={"amount": 40})

    for goal in ("Pay", "Look", "Think"):
        await delta.submit(goal, agent="clerk", key=goal.lower())
    await delta.submit(agent="clerk", key="workflow", workflow="settle")
    while world.hanging < 4:
        await asyncio.sleep(0.01)
