"""NOTIFY from other machines' commits. The engine's polling covers missed notifications."""

import asyncio
import logging
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import psycopg
from psycopg import sql

from delta_agents.store.postgres.address import Address
from delta_agents.store.postgres.pipeline import PipelinedConnection

log = logging.getLogger("delta_agents")
_DEBOUNCE_SECONDS = 0.004
"""After a notification, further ones wait this long and count as one."""
_RECONNECT_SECONDS = 0.5
_START_DELAY_SECONDS = 0.05
"""An engine that closes sooner, as that of a CLI command does, needs no connection to listen."""


class NotificationListener:
    """One connection, on a thread, for every channel. Callbacks run on the event loop."""

    def __init__(self, address: Address, own_payload: str) -> None:
        self._address = address
        self._own_payload = own_payload
        self._loop = asyncio.get_running_loop()
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._stopping = threading.Event()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._thread = threading.Thread(
            target=self._listen_forever, name="delta-listen", daemon=True
        )

    def add_callback(self, channel: str, callback: Callable[[], None]) -> None:
        self._callbacks = {**self._callbacks, channel: callback}
        if self._thread.ident is None:
            self._thread.start()
        elif self._thread.is_alive():
            self._wakeup_writer.send(b".")

    def stop_listening(self) -> None:
        self._stopping.set()
        self._wakeup_writer.close()
        if self._thread.is_alive():
            self._thread.join()
        self._wakeup_reader.close()

    def _listen_forever(self) -> None:
        warned, delay_seconds = False, _START_DELAY_SECONDS
        while not self._stopping.wait(delay_seconds):
            try:
                with PipelinedConnection.connect_to(
                    self._address, **self._address.listen_options
                ) as connection:
                    warned = False
                    # A pooler would leave LISTEN active on a connection that other clients reuse.
                    if not connection.pooled:
                        with suppress(RuntimeError):  # The loop closed with the engine open.
                            self._receive_notifications(connection)
                return
            except psycopg.Error as error:
                if not warned:
                    log.warning("polling until it can listen: %s", self._address.build_error(error))
                warned = True
            delay_seconds = _RECONNECT_SECONDS

    def _receive_notifications(self, connection: PipelinedConnection) -> None:
        channels: set[str] = set()
        with selectors.DefaultSelector() as selector:
            selector.register(connection.fileno(), selectors.EVENT_READ)
            selector.register(self._wakeup_reader, selectors.EVENT_READ)
            while not self._stopping.is_set():
                # A new channel counts as notified, to cover commits from before its LISTEN.
                new_channels = self._callbacks.keys() - channels
                for channel in new_channels:
                    connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
                channels |= new_channels
                connection.pgconn.consume_input()
                while note := connection.pgconn.notifies():
                    if note.extra.decode() != self._own_payload:
                        new_channels.add(note.relname.decode())
                for callback in {self._callbacks[channel] for channel in new_channels}:
                    self._loop.call_soon_threadsafe(callback)
                self._stopping.wait(_DEBOUNCE_SECONDS)
                if any(key.fileobj is self._wakeup_reader for key, _ in selector.select()):
                    self._wakeup_reader.recv(4096)
