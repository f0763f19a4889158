"""Access tokens and console sessions. Only a digest of each secret is kept."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from delta_agents.store.driver import Tx, format_placeholders


class Credential(NamedTuple):
    id: str
    """Starts with `token_` or `session_`."""
    name: str
    digest: str
    details: str
    created_at: int
    revoked_at: int | None = None


_COLUMNS = "id, name, digest, details, created_at, revoked_at"
"""In the order of the fields of `Credential`."""
_IS_TOKEN = "substr(id, 1, 6) = 'token_'"


def add_credential(tx: Tx, row: Credential) -> None:
    tx.execute(f"INSERT INTO access_tokens ({_COLUMNS}) VALUES ({format_placeholders(row)})", row)


def find_by_digest(tx: Tx, digest: str) -> Credential | None:
    return next(iter(_select_credentials(tx, "digest = ? AND revoked_at IS NULL", digest)), None)


def find_by_id(tx: Tx, credential_id: str) -> Credential | None:
    return next(iter(_select_credentials(tx, "id = ?", credential_id)), None)


def find_by_name(tx: Tx, name: str) -> Credential | None:
    """Names are unique among the tokens that are not revoked."""
    return next(
        iter(_select_credentials(tx, f"name = ? AND revoked_at IS NULL AND {_IS_TOKEN}", name)),
        None,
    )


def list_tokens(tx: Tx) -> list[Credential]:
    return _select_credentials(tx, f"{_IS_TOKEN} ORDER BY created_at, name")


def filter_valid_ids(tx: Tx, ids: Sequence[str]) -> set[str]:
    sql = (
        "SELECT id FROM access_tokens WHERE revoked_at IS "
        f"NULL AND id IN ({format_placeholders(ids)})"
    )
    return {token_id for (token_id,) in tx.fetch_all(sql, ids)}


def revoke_token(tx: Tx, token_id: str, now: int) -> None:
    sql = "UPDATE access_tokens SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL"
    tx.execute(sql, (now, token_id))


def end_session(tx: Tx, session_id: str) -> None:
    tx.execute(f"DELETE FROM access_tokens WHERE id = ? AND NOT {_IS_TOKEN}", (session_id,))


def end_sessions_before(tx: Tx, created_at: int) -> None:
    tx.execute(f"DELETE FROM access_tokens WHERE created_at < ? AND NOT {_IS_TOKEN}", (created_at,))


def _select_credentials(tx: Tx, where: str, *parameters: Any) -> list[Credential]:
    sql = f"SELECT {_COLUMNS} FROM access_tokens WHERE {where}"
    return [Credential(*row) for row in tx.fetch_all(sql, parameters)]
