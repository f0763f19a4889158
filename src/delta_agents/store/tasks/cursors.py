"""Each journal reader's position, and the process that may advance it."""

from delta_agents.store.driver import Tx

UNSTARTED = -1


def claim_cursor(tx: Tx, name: str, holder: str, now: int, until: int) -> int | None:
    """Claim a cursor and return its position, or None while another process holds it."""
    tx.execute(
        "INSERT INTO cursors (name, position) VALUES (?, ?) ON CONFLICT (name) DO NOTHING",
        (name, UNSTARTED),
    )
    rows = tx.fetch_all(
        "UPDATE cursors SET holder = ?, held_until = ?"
        " WHERE name = ? AND (holder IS NULL OR holder = ? OR held_until < ?) RETURNING position",
        (holder, until, name, holder, now),
    )
    return rows[0][0] if rows else None


def advance_cursor(tx: Tx, name: str, holder: str, position: int, until: int) -> bool:
    """Save the position and extend the claim. False if another process now holds the cursor."""
    return bool(
        tx.fetch_all(
            "UPDATE cursors SET position = ?, held_until = ? WHERE name = ? AND holder = ?"
            " RETURNING name",
            (position, until, name, holder),
        )
    )


def release_cursor(tx: Tx, name: str, holder: str) -> None:
    sql = "UPDATE cursors SET holder = NULL, held_until = NULL WHERE name = ? AND holder = ?"
    tx.execute(sql, (name, holder))
