"""The `remember` and `recall` tools."""

from delta_agents.governance.gateway import Arguments
from delta_agents.governance.ledger import Shortfall
from delta_agents.runtime.builtins.signatures import (
    TEXT,
    CompactSignature,
)
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.lifecycle import memory
from delta_agents.runtime.transaction.step import StepContext, build_budget_failure
from delta_agents.text import dump_json

_RECALL_LIMIT = 5


def _store_memory(step: StepContext, _: Call, arguments: Arguments) -> entries.CallResult:
    memory_id = step.unit_of_work.services.clock.new_id("memory")
    stored = memory.store_memory(step.unit_of_work, step.task, memory_id, arguments["text"])
    if isinstance(stored, Shortfall):
        raise build_budget_failure(step.task, stored, "remember")
    return entries.CallResult(text="Remembered.")


def _recall_memories(step: StepContext, _: Call, arguments: Arguments) -> entries.CallResult:
    matches = memory.recall_memories(
        step.unit_of_work, step.task, arguments["query"], _RECALL_LIMIT
    )
    if isinstance(matches, Shortfall):
        raise build_budget_failure(step.task, matches, "recall")
    return entries.CallResult(
        text=dump_json([memory.text for memory in matches]) if matches else "No notes match."
    )


REMEMBER = BuiltinTool(
    name="remember",
    description="Keep a note for later tasks.",
    signature=CompactSignature("remember", {"text": TEXT}, text=(str, ...)),
    handler=_store_memory,
    is_offered=lambda task: task.agent.memory,
)
RECALL = BuiltinTool(
    name="recall",
    description="Search your notes by keywords.",
    signature=CompactSignature("recall", {"query": TEXT}, query=(str, ...)),
    handler=_recall_memories,
    is_offered=lambda task: task.agent.memory,
)
