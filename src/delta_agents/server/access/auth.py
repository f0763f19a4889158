"""Authentication by bearer token, and by console sessions opened with one."""

import hmac
import secrets
from collections.abc import Sequence

from delta_agents.engine import Delta
from delta_agents.errors import ConfigurationError
from delta_agents.server import storage, tokens
from delta_agents.server.access.caller import Caller, SenderLimits, Session
from delta_agents.server.tokens import ADMIN, Token, compute_digest
from delta_agents.store import tokens as table
from delta_agents.store.driver import Tx
from delta_agents.store.tokens import Credential
from delta_agents.text import dump_json, load_json

SESSION_SECONDS = 12 * 3600


class Authenticator:
    def __init__(self, delta: Delta, admin_secret: str | None, limits: SenderLimits) -> None:
        if admin_secret and not all("!" <= character <= "~" for character in admin_secret):
            raise ConfigurationError(
                "the admin's token travels in a header, so it must be printable ASCII without "
                "spaces; make one with: openssl rand -hex 24"
            )
        self._delta, self._limits = delta, limits
        self._admin_digest = compute_digest(admin_secret) if admin_secret else ""

    async def authenticate_bearer(self, secret: str) -> Caller | None:
        digest = compute_digest(secret)
        if hmac.compare_digest(digest, self._admin_digest):
            return Caller(self._delta, self._limits, ADMIN)
        row = await storage.run_query(self._delta, lambda tx, _: table.find_by_digest(tx, digest))
        return row and Caller(self._delta, self._limits, tokens.from_row(row))

    async def authenticate_cookie(self, cookie: str) -> Caller | None:
        def find_session(tx: Tx, now: int) -> Caller | None:
            row = table.find_by_digest(tx, _compute_session_digest(cookie))
            if row is None or now >= row.created_at + SESSION_SECONDS * 1000:
                return None
            details, token = load_json(row.details), ADMIN
            if details["token"] != ADMIN.id:
                parent = table.find_by_id(tx, details["token"])
                if parent is None or parent.revoked_at:
                    return None
                token = tokens.from_row(parent)
            elif not hmac.compare_digest(details["proof"], self._compute_admin_proof(cookie)):
                return None
            expires_at = row.created_at / 1000 + SESSION_SECONDS
            session = Session(row.id, _derive_from_cookie(cookie, "csrf"), expires_at)
            return Caller(self._delta, self._limits, token, session)

        return await storage.run_query(self._delta, find_session)

    async def open_session(self, token: Token) -> str:
        """Open a session and return its cookie. It is not the token: ports share cookies."""
        cookie, session_id = secrets.token_urlsafe(32), f"session_{secrets.token_hex(10)}"
        details = dump_json({"token": token.id, "proof": self._compute_admin_proof(cookie)})

        def insert_session(tx: Tx, now: int) -> None:
            table.end_sessions_before(tx, now - SESSION_SECONDS * 1000)
            table.add_credential(
                tx,
                Credential(session_id, token.name, _compute_session_digest(cookie), details, now),
            )

        await storage.run_transaction(self._delta, insert_session)
        return cookie

    async def close_session(self, session: Session) -> None:
        await storage.run_transaction(self._delta, lambda tx, _: table.end_session(tx, session.id))

    async def filter_valid_ids(self, ids: Sequence[str]) -> set[str]:
        return await storage.run_query(self._delta, lambda tx, _: table.filter_valid_ids(tx, ids))

    def _compute_admin_proof(self, cookie: str) -> str:
        """Ties a session to the admin's present token, so that changing it ends the session."""
        return _derive_from_cookie(cookie, f"admin {self._admin_digest}")


def _derive_from_cookie(cookie: str, purpose: str) -> str:
    return hmac.new(cookie.encode(), purpose.encode(), "sha256").hexdigest()


def _compute_session_digest(cookie: str) -> str:
    # No bearer token has a digest of this form, so a cookie cannot stand in for one.
    return f"session:{compute_digest(cookie)}"
