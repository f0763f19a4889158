"""What a soak keeps of a violation: the store, the observations and the relevant journals."""

import json
import re
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from delta_agents.store.driver import Tx
from proving.environment import Observation
from tests.support.postgres import find_binaries

_IDENTIFIER = re.compile(r"\b(?:(?:task|msg)_[0-9a-f]+|r[0-9a-f]{8,12}|goal-\d+)\b")
_ENTRY_LENGTH = 400


def format_journals(
    tx: Tx, violations: Sequence[str], observations: Sequence[Observation]
) -> Iterator[str]:
    """Yield the entries and effects of each tree that mentions an identifier in `violations`."""
    identifiers = set(_IDENTIFIER.findall(" ".join(violations)))
    rows = tx.fetch_all(
        "SELECT t.facts, j.at, t.id, t.agent, j.kind, j.data FROM journal j"
        " JOIN tasks t ON t.n = j.task ORDER BY j.id"
    )
    trees = {task_id: json.loads(facts)["tree"] for facts, _, task_id, *_ in rows}
    involved_trees = {
        trees[task_id]
        for _, _, task_id, _, _, data in rows
        if not identifiers.isdisjoint([task_id, *_IDENTIFIER.findall(data)])
    }
    for _, at, task_id, agent, kind, data in rows:
        if trees[task_id] in involved_trees:
            yield f"{at} {task_id} {agent} {kind} {data[:_ENTRY_LENGTH]}"
    for each in observations:
        if each.kind == "effect" and trees.get(each.task_id) in involved_trees:
            yield f"effect {each.task_id} {each.name} {each.ref} {each.idempotency_key}"


def save_store(store: str, observations: Sequence[Observation]) -> Path:
    """Return a new directory with `observations` and a SQLite copy or SQL dump of `store`."""
    directory = Path(tempfile.mkdtemp(prefix="delta-soak-"))
    lines = (f"{json.dumps(each._asdict())}\n" for each in observations)
    (directory / "observations.jsonl").write_text("".join(lines))
    if store.startswith("postgresql://"):
        server_url = store.partition("?")[0]  # libpq refuses the engine's own options.
        command = [find_binaries() / "pg_dump", "--file", directory / "delta.sql", server_url]
        subprocess.run(command, check=True)
    else:
        with closing(sqlite3.connect(store)) as connection:
            connection.execute("VACUUM INTO ?", (str(directory / "delta.db"),))
    return directory
