"""A small team that leaves every kind of record in a store, for tests of pruning and copying.

A goal's first word says what the clerk does. The boss passes its goal on to the clerk.
"""

from support.single_agent import Latch
from support.team import echo_results, get_goal, get_tool_results

from delta_agents import Account, Agent, Budget, Context, Delta, Price, action
from delta_agents.models import ModelError
from delta_agents.testing import ScriptedModel, call


class Shop:
    def __init__(self):
        self.paid = []
        self.latch = Latch()
        self.is_broken = True

    def create_engine(self, store, **options):
        @action(approval=lambda arguments: arguments["amount"] > 10)
        async def pay(amount: int) -> str:
            self.paid.append(amount)
            return f"paid {amount}"

        @action
        async def note(ctx: Context, text: str) -> None:
            await ctx.remember(text)

        @action
        async def wire() -> None:
            await self.latch.wait_until_open()

        actions = [pay, note, wire, self.latch.make_action(idempotent=True)]
        return Delta(
            [Agent("boss"), Agent("clerk", actions=actions)],
            ScriptedModel(self._build_reply, price=Price(input=1, output=2)),
            store,
            accounts=[Account("shop", Budget(tokens=10**8), "month")],
            default_budget=Budget(tokens=200_000),
            drain_ms=0,
            **options,
        )

    def _build_reply(self, request):
        goal = get_goal(request).partition("\n")[0]
        verb, _, rest = goal.partition(" ")
        if get_tool_results(request):
            if verb == "break" and self.is_broken:
                return ModelError("down", fault="permanent", billed=False)
            return echo_results(request)
        if request.agent == "boss":
            return call("delegate", agent="clerk", goal=goal)
        if verb in ("pay", "break"):
            return call("pay", amount=int(rest))
        if verb == "note":
            return call("note", text=rest)
        if verb == "read":
            return " ".join(each.text for each in request.messages)
        return call(verb)


async def read_totals(delta):
    ways = ("agent", "model", "key", "account", "day")
    return [await delta.accounts(), *[await delta.spend(by) for by in ways]]


async def read_all_events(delta):
    return [event async for event in delta.events(follow=False)]
