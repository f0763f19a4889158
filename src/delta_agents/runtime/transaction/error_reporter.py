"""Reporting exceptions from users' code without storing or logging their text."""

import logging
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

log = logging.getLogger("delta_agents")

type Defer = Callable[[Callable[[], None]], None]


class ErrorReporter:
    def __init__(self, on_error: Callable[[BaseException], object] | None) -> None:
        self._on_error = on_error

    def report_error(self, error: BaseException, origin: str, defer: Defer | None = None) -> None:
        """Log the type and the frames of `error`. Only `on_error` gets its text.

        Inside a transaction, pass its `after_commit` as `defer`: `on_error` is users' code.
        """
        frames = traceback.extract_tb(error.__traceback__)
        traceback_lines = "".join(
            f'\n  File "{f.filename}", line {f.lineno}, in {f.name}' for f in frames
        )
        log.warning("%s raised %s%s", origin, type(error).__name__, traceback_lines)
        if defer:
            defer(partial(self._call_on_error, error))
        else:
            self._call_on_error(error)

    def _call_on_error(self, error: BaseException) -> None:
        if self._on_error:
            with suppress(Exception):
                self._on_error(error)
