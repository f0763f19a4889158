"""Converts the search arguments of `tasks()` to queries, and runs them."""

from datetime import UTC, date, datetime, time, timedelta
from functools import partial

from delta_agents import limits
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import InvalidArgumentError, LimitError
from delta_agents.records import Page, TaskSummary
from delta_agents.runtime.queries import paging, views
from delta_agents.runtime.validation import validate_name
from delta_agents.store.driver import Row, Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import task_rows, text_rows
from delta_agents.store.tasks.search import TaskSearch, split_words
from delta_agents.text import replace_surrogates

SCANNED_TASKS = 500
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def parse_search(
    text: str | None, since: date | None, until: date | None, code: str | None, account: str | None
) -> TaskSearch:
    if not isinstance(text, str | None):
        raise InvalidArgumentError(f"text must be a string, not {type(text).__name__}")
    if text and len(text) > limits.SEARCH_LENGTH:
        raise LimitError(f"text is over {limits.SEARCH_LENGTH} characters; search for less")
    return TaskSearch(
        split_words(replace_surrogates(text or "")),
        None if since is None else _to_milliseconds(since, "since", time.min),
        None if until is None else _to_milliseconds(until, "until", time.max) + 1,
        validate_name(code, "code"),
        validate_name(account, "account"),
    )


async def find_tasks(
    runtime: Runtime,
    filters: dict[str, str],
    roots_only: bool,
    criteria: TaskSearch,
    before: int,
    limit: int,
) -> Page[TaskSummary]:
    """Return the newest matching tasks whose `n` is below `before`.

    An index returns all matches of a word, however few the page needs. So the newest tasks are
    scanned first, which fills the page for a common word and covers all of a small key.
    """
    row_conditions = criteria.build_row_conditions()
    conditions = row_conditions + criteria.build_text_conditions()
    is_slow = bool(conditions) and "key" not in filters
    window_size = SCANNED_TASKS + limit

    def read_page(oldest_n: int, uses_index: bool, session: TaskSession) -> Page[TaskSummary]:
        tx = session.tx
        bounds = [("n >= ?", oldest_n)] if oldest_n else []
        if uses_index:
            bounds += criteria.build_index_conditions(tx.is_postgres)
        rows = task_rows.list_newest(
            tx, filters, roots_only, before, limit + 1, bounds + conditions
        )
        return paging.build_page(
            rows, limit, lambda task: views.build_summary(session, task), lambda task: task.n
        )

    def list_window(tx: Tx) -> list[Row]:
        select = f"SELECT n, {text_rows.IS_STALE} FROM tasks"
        return task_rows.select_newest(
            tx, select, filters, roots_only, before, window_size, row_conditions
        )

    if not (criteria.words or criteria.account):
        return await runtime.run_query(partial(read_page, 0, False), slow=is_slow)
    window = await runtime.driver.run_query(list_window, slow=is_slow)
    if not window:
        return Page()
    await runtime.text_indexer.index_tasks(sorted(n for n, is_stale in window if is_stale))
    page = await runtime.run_query(partial(read_page, window[-1][0], False), slow=is_slow)
    if page.next or len(window) < window_size:
        return page
    await runtime.text_indexer.index_journal()
    return await runtime.run_query(partial(read_page, 0, True), slow=True)


def _to_milliseconds(value: date, name: str, time_of_day: time) -> int:
    if not isinstance(value, date):
        raise InvalidArgumentError(f"{name} must be a datetime.date or datetime, not {value!r}")
    moment = value if isinstance(value, datetime) else datetime.combine(value, time_of_day, UTC)
    if moment.utcoffset() is None:
        raise InvalidArgumentError(f"{name} has no time zone; pass tzinfo=, or a date")
    return (moment - _EPOCH) // _MILLISECOND
