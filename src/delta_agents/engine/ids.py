"""Validation of ids, and the error for an unknown id."""

import inspect
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Protocol, cast

from delta_agents.errors import NotFoundError
from delta_agents.records import Result
from delta_agents.text import truncate_text

_NOUNS = {"msg": "message", "call": "unresolved call"}
_SHORT_ID = re.compile("(?:[a-z]+_)?[0-9a-fA-F]{6,19}|[0-9a-fA-F]{20}")


class IdExpander(Protocol):
    async def expand_id(
        self, prefix: str, kind: str = "task", *, key: str | None = None
    ) -> str: ...


def is_short_id(value: object) -> bool:
    """Whether `value` is the start of an id, with at least six digits."""
    return isinstance(value, str) and _SHORT_ID.fullmatch(value) is not None


async def expand_short_id(engine: IdExpander, value: str, kind: str, key: str | None = None) -> str:
    """Return the full id. The kind `goal` covers tasks and queued goals."""
    if not is_short_id(value):
        return value
    if kind == "goal":
        with suppress(NotFoundError):
            return await engine.expand_id(value, "task", key=key)
        with suppress(NotFoundError):
            return await engine.expand_id(value, "msg", key=key)
        raise build_not_found_error("task", value)
    return await engine.expand_id(value, kind, key=key)


def accept_short_id[F: Callable[..., Awaitable[Any]]](
    parameter: str, kind: str
) -> Callable[[F], F]:
    """Let an engine's method take a short id for `parameter`."""

    def decorate(method: F) -> F:
        index = inspect.unwrap(method).__code__.co_varnames.index(parameter) - 1

        @wraps(method)
        async def call_with_full_id(engine: IdExpander, /, *args: Any, **kwargs: Any) -> Any:
            if index < len(args) and is_short_id(args[index]):
                full_id = await expand_short_id(engine, args[index], kind)
                args = (*args[:index], full_id, *args[index + 1 :])
            elif is_short_id(kwargs.get(parameter)):
                full_id = await expand_short_id(engine, kwargs[parameter], kind, kwargs.get("key"))
                kwargs[parameter] = full_id
            return await method(engine, *args, **kwargs)

        return cast(F, call_with_full_id)

    return decorate


def check_id(kind: str, full_id: object) -> None:
    if not could_be_id(full_id):
        raise build_not_found_error(kind, full_id)


def get_target_id(target: Result | str) -> str:
    target_id = target.id if isinstance(target, Result) else target
    if not is_short_id(target_id):
        check_id("task", target_id)
    return target_id


def get_id_kind(target_id: str) -> str:
    return "msg" if target_id.startswith("msg_") else "task"


def could_be_id(value: object) -> bool:
    return isinstance(value, str) and len(value) < 64 and value.isascii() and value.isidentifier()


def build_not_found_error(kind: str, requested_id: object) -> NotFoundError:
    return NotFoundError(
        f"no {_NOUNS.get(kind, kind)} has the id {truncate_text(str(requested_id), 80)!r}"
    )
