"""Finding tasks by their text, age, code or account."""

import re
from typing import Any, NamedTuple

from delta_agents.text import dump_json

type Condition = tuple[str, Any]
"""SQL on the `tasks` table, with its one parameter."""

_HAS_TEXT = "EXISTS (SELECT 1 FROM task_texts WHERE task = tasks.n AND {})"
_ACCOUNT_SUBTREE = (
    "WITH RECURSIVE subtree (name) AS (SELECT name FROM accounts WHERE name = ? UNION SELECT a.name"
    " FROM subtree s JOIN accounts a ON a.parent = s.name OR a.family = s.name)"
    " SELECT name FROM subtree"
)
_IN_ACCOUNT = f"account <> '' AND account IN ({_ACCOUNT_SUBTREE})"
_LIKE_SPECIAL = re.compile(r"[\\%_]")
_TRIGRAM_LENGTH = 3


class TaskSearch(NamedTuple):
    words: tuple[str, ...] = ()
    """Each must be part of a word of the task."""
    since_ms: int | None = None
    before_ms: int | None = None
    code: str | None = None
    account: str | None = None

    def build_row_conditions(self) -> list[Condition]:
        """The conditions that need no row of `task_texts`."""
        conditions: list[Condition] = [
            (sql, value)
            for sql, value in (
                ("created_at >= ?", self.since_ms),
                ("created_at < ?", self.before_ms),
            )
            if value is not None
        ]
        if self.code:
            # A member as it is serialized in `facts`. Quotes in a value are escaped, so no value
            # can match it.
            member = dump_json({"code": self.code})[1:-1]
            conditions.append(("replace(facts, ?, '') <> facts", member))
        return conditions

    def build_text_conditions(self) -> list[Condition]:
        """The conditions that read one row of `task_texts` per task."""
        sql = _HAS_TEXT.format("words LIKE ? ESCAPE '\\'")
        conditions = [(sql, f"%{_LIKE_SPECIAL.sub(r'\\\g<0>', word)}%") for word in self.words]
        if self.account:
            conditions.append((_HAS_TEXT.format(_IN_ACCOUNT), self.account))
        return conditions

    def build_index_conditions(self, is_postgres: bool) -> list[Condition]:
        """Select from an index a superset of the tasks that meet the text conditions."""
        sql = "n = ANY (ARRAY({}))" if is_postgres else "n IN ({})"
        trigrams = dict.fromkeys(
            word[start : start + _TRIGRAM_LENGTH]
            for word in self.words
            for start in range(len(word) - _TRIGRAM_LENGTH + 1)
        )
        if trigrams and is_postgres:
            matches = "SELECT task FROM task_texts WHERE list_trigrams(words) @> list_trigrams(?)"
            return [(sql.format(matches), " ".join(trigrams))]
        if trigrams:
            matches = "SELECT rowid FROM task_text_index WHERE task_text_index MATCH ?"
            query = " ".join(f'"{trigram.replace('"', '""')}"' for trigram in trigrams)
            return [(sql.format(matches), query)]
        if self.account:
            return [(sql.format(f"SELECT task FROM task_texts WHERE {_IN_ACCOUNT}"), self.account)]
        return []


def split_words(text: str) -> tuple[str, ...]:
    """Return the distinct case-folded words, with one character per UTF-8 byte.

    A word of one Chinese or two Cyrillic characters then has a trigram, which the index needs.
    """
    words = dict.fromkeys(text.casefold().replace("\0", " ").split())
    return tuple(word.encode(errors="replace").decode("latin-1") for word in words)
