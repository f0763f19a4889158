"""What the model requests of a replay cost, and adding that to the real store's spend reports."""

import asyncio
import logging
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from delta_agents.engine.base import EngineBase
from delta_agents.errors import StoreError
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import spend
from delta_agents.store.driver import Tx
from delta_agents.store.opening import create_driver
from delta_agents.store.tasks import task_rows

log = logging.getLogger("delta_agents")


class Charge(NamedTuple):
    agent: str
    model: str
    cost: Amount
    is_unconfirmed: bool


def iter_charges(tx: Tx, key: str, reused: Collection[tuple[str, int]]) -> Iterator[Charge]:
    """`reused` has the task id and position of each request that got a recorded reply."""
    for task in task_rows.list_by_key(tx, key, 0):
        model, is_reused = "", False
        for seq, (entry, _) in enumerate(reader.read_entries(tx, task), 1):
            match entry:
                case entries.ModelCall():
                    model, is_reused = entry.model, (task.id, seq) in reused
                case entries.ModelHoldChanged():
                    model = entry.model
                case entries.HookModelSettled():
                    yield Charge(task.agent, entry.model, entry.cost, entry.is_unconfirmed)
                case entries.ModelReply() | entries.ModelFailed() if not is_reused:
                    yield Charge(task.agent, model, entry.cost, entry.is_unconfirmed)


async def report_charges(app: EngineBase, charges: Sequence[Charge]) -> None:
    """Book `charges` under no key or account. An app whose store does not exist has no reports."""
    if not (charges := [each for each in charges if each.cost.tokens or each.cost.money]):
        return
    book, store = partial(_book_charges, charges), app._constructor_arguments["store"]
    try:
        if app.is_open and app._loop is asyncio.get_running_loop():
            await app._runtime.run_transaction("", book)
        elif await create_driver(store).store_exists():
            async with EngineBase((), store=store) as client:
                await client._runtime.run_transaction("", book)
    except StoreError as error:  # The caller has paid for the result, and must still get it.
        log.warning("the spend of a replay is missing from the spend reports: %s", error)


def _book_charges(charges: Sequence[Charge], unit_of_work: UnitOfWork) -> None:
    day = spend.format_day(unit_of_work.now)
    for agent, model, cost, is_unconfirmed in charges:
        group = spend.SpendGroup("", day, f"{agent} (replay)", model, "")
        spend.book_group(unit_of_work.tx, group, 1, cost, cost if is_unconfirmed else ZERO)
