"""Declaring which results may be trusted, and which arguments must come from them."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    TypeAliasType,
    get_args,
    get_origin,
    get_type_hints,
)

import pydantic

from delta_agents.definitions.schemas.signature import as_json
from delta_agents.errors import ConfigurationError, format_unknown_name
lazy from delta_agents.governance.value_matching import Value

ROOT = ""
"""In place of a field's name or path: the whole result."""
_MAX_VISITS = 32
"""Per class, since classes that refer to each other have exponentially many paths. One visit finds
every untrusted name, and a trusted path that is missed only requires an approval."""


class Untrusted:
    """Marks a field of a result as text from outside: `body: Annotated[str, Untrusted]`."""


class Trusted:
    """Marks a field of an `untrusted=True` result as reliable: `Annotated[str, Trusted]`."""


class FieldMarks(NamedTuple):
    untrusted_names: frozenset[str] = frozenset()
    """They count at any depth, which also covers recursive types."""
    trusted_paths: frozenset[str] = frozenset()
    """Dotted, with lists left out. They are exact, so untrusted data cannot imitate one."""


def find_field_marks(annotation: Any) -> FieldMarks:
    marks = list(_iter_marks(annotation, [(ROOT,)], (), Counter()))
    return FieldMarks(
        frozenset(path[-1] for mark, path in marks if mark is Untrusted),
        frozenset(".".join(path[1:]) for mark, path in marks if mark is Trusted),
    )


@lru_cache(maxsize=1024)
def find_untrusted_names(kind: type) -> frozenset[str]:
    return find_field_marks(kind).untrusted_names


def check_argument_paths(owner: str, option: str, paths: object, schema: dict[str, Any]) -> None:
    """Raise unless each dotted path names a field, since a typo would switch the check off."""
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise ConfigurationError(f"{option} of {owner!r} must be a list of parameter names")
    for path in paths:
        nodes = [schema]
        for name in path.split("."):
            fields = [found for node in nodes for found in _iter_properties(node, schema, set())]
            nodes = [properties[name] for properties in fields if name in properties]
            if not nodes:
                valid = {field for properties in fields for field in properties}
                problem = format_unknown_name("parameter or field", name, valid)
                raise ConfigurationError(
                    f"{option} of {owner!r} has {path!r}, but there is {problem}"
                )


def iter_argument_values(data: Any, path: Sequence[str], label: str) -> Iterator[tuple[str, Value]]:
    """Each string, number and mapping key at `path` in a validated argument, with its label."""
    if isinstance(data, pydantic.BaseModel):
        fields = type(data).model_fields
        record = {(name in fields and fields[name].alias) or name: item for name, item in data}
    elif dataclasses.is_dataclass(data):
        record = {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    elif isinstance(data, tuple) and hasattr(data, "_asdict"):
        record = data._asdict()
    elif isinstance(data, Mapping):
        record = dict(data)
        for key in () if path else data:
            yield from iter_argument_values(key, (), f"a key of {label}")
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        for index, item in enumerate(data):
            yield from iter_argument_values(item, path, f"{label}[{index}]")
        return
    else:
        plain = data if isinstance(data, Decimal | float) else as_json(data)
        if isinstance(plain, dict | list):
            yield from iter_argument_values(plain, path, label)
        elif plain is not None and not isinstance(plain, bool):
            yield label, plain if isinstance(plain, str) else Decimal(str(plain))
        return
    # A field that goes by another name after validation is checked along with all its neighbours.
    is_record = not isinstance(data, Mapping)
    names = [path[0]] if path and path[0] in record else record if is_record or not path else ()
    for name in names:
        rest = path[1:] if path and name == path[0] else ()
        yield from iter_argument_values(record[name], rest, f"{label}.{name}")


def list_schema_constants(schema: Any) -> list[Any]:
    """The values that the action's author wrote: defaults, choices and field names."""
    if isinstance(schema, list):
        return [value for item in schema for value in list_schema_constants(item)]
    if not isinstance(schema, dict):
        return []
    constants = [schema[key] for key in ("default", "const", "enum") if key in schema]
    nested = [value for key, value in schema.items() if key not in ("properties", "$defs")]
    nested += [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    return [*constants, *schema.get("properties", ()), *list_schema_constants(nested)]


def _iter_properties(node: Any, root: dict[str, Any], refs: set[str]) -> Iterator[dict[str, Any]]:
    """The `properties` of each object that `node` may be, or be a list of."""
    if not isinstance(node, dict):
        return
    if "properties" in node:
        yield node["properties"]
    inner = [
        node.get("items"),
        *(part for key in ("anyOf", "oneOf", "allOf") for part in node.get(key, ())),
    ]
    if (ref := node.get("$ref")) and ref not in refs:
        refs.add(ref)
        inner.append(root.get("$defs", root.get("definitions", {})).get(ref.rpartition("/")[2]))
    for part in inner:
        yield from _iter_properties(part, root, refs)


def _iter_marks(
    annotation: Any,
    paths: list[tuple[str, ...]],
    parents: tuple[Any, ...],
    visit_counts: Counter[int],
) -> Iterator[tuple[type, tuple[str, ...]]]:
    """`paths` has one path for each name that the enclosing field may be serialized under."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        for mark in (Untrusted, Trusted):
            if any(item is mark or isinstance(item, mark) for item in arguments[1:]):
                yield from ((mark, path) for path in paths)
        arguments = arguments[:1]
    elif origin is ClassVar:
        return
    elif visit_counts[id(origin)] < _MAX_VISITS and not any(origin is p for p in parents):
        parents = (*parents, origin)
        if isinstance(origin, TypeAliasType):
            arguments += (origin.__value__,)
        else:
            visit_counts[id(origin)] += 1
        for names, hint in _list_fields(origin):
            yield from _iter_marks(
                hint, [(*p, name) for p in paths for name in names], parents, visit_counts
            )
    for argument in arguments:
        yield from _iter_marks(argument, paths, parents, visit_counts)


def _list_fields(kind: Any) -> list[tuple[set[str], Any]]:
    if not isinstance(kind, type):
        return []
    if issubclass(kind, pydantic.BaseModel):
        return [
            (
                {name, field.serialization_alias or name},
                Annotated[field.annotation, None, *field.metadata],
            )
            for name, field in kind.model_fields.items()
        ]
    with suppress(NameError, TypeError):
        return [({name}, hint) for name, hint in get_type_hints(kind, include_extras=True).items()]
    # A field whose annotation cannot be evaluated may carry a mark, so it counts as marked.
    names = getattr(kind, "__dataclass_fields__", ())
    return [({name}, Annotated[Any, Untrusted]) for name in names]
