"""Classifying an exception from an action: whether its side effect may have happened."""

import errno
import re
from collections.abc import Iterator

from delta_agents.errors import ActionError, CallNotSentError

# Matched by class name, since each client library defines its own hierarchy.
_TRANSPORT_ERROR_NAME = re.compile(
    "Timeout|TimedOut|Deadline|Cancelled|[Cc]onnect|Transport|Network|Protocol|Socket|SSL|gaierror"
    "|Incomplete|ChunkedEncoding|ClientPayload|ReadError|WriteError|EOFError|EndOfStream"
    "|BrokenResource|BadStatusLine|URLError|RpcError|OperationalError|InterfaceError"
)
_NETWORK_ERRNOS = {errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.EHOSTUNREACH}
_REQUEST_TIMEOUT_STATUS = 408


def is_outcome_uncertain(error: BaseException) -> bool:
    """False only for a plain `ActionError`: one not caused by a timeout or transport error.

    An exception group is always uncertain, because its other tasks were cancelled at any point.
    """
    if isinstance(error, CallNotSentError):
        return False
    return not isinstance(error, ActionError) or any(map(_is_transport_error, _walk_causes(error)))


def _walk_causes(error: BaseException) -> Iterator[BaseException]:
    """Includes a context that `from None` suppresses, which only shortens the traceback."""
    pending: list[BaseException | None] = [error]
    visited: set[int] = set()
    while pending:
        current = pending.pop()
        if current is not None and id(current) not in visited:
            visited.add(id(current))
            yield current
            pending += [current.__cause__, current.__context__]
            if isinstance(current, BaseExceptionGroup):
                pending += current.exceptions


def _is_transport_error(error: BaseException) -> bool:
    if isinstance(error, ActionError):
        return False
    if status := _get_http_status(error):
        # A proxy returns 5xx when the service behind it did not respond.
        return status >= 500 or status == _REQUEST_TIMEOUT_STATUS
    if isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS:
        return True
    return any(_TRANSPORT_ERROR_NAME.search(base.__name__) for base in type(error).__mro__)


def _get_http_status(error: BaseException) -> int | None:
    """Reads instance attributes only, since a library's property may raise or warn."""
    attributes = vars(error) | getattr(vars(error).get("response"), "__dict__", {})
    for name in ("status_code", "http_status", "status", "code"):
        if isinstance(status := attributes.get(name), int) and 400 <= status < 600:
            return status
    return None
