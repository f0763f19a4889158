"""Handlers for the signals that stop a process."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

type Handler = Callable[[int, FrameType | None], object] | int | None


def set_stop_handler(handler: Handler) -> dict[signal.Signals, Handler]:
    """Handle SIGINT and SIGTERM, and return the handlers that this replaces."""
    if threading.current_thread() is not threading.main_thread():
        return {}  # Python lets no other thread set a handler.
    return {
        signal_number: signal.signal(signal_number, handler)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }


def restore_handlers(previous_handlers: dict[signal.Signals, Handler]) -> None:
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)
