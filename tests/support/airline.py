"""A team with a handoff, conversation state and a deferred approval."""

from dataclasses import dataclass

from delta_agents import Agent, Context, Delta, action
from delta_agents.testing import ScriptedModel, call


@dataclass
class Trip:
    cabin: str = "economy"


@action(approval=True, defer_approval=True)
def upgrade(ctx: Context) -> str:
    """Upgrade the cabin."""
    previous, ctx.state.cabin = ctx.state.cabin, "business"
    return f"Upgraded from {previous}."


def reply(request):
    if request.instructions == "Triage.":
        return call("hand_off", agent="seats")
    last = request.messages[-1]
    if last.call:
        return call("upgrade") if last.call.name == "hand_off" else "Asked."
    return "Upgraded." if "Upgraded from" in last.text else "Not yet."


def create_app(store=None):
    seats = Agent("seats", actions=[upgrade], state_type=Trip, team="seats")
    desk = Agent("desk", "Triage.", handoffs=[seats], state_type=Trip, team="desk")
    return Delta([desk, seats], ScriptedModel(reply), store)
