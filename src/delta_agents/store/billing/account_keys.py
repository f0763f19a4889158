"""The index from an account to the keys whose goals have named it."""

from delta_agents.store.driver import Tx


def record_use(tx: Tx, account: str, key: str) -> None:
    sql = "INSERT INTO account_keys (account, key) VALUES (?, ?) ON CONFLICT DO NOTHING"
    tx.execute(sql, (account, key))
