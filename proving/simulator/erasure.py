"""Erasing a key or an account during a run, through processes that may crash at any write."""

import json
import random
from contextlib import suppress

from delta_agents import Delta, DeltaError
from delta_agents.store.billing import account_changes
from delta_agents.store.driver import Tx
from delta_agents.store.maintenance.customer_tables import SEARCH_INDEXES
from proving.environment import format_key_marker
from proving.team import ACCOUNT_CHAINS


class Erasure:
    def __init__(self, rng: random.Random, tx: Tx, keys: list[str | None]) -> None:
        self._tx = tx
        named_keys = [key for key in keys if key]
        self.key = rng.choice(named_keys) if named_keys and rng.random() < 0.6 else None
        members = [name for name in ACCOUNT_CHAINS if ":" in name]
        self.account = None if self.key else rng.choice(members)
        self.is_done = False
        self._erased_ids: set[str] = set()
        self._kept_ids: set[str] = set()

    def record_store(self) -> None:
        """Note which tasks must go and which must stay."""
        names = account_changes.list_subtree(self._tx, self.account) if self.account else []
        for task_id, key, facts in self._tx.fetch_all("SELECT id, key, facts FROM tasks"):
            is_erased = key == self.key or json.loads(facts).get("account") in names
            (self._erased_ids if is_erased else self._kept_ids).add(task_id)

    async def erase_customer(self, delta: Delta) -> None:
        with suppress(DeltaError):
            await delta.erase(key=self.key, account=self.account)
            self.is_done = True

    def find_violations(self) -> list[str]:
        """Reads every table of the real schema, not the engine's list of them."""
        tx = self._tx
        stored_ids = {task_id for (task_id,) in tx.fetch_all("SELECT id FROM tasks")}
        found = [f"erasure: {each} was erased too" for each in sorted(self._kept_ids - stored_ids)]
        found += [f"erasure: {each} is stored" for each in sorted(self._erased_ids & stored_ids)]
        # Others' work on a shared key may refer to an erased task, such as a goal queued behind it.
        texts = [format_key_marker(self.key), *sorted(self._erased_ids)] if self.key else []
        name = self.key or self.account
        for (table,) in tx.fetch_all("SELECT name FROM sqlite_master WHERE type = 'table'"):
            if table.startswith(SEARCH_INDEXES) or table == "topic_notifications":
                continue
            for row in tx.fetch_all(f"SELECT * FROM {table}"):
                if name in row or any(text in repr(row) for text in texts):
                    found.append(f"erasure: {table} has a row of {name!r}")
                    break
        return found
