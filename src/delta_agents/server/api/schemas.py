"""Request schemas. Responses are the engine's own records."""

import base64
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Query, Response
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic_core import to_json

from delta_agents import limits
from delta_agents.definitions.attachment import Attachment
from delta_agents.engine.submission import GoalOptions
from delta_agents.governance.cost import MAX_AMOUNT, Budget, Money
from delta_agents.records import Page
from delta_agents.server.tokens import Role, Token

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Names = Annotated[list[Name], Field(max_length=1000, fail_fast=True)]
Count = Annotated[int, Field(ge=0, le=MAX_AMOUNT, strict=True)]
DecimalText = Annotated[str, Field(pattern=r"^[0-9]{1,16}(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?$")]
Limit = Annotated[int, Query(ge=1, le=1000)]
After = Annotated[str | None, Query(description="The `next` of the page before.")]


class Body(BaseModel):
    # A misspelt `budget` must not pass as a goal without one.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class MoneyBody(Body):
    value: DecimalText | Annotated[float, Field(ge=0, le=MAX_AMOUNT, strict=True)]
    currency: Annotated[str, Field(pattern="^[A-Za-z]{3}$")]


class BudgetBody(Body):
    tokens: Count | None = None
    duration_ms: Count | None = None
    latency_ms: Count | None = None
    memory: Count | None = None
    money: MoneyBody | None = None


def as_budget(body: BudgetBody | None) -> Budget | None:
    if body is None:
        return None
    money = Money(body.money.value, body.money.currency) if body.money else None
    return Budget(body.tokens, body.duration_ms, body.latency_ms, body.memory, money)


def _from_base64(text: bytes) -> bytes:
    # A lenient decoder would decode a path or a URL into arbitrary bytes.
    return base64.b64decode(text.translate(None, b"\r\n"), validate=True)


class AttachmentBody(Body):
    name: Name = "attachment"
    data: Annotated[
        bytes, AfterValidator(_from_base64), WithJsonSchema({"type": "string", "format": "byte"})
    ]
    """The file's bytes in base64. There is no way to name a path or a URL."""
    encoding: Name | None = None
    """Of a text file, such as `cp1252`. By default it is detected."""
    trusted: bool = False
    """Whether its text may supply trusted arguments."""

    def to_attachment(self) -> Attachment:
        return Attachment(self.data, self.name, self.encoding, self.trusted)


class GoalBody(Body):
    goal: str = ""
    agent: Name | None = None
    key: Name | None = None
    """Omit it for the shared instance. Null is refused for an agent with memory or history."""
    budget: BudgetBody | None = None
    allow: Names | None = None
    workflow: Name | None = None
    input: Any = None
    attachments: Annotated[
        list[AttachmentBody], Field(max_length=limits.ATTACHMENTS_PER_GOAL, fail_fast=True)
    ] = []
    deps: Any = None
    account: Name | None = None
    if_busy: Literal["queue", "merge", "reject"] = "queue"
    untrusted: bool | list[str] = False
    """True, or the parts of the goal that came from outside."""
    start_at: AwareDatetime | None = None
    interactive: Annotated[bool, Field(strict=True)] | None = None
    """Whether a caller needs the answer soon. By default, true for a stream or with `wait_ms`."""
    provider_wait_ms: Count | None = None
    """How long it waits out an outage. By default, 60 s if `interactive` and 6 hours if not."""

    def to_goal_options(self, idempotency_key: str | None) -> GoalOptions:
        options = GoalOptions(
            agent=self.agent,
            budget=as_budget(self.budget),
            allow=self.allow,
            workflow=self.workflow,
            input=self.input,
            attachments=[attachment.to_attachment() for attachment in self.attachments],
            deps=self.deps,
            account=self.account,
            idempotency_key=idempotency_key,
            if_busy=self.if_busy,
            untrusted=self.untrusted,
            start_at=self.start_at,
            provider_wait_ms=self.provider_wait_ms,
        )
        if self.interactive is not None:
            options["interactive"] = self.interactive
        if "key" in self.model_fields_set:
            options["key"] = self.key
        return options


class ReasonBody(Body):
    reason: str | None = None


class ReleaseBody(Body):
    reason: str
    """The evidence that the provider did not bill it."""


class SignalBody(Body):
    name: Name
    payload: Any = None


class AnswerBody(Body):
    text: str
    question_id: Name | None = None
    """Answers only this question, so that a repeated request cannot answer a later one."""


class RetryBody(Body):
    budget: BudgetBody | None = None


class ApproveBody(Body):
    arguments: dict[str, Any] | None = None
    """Replaces the arguments that it names."""


class ResolveBody(Body):
    happened: Annotated[bool, Field(strict=True)]
    """False runs the call again."""
    result: Any = None


class MessageBody(Body):
    payload: Any
    to: Name
    sender: Name | None = None
    key: Name | None = None
    task_id: Name | None = None


class PruneBody(Body):
    older_than_ms: Count


class TokenBody(Body):
    name: Name
    role: Role
    key: Name | None = None
    max_budget: BudgetBody | None = None
    allow: Names | None = None
    account: Name | None = None
    deps: dict[str, Any] | None = None
    open_deps: Names = []


@dataclass(frozen=True, slots=True)
class NewToken:
    token: Token
    secret: str


@dataclass(frozen=True, slots=True)
class Listing[Item]:
    """Pass `next` as `after` to get the rest. It is null on the last page."""

    items: list[Item]
    next: str | None


def build_response(
    value: Any, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Serialize records directly, since FastAPI would validate each one again."""
    return Response(to_json(value, inf_nan_mode="null"), status, headers, "application/json")


def build_listing_response(items: list[Any]) -> Response:
    return build_response(
        {"items": list(items), "next": items.next if isinstance(items, Page) else None}
    )
