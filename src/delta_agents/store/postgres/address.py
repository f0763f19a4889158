"""Parsing of a `postgresql://` URL, and errors that never include its password."""

import re
from hashlib import blake2b
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from delta_agents.errors import ConfigurationError, StoreError

APPLICATION = "delta-agents"
_LISTEN_OPTIONS = ("listen_host", "listen_port", "listen_dbname")
_OWN_OPTIONS = ("schema", "lease_seconds", "outage_seconds", *_LISTEN_OPTIONS)
_DEFAULTS = {
    "connect_timeout": "10",
    "fallback_application_name": APPLICATION,
    # Without keepalives, a silently dropped connection hangs for 15 minutes.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
_MALFORMED = (
    "store= is not a valid PostgreSQL URL. Write postgresql://user:password@host:5432/database, "
    "and percent-encode any of @ / ? % and space in the user or password. Its options are "
    f"libpq's, and {', '.join(_OWN_OPTIONS)}."
)
_REMEDIES = {
    "25006": "Point store= at the primary, not a replica.",
    "42501": "Grant the user CREATE on the database, or make it the owner of the schema.",
    "53100": "Free some space; no work was lost.",
}


class Address:
    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        authority = base.partition("://")[2].partition("/")[0]
        # Otherwise a part of the password would be parsed as the host or database, and be shown.
        if url.count("@") != min(authority.count("@"), 1) or "\0" in url:
            raise ConfigurationError(_MALFORMED)
        pairs = [pair.partition("=") for pair in query.split("&") if pair]
        engine_options = {name: unquote(value) for name, _, value in pairs if name in _OWN_OPTIONS}
        libpq_query = "&".join("".join(pair) for pair in pairs if pair[0] not in engine_options)
        try:
            libpq_options = conninfo_to_dict(f"{base}?{libpq_query}" if libpq_query else base)
        except psycopg.Error, UnicodeError:
            libpq_options = None  # Raised outside the handler: libpq's message quotes the URL.
        if libpq_options is None or not re.fullmatch(r"[\d,]*", str(libpq_options.get("port", ""))):
            raise ConfigurationError(_MALFORMED)

        self.options: dict[str, Any] = {**_DEFAULTS, **libpq_options, "client_encoding": "UTF8"}
        self.listen_options = {
            name.removeprefix("listen_"): engine_options[name]
            for name in _LISTEN_OPTIONS
            if name in engine_options
        }
        self.lease_seconds = _parse_seconds(engine_options, "lease_seconds", 10)
        self.outage_seconds = _parse_seconds(engine_options, "outage_seconds", 30)
        self.schema = engine_options.get("schema", "delta")
        if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,49}", self.schema):
            raise ConfigurationError(
                "schema= in the store's URL must be up to 50 lower-case letters, digits and _"
            )
        port = f":{libpq_options['port']}" if "port" in libpq_options else ""
        self.location = (
            f"postgresql://{libpq_options.get('host', '')}{port}/{libpq_options.get('dbname', '')}"
        )
        self.location += f"?schema={self.schema}" if "schema" in engine_options else ""
        self.channel = f"delta {self.schema}"

    def compute_lock_id(self, kind: str, name: str) -> int:
        """Advisory locks are database-wide, so each schema has its own lock ids."""
        text = f"{self.schema} {kind} {name}".encode()
        return int.from_bytes(blake2b(text, digest_size=8).digest(), signed=True)

    def build_error(self, cause: psycopg.Error) -> StoreError:
        # The server's detail is omitted, since it quotes rows.
        reason = cause.diag.message_primary or str(cause).partition("\n")[0]
        remedy = _REMEDIES.get(cause.sqlstate or "", "")
        if not remedy and is_outage(cause):
            remedy = "Check the URL and its password, and that the server is running."
        message = f"cannot use the store at {self.location}: {reason.rstrip('.')}. {remedy}"
        return StoreError(message.strip())


def is_outage(error: psycopg.Error) -> bool:
    """Whether the connection, rather than a statement, is at fault."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "57P", "25P03"))


def _parse_seconds(options: dict[str, str], name: str, default: float) -> float:
    text = options.get(name, str(default))
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) or not 0.5 <= float(text) <= 3600:
        raise ConfigurationError(f"{name}= in the store's URL must be a number from 0.5 to 3600")
    return float(text)
