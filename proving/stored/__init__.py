"""Stores in a released format, left by a killed process, which every later release must finish."""

import gzip
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "tests" / "faults" / "stores"
_SUFFIXES = {"sqlite": "db", "postgres": "sql"}


def get_fixture_path(kind: str, version: int) -> Path:
    return FIXTURE_DIRECTORY / f"format-{version}.{kind}.{_SUFFIXES[kind]}.gz"


def read_fixture(kind: str, version: int) -> bytes:
    """A SQLite file, or a dump of a PostgreSQL database."""
    return gzip.decompress(get_fixture_path(kind, version).read_bytes())
