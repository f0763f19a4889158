"""What a worker keeps, read from Linux's /proc, and whether it grows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple


class Sample(NamedTuple):
    memory_mb: float
    threads: int
    connections: int
    """Open files and sockets."""
    holds: int


_TOLERANCE = Sample(memory_mb=5, threads=4, connections=6, holds=10)


def take_sample(pids: Sequence[int], holds: int) -> Sample:
    """The largest of each among the workers."""
    each = []
    for pid in pids:
        with suppress(FileNotFoundError):
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            status = dict(line.split(":", 1) for line in lines)
            memory = int(status["VmRSS"].split()[0]) / 1024
            each.append((memory, int(status["Threads"]), len(os.listdir(f"/proc/{pid}/fd"))))
    return Sample(*map(max, zip(*each, strict=True)), holds)


def get_quarter_medians(samples: Sequence[Sample]) -> list[Sample]:
    """The medians of each quarter of the run."""
    size = len(samples) // 4
    parts = [samples[n * size : (n + 1) * size] for n in range(4)]
    return [Sample(*map(median, zip(*part, strict=True))) for part in parts]


def find_growth(samples: Sequence[Sample]) -> Iterator[str]:
    """The first quarter is left out: caches and pools fill in it."""
    _, early, _, late = get_quarter_medians(samples)
    for name, before, after, leeway in zip(Sample._fields, early, late, _TOLERANCE, strict=True):
        if after > before + leeway:
            yield f"leak: {name} grew from {before:.0f} to {after:.0f}"
