"""Introspection of any callable: a function, method, partial, wrapper, class or instance."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import Placeholder, partial
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any, get_type_hints

from delta_agents.errors import ConfigurationError

VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True)
class CallableInfo:
    name: str
    docstring: str
    signature: Signature
    """The parameters that are still unbound. Their annotations may be unevaluated."""
    definition: Any
    """The function or class in whose scope the annotations were written."""
    is_async: bool = False
    is_generator: bool = False
    bound_names: frozenset[str] = frozenset()

    def evaluate_annotation(self, annotation: Any) -> Any:
        """Resolve strings and forward references. Raises whatever the expression raises."""
        module = sys.modules.get(getattr(self.definition, "__module__", ""))
        global_names = getattr(self.definition, "__globals__", vars(module) if module else {})
        local_names = {
            type_parameter.__name__: type_parameter
            for type_parameter in getattr(self.definition, "__type_params__", ())
        }
        with suppress(TypeError, ValueError):  # Not a function, or a closure cell is empty.
            local_names |= inspect.getclosurevars(self.definition).nonlocals
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return get_type_hints(holder, global_names, local_names, include_extras=True)["value"]


def inspect_callable(function: Callable[..., Any]) -> CallableInfo:
    """Raises `ValueError` or `TypeError` if `function` has no signature or is bound wrongly."""
    if isinstance(function, partial):
        info = _bind_arguments(inspect_callable(function.func), function.args, function.keywords)
        return _apply_own_metadata(info, vars(function))
    if inspect.ismethod(function):
        info = _bind_arguments(inspect_callable(function.__func__), (function.__self__,), {})
        return replace(info, docstring=inspect.getdoc(function) or "")
    if inspect.isroutine(function) or inspect.isclass(function):
        info = CallableInfo(
            function.__name__,
            inspect.getdoc(function) or "",
            _read_own_signature(function),
            function,
            inspect.iscoroutinefunction(function),
            inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function),
        )
    else:
        info = _inspect_instance(function)
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return info
    inner = inspect_callable(wrapped)
    return replace(
        inner,
        name=getattr(function, "__name__", inner.name),
        docstring=inspect.getdoc(function) or inner.docstring,
        signature=_merge_signatures(function, info.signature, inner.signature),
        is_async=info.is_async,
        bound_names=inner.bound_names.union(inner.signature.parameters),
    )


def check_callback(
    subject: str,
    callback: Any,
    *parameter_names: str,
    allows_async: bool = False,
    allows_generator: bool = False,
) -> None:
    """Check that `callback` can be called with one argument per parameter name.

    Args:
        subject: Names the option in the error, such as `"the approval= of 'refund'"`.
        callback: What the user passed.
        parameter_names: The positional arguments that the engine passes.
        allows_async: Whether the engine awaits the result.
        allows_generator: Whether the engine drives a generator.

    Raises:
        ConfigurationError: It is not callable, is async or a generator, or has other parameters.
    """
    expected = f"{subject} must be a plain function of ({', '.join(parameter_names)})"
    if not callable(callback):
        raise ConfigurationError(f"{expected}; got {type(callback).__name__}")
    try:
        info = inspect_callable(callback)
    except ValueError:  # Some built-in functions publish no signature.
        return
    except TypeError as error:
        raise ConfigurationError(f"{expected}; {error}") from None
    if (info.is_async and not allows_async) or (info.is_generator and not allows_generator):
        keywords = "`yield`" if allows_async else "`async` and `yield`"
        raise ConfigurationError(f"{expected} that returns its result; remove {keywords}")
    try:
        info.signature.bind(*parameter_names)
    except TypeError as error:
        actual = ", ".join(info.signature.parameters)
        raise ConfigurationError(f"{expected}; it takes ({actual}): {error}") from None


def _read_own_signature(function: Callable[..., Any]) -> Signature:
    try:
        return inspect.signature(
            function, follow_wrapped=inspect.isclass(function), annotation_format=Format.FORWARDREF
        )
    except ValueError:
        if not hasattr(function, "__wrapped__"):
            raise
        # A wrapper that is implemented in C, such as that of `functools.cache`.
        return inspect.signature(lambda *args, **kwargs: None)


def _merge_signatures(wrapper: Any, wrapper_signature: Signature, wrapped: Signature) -> Signature:
    kinds = {parameter.kind for parameter in wrapper_signature.parameters.values()}
    if hasattr(wrapper, "__signature__") or kinds.isdisjoint(VARIADIC_KINDS):
        return (
            wrapper_signature  # Such a wrapper may supply some of the wrapped function's arguments.
        )
    if Parameter.VAR_KEYWORD in kinds and not hasattr(wrapper, "dispatch"):
        return wrapped
    # `def wrapper(*args)` and `functools.singledispatch` need their arguments by position.
    return wrapped.replace(
        parameters=[
            parameter.replace(kind=Parameter.POSITIONAL_ONLY)
            if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
            else parameter
            for parameter in wrapped.parameters.values()
        ]
    )


def _inspect_instance(instance: Any) -> CallableInfo:
    kind = type(instance)
    if not inspect.isfunction(kind.__call__):
        return CallableInfo(kind.__name__, "", _read_own_signature(instance), kind)
    docstrings = filter(None, (kind.__doc__, kind.__call__.__doc__))
    info = inspect_callable(instance.__call__)
    return replace(
        info,
        name=getattr(instance, "__name__", kind.__name__),
        docstring="\n\n".join(map(inspect.cleandoc, docstrings)),
        signature=getattr(instance, "__signature__", None) or info.signature,
    )


def _apply_own_metadata(info: CallableInfo, attributes: dict[str, Any]) -> CallableInfo:
    docstring = inspect.cleandoc(attributes.get("__doc__") or info.docstring)
    return replace(info, name=attributes.get("__name__", info.name), docstring=docstring)


def _bind_arguments(
    info: CallableInfo, args: tuple[Any, ...], keywords: dict[str, Any]
) -> CallableInfo:
    """Remove the bound parameters, so that a model can neither see nor override them."""
    bound = info.signature.bind_partial(*args, **keywords).arguments
    remaining, is_keyword_only = [], False
    for name, parameter in info.signature.parameters.items():
        if bound.get(name) is Placeholder:
            remaining.append(parameter.replace(kind=Parameter.POSITIONAL_ONLY))
        elif parameter.kind is Parameter.VAR_KEYWORD:
            remaining += [] if name in bound else [parameter]
        elif name in keywords:
            is_keyword_only = True
        elif parameter.kind is Parameter.VAR_POSITIONAL:
            remaining += [] if is_keyword_only else [parameter]
        elif name not in bound:
            kind = Parameter.KEYWORD_ONLY if is_keyword_only else parameter.kind
            remaining.append(parameter.replace(kind=kind))
    signature = info.signature.replace(parameters=remaining)
    return replace(info, signature=signature, bound_names=info.bound_names.union(bound))
