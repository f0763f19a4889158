"""Entries for the decisions of hooks, guardrails and validators, and for what they spend."""

from collections.abc import Mapping

from delta_agents.governance.amount import Amount
from delta_agents.runtime.journal.entries.calls import CallEntry
from delta_agents.runtime.journal.entries.codec import Entry, define_record, stored_as


@define_record
class TaskPrepared(Entry):
    """The goal passed the worker's guardrails and the `before_task` hooks."""

    kind = "task_prepared"
    goal: str | None = stored_as("goal", default=None)
    """Set if the model gets this goal instead."""
    answer: str | None = stored_as("answer", default=None)
    """Set if a hook supplied the task's answer."""
    file_texts: Mapping[str, str] | None = stored_as("files", default=None, private=True)
    """By digest, the text that the model gets instead of an attachment's."""


@define_record
class CallPrepared(CallEntry):
    """The call passed the `before_call` hooks, and its `approval=` predicate was evaluated."""

    kind = "call_prepared"
    arguments: str | None = stored_as("arguments", default=None)
    """Set if a hook changed the call."""
    approval_reason: str | None = stored_as("approval", default=None)
    """Empty if the predicate requires no approval, and None if none was evaluated."""


@define_record
class ValidationFailed(Entry):
    """An output validator rejected the answer, and `text` is sent back to the model."""

    kind = "validation_failed"
    text: str = stored_as("text")


@define_record
class ModelHoldChanged(Entry):
    """The hold of the model request in progress was replaced."""

    kind = "model_hold_changed"
    model: str = stored_as("model")
    hold: Amount = stored_as("hold", codec=Amount)


@define_record
class HookModelCall(Entry):
    """A callback's `ask_model` request was admitted, and its worst-case cost is held."""

    kind = "hook_model_call"
    hold_name: str = stored_as("ref")
    model: str = stored_as("model")
    hold: Amount = stored_as("hold", codec=Amount)


@define_record
class HookModelSettled(Entry):
    """An `ask_model` request was charged. One that was made during submission has no `ref`."""

    kind = "hook_model_settled"
    hold_name: str | None = stored_as("ref", default=None)
    model: str = stored_as("model")
    cost: Amount = stored_as("cost", codec=Amount)
    is_unconfirmed: bool = stored_as("unconfirmed", default=False)
