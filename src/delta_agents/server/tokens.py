"""Making, listing and revoking access tokens. This module does not need the `server` extra."""

import builtins
import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

from delta_agents.engine import Delta
from delta_agents.errors import (
    ConflictError,
    InvalidArgumentError,
    NotFoundError,
    format_unknown_name,
)
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import decode_budget, encode_budget
from delta_agents.records import to_datetime, to_optional_datetime
from delta_agents.runtime.validation import encode_payload, validate_budget, validate_name
from delta_agents.server import storage
from delta_agents.store import tokens as table
from delta_agents.store.driver import Tx
from delta_agents.store.tokens import Credential
from delta_agents.text import dump_json, load_exact_json

Role = Literal["viewer", "sender", "approver", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True, slots=True)
class Token:
    """Who a caller is and what it may do. It does not hold the secret."""

    id: str
    name: str
    role: Role
    key: str | None = None
    max_budget: Budget | None = None
    allow: tuple[str, ...] | None = None
    account: str | None = None
    deps: dict[str, Any] | None = None
    open_deps: tuple[str, ...] = ()
    created_at: datetime | None = None
    revoked_at: datetime | None = None


ADMIN = Token("admin", "admin", "admin")
"""Whoever presents the server's own token, `$DELTA_TOKEN`, which is never stored."""


async def create(
    delta: Delta,
    name: str,
    role: Role | str = "viewer",
    *,
    key: str | None = None,
    max_budget: Budget | None = None,
    allow: Sequence[str] | None = None,
    account: str | None = None,
    deps: Mapping[str, Any] | None = None,
    open_deps: Sequence[str] = (),
) -> tuple[Token, str]:
    """Make a token, and return it with its secret, which cannot be read again.

    Args:
        name: Recorded on the approvals that it decides.
        role: `viewer`, `sender`, `approver` or `admin`.
        key: The only key that it can see or act on.
        max_budget: The most that a sender may ask for. By default, what a goal gets anyway.
        allow: The widest scope that a sender may ask for. By default, what a goal gets anyway.
        account: The only account, with its descendants, that it can see or draw on.
        deps: Go with all of a sender's goals. It cannot change them.
        open_deps: The names in `deps` that a sender may set itself.
    """
    name = validate_name(name or "", "the token's name")
    if role not in ROLES:
        raise InvalidArgumentError(format_unknown_name("role", role, ROLES))
    if role == "admin" and (key is not None or account is not None):
        raise InvalidArgumentError(
            "an admin sees every key and account; bind a viewer, a sender or an approver instead"
        )
    if not isinstance(deps, Mapping | None):
        raise InvalidArgumentError("a token's deps must be a JSON object")
    budget_ceiling = validate_budget(max_budget)
    limits = {
        "max_budget": budget_ceiling and encode_budget(budget_ceiling),
        "allow": None if allow is None else validate_names(allow, "allow"),
        "account": validate_name(account, "account") or None,
        "deps": load_exact_json(encode_payload(dict(deps), "deps", 100_000)) if deps else None,
        "open_deps": validate_names(open_deps, "open_deps") or None,
    }
    if role != "sender" and (
        limit_names := [k for k, value in limits.items() if value is not None and k != "account"]
    ):
        raise InvalidArgumentError(
            f"{limit_names[0]} only applies to the role 'sender', not {role!r}"
        )
    await storage.check_token_limits(delta, allow or (), account)
    details = dump_json({"role": role, "key": validate_name(key, "key") or None, **limits})
    token_id, secret = f"token_{secrets.token_hex(10)}", generate_secret()

    def insert_token(tx: Tx, now: int) -> Token:
        if name == ADMIN.name or table.find_by_name(tx, name):
            raise ConflictError(f"a token is already named {name!r}; choose another name")
        row = Credential(token_id, name, compute_digest(secret), details, now)
        table.add_credential(tx, row)
        return from_row(row)

    return await storage.run_transaction(delta, insert_token), secret


async def list(delta: Delta) -> builtins.list[Token]:
    """List the access tokens.

    Args:
        delta: An open engine.

    Returns:
        Every token, oldest first, including revoked ones.
    """
    return [
        from_row(row) for row in await storage.run_query(delta, lambda tx, _: table.list_tokens(tx))
    ]


async def revoke(delta: Delta, id_or_name: str) -> Token:
    """Revoke a token and end its console sessions and event streams. It is idempotent.

    Args:
        delta: An open engine.
        id_or_name: The token's id or name.

    Returns:
        The revoked token.

    Raises:
        NotFoundError: No token matches `id_or_name`.
    """
    identifier = validate_name(id_or_name or "", "the token's id or name")

    def revoke_in_transaction(tx: Tx, now: int) -> Token:
        by_id = table.find_by_id(tx, identifier) if identifier.startswith("token_") else None
        if (row := by_id or table.find_by_name(tx, identifier)) is None:
            names = [row.name for row in table.list_tokens(tx) if not row.revoked_at]
            raise NotFoundError(format_unknown_name("token", identifier, names))
        table.revoke_token(tx, row.id, now)
        return from_row(row._replace(revoked_at=row.revoked_at or now))

    return await storage.run_transaction(delta, revoke_in_transaction)


def generate_secret() -> str:
    return f"delta_{secrets.token_hex(24)}"


def compute_digest(secret: str) -> str:
    # A secret is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def from_row(row: Credential) -> Token:
    details = load_exact_json(row.details)
    budget, allow = details["max_budget"], details["allow"]
    return Token(
        row.id,
        row.name,
        details["role"],
        details["key"],
        budget and decode_budget(budget),
        None if allow is None else tuple(allow),
        details["account"],
        details["deps"],
        tuple(details["open_deps"] or ()),
        to_datetime(row.created_at),
        to_optional_datetime(row.revoked_at),
    )


def validate_names(names: Sequence[str], subject: str) -> tuple[str, ...]:
    if isinstance(names, str):
        raise InvalidArgumentError(f"{subject} is a list of names, such as {subject}=[{names!r}]")
    return tuple(validate_name(name or "", f"a name in {subject}") for name in names)
