"""Spend totals. A task accumulates spend while running and records it when it stops."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

from delta_agents.governance.amount import NO_MONEY, ZERO, Amount, as_money
from delta_agents.governance.cost import Money
from delta_agents.records import Spend, to_datetime
from delta_agents.store.driver import Row, Tx, format_placeholders
from delta_agents.store.tasks import batch_rows, task_rows
from delta_agents.store.tasks.task import Task

Dimension = Literal["agent", "model", "key", "account", "day", "month"]
LAST_DAY = "9999-12-31"
_DAY_MS = 86_400_000
_MONTH_LENGTH = len("YYYY-MM")
_GROUP = ("day", "agent", "model", "account", "currency")
_KEYED = ("key", *_GROUP)
_COUNT_COLUMNS = ("tokens", "calls", "unconfirmed_tokens")
_MONEY_COLUMNS = ("money", "unconfirmed_money")
_VALUE_COLUMNS = (*_COUNT_COLUMNS, *_MONEY_COLUMNS)


class SpendFilter(NamedTuple):
    """The rows that a report covers. `since` and `until` are ISO dates, both included."""

    since: str
    until: str
    key: str | None
    account: str | None


class SpendGroup(NamedTuple):
    """Identifies the rows, one per currency, that a charge is added to."""

    key: str
    day: str
    agent: str
    model: str
    account: str


def format_day(epoch_ms: int) -> str:
    return _format_day_number(max(epoch_ms, 0) // _DAY_MS)


@lru_cache(maxsize=2)
def _format_day_number(day_number: int) -> str:
    return to_datetime(day_number * _DAY_MS).date().isoformat()


def _build_upsert(table: str, group: tuple[str, ...]) -> str:
    columns = (*group, *_VALUE_COLUMNS)
    updates = [f"{name} = {table}.{name} + excluded.{name}" for name in _COUNT_COLUMNS]
    updates += [
        f"{name} = CASE excluded.{name} WHEN '0' THEN {table}.{name}"
        f" ELSE add_money({table}.{name}, excluded.{name}) END"
        for name in _MONEY_COLUMNS
    ]
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({format_placeholders(columns)})"
        f" ON CONFLICT ({', '.join(group)}) DO UPDATE SET {', '.join(updates)}"
    )


_ADD, _ADD_BY_KEY = _build_upsert("spend", _GROUP), _build_upsert("spend_by_key", _KEYED)


def record_spend(
    tx: Tx, task: Task, now: int, model: str, calls: int, cost: Amount, unconfirmed: Amount = ZERO
) -> None:
    """Record a task's own spend. An action's is stored under the model ''.

    `unconfirmed` is the change in the part of the total that no reported usage confirms. Like
    `cost`, it is negative in a correction.
    """
    if calls or cost.tokens or cost.money or unconfirmed is not ZERO:
        if now // _DAY_MS != task.unbooked_day:
            book_spend(tx, task)
            task.unbooked_day = now // _DAY_MS
        call_count, total, unconfirmed_total = task.unbooked.get(model, (0, ZERO, ZERO))
        task.unbooked[model] = (
            call_count + calls,
            total.plus(cost),
            unconfirmed_total.plus(unconfirmed),
        )


def book_spend(tx: Tx, task: Task) -> None:
    _add_rows(tx, _read_unbooked_rows(task))
    task.unbooked = {}


def book_group(tx: Tx, group: SpendGroup, calls: int, cost: Amount, unconfirmed: Amount) -> None:
    """Record spend that belongs to no task. The amounts are as in `record_spend`."""
    _add_rows(tx, _build_rows(group, calls, cost, unconfirmed))


def withdraw_call(tx: Tx, group: SpendGroup, cost: Amount, unconfirmed: Amount) -> None:
    """Reverse `book_group` for one call, unless its rows were erased or folded since."""
    where = " AND ".join(f"{column} = ?" for column in SpendGroup._fields)
    if tx.fetch_one(f"SELECT 1 FROM spend_by_key WHERE {where} LIMIT 1", group):
        book_group(tx, group, -1, ZERO.minus(cost), ZERO.minus(unconfirmed))
        is_empty = "calls = 0 AND tokens = 0 AND CAST(money AS NUMERIC) = 0"
        tx.execute(f"DELETE FROM spend_by_key WHERE {where} AND {is_empty}", group)


def _add_rows(tx: Tx, rows: Iterator[Row]) -> None:
    for row in rows:
        tx.execute(_ADD_BY_KEY, row)
        tx.execute_shared(_ADD, row[1:])


def _read_unbooked_rows(task: Task) -> Iterator[Row]:
    for model, totals in task.unbooked.items():
        day = format_day(task.unbooked_day * _DAY_MS)
        group = SpendGroup(task.key, day, task.agent, model, task.account or "")
        yield from _build_rows(group, *totals)


def _build_rows(group: SpendGroup, calls: int, cost: Amount, unconfirmed: Amount) -> Iterator[Row]:
    counts = (cost.tokens, calls, unconfirmed.tokens)
    for currency in {**cost.money, **unconfirmed.money} or ("",):
        values = (item.money.get(currency, NO_MONEY) for item in (cost, unconfirmed))
        yield (*group, currency, *counts, *(f"{value:f}" for value in values))
        counts = (0, 0, 0)


def read_report(
    tx: Tx, by: Dimension, selection: SpendFilter, first_name: str, limit: int
) -> list[Spend]:
    """Return at most `limit` lines in order of name, starting at `first_name`."""
    rows_by_name: defaultdict[str, list[Row]] = defaultdict(list)
    for rows in (
        _select_booked(tx, by, selection, first_name, limit),
        _select_unbooked(tx, by, selection),
    ):
        for row in rows:
            if row[0] >= first_name:
                rows_by_name[row[0]].append(row)
    return [_sum_rows(name, rows_by_name[name]) for name in sorted(rows_by_name)[:limit]]


def _select_booked(
    tx: Tx, by: Dimension, selection: SpendFilter, first_name: str, limit: int
) -> list[Row]:
    table = "spend_by_key" if by == "key" or selection.key is not None else "spend"
    name = f"substr(day, 1, {_MONTH_LENGTH})" if by == "month" else by
    where = "day >= ? AND day <= ?"
    parameters = [selection.since, selection.until]
    if selection.key is not None:
        where += " AND key = ?"
        parameters.append(selection.key)
    if selection.account is not None:
        where += " AND account IN (SELECT id FROM batches WHERE account = ? UNION ALL SELECT ?)"
        parameters += [selection.account] * 2
    columns = f"model, currency, {', '.join(_VALUE_COLUMNS)}"
    batch_spend: list[Row] = []
    if by == "account":
        # A batch's rows are stored under its ceiling, and reported under the batch's account.
        batch_spend = tx.fetch_all(
            f"SELECT owner, {columns} FROM (SELECT id, account AS owner FROM batches) AS b"
            f" CROSS JOIN {table} WHERE account = b.id AND owner >= ? AND {where}",
            (first_name, *parameters),
        )
        where += f" AND NOT EXISTS (SELECT 1 FROM batches WHERE id = {table}.account)"
    where += f" AND {name} >= ?"
    parameters.append(first_name)
    # Keys and accounts are unbounded, so read only the index range that the page covers.
    if by in ("key", "account") and (
        last_row := tx.fetch_one(
            f"SELECT DISTINCT {by} FROM {table} WHERE {where} ORDER BY {by} LIMIT 1 OFFSET ?",
            (*parameters, limit - 1),
        )
    ):
        where += f" AND {by} <= ?"
        parameters.append(last_row[0])
    sql = f"SELECT {name}, {columns} FROM {table} WHERE {where}"
    return [*tx.fetch_all(sql, parameters), *batch_spend]


def _select_unbooked(tx: Tx, by: Dimension, selection: SpendFilter) -> Iterator[Row]:
    has_account = by == "account" or selection.account is not None
    for task in task_rows.list_owned(tx):
        batch = batch_rows.find_batch(tx, task.account) if task.account and has_account else None
        for key, day, agent, model, account, *values in _read_unbooked_rows(task):
            owner = batch.account if batch else account
            row = (key, day, agent, model, owner)
            if (
                selection.key in (None, key)
                and selection.account in (None, account, owner)
                and selection.since <= day <= selection.until
            ):
                name = day[:_MONTH_LENGTH] if by == "month" else row[_KEYED.index(by)]
                yield (name, model, *values)


def _sum_rows(name: str, rows: list[Row]) -> Spend:
    token_count = call_count = unconfirmed_count = unpriced_count = 0
    totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    unconfirmed_totals: defaultdict[str, Decimal] = defaultdict(Decimal)
    for _, model, currency, tokens, calls, unconfirmed_tokens, money, unconfirmed_money in rows:
        token_count += tokens
        call_count += calls
        unconfirmed_count += unconfirmed_tokens
        if currency:
            totals[currency] += Decimal(money)
            unconfirmed_totals[currency] += Decimal(unconfirmed_money)
        elif model:
            unpriced_count += tokens
    return Spend(
        name or None,
        token_count,
        call_count,
        _to_money(totals),
        max(unconfirmed_count, 0),
        _to_money({code: value for code, value in unconfirmed_totals.items() if value > 0}),
        max(unpriced_count, 0),
    )


def _to_money(totals: dict[str, Decimal]) -> tuple[Money, ...]:
    return tuple(as_money(value, currency) for currency, value in sorted(totals.items()))


def reassign_account(tx: Tx, account: str, new_account: str) -> None:
    """Add the rows of `account` to those of `new_account`, which may be '', and delete them."""
    for table, group, upsert in (("spend", _GROUP, _ADD), ("spend_by_key", _KEYED, _ADD_BY_KEY)):
        columns, index = ", ".join((*group, *_VALUE_COLUMNS)), group.index("account")
        sql = f"DELETE FROM {table} WHERE account = ? AND account <> '' RETURNING {columns}"
        for row in tx.fetch_all(sql, (account,)):
            tx.execute_shared(upsert, (*row[:index], new_account, *row[index + 1 :]))


def fold_key_rows(tx: Tx, key: str, first_kept_day: str) -> list[str]:
    """Add a key's rows of earlier days to those of no key, and return their accounts."""
    columns = ", ".join((*_GROUP, *_VALUE_COLUMNS))
    sql = f"DELETE FROM spend_by_key WHERE key = ? AND day < ? RETURNING {columns}"
    rows = tx.fetch_all(sql, (key, first_kept_day))
    for row in rows:
        tx.execute_shared(_ADD_BY_KEY, ("", *row))
    return sorted({row[_GROUP.index("account")] for row in rows})
