"""Registered engines and agent profiles, shared with other processes."""

from typing import Any

from delta_agents.store.driver import Tx
from delta_agents.text import dump_json, load_json


def record_agent(tx: Tx, name: str, profile: dict[str, Any]) -> None:
    tx.execute_shared(
        "INSERT INTO agents (name, profile) VALUES (?, ?)"
        " ON CONFLICT (name) DO UPDATE SET profile = excluded.profile",
        (name, dump_json(profile)),
    )


def find_profile(tx: Tx, name: str) -> dict[str, Any] | None:
    row = tx.fetch_one("SELECT profile FROM agents WHERE name = ?", (name,))
    return load_json(row[0]) if row else None


def read_profiles(tx: Tx) -> list[dict[str, Any]]:
    return [
        load_json(profile)
        for (profile,) in tx.fetch_all("SELECT profile FROM agents ORDER BY name")
    ]


def read_engines(tx: Tx) -> dict[str, list[str]]:
    """Return the agents of each registered engine, live or dead."""
    return {
        engine_id: load_json(agents)
        for engine_id, agents in tx.fetch_all("SELECT id, agents FROM engines")
    }


def retire_engine(tx: Tx, engine_id: str) -> None:
    """Stop assigning tasks to an engine. It stays live for as long as its driver reports so."""
    tx.execute("UPDATE engines SET agents = '[]' WHERE id = ?", (engine_id,))


def delete_engine(tx: Tx, engine_id: str) -> None:
    tx.execute("DELETE FROM engines WHERE id = ?", (engine_id,))
