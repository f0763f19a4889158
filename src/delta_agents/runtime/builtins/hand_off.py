"""The `hand_off` tool. The task keeps its id, journal, budget and scope, and changes its agent."""

from functools import lru_cache, partial

from delta_agents import limits
from delta_agents.errors import (
    AgentBusyError,
    InvalidArgumentError,
    LimitError,
    format_unknown_name,
)
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.builtins.signatures import CompactSignature
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.history.turn_loader import cache_earlier_turns
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.lifecycle.routing import get_active_agent, switch_active_agent
from delta_agents.runtime.lifecycle.start import start_next_goal
from delta_agents.runtime.transaction.step import StepContext, TaskReleased
from delta_agents.store.teams import mail


@lru_cache(maxsize=256)
def _build_signature(targets: tuple[tuple[str, str], ...]) -> CompactSignature:
    schema = {"type": "string", "enum": [name for name, _ in targets]}
    if lines := [f"{name}: {description}" for name, description in targets if description]:
        schema["description"] = "\n".join(lines)
    return CompactSignature("hand_off", {"agent": schema}, agent=(str, ...))


def _check_handoff(step: StepContext, call: Call, target: str) -> None:
    unit_of_work, task = step.unit_of_work, step.task
    names = dict(unit_of_work.directory.list_handoff_targets(task.agent, task.conversation_agent))
    if target not in names:
        raise InvalidArgumentError(format_unknown_name("agent to hand off to", target, names))
    first = unit_of_work.find_conversation_profile(task)
    engine_agents = unit_of_work.directory.get_profile(target).engine_agents
    if first and first.has_guardrails and first.name not in (target, *engine_agents):
        raise InvalidArgumentError(
            f"{target!r} runs in an engine that lacks the guardrails of {first.name!r}. Answer the "
            "user yourself."
        )
    if call is not step.projection.turn[-1]:
        raise InvalidArgumentError("hand_off must be the last call of a reply.")
    if step.projection.handoff_count >= limits.HANDOFFS_PER_TASK:
        raise LimitError(
            f"this request has been handed off {limits.HANDOFFS_PER_TASK} times, which is the "
            "limit. Answer the user yourself."
        )
    # Waiting could deadlock: the other task may be about to delegate to this agent.
    if target in unit_of_work.active:
        raise AgentBusyError(f"{target!r} is busy with another task. Answer the user yourself.")


def _hand_off(step: StepContext, call: Call, arguments: Arguments) -> None:
    unit_of_work, task = step.unit_of_work, step.task
    tx, source, target = unit_of_work.tx, task.agent, arguments["agent"]
    _check_handoff(step, call, target)
    if (view := step.projection.view) and view.revision is not None:
        cache = unit_of_work.services.conversations
        unit_of_work.after_commit(partial(cache_earlier_turns, cache, task, view))
    result = entries.CallResult(text=f"Handed off by {source}. You are {target}; continue.")
    step.append_entry(entries.CallFinished(call_index=call.n, action=call.name, result=result))
    step.append_entry(entries.HandedOff(from_agent=source, to_agent=target))
    previous = get_active_agent(tx, unit_of_work.directory, task.key, task.conversation_agent)
    unit_of_work.release_task(task)
    unit_of_work.reassign_task(task, target)
    task.has_mail = bool(mail.list_unread(tx, task.key, target, mail.MAIL, 1))
    if task.key:
        switch_active_agent(unit_of_work, task.conversation_agent, previous, target)
    unit_of_work.schedule_task(task)
    start_next_goal(unit_of_work, source)
    unit_of_work.needs_status_update = True
    raise TaskReleased


HAND_OFF = BuiltinTool(
    name="hand_off",
    description="Pass the conversation to another agent, who reads all of it and answers the user.",
    signature=lambda task: _build_signature(task.handoff_targets),
    handler=_hand_off,
    is_offered=lambda task: bool(task.handoff_targets),
)
