"""The schema of an action or tool, read from its function's annotations and docstring."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Any

from delta_agents.definitions.schemas.annotations import (
    build_field,
    find_context_type,
    get_deps_type,
    get_state_type,
)
from delta_agents.definitions.schemas.callables import VARIADIC_KINDS, inspect_callable
from delta_agents.definitions.schemas.docstrings import split_docstring
from delta_agents.definitions.schemas.signature import Parameters
from delta_agents.errors import ConfigurationError


class FunctionSignature(Parameters):
    """The parameters that a model passes to `function`.

    Args:
        function: Any callable.
        name: The action's name, or None for the callable's own.

    Raises:
        ConfigurationError: A parameter has no JSON schema. The message names the form that works.
    """

    def __init__(self, function: Callable[..., Any], name: str | None) -> None:
        if not callable(function):
            raise ConfigurationError(
                f"an action or tool must be callable; got {type(function).__name__}. Pass the "
                "function or bound method without calling it, and a name as name=."
            )
        try:
            self._info = info = inspect_callable(function)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(
                f"the signature of {name or getattr(function, '__name__', 'a callable')!r} cannot "
                f"be read ({error}); wrap it in a `def` with annotated parameters"
            ) from None
        self.name = info.name if name is None else name
        if self.name == "<lambda>":
            raise ConfigurationError("a lambda has no name; pass name=, or use a `def`")
        self.is_async = info.is_async
        parameters = info.signature.parameters
        self.description, documented = split_docstring(
            info.docstring, info.bound_names.union(parameters)
        )
        self.positional_names = tuple(
            parameter.name
            for parameter in parameters.values()
            if parameter.kind is Parameter.POSITIONAL_ONLY
        )
        self.context_parameter: str | None = None
        self.deps_type: Any = None
        self.state_type: type | None = None
        super().__init__(self.name, dict(self._iter_fields(documented)))

    @property
    def returns(self) -> Any:
        """The return type, or None if it is absent or imported only for type checking."""
        if (annotation := self._info.signature.return_annotation) is not Parameter.empty:
            with suppress(Exception):
                return self._info.evaluate_annotation(annotation)
        return None

    def _iter_fields(self, documented: dict[str, str]) -> Iterator[tuple[str, tuple[Any, Any]]]:
        for name, parameter in self._info.signature.parameters.items():
            self._check_parameter(parameter)
            try:
                annotation = self._info.evaluate_annotation(parameter.annotation)
                context_type = find_context_type(annotation)
            except Exception as error:
                raise ConfigurationError(
                    f"the annotation of parameter {name!r} of {self.name!r} cannot be read "
                    f"({error}); define or import its types at the top level of the module, "
                    "above the function and outside `if TYPE_CHECKING:`"
                ) from None
            if context_type is None:
                yield name, build_field(annotation, parameter.default, documented.get(name))
            elif self.context_parameter:
                raise ConfigurationError(
                    f"{self.name!r} has two Context parameters, {self.context_parameter!r} and "
                    f"{name!r}; keep one"
                )
            else:
                self.context_parameter, self.deps_type = name, get_deps_type(context_type)
                self.state_type = get_state_type(context_type)

    def _check_parameter(self, parameter: Parameter) -> None:
        name = parameter.name
        if parameter.kind in VARIADIC_KINDS:
            remedy = (
                "a model passes named arguments, so replace *args and **kwargs with named "
                "parameters, a list or a dict. A decorator needs @functools.wraps"
            )
        elif parameter.annotation is not Parameter.empty:
            return
        elif name in ("self", "cls"):
            remedy = "pass the bound method, such as action(instance.method), and not a decorator"
        else:
            example = "Context" if name in ("ctx", "context") else "str"
            remedy = f"give it a type annotation in a `def`, such as `{name}: {example}`"
        raise ConfigurationError(
            f"parameter {name!r} of {self.name!r} has no JSON schema: {remedy}"
        )
