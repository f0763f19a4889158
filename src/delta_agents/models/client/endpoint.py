"""Where a model's requests go, and with which key."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

from delta_agents.errors import ConfigurationError, format_unknown_name
from delta_agents.models.hosts import HOSTS, UNKNOWN_HOST, Host, find_host

_HEADER_TEXT = re.compile(r"[ -~]*")


class Endpoint:
    """An address, the profile of the host behind it, and its secrets."""

    def __init__(
        self,
        usual_host: str,
        host: str | None,
        base_url: str | None,
        api_key: str | None,
        headers: Mapping[str, str],
    ) -> None:
        if host is not None and host not in HOSTS:
            raise ConfigurationError(format_unknown_name("host", host, HOSTS))
        named = HOSTS[host or usual_host]
        address = base_url or _read_url_from_environment(named) or named.url
        self.url, self.query, hostname = _split_url(address) if address else ("", {}, "")
        owner = find_host(hostname)
        self.host = owner or (named if host else UNKNOWN_HOST)
        self.is_vendor = owner is not None
        if owner and owner.fixed_prices and hostname not in owner.domains:
            self.host = replace(owner, fixed_prices=False)  # A region's address may cost more.
        self.headers = dict(headers)
        for name, value in self.headers.items():
            _check_header_text(f"{name}{value}", f"the header {name!r}")
        # A vendor's key from the environment never goes to an address that only the code names.
        self._key_variables = (self.host if base_url and not host else named).key_variables
        self._key = _validate_key(api_key or "")

    def get_api_key(self) -> str:
        """The API key, which is blank for a server that may need none."""
        if self._key:
            return self._key
        if not self.url:
            raise ConfigurationError(
                f"host {self.host.name!r} has no address; set {self.host.url_variable} "
                "or pass base_url="
            )
        candidates = (os.environ.get(variable) for variable in self._key_variables)
        self._key = _validate_key(next(filter(None, candidates), ""))
        if self.is_vendor and not self._key:
            raise ConfigurationError(f"host {self.host.name!r} needs an API key; {self.key_remedy}")
        return self._key

    @property
    def origin(self) -> str:
        return urlsplit(self.url).netloc or self.host.name

    @property
    def key_remedy(self) -> str:
        variables = "".join(f"set {variable} or " for variable in self._key_variables[:1])
        return f"{variables}pass api_key="

    def get_secrets(self) -> list[str]:
        return [self._key, *self.headers.values(), *self.query.values()]


def _read_url_from_environment(host: Host) -> str | None:
    address = os.environ.get(host.url_variable or "", "").strip().rstrip("/")
    return address.removesuffix(host.url_suffix) + host.url_suffix if address else None


def _split_url(address: str) -> tuple[str, dict[str, str], str]:
    """The address without its query, the query, and the host name."""
    try:
        parts = urlsplit(address)
        usable = parts.scheme in ("http", "https") and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        usable = False
    if not usable or not parts.hostname:
        # The address may hold a password, so it is not quoted.
        raise ConfigurationError(
            "a model's base URL must look like 'https://host/v1'; "
            "credentials go in api_key= or headers="
        )
    url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    return url, dict(parse_qsl(parts.query)), parts.hostname


def _validate_key(key: str) -> str:
    if not isinstance(key, str):
        raise ConfigurationError(f"api_key must be a str, not a {type(key).__name__}")
    _check_header_text(key.strip(), "the API key")
    return key.strip()


def _check_header_text(text: str, subject: str) -> None:
    if not _HEADER_TEXT.fullmatch(text):
        raise ConfigurationError(
            f"{subject} has a line break or a non-ASCII character; copy it again"
        )
