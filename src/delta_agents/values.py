"""Value classes for the objects that every step creates."""

from dataclasses import dataclass, field
from typing import dataclass_transform


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def define_value[T](cls: type[T]) -> type[T]:
    """Make `cls` a slotted dataclass whose immutability only the type checker enforces.

    A frozen dataclass or a `NamedTuple` takes over twice as long to construct, and the interpreter
    cannot specialize reads of a `NamedTuple`'s fields.
    """
    return dataclass(slots=True, unsafe_hash=True)(cls)
