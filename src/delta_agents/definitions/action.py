"""Actions, which may have side effects, and tools, which are read-only."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypedDict, Unpack, cast, overload, runtime_checkable

from delta_agents.definitions.callback import Callback
from delta_agents.definitions.rules import is_count, require_rules
from delta_agents.definitions.schemas.callables import inspect_callable
from delta_agents.definitions.schemas.function_signature import FunctionSignature
from delta_agents.definitions.schemas.signature import Signature
from delta_agents.definitions.task_context import HookContext
from delta_agents.definitions.trust import FieldMarks, check_argument_paths, find_field_marks
from delta_agents.errors import ConfigurationError
from delta_agents.governance.amount import Amount
from delta_agents.governance.cost import Budget, Cost
from delta_agents.models.messages import ToolSpec

type Function = Callable[..., Any]
type Predicate = (
    Callable[[dict[str, Any]], object] | Callable[[HookContext, dict[str, Any]], object]
)

VALID_NAME = re.compile("[A-Za-z_][A-Za-z0-9_-]{0,63}")
"""What every provider accepts as the name of a function."""
RESULT_PARAMETER = "result"
"""The parameter of a compensating action that receives the result of the call that it undoes."""


def check_name(name: str, kind: str) -> None:
    if not isinstance(name, str) or not VALID_NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r} cannot name {kind}: use up to 64 ASCII letters, digits, '_' and '-', "
            "starting with a letter"
        )


@dataclass(eq=False, kw_only=True)
class CallTarget:
    """Something that a model can call, as the gateway sees it."""

    name: str
    description: str = field(repr=False)
    signature: Signature = field(repr=False)
    requires: Sequence[str] = ()
    aliases: Sequence[str] = ()
    approval: bool | Predicate = False
    risk: int = 1
    estimated_cost: Cost = field(default_factory=Cost)

    def __post_init__(self) -> None:
        check_name(self.name, "an action, tool or workflow")
        if not isinstance(self.aliases, list | tuple):
            raise ConfigurationError(f"aliases of {self.name!r} must be a list of its former names")
        for alias in self.aliases:
            check_name(alias, f"an alias of {self.name!r}")
        self.names = (self.name, *self.aliases)
        if not isinstance(self.estimated_cost, Cost):
            raise ConfigurationError(f"estimated_cost of {self.name!r} must be a Cost(...)")
        self.approval_callback = _build_approval_callback(self.name, self.approval)
        """Set if `approval` takes `ctx` or is async, and so runs outside the transaction."""
        self.spec = ToolSpec(self.name, self.description, self.signature.schema)
        self.declared = Amount.from_cost(self.estimated_cost)

    def parse(self, arguments: str) -> dict[str, Any]:
        """Validate a call's arguments against the signature.

        Args:
            arguments: The JSON text that the model sent.

        Returns:
            The validated arguments by name.
        """
        return self.signature.parse(arguments)

    def why_approval(self, arguments: dict[str, Any]) -> str | None:
        """Evaluate `approval`. A predicate that raises or returns None requires approval.

        Args:
            arguments: The call's validated arguments.

        Returns:
            The reason that approval is required, or None if it is not.
        """
        if self.approval is False:
            return None
        if self.approval is True or self.approval_callback:
            return self.describe_approval_verdict(True)
        try:
            return self.describe_approval_verdict(cast(Function, self.approval)(dict(arguments)))
        except Exception as error:
            return f"the approval= of {self.name} raised {type(error).__name__}"

    def describe_approval_verdict(self, verdict: object) -> str | None:
        """Return why the value of the `approval` predicate requires approval, or None."""
        if verdict is None:
            return f"the approval= of {self.name} returned None, not True or False"
        return f"{self.name} needs approval" if verdict else None


def _build_approval_callback(name: str, approval: bool | Predicate) -> Callback | None:
    if isinstance(approval, bool):
        return None
    subject, required_names = f"{name!r}: approval, if not True or False,", []
    with suppress(TypeError, ValueError):  # `Callback` reports what is not callable.
        parameters = inspect_callable(approval).signature.parameters.values()
        required_names = [
            parameter.name
            for parameter in parameters
            if parameter.default is parameter.empty
            and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
    if required_names[1:] in (["ctx"], ["context"]):
        raise ConfigurationError(f"{subject} takes ctx first: (ctx, arguments)")
    callback = Callback(subject, approval, "arguments", takes_context=len(required_names) == 2)
    callback.name = f"the approval= of {name}"
    return callback if callback.takes_context or callback.is_async else None


@dataclass(eq=False, kw_only=True)
class Action[**Parameters = ..., Return = Any](CallTarget):
    """A function checked by the gateway, created by `@action` or `@tool`. It remains callable."""

    function: Function = field(repr=False)
    context_parameter: str | None = None
    idempotent: bool = False
    defer_approval: bool = False
    timeout_ms: int | None = None
    read_only: bool = False
    budget: Budget | None = None
    max_calls: int | None = None
    compensate: Action | None = None
    untrusted: bool = False
    trusted_arguments: Sequence[str] = ()
    trusted_links: Sequence[str] = ()
    conditions: Sequence[Callback] = field(default=(), repr=False)
    """The `when=` of each toolset that contains it."""
    filters: Sequence[Callback] = field(default=(), repr=False)
    """The `filter=` of each toolset that contains it."""
    preload: bool = False
    """Whether its definition is sent even if the agent uses tool search."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.is_async = inspect.iscoroutinefunction(self.function)
        self._positional_names: tuple[str, ...] = ()
        if isinstance(self.signature, FunctionSignature):
            self.is_async = self.signature.is_async
            self._positional_names = self.signature.positional_names
        self.__doc__ = self.function.__doc__
        self.__wrapped__ = self.function  # `inspect.signature` follows it.
        timeout = self.timeout_ms
        rules = {
            "risk must be a whole number from 1 to 5": self.risk in range(1, 6),
            "timeout_ms must be a positive number": (
                timeout is None or (isinstance(timeout, int | float) and 0 < timeout < 1e15)
            ),
            "max_calls must be a whole number, not negative": (
                self.max_calls is None or is_count(self.max_calls)
            ),
            "defer_approval must be True or False": isinstance(self.defer_approval, bool),
            "budget must be a Budget(...)": isinstance(self.budget, Budget | None),
            "untrusted must be True or False": isinstance(self.untrusted, bool),
        }
        for option in ("trusted_arguments", "trusted_links"):
            check_argument_paths(self.name, option, getattr(self, option), self.signature.schema)
        require_rules(repr(self.name), rules)
        if self.compensate is not None:
            self._check_compensation(self.compensate)

    def _check_compensation(self, compensation: object) -> None:
        if not isinstance(compensation, Action) or compensation.read_only:
            raise ConfigurationError(
                f"compensate of {self.name!r} must be a function that is declared with @action"
            )
        available = {*self.spec.parameters.get("properties", ()), RESULT_PARAMETER}
        if missing := set(compensation.spec.parameters.get("required", ())) - available:
            raise ConfigurationError(
                f"{compensation.name!r} cannot undo {self.name!r}, which has no parameter "
                f"{min(missing)!r}; its parameters can be: {', '.join(sorted(available))}"
            )

    @cached_property
    def field_marks(self) -> FieldMarks:
        """The fields that the return annotation marks as `Untrusted` or `Trusted`."""
        return find_field_marks(getattr(self.signature, "returns", None))

    def invoke(self, arguments: dict[str, Any]) -> Any:
        """Call the function, passing positional-only parameters by position.

        Args:
            arguments: The validated arguments by name.

        Returns:
            The function's return value.
        """
        if not self._positional_names:
            return self.function(**arguments)
        keywords = dict(arguments)
        positional = [keywords.pop(name) for name in self._positional_names]
        return self.function(*positional, **keywords)

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Return:
        value: Return = self.function(*args, **kwargs)
        return value


@runtime_checkable
class ActionSource(Protocol):
    """Actions that are known only once something is connected, such as an MCP server's."""

    def connect(self) -> AbstractAsyncContextManager[Sequence[Action]]:
        """Entered once by each engine that runs the agent, and left when that engine closes."""


class ActionDecorator(Protocol):
    """What `action(...)` and `tool(...)` return when called with options only."""

    def __call__[**P, R](self, function: Callable[P, R], /) -> Action[P, R]: ...


class _SharedOptions(TypedDict, total=False):
    name: str
    aliases: Sequence[str]
    description: str
    requires: Sequence[Action | Function | str]
    estimated_cost: Cost
    timeout_ms: int
    untrusted: bool
    trusted_arguments: Sequence[str]
    trusted_links: Sequence[str]


class ActionOptions(_SharedOptions, total=False):
    risk: int
    approval: bool | Predicate
    defer_approval: bool
    idempotent: bool
    compensate: Action


class ToolOptions(_SharedOptions, total=False):
    budget: Budget
    max_calls: int


def get_action_name(reference: Action | Function | str) -> str:
    if isinstance(reference, str):
        return reference
    if not callable(reference):
        raise ConfigurationError(
            f"expected an action or its name, not a {type(reference).__name__}"
        )
    return reference.name if isinstance(reference, Action) else inspect_callable(reference).name


def _build_decorator(
    options: Any, valid_options: Any, **fixed: bool
) -> Callable[[Function], Action]:
    if unknown := options.keys() - valid_options.__annotations__.keys():
        valid = ", ".join(valid_options.__annotations__)
        raise ConfigurationError(f"unknown option {unknown.pop()!r}; the options are {valid}")
    explicit_options = {option: value for option, value in options.items() if value is not None}
    if not isinstance(explicit_options.get("requires", ()), list | tuple):
        raise ConfigurationError("requires must be a list, such as requires=[lookup_order]")

    def create_action(function: Function) -> Action:
        if isinstance(function, Action):
            raise ConfigurationError(f"{function.name!r} is decorated twice; keep one decorator")
        signature = FunctionSignature(function, explicit_options.get("name"))
        requires = tuple(map(get_action_name, explicit_options.get("requires", ())))
        fields: Any = {
            "description": signature.description,
            **explicit_options,
            "name": signature.name,
            "requires": requires,
        }
        return Action(
            function=function,
            signature=signature,
            context_parameter=signature.context_parameter,
            **fields | fixed,
        )

    return create_action


@overload
def action[**P, R](
    function: Callable[P, R], /, **options: Unpack[ActionOptions]
) -> Action[P, R]: ...
@overload
def action(**options: Unpack[ActionOptions]) -> ActionDecorator: ...
def action(function: Function | None = None, /, **options: Any) -> Any:
    """Declare a function that may have side effects. Its signature and docstring are its schema.

    Args:
        function: The function, when used as `@action` without options.

    Keyword Args:
        name (str): What the model calls it. By default, the function's name.
        aliases (list): Its former names, so that tasks from before a rename can continue.
        description (str): By default, the docstring.
        risk (int): 1 to 5. At the engine's threshold (4) or above, every call needs approval.
        approval (bool | Callable): True, or a function of `(arguments)` or `(ctx, arguments)`.
        defer_approval (bool): Whether a conversation continues while a call awaits approval.
        requires (list): Actions that must have succeeded, with equal shared arguments.
        estimated_cost (Cost): Held before each call, until the engine has learned better.
        idempotent (bool): Whether a call whose outcome was lost may run again.
        timeout_ms (int): The timeout of one call.
        compensate (Action): Undoes a finished workflow step when its workflow fails or is aborted.
            It receives the arguments of the same names, and the step's result as `result`.
        untrusted (bool): Whether its results hold text from outside, such as mail or web pages.
        trusted_arguments (list): Parameters, or dotted fields, whose values must appear whole in
            a trusted source. Otherwise the call needs approval.
        trusted_links (list): Likewise for each URL and address within these parameters' text.

    Returns:
        The `Action`, or without `function` a decorator that creates it.

    Raises:
        ConfigurationError: An option or the function's signature is invalid.
    """
    create_action = _build_decorator(options, ActionOptions)
    return create_action if function is None else create_action(function)


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Action[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> ActionDecorator: ...
def tool(function: Function | None = None, /, **options: Any) -> Any:
    """Declare a function that only reads. The tools of one reply run in parallel.

    It takes `name`, `aliases`, `description`, `requires`, `estimated_cost`, `timeout_ms`,
    `untrusted`, `trusted_arguments` and `trusted_links` as `action` does.

    Args:
        function: The function, when used as `@tool` without options.

    Keyword Args:
        budget (Budget): Per task. Once it is exhausted, calls are refused.
        max_calls (int): Per task, likewise.

    Returns:
        The `Action`, or without `function` a decorator that creates it.

    Raises:
        ConfigurationError: An option or the function's signature is invalid.
    """
    create_action = _build_decorator(options, ToolOptions, idempotent=True, read_only=True)
    return create_action if function is None else create_action(function)
