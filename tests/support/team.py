"""Scripts for a whole team, and gates that hold an agent still while a test looks."""

import asyncio

from support.running import wait_until

from delta_agents import Agent, Budget, Clock, action
from delta_agents.testing import ScriptedModel, call

LARGE_BUDGET = Budget(tokens=1_000_000)


def make_team(*names, **options):
    return [Agent(name, **options) for name in names]


def make_team_model(*, options=None, **by_agent):
    """A model with a list of replies per agent. A reply may be a function of the request.

    The turn is read from the request, so every task starts its agent's list afresh, and a
    restarted task goes on where it was. The last reply repeats.
    """

    def build_reply(request):
        replies = by_agent[request.agent]
        turn = sum(bool(message.calls) for message in request.messages)
        reply = replies[min(turn, len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    return ScriptedModel(build_reply, **options or {})


def make_delegate_call(agent, goal="Help", **options):
    return call("delegate", agent=agent, goal=goal, **options)


def get_goal(request):
    return request.messages[0].text


def get_tool_results(request):
    return [message.text for message in request.messages if message.role == "tool"]


def echo_results(request):
    """A reply that repeats every result, so that a test can read what the model saw."""
    return " | ".join(get_tool_results(request))


def get_prompt_text(request):
    return "\n".join(message.text for message in request.messages)


def get_agent_requests(model, agent):
    return [request for request in model.requests if request.agent == agent]


def get_tool_names(request):
    return {tool.name for tool in request.tools}


def iter_task_states(state):
    yield state
    for child in state.children:
        yield from iter_task_states(child)


def make_pay_action(**options):
    """An action named `pay`, and the list of the amounts that it has paid."""
    paid = []

    @action(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay, paid


class Gate:
    """As a scripted reply, it holds each model call until the gate or that goal is opened."""

    def __init__(self, reply=get_goal):
        self.goals = []
        self._reply = reply
        self._opened = set()
        self._changed = asyncio.Event()

    async def __call__(self, request):
        await self.wait_until_open(get_goal(request))
        return self._reply(request) if callable(self._reply) else self._reply

    async def wait_until_open(self, goal=""):
        self.goals.append(goal)
        while not self._opened & {goal, None}:
            await self._changed.wait()

    async def wait_for_arrivals(self, times=1):
        await wait_until(lambda: len(self.goals) >= times)

    def open_gate(self, goal=None):
        self._opened.add(goal)
        self._changed.set()
        self._changed = asyncio.Event()


async def get_roster_entry(delta, agent, key=None):
    return next(each for each in await delta.roster(key=key) if each.agent == agent)


async def wait_for_queue_length(delta, agent, length):
    async def has_length():
        return (await get_roster_entry(delta, agent)).queued == length

    await wait_until(has_length)


class SteppedClock(Clock):
    """Real time, plus whatever the test has skipped."""

    skipped_ms = 0

    def advance_time(self, milliseconds):
        self.skipped_ms += milliseconds

    def now(self):
        return super().now() + self.skipped_ms

    def monotonic(self):
        return super().monotonic() + self.skipped_ms / 1000
