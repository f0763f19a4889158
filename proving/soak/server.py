"""A throwaway PostgreSQL server that can be crashed, and whose clock can be set."""

import os
import tempfile
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from typing import Self
from unittest.mock import patch

import psycopg

from tests.support.postgres import Cluster

LEASE_SECONDS = 1


class Server(ExitStack):
    def __init__(self, folder: Path | None = None, libfaketime: Path | None = None) -> None:
        """Its data goes in `folder`. Its clock moves only if it runs under `libfaketime`."""
        super().__init__()
        self._cluster = Cluster(durable=True, max_wal_size="64MB")
        self.store = f"{self._cluster.url}?lease_seconds={LEASE_SECONDS}"
        self._directory, self._libfaketime = folder, libfaketime
        self._modes = cycle(("immediate", "fast"))

    def __enter__(self) -> Self:
        clock_folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        clock_folder.chmod(0o755)  # The server may run as another user.
        self._clock = clock_folder / "offset"
        self.set_clock(0)
        with self._build_environment(), patch.object(tempfile, "tempdir", self._directory):
            self.enter_context(self._cluster)
        return self

    def restart_server(self) -> None:
        """By turns a crash and a clean shutdown."""
        with self._build_environment():
            self._cluster.restart_server(next(self._modes))

    def ensure_running(self) -> None:
        """Start it again if it has stopped, as it may when it cannot write its log."""
        try:
            psycopg.connect(self._cluster.url).close()
        except psycopg.OperationalError:
            with suppress(RuntimeError):  # Nothing of it may be left to stop.
                self._cluster.stop_server("immediate")
            self._cluster.running = False
            self.restart_server()

    def set_clock(self, offset_ms: int) -> None:
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{offset_ms // 1000:+}\n")
        draft.replace(self._clock)

    def _build_environment(self):
        faked = {
            "LD_PRELOAD": str(self._libfaketime),
            "FAKETIME_TIMESTAMP_FILE": str(self._clock),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DISABLE_SHM": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
        return patch.dict(os.environ, faked if self._libfaketime else {})
