"""`deps`: stored as JSON with the name of its pydantic class, so that any worker can rebuild it."""

from collections.abc import Iterator
from typing import Any

import pydantic
from pydantic_core import from_json

from delta_agents.definitions.schemas.validation import JsonValidator
from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.validation import encode_payload
from delta_agents.text import load_exact_json

_MASK = '"**********"'
"""The string that pydantic serializes a secret as."""
_classes: dict[str, Any] = {}
_validators: dict[int, tuple[Any, JsonValidator]] = {}


def encode_deps(deps: Any, max_bytes: int) -> tuple[str, str]:
    """The JSON, and the name of its class if it is a pydantic model."""
    text = encode_payload(deps, "deps", max_bytes)
    name = _get_class_name(type(deps)) if isinstance(deps, pydantic.BaseModel) else ""
    if name:
        _classes[name] = type(deps)
    try:
        if name:
            survives = decode_deps(text, name, None).model_dump() == deps.model_dump()
        else:
            survives = _MASK not in text or load_exact_json(text) == deps
    except pydantic.ValidationError:
        survives = False
    if not survives:
        raise InvalidArgumentError(
            f"deps of type {type(deps).__name__} does not come back the same from JSON, as with a "
            "SecretStr. deps is stored, so pass secrets and live objects in Delta(resources=)"
        )
    return text, name


def matches_annotation(text: str, annotated: Any) -> bool:
    try:
        decode_deps(text, "", annotated)
    except pydantic.ValidationError:
        return False
    return True


def decode_deps(text: str, class_name: str, annotated: Any) -> Any:
    """Never imports a module, so that stored data cannot cause code to be loaded."""
    if annotated is not None and annotated is not Any:
        return _get_validator(annotated).validate_json(text)
    if class_name and class_name not in _classes:
        for other_class in _iter_model_classes(pydantic.BaseModel):
            _classes.setdefault(_get_class_name(other_class), other_class)
    # A script is `__main__` when it is run, and has its own name when a worker imports it.
    short = class_name.partition(":")[2]
    known = _classes.get(class_name) or next(
        (
            other_class
            for name, other_class in _classes.items()
            if name.endswith(f":{short}") and "__main__:" in name + class_name
        ),
        None,
    )
    return known.model_validate_json(text, by_name=True) if known else from_json(text)


def _get_validator(annotation: Any) -> JsonValidator:
    """Cached by identity, because an annotation may be unhashable."""
    if id(annotation) not in _validators:
        _validators[id(annotation)] = annotation, JsonValidator(pydantic.TypeAdapter(annotation))
    return _validators[id(annotation)][1]


def _get_class_name(model: type) -> str:
    return f"{model.__module__}:{model.__qualname__}"


def _iter_model_classes(base: type[pydantic.BaseModel]) -> Iterator[type[pydantic.BaseModel]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iter_model_classes(subclass)
