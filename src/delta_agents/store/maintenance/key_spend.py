"""Folding old per-key spend rows into the totals, so that they do not grow with every key."""

from decimal import Decimal

from delta_agents.store.billing import account_keys, spend
from delta_agents.store.driver import Tx
from delta_agents.store.maintenance import customer_rows
from delta_agents.store.maintenance.customer_tables import CUSTOMER_TABLES, Scope, iter_conditions
from delta_agents.store.tasks import task_rows

_TASKS_PER_QUERY = 1000


def list_foldable(tx: Tx, cutoff: int, after: str, limit: int) -> list[tuple[str, str]]:
    """Keys after `after` that have old rows, each with the day before which they may be folded."""
    day = spend.format_day(cutoff)
    sql = "SELECT DISTINCT key FROM spend_by_key WHERE key > ? AND day < ? ORDER BY key LIMIT ?"
    return [
        (k, _find_first_kept_day(tx, k, day)) for (k,) in tx.fetch_all(sql, (after, day, limit))
    ]


def fold_rows(tx: Tx, key: str, first_kept_day: str) -> None:
    for account in spend.fold_key_rows(tx, key, first_kept_day):
        # The rows identify the key's account, and its memories may outlive them.
        account_keys.record_use(tx, account, key)
    if not _has_data(tx, key):
        tx.execute("DELETE FROM account_keys WHERE key = ?", (key,))


def _has_data(tx: Tx, key: str) -> bool:
    queries = [(f"{table} WHERE key = ?", [key]) for table in ("tasks", "schedules")]
    queries += [
        (f"{rule.name} WHERE {condition}", list(parameters))
        for rule in CUSTOMER_TABLES
        if rule.name != "account_keys"
        for condition, parameters in iter_conditions(rule, {Scope.KEY: [key]})
    ]
    return bool(customer_rows.list_message_ids(tx, key, 1)) or any(
        tx.fetch_one(f"SELECT 1 FROM {source} LIMIT 1", parameters)
        for source, parameters in queries
    )


def _find_first_kept_day(tx: Tx, key: str, cutoff_day: str) -> str:
    """The rows that stay must cover the spend of the key's stored tasks. '' keeps every row."""
    oldest = tx.fetch_one("SELECT created_at FROM tasks WHERE key = ? ORDER BY n LIMIT 1", (key,))
    if oldest is None:
        return cutoff_day
    day = min(cutoff_day, spend.format_day(oldest[0]))
    has_older_rows = tx.fetch_one(
        "SELECT 1 FROM spend_by_key WHERE key = ? AND day < ? LIMIT 1", (key, day)
    )
    return day if has_older_rows and _covers_stored_tasks(tx, key, day) else ""


def _covers_stored_tasks(tx: Tx, key: str, first_day: str) -> bool:
    """False if the rows from `first_day` on have a refund of a charge in an earlier row."""
    surplus: dict[str, Decimal] = {}

    def add_amount(axis: str, amount: Decimal | int) -> None:
        surplus[axis] = surplus.get(axis, Decimal(0)) + amount

    for currency, tokens, money in tx.fetch_all(
        "SELECT currency, tokens, money FROM spend_by_key WHERE key = ? AND day >= ?",
        (key, first_day),
    ):
        add_amount("tokens", tokens)
        add_amount(currency, Decimal(money))
    sql, after = f"{task_rows.SELECT} WHERE key = ? AND n > ? ORDER BY n LIMIT ?", 0
    while rows := tx.fetch_all(sql, (key, after, _TASKS_PER_QUERY)):
        for task in map(task_rows.from_row, rows):
            # An ended subtask's spend is in its parent's ledger.
            if not (task.parent_id and task.status.ended):
                booked = task.ledger.spent
                for _, cost, _ in task.unbooked.values():
                    booked = booked.minus(cost)
                add_amount("tokens", -booked.tokens)
                for currency, amount in booked.money.items():
                    add_amount(currency, -amount)
        after = rows[-1][0]
    return all(amount >= 0 for amount in surplus.values())
