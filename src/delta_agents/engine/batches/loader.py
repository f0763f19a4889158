"""Batch submission. Every item is validated before any is stored."""

import asyncio
import base64
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from delta_agents import limits
from delta_agents.definitions.attachment import LoadedAttachment
from delta_agents.engine import submission
from delta_agents.engine.addressing import (
    guard_without_storing,
    has_goal_guardrails,
    reject_missing_key,
)
from delta_agents.engine.batches import overlap
from delta_agents.engine.batches.options import (
    DEFAULT_CONCURRENCY,
    BatchItem,
    BatchOptions,
    validate_ceiling,
    validate_concurrency,
)
from delta_agents.engine.batches.spool import ItemSpool, format_withheld_fingerprint
from delta_agents.engine.runtime import Runtime
from delta_agents.engine.submission import GoalOptions
from delta_agents.errors import (
    ConflictError,
    InvalidArgumentError,
    LimitError,
    format_unknown_name,
)
from delta_agents.governance.accounts import AccountTerms
from delta_agents.governance.cost import UNSET, Budget
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.provenance.labels import locate_untrusted_parts
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_budget, validate_name
from delta_agents.store.billing import account_changes, accounts
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import batch_rows
from delta_agents.store.tasks.batch_rows import BatchRow, NewItem
from delta_agents.text import canonicalize_json, compute_digest, dump_json, load_json

SLICE_SIZE = 200


class BatchLoader:
    """Call `create`, `add_items` for each slice, `store_batch`, and always `close`."""

    def __init__(
        self, runtime: Runtime, profile: Profile, default: Budget | None, options: BatchOptions
    ) -> None:
        self._runtime, self._profile, self._options = runtime, profile, options
        self._ceiling = validate_ceiling(options.get("budget"))
        self._concurrency = validate_concurrency(options.get("concurrency"))
        self._name, self._key, self._account, self._by = (
            validate_name(options.get(name), name) for name in ("name", "key", "account", "by")
        )
        self._owner = profile.name, self._key, self._account, self._by
        requested = validate_budget(options.get("item_budget")) or UNSET
        self._item_budget = requested.over(profile.own_budget).over(default)
        self._shared = GoalOptions(allow=options.get("allow"), workflow=options.get("workflow"))
        self._if_overlapping = options.get("if_overlapping") or "reject"
        if self._if_overlapping not in ("reject", "extend"):
            raise InvalidArgumentError(
                f"if_overlapping is 'reject' or 'extend', not {self._if_overlapping!r}"
            )
        self.item_indexes: Sequence[int] | None = None
        """Set by `store_batch`, for `Batch.item_indexes`."""
        self._read_count = 0
        self._spool = ItemSpool()

    @classmethod
    async def create(cls, runtime: Runtime, default: Budget | None, options: BatchOptions) -> Self:
        """Validate `options`. `default` is the engine's default budget."""
        _check_names("argument", options, BatchOptions)
        profile = await submission.find_recipient(runtime, options.get("agent"))
        loader = cls(runtime, profile, default, options)
        try:
            await loader._check_currency_and_team()
        except BaseException:
            loader.close()
            raise
        return loader

    def close(self) -> None:
        self._spool.close()

    async def add_items(self, items: Iterable[Any]) -> None:
        for item in items:
            if self._read_count >= limits.BATCH_ITEMS:
                raise LimitError(f"a batch takes at most {limits.BATCH_ITEMS:,} items; split it")
            try:
                self._spool.add_item(await self._prepare_item(item))
            except (InvalidArgumentError, LimitError) as error:
                if not (on_invalid := self._options.get("on_invalid")):
                    raise type(error)(f"the item at index {self._read_count}: {error}") from None
                on_invalid(item, error)
            self._read_count += 1
        await asyncio.sleep(0)

    async def store_batch(self) -> str:
        """Store the batch, and those of its items that it does not have yet. Returns its id."""
        runtime = self._runtime
        if not self._spool.item_count:
            raise InvalidArgumentError("the batch has no valid item; check its source")
        name = self._name or await self._select_default_name()
        batch_id = self._compute_batch_id(name)
        batch = await runtime.run_transaction("", partial(self._open_batch, batch_id, name))
        is_guarded = has_goal_guardrails(runtime.directory, self._profile.name)
        size = min(batch.concurrency, SLICE_SIZE) if is_guarded else SLICE_SIZE
        for items in self._spool.iter_slices(size):
            new_items = await runtime.driver.run_query(partial(_filter_new, batch_id, items))
            if is_guarded:
                guarded = (self._guard_item(batch_id, item) for item in new_items)
                new_items = await asyncio.gather(*guarded)
            if new_items:
                append = partial(_append_items, batch_id, new_items, bool(self._name))
                await runtime.run_transaction("", append)
                runtime.sweeper.request_batch_sweep()
            await asyncio.sleep(0)
        await runtime.run_transaction("", partial(_finish_loading, batch_id))
        if self._if_overlapping == "extend":
            self.item_indexes = await overlap.read_item_indexes(runtime, self._spool, batch_id)
        return batch_id

    def _compute_batch_id(self, name: str) -> str:
        return f"batch_{compute_digest(*self._owner, name)}"

    async def _select_default_name(self) -> str:
        """A digest of the items, unless a new batch of that name would repeat an item."""
        name = self._spool.get_digest()[:20]
        find_batch = partial(batch_rows.find_batch, batch_id=self._compute_batch_id(name))
        found = await overlap.find_overlap(self._runtime, self._spool)
        # This read comes second, so that it sees a concurrent submission of the same items.
        existing = await self._runtime.driver.run_query(find_batch)
        if found is None or existing:
            return name
        if self._if_overlapping == "extend" and found.is_edit:
            return found.batch.name
        raise found.build_error()

    async def _check_currency_and_team(self) -> None:
        options = self._shared | GoalOptions(account=self._account or None)
        sample = options | GoalOptions(workflow=None)
        spec = submission.build_task_spec(self._runtime, self._profile, "-", sample, UNSET)
        if workflow := options["workflow"]:
            spec["workflow"] = submission.check_workflow(self._profile, workflow)
        currencies = {
            await submission.check_funds(self._runtime, spec, budget)
            for budget in (self._item_budget, self._ceiling or UNSET)
        } - {None}
        if len(currencies) > 1:
            raise InvalidArgumentError(
                "budget and item_budget have different currencies, which never convert; use one"
            )
        submission.check_team(self._runtime, spec, next(iter(currencies), None))

    async def _prepare_item(self, item: Any) -> NewItem:
        runtime, profile = self._runtime, self._profile
        item = {"goal": item} if isinstance(item, str) else item
        if not isinstance(item, Mapping):
            raise InvalidArgumentError(
                f"an item is a goal or a dict such as {{'goal': ...}}, not {type(item).__name__}"
            )
        _check_names("field", item, BatchItem)
        key = validate_name(item.get("key"), "key") or self._key
        if "key" in item and not key:
            reject_missing_key(runtime.directory, profile)
        if self._key and key != self._key:
            raise InvalidArgumentError("its key differs from the batch's key; omit one of them")
        label = validate_name(item.get("label"), "label")
        options = self._shared | GoalOptions(deps=item.get("deps"), input=item.get("input"))
        goal = item.get("goal", "")
        spec = submission.build_task_spec(runtime, profile, goal, options, self._item_budget)
        files = await submission.load_attachments(runtime, profile, item.get("attachments"), spec)
        untrusted = item.get("untrusted") or False
        locate_untrusted_parts(spec["goal"], untrusted)  # Raises if it is invalid.
        # Budgets and scope are excluded: changing them must not rerun an item.
        fingerprint = compute_digest(
            *self._owner, key, label, spec["goal"], spec.get("workflow"), spec.get("attachments"),
            *(canonicalize_json(str(spec.get(name, "null"))) for name in ("deps", "input")),
        )  # fmt: skip
        stored = {**spec, "untrusted": untrusted} if untrusted else spec
        return NewItem(
            key, fingerprint, dump_json(label) if label else None, dump_json(stored),
            _encode_files(files),
        )  # fmt: skip

    async def _guard_item(self, batch_id: str, item: NewItem) -> NewItem:
        """Run the agent's `on_goal` guardrails, which may rewrite the goal and its files."""
        spec: TaskSpec = load_json(item.task_spec) | {"account": batch_id}
        data_by_digest = load_json(item.files or "{}")
        files = {
            element["digest"]: LoadedAttachment(
                element["name"],
                element["media_type"],
                base64.b64decode(data_by_digest[element["digest"]]),
            )
            for element in spec.get("attachments", ())
        }
        await guard_without_storing(self._runtime, item.key or batch_id, spec, files)
        if "refusal" in spec:
            item = item._replace(fingerprint=format_withheld_fingerprint(item))
        return item._replace(task_spec=dump_json(spec), files=_encode_files(files))

    def _open_batch(self, batch_id: str, name: str, unit_of_work: UnitOfWork) -> BatchRow:
        tx, now, by = unit_of_work.tx, unit_of_work.now, self._by or None
        if batch := batch_rows.lock_batch(tx, batch_id):
            if self._ceiling and self._ceiling != accounts.get_account(tx, batch_id).terms.budget:
                account_changes.set_limit(tx, now, batch_id, self._ceiling, by)
            batch.concurrency = self._concurrency or batch.concurrency
            batch_rows.save_batch(tx, batch)
            return batch
        terms = AccountTerms(None, self._ceiling or UNSET, self._account or None)
        account_changes.create_account(tx, now, batch_id, terms, by)
        batch = BatchRow(
            0, batch_id, name, self._key, self._account, self._profile.name, by, now,
            self._concurrency or DEFAULT_CONCURRENCY,
        )  # fmt: skip
        batch_rows.insert_batch(tx, batch)
        return batch


def check_iterable(items: object) -> None:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable | AsyncIterable):
        raise InvalidArgumentError(
            f"items must be an iterable of goals, such as a list, not {type(items).__name__}"
        )


def _check_names(noun: str, values: Mapping[str, Any], schema: type) -> None:
    if unknown := values.keys() - schema.__annotations__.keys():
        raise InvalidArgumentError(format_unknown_name(noun, unknown.pop(), schema.__annotations__))


def _encode_files(files: dict[str, LoadedAttachment]) -> str | None:
    encoded = {digest: base64.b64encode(file.data).decode() for digest, file in files.items()}
    return dump_json(encoded) if encoded else None


def _filter_new(batch_id: str, items: list[NewItem], tx: Tx) -> list[NewItem]:
    stored = batch_rows.find_indexes(tx, batch_id, [item.fingerprint for item in items])
    return [item for item in items if item.fingerprint not in stored]


def _append_items(
    batch_id: str, items: list[NewItem], is_named: bool, unit_of_work: UnitOfWork
) -> None:
    tx = unit_of_work.tx
    batch = batch_rows.require_batch(batch_rows.lock_batch(tx, batch_id), batch_id)
    if batch.state == "aborted":
        raise ConflictError(f"batch {batch_id} was aborted; submit the items with another name")
    items = _filter_new(batch_id, items, tx)
    if not is_named:
        overlap.reject_stored_items(tx, items)
    rows = []
    for item in items:
        spec = load_json(item.task_spec) | {"account": batch_id}
        # Guardrails may have rewritten the goal.
        submission.mark_untrusted_parts(spec, GoalOptions(untrusted=spec.pop("untrusted", False)))
        rows.append(item._replace(task_spec=dump_json(spec)))
    batch_rows.append_items(tx, batch, rows)
    batch_rows.save_batch(tx, batch)


def _finish_loading(batch_id: str, unit_of_work: UnitOfWork) -> None:
    if batch := batch_rows.lock_batch(unit_of_work.tx, batch_id):
        batch.is_loading = 0
        batch_rows.save_batch(unit_of_work.tx, batch)
