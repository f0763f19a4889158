"""Procrastinate's migrations, in the order that its rolling upgrade needs.

A release's `pre` scripts keep the previous release working, and run before the new code does. Its
`post` scripts remove what the previous release used, and run only once no engine has that one.
Procrastinate does not track its migrations, so the store keeps the name of the last.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from delta_agents.errors import StoreError, build_missing_extra_error
from delta_agents.store.postgres.address import Address
from delta_agents.store.postgres.transaction import PostgresTx

# Through JSON, since a store of format 1 has no such column.
_OLDEST_LIVE_ENGINE = (
    "SELECT min(coalesce(to_jsonb(engines) ->> 'procrastinate', '') COLLATE \"C\") FROM engines"
    " WHERE lease_until > extract(epoch FROM clock_timestamp()) * 1000"
)


@cache
def list_migrations() -> list[Path]:
    """Return the migrations of the installed Procrastinate version, oldest first."""
    spec = find_spec("procrastinate")  # Only workers incur the import time.
    if spec is None or spec.origin is None:
        raise build_missing_extra_error("A PostgreSQL store", "postgres")
    return sorted(Path(spec.origin).with_name("sql").glob("migrations/*.sql"))


def plan_migration(tx: PostgresTx, address: Address, applied: str) -> tuple[str, str]:
    """The SQL that may run now, after the script named `applied`, and the name of its last script.

    Raises:
        StoreError: The installed version needs a script that would break a live engine.
    """
    migrations = list_migrations()
    if not applied:
        schema = migrations[0].parent.with_name("schema.sql")
        return schema.read_text("utf-8"), migrations[-1].name
    pending = [path for path in migrations if path.name > applied]
    oldest_live = tx.fetch_all(_OLDEST_LIVE_ENGINE)[0][0] if pending else None
    ready: list[Path] = []
    for path in pending:
        if _is_post(path) and oldest_live is not None and oldest_live < path.name:
            break
        ready.append(path)
    deferred = pending[len(ready) :]
    if not all(map(_is_post, deferred)):
        raise StoreError(
            f"cannot upgrade the store at {address.location}: the installed Procrastinate needs "
            f"the migration {deferred[0].name}, which would break a live engine that has an older "
            "one. Stop the old engines first, or upgrade Procrastinate one release at a time."
        )
    script = ";\n".join(path.read_text("utf-8") for path in ready)
    # CONCURRENTLY cannot run in a transaction. The table has only pending hints, so it is small.
    script = script.replace(" INDEX CONCURRENTLY ", " INDEX ")
    return script, ready[-1].name if ready else applied


def apply_deferred_migrations(tx: PostgresTx, address: Address) -> None:
    """Run the `post` scripts that were waiting for older engines to stop. The caller commits."""
    select_applied = "SELECT procrastinate FROM store_format"
    if tx.fetch_all(select_applied)[0][0] >= list_migrations()[-1].name:
        return
    tx.take_locks([address.compute_lock_id("migration", "")])
    script, last_name = plan_migration(tx, address, tx.fetch_all(select_applied)[0][0])
    if script:
        tx.connection.execute(script.encode())
        tx.change_one("UPDATE store_format SET procrastinate = ?", (last_name,))


def _is_post(path: Path) -> bool:
    return path.name.split("_")[2] == "post"
