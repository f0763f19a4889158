"""Saving the text by which tasks are found. It follows the journal, so no step writes for it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.transaction.transactions import Transactions
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.driver import Driver, Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import text_rows
from delta_agents.store.tasks.search import split_words
from delta_agents.store.tasks.task import Task
from delta_agents.store.tasks.text_rows import TextRow
from delta_agents.text import load_exact_json
lazy from delta_agents.governance.provenance import flatten_json

BATCH_ENTRIES = 1000
_BATCH_TASKS = 250
_BATCH_CHARACTERS = 200_000
_POLL_SECONDS = 1.0
_BUSY_PAUSE_SECONDS = 0.25
_IDLE_PAUSE_SECONDS = 0.02
_MAX_BUSY_BACKLOG = 100_000
"""In journal entries. It bounds the work that a search finds left on a store that is never idle."""


class TextIndexer:
    def __init__(self, driver: Driver, transactions: Transactions) -> None:
        self._driver, self._transactions = driver, transactions

    async def index_tasks(self, task_numbers: Sequence[int]) -> None:
        """Update the words of these tasks, which are in ascending order."""
        while task_numbers:
            collect = partial(_collect_rows, task_numbers[:_BATCH_TASKS])
            rows, last_n = await self._transactions.run_query(collect, slow=True)
            if rows:
                await self._transactions.run_transaction("", partial(_save_rows, rows))
            task_numbers = [n for n in task_numbers if n > last_n]

    async def index_journal(self) -> None:
        """Update the words of every task that has changed before this call."""
        horizon = await self._driver.get_journal_horizon()
        while await self._index_next_entries(horizon):
            await asyncio.sleep(0)

    async def run_forever(self) -> None:
        """Index whole batches while the store is idle, or slowly once the backlog is large."""
        previous_id, pause_seconds = 0, _POLL_SECONDS
        while True:
            await asyncio.sleep(pause_seconds)
            pause_seconds = _POLL_SECONDS
            with suppress(Exception):  # A search repeats the work, and raises the error.
                last_id, backlog = await self._driver.run_query(_read_backlog)
                is_idle, previous_id = last_id == previous_id, last_id
                if backlog >= (BATCH_ENTRIES if is_idle else _MAX_BUSY_BACKLOG):
                    await self._index_next_entries(await self._driver.get_journal_horizon())
                    pause_seconds = _IDLE_PAUSE_SECONDS if is_idle else _BUSY_PAUSE_SECONDS

    async def _index_next_entries(self, horizon: int) -> bool:
        """Index one batch. Returns False if every entry up to `horizon` was already indexed."""

        def list_changes(tx: Tx) -> tuple[list[int], int] | None:
            if (position := text_rows.read_position(tx)) >= horizon:
                return None
            return text_rows.list_changed_tasks(tx, position, horizon, BATCH_ENTRIES)

        if (changes := await self._driver.run_query(list_changes)) is None:
            return False
        task_numbers, position = changes
        await self.index_tasks(task_numbers)
        await self._transactions.run_transaction(
            "", lambda unit_of_work: text_rows.save_position(unit_of_work.tx, position)
        )
        return True


def _read_backlog(tx: Tx) -> tuple[int, int]:
    last_id = text_rows.read_last_entry_id(tx)
    return last_id, last_id - text_rows.read_position(tx)


def _save_rows(rows: list[TextRow], unit_of_work: UnitOfWork) -> None:
    text_rows.save_rows(unit_of_work.tx, rows)


def _collect_rows(task_numbers: Sequence[int], session: TaskSession) -> tuple[list[TextRow], int]:
    """Return the rows of the stale tasks that fit in one batch, and the last `n` covered."""
    rows, character_count = [], 0
    for task in text_rows.list_stale_tasks(session.tx, task_numbers):
        words = " ".join(split_words(_read_text(session, task)))
        rows.append(TextRow(task.n, task.version, task.account or "", words))
        if (character_count := character_count + len(words)) > _BATCH_CHARACTERS:
            return rows, task.n
    return rows, task_numbers[-1]


def _read_text(session: TaskSession, task: Task) -> str:
    """Return its goal, input, call arguments and answer."""
    projection = load_projection(session, task)
    task.projection = None  # A batch keeps only one journal in memory.
    spec = projection.task_spec
    texts = [spec["goal"], spec.get("input", ""), *(call.arguments for call in projection.calls)]
    if task.status.ended:
        outcome = projection.end_entry.outcome
        texts.append(outcome.output or outcome.partial_output or "")
    return " ".join(map(_unescape_json, texts))


def _unescape_json(text: str) -> str:
    if "\\" in text:
        with suppress(ValueError):
            return flatten_json(load_exact_json(text))
    return text
