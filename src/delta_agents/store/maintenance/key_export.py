"""The rows that erasing a key would delete, as JSON data."""

import base64
from typing import Any

from delta_agents.store.driver import Tx
from delta_agents.store.maintenance import customer_rows
from delta_agents.store.maintenance.customer_tables import (
    CUSTOMER_TABLES,
    Scope,
    TableRule,
    iter_conditions,
)
from delta_agents.store.tasks import guards, task_rows
from delta_agents.text import load_json


def export_rows(tx: Tx, key: str) -> dict[str, list[dict[str, Any]]]:
    """The rows of `key` by table. A table with none is omitted."""
    tasks = task_rows.list_by_key(tx, key, 0)
    pending_ids = [goal.id for goal in customer_rows.list_pending_goals(tx, key)]
    other_ids = list(dict.fromkeys((*customer_rows.list_message_ids(tx, key), *pending_ids)))
    selection = {
        **customer_rows.select_tasks(tasks, other_ids),
        Scope.GUARD_SCOPE: sorted(set(map(guards.get_conversation_scope, tasks))),
        Scope.TOKEN_ID: customer_rows.list_bound_tokens(tx, "key", {key}),
    }
    tables: dict[str, list[dict[str, Any]]] = {}
    for rule in CUSTOMER_TABLES:
        if rule.is_postgres_only:
            continue  # A job holds only the id of a task.
        columns = [name for name in tx.list_columns(rule.name) if name not in rule.secret_columns]
        # The condition on the key covers the rows of every other condition.
        scopes = {Scope.KEY: [key]} if Scope.KEY in rule.conditions else selection
        for condition, parameters in iter_conditions(rule, scopes):
            sql = f"SELECT {', '.join(columns)} FROM {rule.name} WHERE {condition} ORDER BY 1, 2"
            for row in tx.fetch_all(sql, parameters):
                tables.setdefault(rule.name, []).append(
                    {n: _decode_value(rule, n, v) for n, v in zip(columns, row, strict=True)}
                )
    return tables


def _decode_value(rule: TableRule, column: str, value: Any) -> Any:
    if isinstance(value, bytes | memoryview):
        return base64.b64encode(value).decode()
    return load_json(value) if value and column in rule.json_columns else value
