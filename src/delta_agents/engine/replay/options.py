"""The options of a replay, and their validation."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from delta_agents.definitions.action import Action
from delta_agents.definitions.agent import Agent, ModelChoice
from delta_agents.engine.replay.recording import Recording
from delta_agents.errors import InvalidArgumentError, NotFoundError, format_unknown_name
from delta_agents.governance.cost import Budget
from delta_agents.runtime.lifecycle import questions
from delta_agents.runtime.registry.agents import ResolvedAgent


class ReplayOptions(TypedDict, total=False):
    """The keyword arguments of `replay`."""

    model: ModelChoice | None
    instructions: str | Mapping[str, str] | None
    from_turn: int
    stubs: Mapping[str, Any] | None
    results: Mapping[str, Any] | None
    budget: Budget | None
    offline: bool


def check_options(
    options: ReplayOptions, recording: Recording, agents: Sequence[Agent[Any]]
) -> None:
    if unknown := options.keys() - ReplayOptions.__annotations__.keys():
        raise InvalidArgumentError(
            format_unknown_name("argument", unknown.pop(), ReplayOptions.__annotations__)
        )
    names = [agent.name for agent in agents]
    if (name := recording.spec.get("conversation", recording.spec["agent"])) not in names:
        raise NotFoundError(
            f"a replay runs this engine's code, and it has no agent {name!r}; "
            "replay the task on an engine that was given that agent"
        )
    from_turn, last_turn = options.get("from_turn", 1), max(recording.turn_count, 1)
    if type(from_turn) is not int or not 1 <= from_turn <= last_turn:
        raise InvalidArgumentError(
            f"from_turn must be from 1 to {last_turn} for task {recording.task_id}, "
            f"not {from_turn!r}"
        )
    instructions = options.get("instructions")
    if options.get("offline") and (options.get("model") or instructions or from_turn > 1):
        raise InvalidArgumentError(
            "an offline replay uses every recorded reply, so model, instructions and from_turn "
            "would have no effect; omit them, or replay online"
        )
    if not isinstance(instructions, str | None):
        if not isinstance(instructions, Mapping) or not all(
            isinstance(text, str) for text in instructions.values()
        ):
            raise InvalidArgumentError("instructions must be text, or a dict of text by agent name")
        for name in instructions.keys() - names:
            raise InvalidArgumentError(format_unknown_name("agent", name, names))


def check_stubs(options: ReplayOptions, agents: Mapping[str, ResolvedAgent]) -> None:
    """Reject a misspelt name, and a stub that is the real action."""
    names, functions = set[str](), []
    for agent_name, resolved in agents.items():
        actions = [*resolved.actions.values(), *resolved.compensations.values()]
        functions += [action.function for action in actions]
        own_names = {questions.TOOL_NAME, *(action.name for action in actions)} | {
            step.signal_name
            for workflow in resolved.workflows.values()
            for step in workflow.signal_steps.values()
        }
        names |= own_names | {f"{agent_name}.{name}" for name in own_names}
    has_unknown_actions = any(resolved.agent.task_toolsets for resolved in agents.values())
    for option, stubs in (("stubs", options.get("stubs")), ("results", options.get("results"))):
        if not isinstance(stubs, Mapping | None):
            raise InvalidArgumentError(f"{option} must be a dict, such as {{'refund': 'Done.'}}")
        for name, stub in (stubs or {}).items():
            if name not in names and not has_unknown_actions:
                raise InvalidArgumentError(format_unknown_name(f"action in {option}", name, names))
            if isinstance(stub, Action) or (callable(stub) and stub in functions):
                raise InvalidArgumentError(
                    f"{option}[{name!r}] is a real action, which a replay never runs; "
                    "pass its result, or a function that has no side effect"
                )
