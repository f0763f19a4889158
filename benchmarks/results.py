"""A run's samples, as stored in JSON."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

type Cell = dict[str, Any]
"""`status` (`ok`, `timeout` or `error`), `seconds` and `samples`."""


@dataclass
class Results:
    environment: dict[str, str] = field(default_factory=dict)
    cells: dict[str, dict[str, Cell]] = field(default_factory=dict)
    """By workload, then by peer."""

    @classmethod
    def read_files(cls, paths: Iterable[Path]) -> Results:
        """Where several files have the same workload and peer, the last one takes precedence."""
        merged = cls()
        for path in paths:
            document = json.loads(path.read_text())
            merged.environment |= document["environment"]
            for workload, cells in document["cells"].items():
                merged.cells.setdefault(workload, {}).update(cells)
        return merged

    def add_cell(self, workload: str, peer: str, cell: Cell) -> None:
        """Merge `cell` with earlier rounds, keeping the first status that is not `ok`."""
        cells = self.cells.setdefault(workload, {})
        pooled = cells.setdefault(peer, {"status": "ok", "seconds": 0, "samples": []})
        pooled["seconds"] += cell["seconds"]
        pooled["samples"] += cell["samples"]
        if pooled["status"] == "ok":
            pooled["status"] = cell["status"]

    def write_file(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f"{path.name}.tmp")
        temporary_path.write_text(json.dumps(vars(self), indent=1))
        temporary_path.replace(path)

    def get_status(self, workload: str, peer: str) -> str:
        return self.cells.get(workload, {}).get(peer, {}).get("status", "not run")

    def get_samples(self, workload: str, peer: str) -> list[dict[str, Any]]:
        return self.cells.get(workload, {}).get(peer, {}).get("samples", [])

    def get_value(self, workload: str, peer: str, key: str) -> float | None:
        """The mean of a measure, or its maximum if it is a peak or a worst case."""
        if key == "bytes_per_step":
            empty_bytes, full_bytes = (
                self.get_value(workload, peer, f"bytes_{n}") for n in (0, 200)
            )
            return (
                None
                if empty_bytes is None or full_bytes is None
                else (full_bytes - empty_bytes) / 200
            )
        values = [sample[key] for sample in self.get_samples(workload, peer) if key in sample]
        if not values:
            return None
        return max(values) if key in ("peak_mb", "stall_ms", "growth") else fmean(values)
