"""The store's format version, and the migrations that lead to it."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from delta_agents.errors import StoreError

FORMAT = 2
_MIGRATIONS = Path(__file__).with_name("migrations")


def build_migration(stored_version: int, where: str, dialect: str, **types: str) -> str:
    """Return the SQL that migrates a store from `stored_version` to the current format."""
    if stored_version > FORMAT:
        raise StoreError(
            f"the store at {where} has format {stored_version}, "
            "from a newer release; this one reads up to "
            f"format {FORMAT}. Upgrade delta-agents, or use another store."
        )
    return _read_scripts(range(stored_version + 1, FORMAT + 1), dialect).format_map(
        defaultdict(str, types)
    )


def require_tables(stored_version: int, present: Collection[str], where: str) -> None:
    """Refuse a store that lacks a table of its format, before anything is spent on its tasks."""
    script = _read_scripts(range(1, stored_version + 1), "")
    dropped = re.findall(r"DROP TABLE (\w+)", script)
    expected = [name for name in re.findall(r"CREATE TABLE (\w+)", script) if name not in dropped]
    if missing := [name for name in expected if name not in present]:
        raise StoreError(
            f"cannot use the store at {where}: it is damaged, with no table {missing[0]!r}. "
            "Restore it whole from a back-up, or use another store."
        )


def _read_scripts(versions: range, dialect: str) -> str:
    paths = [
        _MIGRATIONS / f"{version:04}{suffix}.sql"
        for version in versions
        for suffix in ("", f".{dialect}")
    ]
    return "".join(path.read_text("utf-8") for path in paths if path.exists())
