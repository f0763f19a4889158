"""Results of calls and tasks, which several kinds of entries contain."""

from collections.abc import Sequence
from typing import Literal

from delta_agents.models.messages import Media
from delta_agents.runtime.journal.entries.codec import (
    ListCodec,
    Record,
    define_record,
    not_stored,
    stored_as,
    stored_inline,
)


@define_record
class ResultAttachment(Record):
    """A reference to an image or PDF whose bytes are in the `attachments` table."""

    name: str = stored_as("name")
    media_type: str = stored_as("media_type")
    size: int = stored_as("size")
    digest: str = stored_as("digest")
    media: Media | None = not_stored(default=None)


@define_record
class CallResult(Record):
    """The return value or exception of an action, built-in tool or workflow."""

    text: str = stored_as("result")
    is_error: bool = stored_as("error", default=False)
    is_json: bool = stored_as("json", default=False)
    placeholder: Literal["none", "unstorable"] | None = stored_as("form", default=None)
    """Set if `text` describes a value that is missing or cannot be stored."""
    attachments: Sequence[ResultAttachment] = stored_as(
        "attachments", default=(), codec=ListCodec(ResultAttachment)
    )
    answer: str | None = stored_as("answer", default=None)
    """The task's answer, from `final_answer`."""
    untrusted_names: frozenset[str] = not_stored(default=frozenset())
    """The fields that the classes in the returned value mark as `Untrusted`."""
    attachment_texts: Sequence[str] = not_stored(default=())
    """The untrusted text files that `text` includes."""

    @property
    def form(self) -> Literal["text", "json", "none", "unstorable"]:
        return "json" if self.is_json else self.placeholder or "text"


@define_record
class ResultTrust(Record):
    """The parts of a result that come from the user's own code. By default, all of it."""

    only_paths: Sequence[str] = stored_as("only", default=())
    except_names: Sequence[str] = stored_as("except", default=())
    relayed_texts: Sequence[str] = stored_as("relayed", default=())
    is_from_caller: bool = stored_as("caller", default=False)
    """It is an answer or a signal, which is trusted even where it repeats the call's arguments."""


FROM_CALLER = ResultTrust(is_from_caller=True)


@define_record
class Resolver(Record):
    """The operator who resolved an unknown outcome."""

    name: str | None = stored_as("by")


@define_record
class Resolution(Record):
    """Whether a call with an unknown outcome happened, and its result if it did."""

    happened: bool = stored_as("happened")
    resolver: Resolver | None = stored_inline(Resolver, default=None)
    """None if the call itself reported late."""
    result: CallResult | None = stored_inline(CallResult, default=None)

    @property
    def is_success(self) -> bool:
        """False too for a call that ended late with an error that rules out its side effect."""
        return self.happened and not (self.result and self.result.is_error)


@define_record
class TaskOutcome(Record):
    """The `output` of a completed task, or the `code` and `reason` of any other ended task."""

    output: str | None = stored_as("output", default=None)
    workflow: str | None = stored_as("workflow", default=None)
    is_json: bool = stored_as("json", default=False)
    code: str | None = stored_as("code", default=None)
    reason: str | None = stored_as("reason", default=None)
    partial_output: str | None = stored_as("partial_output", default=None)
    effects: Sequence[Sequence[str]] = stored_as("effects", default=())
    """The name, arguments and outcome of each action that started."""
