"""Every table of the store, and how to find a customer's rows in it.

Erasure and export both run on these declarations, and a test compares them with the real schema.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import batched
from typing import Any, NamedTuple

from delta_agents.store.driver import format_placeholders

_VALUES_PER_STATEMENT = 500


class Scope(Enum):
    """The kind of value that a condition compares with."""

    KEY = auto()
    ACCOUNT = auto()
    TASK_NUMBER = auto()
    TASK_ID = auto()
    TARGET_ID = auto()
    """The id of a task, a message or a schedule."""
    GUARD_SCOPE = auto()
    TOKEN_ID = auto()
    SHARED_TASK_ID = auto()
    """The id of a task whose key is kept. The condition's first parameter is that key."""


class TableRule(NamedTuple):
    name: str
    conditions: Mapping[Scope, str]
    """Indexed SQL conditions. `{}` is the placeholder for the list of the scope's values."""
    json_columns: tuple[str, ...] = ()
    secret_columns: tuple[str, ...] = ()
    """Omitted from an export."""
    is_postgres_only: bool = False


_BY_KEY = {Scope.KEY: "key IN ({})"}
_BY_NAME = {Scope.ACCOUNT: "name IN ({})"}
_BY_ACCOUNT = {Scope.ACCOUNT: "account IN ({})"}
_BY_ROOT = {Scope.TASK_ID: "root_id IN ({})"}

CUSTOMER_TABLES = (
    TableRule("tasks", {Scope.TASK_NUMBER: "n IN ({})"}, ("goal", "facts", "ledger")),
    TableRule("journal", {Scope.TASK_NUMBER: "task IN ({})"}, ("data",)),
    TableRule("task_texts", {Scope.TASK_NUMBER: "task IN ({})"}, secret_columns=("words",)),
    TableRule("prompts", _BY_KEY | {Scope.SHARED_TASK_ID: "key = ? AND tree IN ({})"}, ("body",)),
    TableRule("endpoint_queue", _BY_KEY | {Scope.TASK_ID: "task_id IN ({})"}),
    TableRule("batches", _BY_KEY | {Scope.ACCOUNT: "id IN ({})"}),
    TableRule("batch_items", _BY_KEY | _BY_ACCOUNT, ("task_spec", "files")),
    TableRule("messages", {Scope.TARGET_ID: "id IN ({})"}, ("assignment", "payload")),
    TableRule("schedules", {Scope.TARGET_ID: "id IN ({})"}, ("timing", "task_spec")),
    TableRule("approvals", _BY_ROOT, ("details",)),
    TableRule("unknown_outcomes", _BY_ROOT, ("details",)),
    TableRule("delegations", _BY_KEY, ("assignment",)),
    TableRule("idempotency_keys", _BY_KEY | {Scope.TARGET_ID: "target IN ({})"}),
    TableRule(
        "guards",
        {Scope.TASK_ID: "tree IN ({})", Scope.GUARD_SCOPE: "tree IN ({})"},
        ("arguments",),
    ),
    TableRule("resolution_notices", _BY_KEY | {Scope.TASK_ID: "tree IN ({})"}, ("text",)),
    TableRule("signals", {Scope.TARGET_ID: "tree IN ({})"}, ("payload",)),
    TableRule("waits", {Scope.TARGET_ID: "target_id IN ({})"}),
    TableRule("conversations", _BY_KEY, ("compaction", "imported")),
    TableRule("conversation_states", _BY_KEY, ("fields",)),
    TableRule("handoffs", _BY_KEY),
    TableRule("stream_readers", _BY_ROOT),
    TableRule("stream_replies", _BY_ROOT, ("content",)),
    TableRule(
        "memories",
        _BY_KEY | {Scope.SHARED_TASK_ID: "key = ? AND task_id IN ({})"},
        ("text",),
        ("terms",),
    ),
    TableRule("attachments", _BY_KEY),
    TableRule("attachment_uses", _BY_KEY | {Scope.TARGET_ID: "user_id IN ({})"}),
    TableRule("key_experience", _BY_KEY, ("data", "sample")),
    TableRule("spend_by_key", _BY_KEY),
    TableRule("account_keys", _BY_KEY | _BY_ACCOUNT),
    TableRule("spend", _BY_ACCOUNT),
    TableRule("accounts", _BY_NAME),
    TableRule("account_periods", _BY_NAME),
    TableRule("account_declarations", _BY_NAME),
    TableRule("account_changes", _BY_ACCOUNT),
    TableRule("fund_requests", _BY_ACCOUNT | {Scope.TASK_ID: "task_id IN ({})"}),
    TableRule(
        "submission_holds",  # Erasure charges an open hold first, or it would stay held.
        {
            Scope.KEY: "key IN ({}) AND is_charged = 1",
            Scope.ACCOUNT: "account IN ({}) AND is_charged = 1",
        },
        ("details",),
    ),
    TableRule("access_tokens", {Scope.TOKEN_ID: "id IN ({})"}, ("details",), ("digest",)),
    TableRule(
        "procrastinate_jobs", {Scope.TASK_ID: "args ->> 'task_id' IN ({})"}, is_postgres_only=True
    ),
)

SEARCH_INDEXES = ("memory_index", "task_text_index")
"""SQLite's full-text indexes. They keep deleted terms until they are rebuilt from their tables."""
SEARCH_INDEX_SUFFIXES = ("", "_config", "_data", "_docsize", "_idx")
"""The name suffixes of an index and its shadow tables."""

TABLES_WITHOUT_CUSTOMER_DATA = {
    "agents": "the definitions of agents",
    "engines": "ids and leases",
    "cursors": "journal positions; a webhook builds each notice from the store when it sends it",
    "endpoints": "the availability of model endpoints",
    "prefix_usage": "token counts by digest",
    "underestimated_models": "digests of model names",
    "topic_notifications": "random ids, until their waits have ended",
    "sqlite_sequence": "row numbers",
    "store_format": "version numbers",
    "receipts": "commit numbers",
    "procrastinate_events": "times, deleted with their job",
    "procrastinate_periodic_defers": "unused",
    "procrastinate_workers": "heartbeats",
}

type Selection = Mapping[Scope, Sequence[Any]]


def iter_conditions(
    rule: TableRule, selection: Selection, key: str = ""
) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield each SQL condition, with its parameters, that matches selected rows of a table."""
    for scope, condition in rule.conditions.items():
        prefix = (key,) if scope is Scope.SHARED_TASK_ID else ()
        for values in batched(selection.get(scope, ()), _VALUES_PER_STATEMENT, strict=False):
            yield condition.format(format_placeholders(values)), (*prefix, *values)
