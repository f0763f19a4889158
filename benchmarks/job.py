"""A workload's input and reporting helpers. Imports no module whose import time is measured."""

import importlib
import json
import resource
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import ModuleType
from typing import Any, Self
from urllib.parse import urlsplit
from uuid import uuid4

lazy import psycopg

from common import Setup

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
REPEATS = 3
REPEAT_TIMEOUT_SECONDS = 4.0


@dataclass(frozen=True)
class Job:
    peer: str
    directory: Path
    provider_url: str | None
    server_url: str | None
    """The URL of the PostgreSQL server, for the peers that use it."""

    def load_adapter(self) -> ModuleType:
        return importlib.import_module(f"peers.{self.peer}")

    def make_setup(self, **options: Any) -> Setup:
        database = self.create_store() if self.server_url else None
        return Setup(self.directory, self.provider_url, postgres_url=database, **options)

    def create_store(self) -> str:
        """Create an empty store of the peer's type and return its path or URL."""
        name = f"bench_{uuid4().hex}"
        if not self.server_url:
            return ":memory:" if self.peer == "delta_memory" else str(self.directory / f"{name}.db")
        with psycopg.connect(self.server_url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return urlsplit(self.server_url)._replace(path=f"/{name}").geturl()


class Stopwatch:
    """Measures wall-clock seconds and the CPU seconds of all threads of this process."""

    def __enter__(self) -> Self:
        self._started = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *_: object) -> None:
        self.wall = time.perf_counter() - self._started[0]
        self.cpu = time.process_time() - self._started[1]


def emit_sample(**sample: Any) -> None:
    print(json.dumps(sample), flush=True)


def assert_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise RuntimeError(f"wrong result: expected {expected!r:.200}, got {actual!r:.500}")


def iter_repeats(timeout_seconds: float = REPEAT_TIMEOUT_SECONDS) -> Iterator[int]:
    """Up to `REPEATS` round numbers; stops early after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    for round_number in range(REPEATS):
        yield round_number
        if time.monotonic() > deadline:
            return


async def measure_interleaved(
    rounds: int, **calls: Callable[[], Awaitable[object]]
) -> dict[str, float]:
    """Return the median µs of each call, interleaving them so that noise affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            with Stopwatch() as stopwatch:
                await call()
            times[name].append(stopwatch.wall * 1e6)
    return {name: median(durations[1:]) for name, durations in times.items()}


def get_peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6
