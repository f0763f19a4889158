"""The ordered checks of every call. The first verdict is final."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from delta_agents.errors import InvalidArgumentError, format_unknown_name
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Shortfall

type Arguments = dict[str, Any]
RefusalKind = Literal["scope", "schema", "prerequisites", "tool_budget", "rejected", "refused"]
INVALID: tuple[RefusalKind, ...] = ("scope", "schema", "prerequisites")
"""The refusals that show that the caller is not following the rules."""


class CheckTarget(Protocol):
    """What the gateway needs to know of anything callable."""

    @property
    def name(self) -> str: ...

    @property
    def requires(self) -> Sequence[str]: ...

    def parse(self, arguments: str) -> Arguments: ...


class CheckContext[Target: CheckTarget](Protocol):
    """The state of the task that makes the call."""

    @property
    def in_scope(self) -> Mapping[str, Target]: ...

    def iter_successful_calls(self, name: str) -> Iterable[Arguments]:
        """The arguments of each successful call of an action."""

    def find_missing_deps(self, target: Target) -> str | None:
        """What the action needs from the task's caller and was not given."""

    def get_approval_reason(self, target: Target, arguments: Arguments) -> str | None:
        """Why the action's `approval=` requires approval, if it does."""

    def get_excess_risk(self, target: Target) -> str | None:
        """Why the action's risk requires approval, if it does."""

    def compute_hold(self, target: Target) -> Amount | Shortfall | Refuse:
        """What to hold for a call, or why it cannot be held."""

    def explain_untrusted_arguments(self, target: Target, arguments: Arguments) -> str | None:
        """Which of the declared arguments no trusted source has, and where they came from."""

    def get_repeat_reason(self, target: Target, arguments: Arguments) -> str | None:
        """Why earlier events in the tree make this call require approval, if they do."""


@dataclass(slots=True)
class Allow[Target: CheckTarget]:
    target: Target
    arguments: Arguments
    hold: Amount


@dataclass(slots=True)
class RequireApproval[Target: CheckTarget]:
    target: Target
    arguments: Arguments
    reason: str


@dataclass(slots=True)
class Refuse:
    """A refusal. Its text becomes the call's result, and the task continues."""

    check: RefusalKind
    text: str


@dataclass(slots=True)
class ProposedCall[Target: CheckTarget]:
    """The input of every check. Some checks set a field for those that follow."""

    name: str
    raw_arguments: str
    task: CheckContext[Target]
    expected: Iterable[str] = ()
    """Prerequisites to treat as met, when checking a later call of the same reply."""
    target: Target = field(init=False)
    """Set by `check_scope`."""
    arguments: Arguments = field(init=False)
    """Set by `check_schema`."""
    hold: Amount = field(init=False)
    """Set by `check_budget`."""


type Check = Callable[[ProposedCall[Any]], Refuse | Shortfall | None]
type ApprovalCheck = Callable[[ProposedCall[Any]], str | None]
"""Returns the reason that the call requires approval, if it does."""


def check_scope(call: ProposedCall[Any]) -> Refuse | None:
    if target := call.task.in_scope.get(call.name):
        call.target = target
        return None
    problem = format_unknown_name("action in scope", call.name, call.task.in_scope)
    return Refuse("scope", f"Refused: {problem}")


def check_schema(call: ProposedCall[Any]) -> Refuse | None:
    try:
        call.arguments = call.target.parse(call.raw_arguments)
    except InvalidArgumentError as error:
        return Refuse("schema", f"Refused: {error}")
    return None


def check_prerequisites(call: ProposedCall[Any]) -> Refuse | None:
    for required in call.target.requires:
        if required not in call.expected and not _is_prerequisite_met(
            call.arguments, call.task.iter_successful_calls(required)
        ):
            return Refuse(
                "prerequisites",
                f"Refused: {call.name} first needs a successful {required} call, with the same "
                "values for the arguments that both have.",
            )
    return None


def check_deps(call: ProposedCall[Any]) -> Refuse | None:
    missing = call.task.find_missing_deps(call.target)
    return Refuse("prerequisites", f"Refused: {call.name} needs {missing}.") if missing else None


def check_budget(call: ProposedCall[Any]) -> Refuse | Shortfall | None:
    hold = call.task.compute_hold(call.target)
    if not isinstance(hold, Amount):
        return hold
    call.hold = hold
    return None


def check_provenance(call: ProposedCall[Any]) -> str | None:
    reason = call.task.explain_untrusted_arguments(call.target, call.arguments)
    # Approving skips the later checks, so the approver must see a repeat as well.
    if reason and (repeat_reason := check_repeat(call)):
        return f"{reason} Also, {repeat_reason}"
    return reason


def check_repeat(call: ProposedCall[Any]) -> str | None:
    return call.task.get_repeat_reason(call.target, call.arguments)


def check_approval(call: ProposedCall[Any]) -> str | None:
    return call.task.get_approval_reason(call.target, call.arguments)


def check_risk(call: ProposedCall[Any]) -> str | None:
    return call.task.get_excess_risk(call.target)


MANDATORY_CHECKS: tuple[Check, ...] = (
    check_scope,
    check_schema,
    check_prerequisites,
    check_deps,
    check_budget,
)
APPROVAL_CHECKS: tuple[ApprovalCheck, ...] = (
    check_provenance,
    check_repeat,
    check_approval,
    check_risk,
)
"""An approved call skips these."""


def run_checks[Target: CheckTarget](
    call: ProposedCall[Target], approved: bool
) -> Allow[Target] | RequireApproval[Target] | Refuse | Shortfall:
    """Return the first verdict of the checks on `call`, or `Allow` if none objects."""
    for check in MANDATORY_CHECKS:
        if verdict := check(call):
            return verdict
    for approval_check in () if approved else APPROVAL_CHECKS:
        if reason := approval_check(call):
            return RequireApproval(call.target, call.arguments, reason)
    return Allow(call.target, call.arguments, call.hold)


def _is_prerequisite_met(arguments: Arguments, earlier_calls: Iterable[Arguments]) -> bool:
    return any(
        all(
            earlier_call[name] == value for name, value in arguments.items() if name in earlier_call
        )
        for earlier_call in earlier_calls
    )
