"""Exceptions for invalid use and faults. A task's outcome is a value, not an exception."""

from collections.abc import Iterable
from difflib import get_close_matches


class DeltaError(Exception):
    """The base of every error that the engine raises."""


class ConfigurationError(DeltaError):
    """An agent, action, workflow, model or engine is set up in a way that cannot work."""


class InvalidArgumentError(DeltaError, ValueError):
    """A call was given a value that it cannot use."""


class NotFoundError(DeltaError, LookupError):
    """No agent, task, message or approval has the given name or id."""


class ConflictError(DeltaError):
    """The request does not fit the present state, such as deciding an approval twice."""


class AgentBusyError(ConflictError):
    """The agent has an active task, and the goal may not or cannot wait for it."""


class LimitError(DeltaError):
    """A stated limit on size, nesting or count was passed. Nothing was stored."""


class BudgetError(DeltaError):
    """An action asked for more than its task has left."""


class StoreError(DeltaError):
    """The store cannot be opened, read or written."""

    permanent = False
    """Whether waiting is of no use, as when the store is damaged."""


class TaskNotCompletedError(DeltaError):
    """Raised by `Result.raise_for_status()` for any status but `completed`."""


class ActionError(Exception):
    """Raise this in an action to say that it had no effect, and to tell the model why.

    The model sees this exception's text. Of any other exception it sees only the type, and the
    outcome of an action that is not idempotent is then unknown. So is that of an `ActionError`
    raised while handling a timeout or a transport error.
    """


class CallNotSentError(ActionError):
    """A remote tool is known not to have run, whatever transport error caused this."""


class RemoteToolError(ActionError):
    """A remote tool reported a failure, which does not say whether it had an effect first."""


def format_unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """Format the message for an unknown name.

    Args:
        kind: What the name refers to, such as `agent`.
        name: The unknown name.
        valid: The valid names.

    Returns:
        A message with the closest match and up to 50 valid names.
    """
    names = sorted(valid)
    unknown_name = str(name)[:80]
    sentence = f"no {kind} named {unknown_name!r}"
    if nearest := get_close_matches(unknown_name, names, n=1):
        sentence += f"; did you mean {nearest[0]!r}?"
    else:
        sentence += "."
    listed = ", ".join(names[:50]) + (", ..." if len(names) > 50 else "")
    return f"{sentence} Valid names: {listed}." if names else f"{sentence} There are none."


def build_missing_extra_error(feature: str, extra: str) -> ConfigurationError:
    """Build the error for an optional dependency that is not installed.

    Args:
        feature: What needs the dependency, as the subject of the message.
        extra: The name of the package extra that provides it.

    Returns:
        An error that gives the install command.
    """
    return ConfigurationError(
        f"{feature} needs the {extra!r} extra; install it with: pip install 'delta-agents[{extra}]'"
    )
