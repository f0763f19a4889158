"""Which account a stored item or a key belongs to, for tokens that are bound to one."""

from collections.abc import Iterable

from delta_agents.store.billing import accounts
from delta_agents.store.driver import Tx
from delta_agents.store.tasks import lookup
from delta_agents.text import load_json


def is_within(tx: Tx, name: str | None, ancestor: str) -> bool:
    """Whether account `name` is `ancestor` or one of its descendants."""
    if not name or name == ancestor:
        return bool(name)
    return any(account.name == ancestor for account in accounts.read_chain(tx, name))


def is_key_within(tx: Tx, key: str, ancestor: str) -> bool:
    """Whether all spend of `key`, and its latest task, are within `ancestor`. True if it is new.

    Spend rows and `account_keys` are kept by pruning, like the key's memories.
    """
    names = {
        name
        for (name,) in tx.fetch_all(
            "SELECT account FROM spend_by_key WHERE key = ?"
            " UNION SELECT account FROM account_keys WHERE key = ?",
            (key, key),
        )
    }
    if row := tx.fetch_one("SELECT facts FROM tasks WHERE key = ? ORDER BY n DESC LIMIT 1", (key,)):
        names.add(load_json(row[0]).get("account"))
    return all(is_within(tx, name, ancestor) for name in names)


def filter_within(tx: Tx, kind: str, ids: Iterable[str], ancestor: str) -> set[str]:
    """Return the `ids` that belong to `ancestor`. `kind` is a key of `lookup.TABLES`."""
    return {item_id for item_id in ids if _is_item_within(tx, kind, item_id, ancestor)}


def _is_item_within(tx: Tx, kind: str, full_id: str, ancestor: str) -> bool:
    if kind == "task":
        row = tx.fetch_one("SELECT facts FROM tasks WHERE id = ?", (full_id,))
    elif kind in ("approval", "call"):
        sql = f"SELECT facts FROM {lookup.TABLES[kind]} d JOIN tasks t ON t.id = d.task_id"
        row = tx.fetch_one(f"{sql} WHERE d.id = ?", (full_id,))
    else:
        row = tx.fetch_one("SELECT assignment FROM messages WHERE id = ?", (full_id,))
        if not (row and row[0]):  # Mail and memories have no account, so their key's applies.
            key = lookup.find_key(tx, kind, full_id)
            return bool(key) and is_key_within(tx, key or "", ancestor)
    return row is not None and is_within(tx, load_json(row[0]).get("account"), ancestor)
