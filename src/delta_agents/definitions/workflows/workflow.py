"""Workflows: named phases of actions and delegations, in an order that the code fixes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from delta_agents.definitions.action import Action, CallTarget, Function, get_action_name
from delta_agents.definitions.output import TypedValue
from delta_agents.definitions.rules import is_list_of, require_rules
from delta_agents.definitions.schemas.callables import check_callback
from delta_agents.definitions.workflows.wait_steps import Sleep, WaitForSignal, WaitStep
from delta_agents.errors import ConfigurationError, format_unknown_name
from delta_agents.governance.cost import Budget, Cost

END = "<end>"
"""Where a phase goes to finish the workflow."""


class Run(Mapping[str, Any]):
    """What a workflow's functions see: `run.input`, and each finished step's result by name."""

    def __init__(self, input: Any, names: Collection[str], result: Callable[[str], Any]) -> None:
        self.input = input
        self._names = names
        self._result = result

    def __getitem__(self, step: Action | str) -> Any:
        return self._result(get_action_name(step))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Step:
    """One call of an action or tool.

    Args:
        action: One of the agent's actions or tools, or its name.
        arguments: A dict, or a function of the `Run` that returns one. By default, the fields of
            the workflow's input that the action has parameters for.
        name: What `run[...]` knows the result by. By default, the action's name.
    """

    def __init__(
        self,
        action: Action | Function | str,
        arguments: Mapping[str, Any] | Callable[[Run], Mapping[str, Any]] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        self.action = get_action_name(action)
        if callable(arguments):
            check_callback(f"the arguments of Step({self.action!r})", arguments, "run")
        self.arguments = arguments
        self.name = name or self.action


class Delegate:
    """A step that gives a teammate a subtask. Its result is the subtask's output.

    With `attachments=True` the subtask gets the task's attachments too.
    """

    def __init__(
        self,
        agent: str,
        goal: str | Callable[[Run], str],
        *,
        budget: Budget | None = None,
        allow: Sequence[Action | str] | None = None,
        attachments: bool = False,
        name: str | None = None,
    ) -> None:
        require_rules(
            f"Delegate({agent!r})",
            {
                "the goal must be text or a function of the run": isinstance(goal, str)
                or callable(goal),
                "allow must be a list of names": isinstance(allow, list | tuple | None),
                "budget must be a Budget(...)": isinstance(budget, Budget | None),
            },
        )
        if callable(goal):
            check_callback(f"the goal of Delegate({agent!r})", goal, "run")
        self.action = "delegate"
        self.attachments = attachments
        self.agent = agent
        self.goal = goal
        self.budget = budget
        self.allow = None if allow is None else list(map(get_action_name, allow))
        self.name = name or agent


@dataclass(frozen=True)
class Branch:
    """Goes to the phase `then` if `condition(run)` is true, and else to `otherwise`.

    `otherwise` may be another `Branch`. Left out, it is the next phase.
    """

    condition: Callable[[Run], object]
    _: KW_ONLY
    then: str
    otherwise: str | Branch | None = None

    def __post_init__(self) -> None:
        check_callback("the condition of a Branch", self.condition, "run")


@dataclass(frozen=True)
class Retry:
    """Runs a failed step up to `times` more, waiting `backoff_ms` and then twice as long."""

    times: int = 3
    _: KW_ONLY
    backoff_ms: int = 500
    then: Literal["fail", "escalate"] = "fail"

    def __post_init__(self) -> None:
        if self.times < 0 or self.backoff_ms < 0 or self.then not in ("fail", "escalate"):
            raise ConfigurationError(
                "Retry needs times and backoff_ms of 0 or more, and then='fail' or 'escalate'"
            )


class Phase:
    """Steps that run in order.

    Args:
        name: Shown on the roster, and named by branches.
        steps: Each a `Step`, `Delegate`, `Sleep` or `WaitForSignal`, or an action, which stands for
            `Step(action)`.
        next: A phase's name, `END` or a `Branch`. By default, the phase that follows.
        on_failure: `"fail"`, a `Retry`, or `"escalate"`, which asks a person whether to try again.
    """

    def __init__(
        self,
        name: str,
        steps: Sequence[Step | Delegate | WaitStep | Action | Function] = (),
        *,
        next: str | Branch | None = None,
        on_failure: Retry | Literal["fail", "escalate"] = "fail",
    ) -> None:
        require_rules(
            f"phase {name!r}",
            {
                "the name must be text": isinstance(name, str),
                "steps must be a list": isinstance(steps, list | tuple),
                "next must be a phase's name, END or a Branch": isinstance(
                    next, str | Branch | None
                ),
                "on_failure must be 'fail', 'escalate' or a Retry(...)": (
                    isinstance(on_failure, Retry) or on_failure in ("fail", "escalate")
                ),
            },
        )
        self.name = name
        self.steps = [
            step if isinstance(step, Step | Delegate | WaitStep) else Step(step) for step in steps
        ]
        self._name_sleep_steps()
        self.next = next
        self.on_failure = on_failure if isinstance(on_failure, Retry) else Retry(0, then=on_failure)

    def _name_sleep_steps(self) -> None:
        count = 0
        for index, step in enumerate(self.steps):
            if isinstance(step, Sleep) and not step.name:
                count += 1
                named = self.steps[index] = copy(step)  # Other phases may share the instance.
                named.name = f"sleep {count} of {self.name}"


class Workflow(CallTarget):
    """Phases that run with no model call of their own. Every step passes the gateway.

    The functions in a workflow run inside the engine's transactions and again after a restart,
    so keep them quick and free of effects.

    Args:
        name: What `send(workflow=)` and the agent's model call it.
        phases: The first is where it starts.
        input: The type of its input: anything that pydantic validates.
        output: A function of the `Run`. By default, the result of the last step that ran.
        description: Tells the model when to call it.
        estimated_cost: Checked against the budget before the first phase.
    """

    def __init__(
        self,
        name: str,
        phases: Sequence[Phase],
        *,
        input: Any = dict[str, Any],
        output: Callable[[Run], Any] | None = None,
        description: str = "",
        estimated_cost: Cost | None = None,
    ) -> None:
        require_rules(
            f"workflow {name!r}",
            {
                "phases must be a list of Phase(name, steps)": is_list_of(phases, Phase),
            },
        )
        if output is not None:
            check_callback(f"the output of workflow {name!r}", output, "run")
        default: object = {} if input == dict[str, Any] else ...
        self.input = TypedValue(
            input, f"the input of workflow {name!r}", "input", default, keeps_untyped_numbers=True
        )
        super().__init__(
            name=name,
            description=description or f"Run the {name} workflow.",
            signature=self.input,
            estimated_cost=estimated_cost or Cost(),
        )
        self.output = output
        self.phases = {phase.name: phase for phase in phases}
        self.steps = {step.name: step for phase in phases for step in phase.steps}
        self.signal_steps = {
            name: step for name, step in self.steps.items() if isinstance(step, WaitForSignal)
        }
        self.phase_of = {step.name: phase.name for phase in phases for step in phase.steps}
        names = [phase.name for phase in phases]
        self._next_phase_names = dict(zip(names, [*names[1:], END], strict=False))
        self._check_names(phases)
        self._check_end_reachable()

    @property
    def actions(self) -> set[str]:
        return {step.action for step in self.steps.values() if isinstance(step, Step)}

    @property
    def teammates(self) -> set[str]:
        return {step.agent for step in self.steps.values() if isinstance(step, Delegate)}

    def after(self, phase: Phase, run: Run) -> str:
        """Evaluate the branches that follow a phase.

        Args:
            phase: The phase that finished.
            run: The state passed to each branch's condition.

        Returns:
            The name of the next phase, or `END`.
        """
        target = phase.next
        while isinstance(target, Branch):
            target = target.then if target.condition(run) else target.otherwise
        return target or self._next_phase_names[phase.name]

    def _iter_target_phases(self, phase: Phase) -> Iterator[str]:
        target = phase.next
        while isinstance(target, Branch):
            yield target.then
            target = target.otherwise
        yield target or self._next_phase_names[phase.name]

    def _check_names(self, phases: Sequence[Phase]) -> None:
        if not self.steps:
            raise ConfigurationError(f"workflow {self.name!r} needs a phase with a step")
        for kind, names in (
            ("phase", [phase.name for phase in phases]),
            ("step", [step.name for phase in phases for step in phase.steps]),
        ):
            name, uses = Counter(names).most_common(1)[0]
            if uses > 1:
                raise ConfigurationError(
                    f"workflow {self.name!r} has two {kind}s named {name!r}; give one another name="
                    + " (step_name= for a WaitForSignal)" * (name in self.signal_steps)
                )
        for phase in phases:
            for target in self._iter_target_phases(phase):
                if target != END and target not in self.phases:
                    problem = format_unknown_name("phase", target, self.phases)
                    raise ConfigurationError(f"workflow {self.name!r}: {problem}")

    def _check_end_reachable(self) -> None:
        sources: dict[str, list[str]] = {}
        for phase in self.phases.values():
            for target in self._iter_target_phases(phase):
                sources.setdefault(target, []).append(phase.name)
        can_end, frontier = {END}, [END]
        while frontier:
            unvisited = set(sources.get(frontier.pop(), ())) - can_end
            can_end |= unvisited
            frontier += unvisited
        if non_terminating := [name for name in self.phases if name not in can_end]:
            raise ConfigurationError(
                f"workflow {self.name!r} can never end once it "
                f"reaches phase {non_terminating[0]!r}; "
                "add a Branch that leads to END"
            )
