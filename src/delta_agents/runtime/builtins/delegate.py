"""The `delegate` tool."""

from decimal import Decimal
from functools import cache
from typing import Annotated, Any, cast

import pydantic

from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.cost import MAX_AMOUNT, Budget, Money
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.builtins.signatures import (
    TEXT,
    TEXT_LIST,
    CompactSignature,
    Count,
    make_nullable,
)
from delta_agents.runtime.calls import delegation
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.transaction.step import StepContext


class _Price(pydantic.BaseModel, defer_build=True):
    value: Annotated[Decimal, pydantic.Field(ge=0, le=MAX_AMOUNT)]
    currency: str


class RequestedBudget(pydantic.BaseModel, extra="forbid", defer_build=True):
    tokens: Count | None = None
    duration_ms: Count | None = None
    latency_ms: Count | None = None
    memory: Count | None = None
    money: Annotated[Decimal, pydantic.Field(ge=0, le=MAX_AMOUNT)] | _Price | None = None


@cache
def _build_signature(with_money: bool, with_attachments: bool) -> CompactSignature:
    axes = {"tokens": make_nullable({"type": "integer"})}
    if with_money:
        axes["money"] = make_nullable({"type": "number"})
    shown = {
        "agent": TEXT,
        "goal": TEXT,
        "budget": make_nullable({"type": "object", "properties": axes}),
        "allow": make_nullable(TEXT_LIST),
    }
    if with_attachments:
        shown["attachments"] = make_nullable(TEXT_LIST)
    return CompactSignature(
        "delegate",
        shown,
        agent=(str, ...),
        goal=(str, ...),
        budget=(RequestedBudget | Count | None, None),
        allow=(list[str] | None, None),
        attachments=(list[str] | None, None),
    )


def _delegate_goal(step: StepContext, call: Call, arguments: Arguments) -> None:
    request = _build_delegation_request(step, call, arguments)
    delegation.accept_delegation(step, str(call.n), request)


def _build_delegation_request(
    step: StepContext, call: Call, arguments: Arguments
) -> delegation.DelegationRequest:
    requested = arguments["budget"]
    if not isinstance(requested, RequestedBudget):
        requested = RequestedBudget(tokens=requested)
    money = None
    if requested.money is not None:
        currency = getattr(requested.money, "currency", step.task.currency)
        if currency is None:
            raise InvalidArgumentError("this task has no money budget to share; leave money out.")
        money = Money(getattr(requested.money, "value", cast(Any, requested.money)), currency)
    budget = Budget(
        requested.tokens, requested.duration_ms, requested.latency_ms, requested.memory, money
    )
    return delegation.DelegationRequest(
        call.n, arguments["agent"], arguments["goal"], budget, arguments["allow"],
        arguments["attachments"] or (),
    )  # fmt: skip


DELEGATE = BuiltinTool(
    name="delegate",
    description="Give a teammate a self-contained goal and get its answer. "
    "budget and allow (action names) are optional limits.",
    signature=lambda task: _build_signature(task.may_have_money, task.may_have_attachments),
    handler=_delegate_goal,
    is_offered=lambda task: (
        task.is_below_max_depth and (task.has_peers or bool(task.agent.delegates_to))
    ),
    is_callable_when_hidden=True,
    is_parallel=True,
)
