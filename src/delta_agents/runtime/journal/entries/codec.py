"""Conversion between typed records and their stored JSON objects.

A field that has its default value is not stored. Each class gets a generated constructor, encoder
and decoder on first use, so that no call iterates over field metadata.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

type JsonObject = dict[str, Any]

ENTRY_CLASSES: dict[str, type[Entry]] = {}
"""By stored kind."""


class _FieldFormat(NamedTuple):
    key: str | None
    """None if the keys of the value are merged into the containing object."""
    codec: Any
    private_keys: Sequence[str]


def stored_as(key: str, *, default: Any = MISSING, codec: Any = None, private: bool = False) -> Any:
    """Declare a stored field.

    Args:
        key: The JSON key. A released key must never change.
        default: The value that is represented by omitting `key`.
        codec: Has `to_stored(value)` and `from_stored(data)`, for a value that is not JSON.
        private: Whether to omit the field from `Event.data`.
    """
    field_format = _FieldFormat(key, codec, (key,) if private else ())
    return field(default=default, metadata={"format": field_format})


def stored_inline(
    codec: type[Record] | None, *, default: Any = MISSING, private_keys: Sequence[str] = ()
) -> Any:
    """Declare a field whose keys are merged into the containing object.

    Args:
        codec: The class of the value, or None for a `TypedDict` that is the whole object.
        default: None makes the field optional. It is then present if its first key is.
        private_keys: The keys of a `TypedDict` to omit from `Event.data`.
    """
    inherited_keys = codec.private_keys if codec else ()
    field_format = _FieldFormat(None, codec, (*private_keys, *inherited_keys))
    return field(default=default, metadata={"format": field_format})


def not_stored(*, default: Any) -> Any:
    """Declare a field that exists only in memory, and is `default` after decoding."""
    return field(default=default, compare=False, metadata={"format": None})


class Record:
    """An immutable value that is stored as a JSON object. Subclasses use `define_record`."""

    __slots__ = ()
    private_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **values: Any) -> None:
        _install_codec(type(self)).__init__(self, **values)

    # These two are shared, since a dataclass would compile its own when it is imported.
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _get_values(self) == _get_values(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({_get_values(self)})"

    def to_stored(self) -> JsonObject:
        return _install_codec(type(self)).to_stored(self)

    @classmethod
    def from_stored(cls, data: JsonObject) -> Self:
        """Return the record that `data` encodes, ignoring unknown keys."""
        return _install_codec(cls).from_stored(data)


class Entry(Record):
    """One row of a task's journal."""

    __slots__ = ()
    kind: ClassVar[str]
    """The stored name of the class. A released kind must never change."""


@dataclass_transform(
    frozen_default=True,
    kw_only_default=True,
    field_specifiers=(stored_as, stored_inline, not_stored),
)
def define_record[R: Record](cls: type[R]) -> type[R]:
    """Make `cls` a dataclass, and register it if it is an entry with a `kind`.

    As with `define_value`, the type checker enforces its immutability.

    Raises:
        TypeError: A field has no storage declaration, or a key or the kind is already in use.
    """
    cls = dataclass(init=False, repr=False, eq=False, slots=True, kw_only=True)(cls)
    keys = _list_keys(cls)
    if len(keys) != len(set(keys)):
        raise TypeError(f"{cls.__name__} stores two fields under one key: {keys}")
    cls.private_keys = tuple(key for _, _, item in _list_formats(cls) for key in item.private_keys)
    # A subclass must not inherit the functions that were generated for its base class.
    for name in ("__init__", "to_stored", "from_stored"):
        setattr(cls, name, vars(Record)[name])
    if issubclass(cls, Entry) and "kind" in vars(cls):
        if cls.kind in ENTRY_CLASSES:
            raise TypeError(f"{cls.__name__} reuses the entry kind {cls.kind!r}")
        ENTRY_CLASSES[cls.kind] = cls
    return cls


class ListCodec:
    """The codec of a sequence of `item_class` records."""

    def __init__(self, item_class: type[Record]) -> None:
        self._item_class = item_class

    def to_stored(self, items: Iterable[Record]) -> list[JsonObject]:
        return [item.to_stored() for item in items]

    def from_stored(self, data: Iterable[JsonObject]) -> list[Record]:
        return [self._item_class.from_stored(item) for item in data]


def _list_formats(cls: Any) -> list[tuple[str, Any, _FieldFormat]]:
    """Return the name, default and format of each stored field."""
    formats = []
    for field_info in fields(cls):
        if "format" not in field_info.metadata:
            raise TypeError(
                f"{cls.__name__}.{field_info.name} has no JSON key; declare it with stored_as"
            )
        if field_info.metadata["format"]:
            formats.append((field_info.name, field_info.default, field_info.metadata["format"]))
    return formats


def _get_values(record: Any) -> dict[str, Any]:
    return {item.name: getattr(record, item.name) for item in fields(record) if item.compare}


def _list_keys(cls: type[Record]) -> list[str]:
    keys = []
    for _, _, (key, codec, _) in _list_formats(cls):
        keys += [key] if key else _list_keys(codec) if codec else []
    return keys


def _install_codec[R: Record](cls: type[R]) -> type[R]:
    """Replace the constructor, encoder and decoder of `cls` with ones generated from its fields."""
    namespace: dict[str, Any] = {}
    statements, arguments = [], []
    for name, default, (key, codec, _) in _list_formats(cls):
        namespace[f"{name}_default"], namespace[f"{name}_codec"] = default, codec
        value, stored = f"self.{name}", f"data[{key!r}]" if key else "data"
        encoded = f"{name}_codec.to_stored({value})" if codec else value
        decoded = f"{name}_codec.from_stored({stored})" if codec else stored
        statement = f"{stored} = {encoded}" if key else f"data.update({encoded})"
        if default is not MISSING:
            comparison = "is not None" if default is None else f"!= {name}_default" * bool(default)
            statement = f"if {value} {comparison}: {statement}"
            decoded += f" if {key or _list_keys(codec)[0]!r} in data else {name}_default"
        statements.append(statement)
        arguments.append(f"{name}={decoded}")
    source = "\n    ".join(["def to_stored(self):", "data = {}", *statements, "return data"])
    source += f"\ndef from_stored(cls, data): return cls({', '.join(arguments)})"
    source += _generate_constructor(cls, namespace)
    exec(compile(source, f"<codec of {cls.__name__}>", "exec"), namespace)  # noqa: S102
    decoder: Callable[..., R] = namespace["from_stored"]
    cls.__init__ = namespace["__init__"]  # type: ignore[method-assign]
    cls.to_stored = namespace["to_stored"]  # type: ignore[method-assign]
    cls.from_stored = classmethod(decoder)  # type: ignore[method-assign, assignment]
    return cls


def _generate_constructor(cls: Any, namespace: dict[str, Any]) -> str:
    """A dataclass's own constructor would be compiled on import, used or not."""
    parameters, statements = [], ["pass"]
    for field_info in fields(cls):
        name = field_info.name
        namespace[f"{name}_default"] = field_info.default
        parameters.append(name if field_info.default is MISSING else f"{name}={name}_default")
        statements.append(f"self.{name} = {name}")
    signature = ", ".join(["self", "*", *parameters] if parameters else ["self"])
    return "\n    ".join([f"\ndef __init__({signature}):", *statements])


@define_record
class UnknownEntry(Entry):
    """An entry of a kind that this release does not define. It only advances the sequence."""


def decode_entry(kind: str, data: JsonObject) -> Entry:
    """Return the entry of a journal row with the columns `kind` and `data`."""
    return ENTRY_CLASSES.get(kind, UnknownEntry).from_stored(data)
