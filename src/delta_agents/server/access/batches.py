"""What a token may do with batches, shared by the API and the console."""

from contextlib import suppress

from delta_agents.engine.batches.handle import Batch
from delta_agents.engine.batches.options import BatchItem, BatchOptions
from delta_agents.engine.ids import build_not_found_error
from delta_agents.engine.submission import GoalOptions
from delta_agents.errors import InvalidArgumentError, NotFoundError
from delta_agents.governance.cost import Budget
from delta_agents.records import BatchProgress, Page
from delta_agents.server import storage
from delta_agents.server.access import policy
from delta_agents.server.access.caller import Caller
from delta_agents.server.problems import build_forbidden_error


async def submit_batch(caller: Caller, items: list[BatchItem], options: BatchOptions) -> Batch:
    """Each item is restricted as a goal of the token would be."""
    shared = await caller.restrict_goal(
        GoalOptions(
            agent=options.get("agent"),
            key=options.get("key"),
            budget=options.get("item_budget"),
            allow=options.get("allow"),
            account=options.get("account"),
        )
    )
    for key in dict.fromkeys(item.get("key") for item in items):
        await caller.require_own_key(key)
        caller.resolve_listing_key(key)
    if not caller.has_permission("manage"):
        items = [
            item | BatchItem(deps=policy.restrict_deps(item.get("deps"), caller.token))
            for item in items
        ]
    restricted = BatchOptions(
        key=shared.get("key"),
        item_budget=shared["budget"],
        allow=shared["allow"],
        account=shared["account"],
        by=caller.token.name,
    )
    return await caller.delta.submit_batch(items, **options | restricted)


async def get_own_batch(caller: Caller, batch_id: str) -> Batch:
    """The batch of another key or account is reported as not found."""
    with suppress(NotFoundError, InvalidArgumentError):
        batch = await caller.delta.get_batch(batch_id)
        if batch.id == batch_id and await _is_visible(caller, await batch.get_progress()):
            return batch
    raise build_not_found_error("batch", batch_id)


async def list_own_batches(
    caller: Caller, key: str | None, limit: int, after: str | None
) -> Page[BatchProgress]:
    page = await caller.delta.batches(key=caller.resolve_listing_key(key), limit=limit, after=after)
    page[:] = [progress for progress in page if await _is_visible(caller, progress)]
    return page


async def retry_failed(
    caller: Caller, batch_id: str, budget: Budget | None, item_budget: Budget | None
) -> BatchProgress:
    """Retries have the authority of the batch's submitter, so no other sender may start them."""
    batch = await get_own_batch(caller, batch_id)
    if not caller.has_permission("manage"):
        progress = await batch.get_progress()
        if progress.created_by != caller.token.name:
            raise build_forbidden_error("only an admin or its submitter may retry a batch")
        if item_budget:
            goal = GoalOptions(agent=progress.agent, budget=item_budget)
            item_budget = (await caller.restrict_goal(goal))["budget"]
    return await batch.retry_failed(budget=budget, item_budget=item_budget)


async def _is_visible(caller: Caller, progress: BatchProgress) -> bool:
    if account := caller.bound_account:
        return await storage.is_account_within(caller.delta, progress.id, account)
    return caller.token.key in (None, progress.key)
