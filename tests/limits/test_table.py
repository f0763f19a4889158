"""The manual's table of limits gives the values that the code has."""

from dataclasses import asdict
from pathlib import Path

import pytest

from delta_agents import Delta, limits

TABLE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text().splitlines()
ROWS = {
    "SUBTASK_SLOTS": "Active subtasks",
    "CALLS_PER_REPLY": "Calls in one reply",
    "ARGUMENT_BYTES": "One call's arguments",
    "RESULT_BYTES": "One call's result",
    "RESULT_ITEMS": "Items read from the iterators",
    "ATTACHMENTS_PER_RESULT": "Images and PDFs in one result",
    "HISTORY_BYTES": "A conversation given to",
    "JSON_DEPTH": "Nesting of such JSON",
    "NAME_LENGTH": "A key, idempotency key",
    "ATTACHMENTS_PER_GOAL": "Attachments of one goal",
    "SEARCH_LENGTH": "The text of a task search",
    "BATCH_ITEMS": "Items in one submission of a batch",
    "BATCH_CONCURRENCY": "Concurrency of a batch",
    "PAGE_SIZE": "One page of a listing |",
    "INVALID_TURNS": "with nothing valid",
    "WAIT_MS": "A `Sleep` or a signal's timeout",
    "WAIT_UNTIL_YEAR": "The year of",
    "PENDING_SIGNALS": "Unconsumed signals",
    "QUESTION_LENGTH": "A question to the user",
    "COMPENSATION_TIMEOUT_MS": "One call of a compensating",
    "DEFERRED_CALLS": "Deferred calls of one key",
    "HANDOFFS_PER_TASK": "[Handoffs]",
    "STATE_BYTES": "[Conversation state]",
    "SKILL_FILE_BYTES": "One file of a [skill]",
    "ACCOUNT_DEPTH": "Accounts in one chain",
    "HELD_FUNDS_WAIT_SECONDS": "A wait for held funds",
    "SUBMISSION_HOLD_SECONDS": "An open hold of an `on_goal`",
    "REPLAY_INPUTS": "Approvals, answers, signals and timers",
    "RECOVERIES": "Recoveries without progress",
}


def read_stated_limit(mention):
    [row] = [line for line in TABLE if mention in line]
    return row.split("|")[2].split()[0]


@pytest.mark.parametrize(("name", "default"), asdict(Delta().settings).items())
def test_the_table_has_each_setting_with_its_default(name, default):
    assert read_stated_limit(f"| `{name}` |").rstrip(",") == (
        "None" if default is None else f"{default:,}"
    )


@pytest.mark.parametrize("name", [name for name in vars(limits) if name.isupper()])
def test_the_table_has_each_fixed_limit(name):
    assert read_stated_limit(ROWS[name]) == f"{getattr(limits, name):,}"
