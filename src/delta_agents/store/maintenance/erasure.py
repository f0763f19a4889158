"""Deleting a customer's rows. Each function leaves a store that passes the audit."""

from collections.abc import Sequence
from dataclasses import dataclass

from delta_agents.store.billing import accounts, endpoints, spend
from delta_agents.store.driver import Tx
from delta_agents.store.maintenance import batch_erasure, customer_rows, pruning
from delta_agents.store.maintenance.customer_tables import (
    CUSTOMER_TABLES,
    Scope,
    Selection,
    iter_conditions,
)
from delta_agents.store.tasks import guards, text_rows
from delta_agents.store.tasks.task import Task

_UNUSED_ATTACHMENT = (
    "DELETE FROM attachments WHERE key = ? AND digest = ? AND NOT EXISTS"
    " (SELECT 1 FROM attachment_uses WHERE key = ? AND digest = ?)"
)


@dataclass(frozen=True, slots=True)
class Erased:
    """What one call of `erase` removed."""

    tasks: int = 0
    messages: int = 0
    accounts: int = 0
    shared_keys: tuple[str | None, ...] = ()
    """Keys with goals of other accounts, or of none. They lost only the account's work."""
    unfinished_compensations: tuple[str, ...] = ()
    """The ids of the tasks that were erased before all their workflow's steps were undone."""

    def format_summary(self) -> str:
        """Return the counts, and any shared keys or unfinished compensations, as sentences."""
        text = f"Erased tasks: {self.tasks}, messages: {self.messages}, accounts: {self.accounts}."
        if self.shared_keys:
            text += f" Keys that others use too, and were kept: {len(self.shared_keys)}."
        if self.unfinished_compensations:
            text += f" Steps were not undone in {', '.join(self.unfinished_compensations)}."
        return text


def delete_rows(tx: Tx, selection: Selection, key: str = "") -> None:
    for rule in CUSTOMER_TABLES:
        if tx.is_postgres or not rule.is_postgres_only:
            for condition, parameters in iter_conditions(rule, selection, key):
                tx.execute(f"DELETE FROM {rule.name} WHERE {condition}", parameters)


def delete_targets(tx: Tx, key: str, tasks: Sequence[Task], other_ids: Sequence[str]) -> None:
    """Delete ended tasks, and the messages or schedules `other_ids`, with all that they own."""
    selection = customer_rows.select_tasks(tasks, other_ids)
    roots = [task for task in tasks if not task.parent_id]
    digests = {
        digest
        for user_id in (*(root.id for root in roots), *other_ids)
        for digest in customer_rows.list_attachment_digests(tx, user_id)
    }
    for root in roots:
        guards.delete_conversation_guards(tx, root)
    endpoints.remove_requests(tx, [task.id for task in tasks])
    text_rows.lock_texts(tx)
    pruning.reserve_last_entry_id(tx, selection[Scope.TASK_NUMBER])
    delete_rows(tx, selection)
    for digest in sorted(digests):
        tx.execute(_UNUSED_ATTACHMENT, (key, digest) * 2)


def delete_derived_text(tx: Tx, key: str, tasks: Sequence[Task], revision: str) -> None:
    """Delete the data that `tasks` added to a retained key: memories and turn summaries."""
    delete_rows(tx, {Scope.SHARED_TASK_ID: [task.id for task in tasks]}, key)
    for agent in sorted({task.conversation_agent for task in tasks if not task.parent_id}):
        tx.execute(
            "UPDATE conversations SET compaction = 'null', revision = ?"
            " WHERE key = ? AND agent = ?",
            (revision, key, agent),
        )


def delete_key(tx: Tx, key: str) -> None:
    """Delete what a key has besides tasks, messages and schedules. Totals keep its spend."""
    batch_erasure.anonymize_items(tx, key)
    spend.fold_key_rows(tx, key, spend.LAST_DAY)
    token_ids = customer_rows.list_bound_tokens(tx, "key", {key})
    delete_rows(tx, {Scope.KEY: [key], Scope.TOKEN_ID: token_ids})


def find_parent_name(tx: Tx, name: str) -> str:
    account = accounts.find_account(tx, name)
    return (account and account.terms.parent) or ""


def delete_accounts(tx: Tx, names: Sequence[str], parent: str) -> int:
    """Delete accounts that have no tasks or goals left, and return how many were stored.

    Their ancestors keep their balances, and their spend rows move to `parent`, which may be ''.
    """
    stored_count = 0
    for name in names:
        spend.reassign_account(tx, name, parent)
        stored_count += bool(tx.fetch_one("SELECT 1 FROM accounts WHERE name = ?", (name,)))
    token_ids = customer_rows.list_bound_tokens(tx, "account", set(names))
    delete_rows(tx, {Scope.ACCOUNT: names, Scope.TOKEN_ID: token_ids})
    return stored_count
