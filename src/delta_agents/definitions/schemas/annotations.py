"""Reading a parameter's annotation: whether it is the `Context`, and its pydantic field."""

from collections.abc import Iterator
from copy import copy
from inspect import Parameter
from types import NoneType
from typing import Annotated, Any, TypeAliasType, TypeVar, Union, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from delta_agents.definitions.context import Context


def find_context_type(annotation: Any, classes: tuple[type, ...] = (Context,)) -> Any:
    """Return the class in `classes` that `annotation` stands for, with its `Deps`, or None."""
    layers = _iter_layers(annotation)
    return next((layer for layer in layers if (get_origin(layer) or layer) in classes), None)


def get_deps_type(context_type: Any) -> Any:
    """Return the type argument of `context_type`, or None if it has none."""
    deps_type = next(iter(get_args(context_type)), None)
    return None if isinstance(deps_type, TypeVar) else deps_type


def get_state_type(context_type: Any) -> type | None:
    """Return the class that is the second type argument of `context_type`, if it has one."""
    state_type = next(iter(get_args(context_type)[1:]), None)
    is_specific = isinstance(state_type, type) and state_type not in (Any, NoneType, object)
    return state_type if is_specific else None


def build_field(annotation: Any, default: Any, documented: str | None) -> tuple[Any, Any]:
    """Return the annotation and default for `pydantic.create_model`.

    Args:
        annotation: The parameter's evaluated annotation.
        default: Its default value, a `Field(...)`, or `Parameter.empty`.
        documented: Its description in the docstring.
    """
    metadata = [
        item
        for layer in _iter_layers(annotation)
        if get_origin(layer) is Annotated
        for item in layer.__metadata__
    ]
    is_field = isinstance(default, FieldInfo)
    texts = map(_get_description, [*metadata, default if is_field else None, documented])
    description = "\n".join(dict.fromkeys(filter(None, texts)))
    if (default.default if is_field else default) is None:
        annotation = _make_optional(annotation)
    if description and is_field:
        default = copy(default)
        default.description = default._attributes_set["description"] = description
    elif description:
        annotation = Annotated[annotation, pydantic.Field(description=description)]
    return annotation, ... if default is Parameter.empty else default


def _iter_layers(annotation: Any) -> Iterator[Any]:
    """Yield `annotation`, then what each `type` alias, `Annotated` and `| None` contains."""
    yield annotation
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _iter_layers(annotation.__value__)
    elif isinstance(origin, TypeAliasType):
        substitutions = dict(zip(origin.__type_params__, arguments, strict=False))
        value = origin.__value__
        if variables := getattr(value, "__parameters__", ()):
            value = value[tuple(substitutions.get(variable, variable) for variable in variables)]
        yield from _iter_layers(value)
    elif origin is Annotated:
        yield from _iter_layers(arguments[0])
    elif origin is Union and len(arguments) == 2 and NoneType in arguments:
        yield from _iter_layers(arguments[arguments[0] is NoneType])


def _get_description(metadata: Any) -> str | None:
    if isinstance(metadata, FieldInfo):
        return metadata.description
    return metadata if isinstance(metadata, str) else getattr(metadata, "documentation", None)


def _make_optional(annotation: Any) -> Any:
    """Make `str = None` accept its own default, which a strict host has the model send."""
    if any(layer is Any or NoneType in get_args(layer) for layer in _iter_layers(annotation)):
        return annotation
    return annotation | None
