"""The stored JSON keys of a class's fields, so that renaming a field cannot change a store."""

from collections.abc import Iterable, Mapping
from typing import Any


class StoredKeys:
    """A table from field names to JSON keys.

    Args:
        field_names: Every stored field of the class.
        keys_by_field: The JSON key of each field. A released key must never change.

    Raises:
        TypeError: `keys_by_field` does not list exactly `field_names`.
    """

    def __init__(self, field_names: Iterable[str], keys_by_field: Mapping[str, str]) -> None:
        if mismatched := keys_by_field.keys() ^ set(field_names):
            raise TypeError(
                f"fields and StoredKeys differ in {sorted(mismatched)}; update the table"
            )
        self.keys_by_field = keys_by_field
        self._fields_by_key = {key: name for name, key in keys_by_field.items()}

    def encode_fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with each field name replaced by its JSON key."""
        return {self.keys_by_field[name]: value for name, value in values.items()}

    def decode_fields(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Return `data` with each JSON key replaced by its field name."""
        return {self._fields_by_key[key]: value for key, value in data.items()}
