"""The arguments of `submit_batch`, and their validation."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from delta_agents import limits
from delta_agents.definitions.account import is_account_budget
from delta_agents.definitions.agent import AgentReference
from delta_agents.definitions.attachment import AttachmentSource
from delta_agents.errors import DeltaError, InvalidArgumentError
from delta_agents.governance.cost import Budget

DEFAULT_CONCURRENCY = 16


class BatchItem(TypedDict, total=False):
    """One goal of a batch. `label` is returned with its result, and the rest are as in `send`."""

    goal: str
    label: str | None
    key: str | None
    deps: Any
    attachments: Sequence[AttachmentSource] | None
    input: Any
    untrusted: bool | Sequence[str]


class BatchOptions(TypedDict, total=False):
    """The keyword arguments of `submit_batch`."""

    agent: AgentReference | None
    budget: Budget | None
    item_budget: Budget | None
    concurrency: int | None
    name: str | None
    if_overlapping: Literal["reject", "extend"]
    key: str | None
    account: str | None
    allow: Sequence[str] | None
    workflow: str | None
    by: str | None
    on_invalid: Callable[[Any, DeltaError], object] | None


def validate_ceiling(budget: Budget | None) -> Budget | None:
    if budget is not None and not is_account_budget(budget):
        raise InvalidArgumentError(
            "a batch's budget must be a Budget of tokens, money or both; put other axes in "
            "item_budget"
        )
    return budget


def validate_concurrency(concurrency: int | None) -> int | None:
    if concurrency is not None and not (
        type(concurrency) is int and 1 <= concurrency <= limits.BATCH_CONCURRENCY
    ):
        raise InvalidArgumentError(
            f"concurrency must be from 1 to {limits.BATCH_CONCURRENCY:,}, not {concurrency!r}"
        )
    return concurrency
