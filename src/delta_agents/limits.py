"""Fixed limits, each set well above real use. `docs/limits.md` lists them with the settings."""

SUBTASK_SLOTS = 2
CALLS_PER_REPLY = 256
ARGUMENT_BYTES = 1_000_000
RESULT_BYTES = 32_000_000
HISTORY_BYTES = 32_000_000
"""Of a conversation that `set_history` imports."""
STATE_BYTES = 1_000_000
RESULT_ITEMS = 100_000
"""Read from the generators and other iterators of one result."""
ATTACHMENTS_PER_RESULT = 20
SKILL_FILE_BYTES = 10_000_000
JSON_DEPTH = 100
NAME_LENGTH = 256
"""Of a key, an idempotency key, or the name of whoever decides an approval."""
ATTACHMENTS_PER_GOAL = 100
SEARCH_LENGTH = 256
BATCH_ITEMS = 1_000_000
"""In one submission."""
BATCH_CONCURRENCY = 10_000
PAGE_SIZE = 10_000
SUBMISSION_HOLD_SECONDS = 60
HELD_FUNDS_WAIT_SECONDS = 30
"""How long `reserve` and `ask_model` wait for funds that other tasks hold on an account."""
ACCOUNT_DEPTH = 8
"""Accounts in one chain of parents."""
DEFERRED_CALLS = 20
"""Of one key, awaiting approval or running."""
HANDOFFS_PER_TASK = 5
INVALID_TURNS = 3
RECOVERIES = 3
WAIT_MS = 100 * 365 * 24 * 3600 * 1000
WAIT_UNTIL_YEAR = 2200
PENDING_SIGNALS = 1000
"""Of one name, sent to one goal and not yet consumed."""
QUESTION_LENGTH = 10_000
COMPENSATION_TIMEOUT_MS = 300_000
"""For a compensating action with no `timeout_ms`, since the task's duration does not limit it."""
REPLAY_INPUTS = 1000
"""Approvals, answers, signals and timers that one replay supplies."""
