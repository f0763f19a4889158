"""Conversion of any value that an action returns to JSON data.

Third-party types are recognized by their public methods, so none of their libraries is imported.
"""

import base64
import dataclasses
import io
import json
import math
import os
from collections import UserString
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import pydantic
from pydantic_core import to_jsonable_python

from delta_agents import limits
from delta_agents.definitions.attachment import Attachment, detect_media_type
from delta_agents.json_numbers import ExactFloat

_MAX_INTEGER_BITS = 14_000
"""JSON parsers reject an integer of more than 4,300 digits."""
_LOSSLESS_TYPES = frozenset({str, int, bool, Decimal, type(None)})
_MISSING_VALUE_TYPES = ("NAType", "NaTType")
_CONVERSION_METHODS = ("_asdict", "to_dicts", "to_pylist", "tolist", "to_dict")


class ResultConverter:
    """Converts one result.

    Args:
        add_attachment: Receives each file in the result, and returns the text that replaces it.
    """

    def __init__(self, add_attachment: Callable[[Attachment], str]) -> None:
        self.is_truncated = False
        """Whether an iterator had items past a limit."""
        self.has_placeholder = False
        """Whether text replaces a value in a way that could mislead a workflow's condition."""
        self.classes: set[type] = set()
        """Of the objects in the result."""
        self._add_attachment = add_attachment
        self._ancestor_ids: set[int] = set()
        self._item_count = 0
        self._text_length = 0

    def convert_value(self, value: Any) -> Any:
        """Return `value` as JSON data. A value that cannot be converted becomes a placeholder."""
        kind = type(value)
        if kind is str:
            self._text_length += len(value)
            return value
        if value is None or kind is bool or kind is ExactFloat:
            return value
        if kind is int or kind is float:
            return _convert_number(value)
        if id(value) in self._ancestor_ids:
            return self._build_placeholder("circular reference")
        if len(self._ancestor_ids) > limits.JSON_DEPTH:
            return self._build_placeholder("nested too deeply")
        self._ancestor_ids.add(id(value))
        try:
            return self._convert_by_type(value)
        except Exception as error:
            return self._describe_failure(value, error)
        finally:
            self._ancestor_ids.remove(id(value))

    def convert_items(self, items: Iterable[Any]) -> Iterator[Any]:
        """Convert the items of a lazy iterable, which may be infinite, up to the limits."""
        for item in items:
            self._item_count += 1
            if self._item_count > limits.RESULT_ITEMS or self._text_length > limits.RESULT_BYTES:
                self.is_truncated = True
                return
            yield self.convert_value(item)

    def _convert_by_type(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple):
            return [self.convert_value(item) for item in value]
        if kind is dict and not isinstance(value.get("data"), bytes):
            return self._convert_pairs(value.items())
        self.classes.add(kind)
        if kind.__name__ in _MISSING_VALUE_TYPES:
            return None
        match value:
            case Enum():
                return self.convert_value(value.value)
            case str():
                return self.convert_value(str.__str__(value))
            case UserString():
                return self.convert_value(str(value))
            case int():
                return _convert_number(int(value))
            case float():
                return _convert_number(float(value))
            case {"data": bytes(), "name": str(), "encoding": _, "trusted": _} if len(value) == 4:
                return self._add_attachment(Attachment(**value))  # As pydantic dumps one.
            case Mapping():
                return self._convert_pairs(value.items())
            case Decimal() | date() | time() | timedelta():
                return to_jsonable_python(value)
            case Attachment():
                return self._add_attachment(value)
            case bytes() | bytearray() | memoryview():
                return self._convert_bytes(bytes(value))
            case io.BytesIO() | io.StringIO():
                return self.convert_value(value.getvalue())
            case os.PathLike():
                return os.fsdecode(value)
            case AbstractSet():
                items = [self.convert_value(item) for item in value]
                with suppress(TypeError):  # Sorted where possible, so that equal sets are equal.
                    return sorted(items)
                return items
            case BaseException() | type():
                return self._build_placeholder(getattr(value, "__name__", kind.__name__))
        return self._convert_by_protocol(value)

    def _convert_by_protocol(self, value: Any) -> Any:
        kind: Any = type(value)
        if hasattr(kind, "__pydantic_serializer__"):
            return self.convert_value(self._dump_fields(value))
        if (fields := _get_record_fields(value)) is not None:
            return self._convert_pairs(fields.items())
        if (table := _unpack_pandas(value)) is not None:
            return self.convert_value(table)
        if png := _render_png(value):
            return self._convert_bytes(png)
        if hasattr(kind, "dtype") and getattr(value.dtype, "kind", "") in ("M", "m"):
            return value.astype(str).tolist()  # `tolist` alone gives nanoseconds as an integer.
        if method := next((name for name in _CONVERSION_METHODS if hasattr(kind, name)), None):
            converted = getattr(value, method)()
            return str(value) if type(converted) is kind else self.convert_value(converted)
        if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # A database row.
            names = list(value.keys())
            is_unique = len(set(names)) == len(names)
            items = map(value.__getitem__, names) if is_unique else value
            return self._convert_pairs(list(zip(names, items, strict=True)))
        if isinstance(value, Iterator | Collection) or (
            isinstance(value, Iterable) and kind.__str__ is object.__str__
        ):
            return self._convert_iterable(value)
        # The default `repr` is only an address, and an unknown object's attributes may be secret.
        if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
            return self._build_placeholder(kind.__name__)
        self.has_placeholder |= kind.__str__ is object.__str__ or not value
        return self.convert_value(str(value))

    def _dump_fields(self, model: Any) -> Any:
        """Serialize a pydantic value. A field whose serializer raises becomes a placeholder."""
        try:
            return _dump_model(model, self.convert_value)
        except Exception:
            if not isinstance(model, pydantic.BaseModel) or isinstance(model, pydantic.RootModel):
                raise
        data: dict[str, Any] = {}
        for name in (*dict(model), *type(model).model_computed_fields):
            try:
                data |= _dump_model(model, self.convert_value, include={name})
            except Exception as error:
                data[name] = self._describe_failure(model, error)
        return data

    def _build_placeholder(self, text: str) -> str:
        self.has_placeholder = True
        return f"<{text}>"

    def _describe_failure(self, value: Any, error: Exception) -> str:
        return self._build_placeholder(f"{type(value).__name__} raised {type(error).__name__}")

    def _convert_iterable(self, value: Iterable[Any]) -> list[Any]:
        items: list[Any] = []
        try:
            items.extend(self.convert_items(value))
        except Exception as error:
            items.append(self._describe_failure(value, error))
        return items

    def _convert_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        """Return an object, or a list of pairs if two keys would be equal."""
        converted = [[self._convert_key(key), self.convert_value(item)] for key, item in pairs]
        members = dict(converted)
        return members if len(members) == len(converted) else converted

    def _convert_key(self, key: Any) -> str:
        parts = self.convert_value(key)
        if type(parts) is str:
            return parts
        parts = parts if isinstance(parts, list) else [parts]
        return ",".join(part if isinstance(part, str) else json.dumps(part) for part in parts)

    def _convert_bytes(self, data: bytes) -> str:
        media_type = detect_media_type(data) or ""
        if media_type.startswith("image/"):
            return self._add_attachment(Attachment(data, media_type.replace("/", ".")))
        self._text_length += len(data)
        return base64.urlsafe_b64encode(data).decode()


def _convert_number(value: float) -> float | str:
    if isinstance(value, int):
        return value if value.bit_length() < _MAX_INTEGER_BITS else str(Decimal(value))
    return value if math.isfinite(value) else json.dumps(value)


def _dump_model(model: Any, fallback: Callable[[Any], Any], include: set[str] | None = None) -> Any:
    """Serialize a pydantic value in JSON mode, except for the fields that this mode would lose."""
    dump = partial(
        model.__pydantic_serializer__.to_python,
        model,
        by_alias=True,
        warnings=False,
        include=include,
    )
    fields = dict(model) if isinstance(model, pydantic.BaseModel) else _get_record_fields(model)
    lossy_names = {name for name, item in (fields or {}).items() if _is_lossy_as_json(item)}
    if not lossy_names:
        return dump(mode="json", fallback=fallback)
    data = dump()
    if isinstance(model, pydantic.RootModel) or not isinstance(data, dict):
        return data
    return data | dump(mode="json", fallback=fallback, exclude=lossy_names)


def _is_lossy_as_json(root: Any) -> bool:
    """Whether `root` contains NaN or infinity, or bytes, which may be an image."""
    pending, visited = [root], set()
    while pending:
        value = pending.pop()
        if type(value) in _LOSSLESS_TYPES:
            continue
        if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
            return True
        if isinstance(value, (str, int, float)) or id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, (list, tuple, set, frozenset)):
            pending += value
        elif isinstance(value, pydantic.BaseModel):
            pending += (item for _, item in value)
        elif dataclasses.is_dataclass(value):
            pending += (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return False


def _get_record_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass, attrs instance, namespace or ORM entity."""
    if dataclasses.is_dataclass(value):
        return _read_attributes(value, (field.name for field in dataclasses.fields(value)))
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return _read_attributes(value, (field.name for field in attributes if field.repr))
    if mapper := getattr(type(value), "__mapper__", None):
        # SQLAlchemy empties an entity's `__dict__` at each commit, and reloads it on access.
        columns = (field.key for field in mapper.column_attrs if not field.deferred)
        return {name: getattr(value, name) for name in columns}
    members = getattr(value, "__dict__", {})
    is_django_entity = type(members.get("_state")).__name__ == "ModelState"
    if is_django_entity or isinstance(value, SimpleNamespace):
        return {name: item for name, item in members.items() if not name.startswith("_")}
    return None


def _read_attributes(value: Any, names: Iterable[str]) -> dict[str, Any]:
    """A field with `init=False` may never have been assigned."""
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _unpack_pandas(value: Any) -> Any:
    """Return a DataFrame as records and a Series as a list or dict, keeping a labelled index."""
    if not (hasattr(type(value), "iloc") and hasattr(type(value), "reset_index")):
        return None
    index = value.index
    has_labels = any(name is not None for name in index.names) or index.dtype.kind != "i"
    if value.ndim == 1:
        if not has_labels and index.tolist() == list(range(len(index))):
            return value.tolist()
        return value.to_dict() if index.is_unique else list(value.items())
    frame = value.reset_index(allow_duplicates=True) if has_labels else value
    return frame.to_dict("records") if frame.columns.is_unique else frame.to_dict("split")


def _render_png(value: Any) -> bytes | None:
    """Return the PNG of a Matplotlib figure, or of a Pillow image or other notebook object."""
    if hasattr(type(value), "savefig"):
        value.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()
    png = value._repr_png_() if hasattr(type(value), "_repr_png_") else None
    return png if isinstance(png, bytes) else None
