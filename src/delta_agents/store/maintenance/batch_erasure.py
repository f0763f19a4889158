"""Erasure in batches, whose items may belong to many customers."""

from collections.abc import Iterable

from delta_agents.store.driver import Tx
from delta_agents.store.tasks import batch_rows


def list_exclusive_batches(tx: Tx, key: str) -> list[str]:
    """The ids of the batches that were submitted with `key`, and have no item of another."""
    sql = (
        "SELECT id FROM batches b WHERE key = ? AND NOT EXISTS"
        " (SELECT 1 FROM batch_items WHERE account = b.id AND key <> b.key)"
    )
    return [batch_id for (batch_id,) in tx.fetch_all(sql, (key,))]


def stop_batches(tx: Tx, account_names: Iterable[str]) -> None:
    """Start no more items in those of the accounts that are a batch's ceiling."""
    for name in account_names:
        if batch_rows.find_batch(tx, name) and (batch := batch_rows.lock_batch(tx, name)):
            batch.state = "aborted"
            batch_rows.save_batch(tx, batch)


def abort_queued_items(tx: Tx, key: str) -> None:
    sql = "SELECT account, item_index FROM batch_items WHERE key = ? AND state = 'queued'"
    for batch_id, index in sorted(tx.fetch_all(sql, (key,))):
        batch = batch_rows.lock_batch(tx, batch_id)
        item = batch_rows.find_item(tx, batch_id, index)
        if batch and item and item.state == "queued":
            state = "failed" if item.task_id else "aborted"  # With a task, it awaits a retry.
            batch_rows.set_item_state(tx, batch, item, state, item.task_id)
            batch_rows.save_batch(tx, batch)


def anonymize_items(tx: Tx, key: str) -> None:
    """Keep only the index, state and fingerprint of a key's ended items.

    The batch's counts then stay valid, and a later submission of its items does not restore these.
    """
    # A withheld item takes its own fingerprint, or a later submission would check and add it.
    own_fingerprint = f"replace(batch_items.fingerprint, '{batch_rows.WITHHELD_PREFIX}', '')"
    tx.execute(
        f"UPDATE batch_items SET fingerprint = {own_fingerprint} WHERE key = ? AND NOT EXISTS"
        " (SELECT 1 FROM batch_items other WHERE other.account = batch_items.account"
        f" AND other.fingerprint = {own_fingerprint})",
        (key,),
    )
    tx.execute(
        "UPDATE batch_items SET key = '', label = NULL, task_spec = NULL, files = NULL,"
        " task_id = CASE WHEN task_id IS NOT NULL THEN ? END WHERE key = ?",
        (batch_rows.ERASED_TASK_ID, key),
    )
    tx.execute("UPDATE batches SET key = '' WHERE key = ?", (key,))
