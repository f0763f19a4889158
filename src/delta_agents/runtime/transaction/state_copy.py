"""The copy of the conversation state that one call reads and changes."""

from typing import Any

from delta_agents.definitions.state import Fields, StateType


class StateCopy:
    def __init__(self, state_type: StateType, stored: Fields) -> None:
        self.state_type = state_type
        self.stored = stored
        """The fields as they were when the call started."""
        self.value: Any = None
        self.initial: Fields | None = None
        """`stored` with the defaults. None until the call uses the state."""
        self.changes: Fields = {}

    def load_value(self) -> None:
        self.value = self.state_type.decode_fields(self.stored)
        self.initial = self.state_type.encode_value(self.value)

    def collect_changes(self) -> Fields:
        """Return the fields that differ from their initial values."""
        if (initial := self.initial) is None:
            return {}
        fields = self.state_type.encode_value(self.value)
        return {name: value for name, value in fields.items() if value != initial.get(name)}
