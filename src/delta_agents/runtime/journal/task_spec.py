"""A goal and its execution parameters. It becomes the first entry of its task's journal."""

from typing import Any, NotRequired, Required, TypedDict

from delta_agents.governance.scope import Scope


class AttachmentRef(TypedDict):
    name: str
    media_type: str
    size: int
    digest: str
    trusted: NotRequired[bool]


class DeferredCall(TypedDict):
    action: str
    arguments: str
    prerequisites: list[list[str]]
    """The name and arguments of each successful call, in its turn, of a required action."""
    hold: dict[str, Any]
    turn_id: str


class TaskSpec(TypedDict, total=False):
    agent: Required[str]
    goal: Required[str]
    budget: Required[list[Any]]
    scope: Required[Scope]
    has_explicit_scope: bool
    """Whether `scope` comes from `allow=`, as opposed to the default at submission."""
    defaulted: list[str]
    untrusted: bool | list[list[int]]
    """True for the whole goal and input, or the start and end of each untrusted part."""
    deps: str
    deps_type: str
    attachments: list[AttachmentRef]
    workflow: str
    input: str
    account: str
    start_at: int
    """In epoch milliseconds."""
    conversation: str
    """The agent that the goal was sent to, if a handoff has routed it to `agent`."""
    deferred_call: DeferredCall
    """The only call that the task makes. It has no model."""
    batch_index: int
    retry_of: str
    parent_id: str
    ref: str
    trace: str
    stream: str
    interactive: bool
    provider_wait_ms: int
    guarded_for: str
    """The agent whose `on_goal` guardrails ran during submission."""
    refusal: list[str]
    """The code and reason with which those guardrails fail the task."""
    guardrail_requests: list[dict[str, Any]]
    """Their model requests, from `encode_submission_request`. It is not journaled."""
