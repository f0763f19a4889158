"""Entries for model requests and context compaction."""

from collections.abc import Mapping, Sequence
from typing import Any

from delta_agents.governance.amount import Amount
from delta_agents.runtime.journal.compaction_state import Compaction, ViewLayout
from delta_agents.runtime.journal.entries.codec import (
    Entry,
    Record,
    define_record,
    stored_as,
    stored_inline,
)


@define_record
class PreviousTurn(Record):
    """The conversation turn that precedes this task in a request, or None if there is none."""

    ordinal: int | None = stored_as("previous_turn", private=True)


@define_record
class ModelCall(Entry):
    """A model request was admitted and its worst-case cost is held."""

    kind = "model_call"
    model: str = stored_as("model")
    purpose: str | None = stored_as("purpose", default=None)
    """Set if the request is not part of the conversation."""
    model_index: int = stored_as("fallback", default=0)
    shape: str | None = stored_as("shape", default=None)
    """A digest of the instructions and tools, if they changed."""
    prompt: str | None = stored_as("prompt", default=None, private=True)
    """The digest of its row in `prompts`, if it changed."""
    layout: ViewLayout | None = stored_as("layout", default=None, codec=ViewLayout, private=True)
    """Set if it changed since the last request."""
    previous_turn: PreviousTurn | None = stored_inline(PreviousTurn, default=None)
    """Set if it changed since the last request."""
    is_estimated: bool = stored_as("estimated", default=False)
    cut_lengths: Mapping[str | None, int] | None = stored_as("cuts", default=None)
    """The length of each truncated result, by reference."""
    input_bound: int = stored_as("bound")
    output_cap: int = stored_as("cap")
    held_money: Mapping[str, str] | None = stored_as("money", default=None)
    has_merged_goals: bool = stored_as("merged", default=False)
    roster: Mapping[str, str] | None = stored_as("roster", default=None)
    mail_texts: Mapping[str, str] | None = stored_as("pages", default=None, private=True)
    """The full text of each truncated message, by message id."""
    low_budget_axis: str | None = stored_as("landing", default=None)
    notice: str | None = stored_as("note", default=None)
    read_message_ids: Sequence[str] = stored_as("read", default=())

    @property
    def held(self) -> Amount:
        tokens = self.input_bound + self.output_cap
        return Amount.from_stored({"tokens": tokens, "money": self.held_money or {}})


@define_record
class ModelReply(Entry):
    """A model request returned a reply."""

    kind = "model_reply"
    cost: Amount = stored_as("cost", codec=Amount)
    usage: Sequence[int] | None = stored_as("usage", default=None)
    """Input and output tokens."""
    is_unconfirmed: bool = stored_as("unconfirmed", default=False)
    is_changed: bool = stored_as("changed", default=False)
    """A hook changed the request, so `usage` does not measure the conversation."""
    text: str = stored_as("text", default="")
    stop: str = stored_as("stop", default="end")
    invalid_reason: str | None = stored_as("invalid", default=None)
    calls: Sequence[Sequence[str]] = stored_as("calls", default=())
    """The id, name and arguments of each call."""
    has_wrapped_calls: bool = stored_as("wrapped", default=False)
    """Whether its `call_tool` calls are unwrapped to the calls that they name."""
    echo: Any = stored_as("echo", default=None, private=True)


@define_record
class ModelFailure(Record):
    """Why a model request returned no reply."""

    fault: str = stored_as("fault")
    message: str = stored_as("error")
    retry_after_seconds: float = stored_as("retry_after", default=0)
    quota_error_count: int = stored_as("quota_errors", default=0)
    is_outage: bool = stored_as("outage", default=False)
    """The endpoint was unavailable, so the failure does not count against `model_retries`."""


@define_record
class ModelFailed(Entry):
    """A model request failed, timed out or was interrupted."""

    kind = "model_error"
    failure: ModelFailure = stored_inline(ModelFailure)
    cost: Amount = stored_as("cost", codec=Amount)
    is_unconfirmed: bool = stored_as("unconfirmed")
    unread_message_ids: Sequence[str] = stored_as("unread", default=())
    """The mail that the refused request carried, which is unread again."""


@define_record
class AnswerRefused(Entry):
    """The model's answer was invalid, and `text` is sent back to it."""

    kind = "answer_refused"
    text: str = stored_as("text")


@define_record
class CompactionEntry(Entry):
    """A change to which messages requests omit."""

    compaction: Compaction = stored_as("compaction", codec=Compaction, private=True)


@define_record
class Compacted(CompactionEntry):
    """Old results or messages were removed from requests."""

    kind = "compacted"
    cause: str = stored_as("cause")
    result_count: int = stored_as("results")
    message_count: int = stored_as("messages")
    turn_count: int = stored_as("turns")
    removed_tokens: int = stored_as("tokens")
    summarize_from: Sequence[int] | None = stored_as("summarize_from", default=None, private=True)


@define_record
class CompactionUndone(CompactionEntry):
    """The whole conversation fits again."""

    kind = "compaction_undone"
    restored_tokens: int = stored_as("tokens")


@define_record
class Summarized(CompactionEntry):
    """The removed messages were summarized. `text` is empty if that was skipped or failed."""

    kind = "summarized"
    text: str = stored_as("text")
