"""The entry for the result of an agent's per-task setup functions."""

from collections.abc import Mapping, Sequence

from delta_agents.runtime.journal.entries.codec import Entry, define_record, stored_as


@define_record
class TaskConfigured(Entry):
    """Dynamic instructions and toolsets were evaluated. They are not evaluated again."""

    kind = "configured"
    instructions: str = stored_as("instructions", default="", private=True)
    retained_instructions: str | None = stored_as("retained", default=None, private=True)
    """Set if the system prompt keeps an earlier turn's text, and a notice has `instructions`."""
    excluded_actions: Sequence[str] = stored_as("excluded", default=())
    """The agent's own actions that a toolset's `when` or `filter` removed."""
    toolset_actions: Mapping[str, Sequence[str]] | None = stored_as("toolsets", default=None)
    """The chosen actions of each per-task toolset."""
