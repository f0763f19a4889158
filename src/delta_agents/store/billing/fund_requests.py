"""Each account's queue of tasks that wait for funds which other tasks hold."""

from delta_agents.governance.accounts import (
    QUEUE_WINDOW,
    FundRequest,
    Verdict,
    decide_request,
)
from delta_agents.governance.amount import ZERO
from delta_agents.governance.ledger import Ledger
from delta_agents.store.billing import accounts, balances
from delta_agents.store.driver import Tx
from delta_agents.text import dump_json

RETAINING_RANK = 0
"""The rank of a request that retains funds. Any other has the `n` of its root task."""
_SELECT = (
    "SELECT queue_rank, task_id, root_id, required, retained,"
    " is_blocked * (SELECT count(*) FROM waits w WHERE w.target_id = r.task_id)"
    " FROM fund_requests r WHERE account = ?"
)
_SELECT_QUEUE = (
    f"{_SELECT} AND queue_rank = {RETAINING_RANK} UNION ALL SELECT * FROM ({_SELECT}"
    f" AND queue_rank > {RETAINING_RANK} ORDER BY queue_rank, task_id LIMIT {QUEUE_WINDOW}) AS head"
)


def format_topic(task_id: str) -> str:
    return f"funds {task_id}"


def insert_request(tx: Tx, account: str, request: FundRequest) -> None:
    rank, task_id, root_id, required, retained, is_blocked = request
    amounts = (dump_json(amount.to_stored()) for amount in (required, retained))
    tx.execute(
        "INSERT INTO fund_requests (account, queue_rank, task_id, root_id, required, retained,"
        " is_blocked) VALUES (?, ?, ?, ?, ?, ?, ?)",
        (account, rank, task_id, root_id, *amounts, int(is_blocked)),
    )


def delete_requests(tx: Tx, task_id: str) -> list[str]:
    """Returns the accounts in whose queues the task was."""
    sql = "DELETE FROM fund_requests WHERE task_id = ? RETURNING account"
    return [account for (account,) in tx.fetch_all(sql, (task_id,))]


def read_queue(tx: Tx, account: str) -> list[FundRequest]:
    """The head of the queue, in order."""
    rows = sorted(tx.fetch_all(_SELECT_QUEUE, (account, account)))
    return [
        FundRequest(
            rank,
            task_id,
            root_id,
            balances.decode_amount(required),
            balances.decode_amount(retained),
            bool(is_blocked),
        )
        for rank, task_id, root_id, required, retained, is_blocked in rows
    ]


def list_decidable(tx: Tx, account: str, ledger: Ledger | None) -> list[str]:
    """List the tasks whose wait on `account` can end. `ledger` is None if it is closed."""
    queue, task_ids, has_victim = read_queue(tx, account), [], False
    for request in queue:
        if not request.is_blocked or request.required is ZERO:
            continue
        verdict = decide_request(ledger, request, queue) if ledger else Verdict.EXHAUSTED
        if verdict is Verdict.WAIT and request.retained is ZERO:
            break  # No later request can be granted.
        if verdict is Verdict.WAIT or (verdict is Verdict.DEADLOCK and has_victim):
            continue
        has_victim |= verdict is Verdict.DEADLOCK
        task_ids.append(request.task_id)
    return task_ids


def list_all_decidable(tx: Tx, now: int) -> list[str]:
    """`list_decidable` for every account that has a queue."""
    task_ids: list[str] = []
    name = ""
    while name := tx.fetch_all("SELECT min(account) FROM fund_requests WHERE account > ?", (name,))[
        0
    ][0]:
        chain, ledger = accounts.read_chain(tx, name), None
        if chain and all(account.closed_at is None for account in chain):
            period = (name, chain[0].terms.format_period(now))
            balance = balances.read_balance(tx, period)
            ledger = balance.build_ledger(chain[0].terms.budget)
        task_ids += list_decidable(tx, name, ledger)
    return task_ids
