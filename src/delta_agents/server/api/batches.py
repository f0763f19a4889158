"""Routes that submit, read and control batches."""

from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from delta_agents import limits
from delta_agents.engine.batches.options import BatchItem, BatchOptions
from delta_agents.records import BatchProgress, BatchResult
from delta_agents.server.access import batches
from delta_agents.server.api.schemas import (
    After,
    AttachmentBody,
    Body,
    BudgetBody,
    Count,
    Limit,
    Listing,
    Name,
    Names,
    as_budget,
    build_listing_response,
    build_response,
)
from delta_agents.server.web.routing import GOAL_BODY_BYTES, CurrentCaller, Routes

routes = Routes(tags=["batches"], response_model=BatchProgress)
_ITEMS_PER_REQUEST = 10_000
_BATCH = "/v1/batches/{batch_id}"


class BatchItemBody(Body):
    goal: str = ""
    label: Name | None = None
    key: Name | None = None
    deps: Any = None
    input: Any = None
    attachments: Annotated[
        list[AttachmentBody], Field(max_length=limits.ATTACHMENTS_PER_GOAL, fail_fast=True)
    ] = Field(default_factory=list)
    untrusted: bool | list[str] = False

    def to_item(self) -> BatchItem:
        item = BatchItem(
            goal=self.goal,
            label=self.label,
            deps=self.deps,
            input=self.input,
            attachments=[attachment.to_attachment() for attachment in self.attachments],
            untrusted=self.untrusted,
        )
        if "key" in self.model_fields_set:
            item["key"] = self.key
        return item


class BatchBody(Body):
    items: Annotated[
        list[str | BatchItemBody], Field(max_length=_ITEMS_PER_REQUEST, fail_fast=True)
    ]
    """To add more, send them in further requests with the same `name`."""
    agent: Name | None = None
    budget: BudgetBody | None = None
    item_budget: BudgetBody | None = None
    concurrency: Count | None = None
    name: Name | None = None
    key: Name | None = None
    account: Name | None = None
    allow: Names | None = None
    workflow: Name | None = None


class BatchRetryBody(Body):
    budget: BudgetBody | None = None
    item_budget: BudgetBody | None = None


@routes(
    "POST", "/v1/batches", "send", name="submit_batch", body_bytes=GOAL_BODY_BYTES, status_code=202
)
async def submit_batch(caller: CurrentCaller, body: BatchBody) -> Response:
    """Store many goals under one ceiling. Sending it again runs nothing twice."""
    items = [
        BatchItem(goal=item) if isinstance(item, str) else item.to_item() for item in body.items
    ]
    options = BatchOptions(
        agent=body.agent, budget=as_budget(body.budget), item_budget=as_budget(body.item_budget),
        concurrency=body.concurrency, name=body.name, key=body.key, account=body.account,
        allow=body.allow, workflow=body.workflow,
    )  # fmt: skip
    batch = await batches.submit_batch(caller, items, options)
    return build_response(await batch.get_progress(), 202)


@routes("GET", "/v1/batches", "read", name="list_batches", response_model=Listing[BatchProgress])
async def list_batches(
    caller: CurrentCaller, key: str | None = None, limit: Limit = 100, after: After = None
) -> Response:
    """Batches, newest first."""
    return build_listing_response(await batches.list_own_batches(caller, key, limit, after))


@routes("GET", _BATCH, "read", name="get_batch")
async def get_batch(caller: CurrentCaller, batch_id: str) -> Response:
    """A batch's status, item counts, spend and projected total."""
    return build_response(await (await batches.get_own_batch(caller, batch_id)).get_progress())


@routes(
    "GET", f"{_BATCH}/results", "read", name="list_batch_results",
    response_model=Listing[BatchResult],
)  # fmt: skip
async def list_batch_results(
    caller: CurrentCaller,
    batch_id: str,
    ordered: bool = True,
    status: Literal["queued", "running", "completed", "failed", "aborted"] | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """Results by index. With `ordered=false`, in the order of ending, and `next` is never null."""
    batch = await batches.get_own_batch(caller, batch_id)
    return build_listing_response(
        await batch.list_results(ordered=ordered, status=status, limit=limit, after=after)
    )


@routes("POST", f"{_BATCH}/pause", "decide", name="pause_batch")
async def pause_batch(caller: CurrentCaller, batch_id: str) -> Response:
    """Start no more items."""
    return build_response(await (await batches.get_own_batch(caller, batch_id)).pause())


@routes("POST", f"{_BATCH}/resume", "decide", name="resume_batch")
async def resume_batch(caller: CurrentCaller, batch_id: str) -> Response:
    """Start queued items again."""
    return build_response(await (await batches.get_own_batch(caller, batch_id)).resume())


@routes("POST", f"{_BATCH}/abort", "abort", name="abort_batch")
async def abort_batch(caller: CurrentCaller, batch_id: str) -> Response:
    """Abort the running and queued items."""
    return build_response(await (await batches.get_own_batch(caller, batch_id)).abort())


@routes("POST", f"{_BATCH}/retry", "send", name="retry_batch")
async def retry_batch(
    caller: CurrentCaller, batch_id: str, body: BatchRetryBody | None = None
) -> Response:
    """Continue each failed item from its last step, optionally under a new ceiling."""
    body = body or BatchRetryBody()
    budgets = as_budget(body.budget), as_budget(body.item_budget)
    return build_response(await batches.retry_failed(caller, batch_id, *budgets))
