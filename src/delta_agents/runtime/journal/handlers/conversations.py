"""Handlers for handoffs and deferred calls."""

from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.handlers.call_completion import finish_call
from delta_agents.runtime.journal.projection import TaskProjection


def apply_handed_off(projection: TaskProjection, entry: entries.HandedOff) -> None:
    projection.handoff_count += 1
    projection.task_spec = {**projection.task_spec, "agent": entry.to_agent}
    projection.answer = projection.view = None
    projection.configuration = projection.log.dynamic_prompt = None
    # These are keyed by name, and the next agent may have another action of the same name.
    projection.successes, projection.failed_keys, projection.tool_usage = {}, {}, {}
    projection.roster = {}


def apply_call_deferred(projection: TaskProjection, entry: entries.CallDeferred) -> None:
    call = projection.calls[entry.call_index]
    call.verdict = "approval_needed"
    finish_call(projection, call, entries.CallResult(text=entry.text))
    projection.successes[call.name].remove(call)  # It must not satisfy `requires=`.


def apply_deferred_task_created(projection: TaskProjection, entry: entries.TaskCreated) -> None:
    if deferred := entry.spec.get("deferred_call"):
        proposed = deferred["arguments"]
        projection.calls.append(
            Call(0, deferred["action"], proposed, proposed_arguments=proposed, is_prepared=True)
        )
        for name, arguments in deferred["prerequisites"]:
            projection.successes.setdefault(name, []).append(Call(-1, name, arguments))


def apply_state_loaded(projection: TaskProjection, entry: entries.StateLoaded) -> None:
    projection.has_state_snapshot = True
