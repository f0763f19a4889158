"""The shared state of model endpoints, and their queues. Writers hold `lock_endpoints`."""

from collections.abc import Collection, Iterable

from delta_agents.governance.providers.endpoints import EndpointState, QueuedRequest
from delta_agents.store.driver import Row, Tx
from delta_agents.text import dump_json, load_json

_BATCH_SIZE = 32
_SELECT = "SELECT task_id, is_interactive, tokens, woken_at FROM endpoint_queue"
_IS_NOT_WOKEN = "endpoint = ? AND is_interactive = ? AND woken_at IS NULL"


def lock_endpoints(tx: Tx) -> None:
    """One lock for all, since a task with fallback models is in several queues."""
    tx.acquire_lock("endpoints")


def read_state(tx: Tx, endpoint: str) -> EndpointState:
    row = tx.fetch_one("SELECT state FROM endpoints WHERE id = ?", (endpoint,))
    return EndpointState.from_stored(load_json(row[0])) if row and row[0] else EndpointState()


def save_state(tx: Tx, endpoint: str, state: EndpointState) -> None:
    tx.execute(
        "INSERT INTO endpoints (id, has_answered, is_restricted, state) VALUES (?, 0, ?, ?)"
        " ON CONFLICT (id) DO UPDATE"
        " SET is_restricted = excluded.is_restricted, state = excluded.state",
        (endpoint, int(state.is_restricted), dump_json(state.to_stored())),
    )


def remove_requests(tx: Tx, task_ids: Collection[str]) -> None:
    """Remove deleted tasks from the requests in flight. It takes the lock only if one is there."""
    for endpoint, stored in tx.fetch_all("SELECT id, state FROM endpoints WHERE state IS NOT NULL"):
        if any(task_id in stored for task_id in task_ids):
            lock_endpoints(tx)
            state = read_state(tx, endpoint)
            for task_id in task_ids:
                state.breaker.remove_request(task_id)
            save_state(tx, endpoint, state)


def mark_answered(tx: Tx, endpoint: str) -> None:
    tx.execute(
        "INSERT INTO endpoints (id, has_answered, is_restricted) VALUES (?, 1, 0)"
        " ON CONFLICT (id) DO UPDATE SET has_answered = 1",
        (endpoint,),
    )


def list_flags(tx: Tx) -> list[Row]:
    """Each endpoint's id, and whether it has answered, is restricted and has a queue."""
    return tx.fetch_all(
        "SELECT id, has_answered, is_restricted, EXISTS (SELECT 1 FROM endpoint_queue q"
        " WHERE q.endpoint = e.id AND q.woken_at IS NULL) FROM endpoints e ORDER BY id"
    )


def find_request(tx: Tx, endpoint: str, task_id: str) -> QueuedRequest | None:
    row = tx.fetch_one(f"{_SELECT} WHERE task_id = ? AND endpoint = ?", (task_id, endpoint))
    return _to_request(row) if row else None


def has_queue(tx: Tx, endpoint: str, woken_since: int) -> bool:
    """Whether a request is waiting, or was woken after `woken_since` and has not started."""
    exists = "EXISTS (SELECT 1 FROM endpoint_queue WHERE endpoint = ? AND woken_at"
    [(found,)] = tx.fetch_all(
        f"SELECT {exists} IS NULL) OR {exists} > ?)", (endpoint, endpoint, woken_since)
    )
    return bool(found)


def list_queued(tx: Tx, endpoint: str) -> list[QueuedRequest]:
    """List the first interactive and other requests that are not woken, each in queue order."""
    sql = f"{_SELECT} WHERE {_IS_NOT_WOKEN} ORDER BY turn, n LIMIT {_BATCH_SIZE}"
    return [_to_request(row) for flag in (1, 0) for row in tx.fetch_all(sql, (endpoint, flag))]


def list_woken(tx: Tx, endpoint: str, since: int) -> list[QueuedRequest]:
    sql = f"{_SELECT} WHERE endpoint = ? AND woken_at > ?"
    return [_to_request(row) for row in tx.fetch_all(sql, (endpoint, since))]


def enqueue_request(tx: Tx, endpoint: str, key: str, request: QueuedRequest) -> None:
    """Enqueue in the next round with no request of `key`. An existing row keeps its position."""
    flag = int(request.is_interactive)
    [turns] = tx.fetch_all(
        f"SELECT (SELECT min(turn) FROM endpoint_queue WHERE {_IS_NOT_WOKEN}),"
        " (SELECT max(turn) FROM endpoint_queue WHERE key = ? AND endpoint = ?)",
        (endpoint, flag, key, endpoint),
    )
    turn = max(other_turn or 0 for other_turn in turns) + 1
    tx.execute(
        "INSERT INTO endpoint_queue (endpoint, task_id, key, is_interactive, turn, tokens)"
        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (task_id, endpoint)"
        " DO UPDATE SET tokens = excluded.tokens, woken_at = NULL",
        (endpoint, request.task_id, key, flag, turn, request.tokens),
    )


def mark_woken(tx: Tx, endpoint: str, task_id: str, now: int) -> None:
    sql = "UPDATE endpoint_queue SET woken_at = ? WHERE task_id = ? AND endpoint = ?"
    tx.execute(sql, (now, task_id, endpoint))


def dequeue_tasks(tx: Tx, task_ids: Iterable[str]) -> None:
    tx.execute_many("DELETE FROM endpoint_queue WHERE task_id = ?", [(item,) for item in task_ids])


def _to_request(row: Row) -> QueuedRequest:
    return QueuedRequest(row[0], bool(row[1]), row[2], row[3])
