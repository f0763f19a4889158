"""Writing a recording's starting point into a scratch store."""

import base64
from dataclasses import replace
from typing import Any, cast

from delta_agents.engine.base import EngineBase
from delta_agents.engine.replay.recording import Recording
from delta_agents.governance.cost import Budget, apply_default_budget
from delta_agents.governance.ledger import decode_budget, encode_budget
from delta_agents.governance.provenance import Source, Trust
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.start import start_or_queue_goal
from delta_agents.runtime.provenance.journal_sources import JournalSources
from delta_agents.runtime.registry.directory import Directory
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import validate_budget
from delta_agents.store.history import conversations, handoff_rows, state_rows
from delta_agents.store.tasks import attachments
from delta_agents.store.teams import memories


def get_first_agent(recording: Recording) -> str:
    """The agent that the goal was sent to, before any handoff routed it."""
    return str(recording.spec.get("conversation", recording.spec["agent"]))


def resolve_budget(
    engine: EngineBase, recording: Recording, requested: Budget | None
) -> tuple[Budget, list[str]]:
    """`requested`, else the recorded limits, over today's defaults. Also the defaulted axes."""
    defaulted: dict[str, Any] = dict.fromkeys(recording.spec["defaulted"])
    recorded = replace(decode_budget(recording.spec["budget"]), **defaulted)
    name = get_first_agent(recording)
    own_budget = next((agent.budget for agent in engine.agents if agent.name == name), None)
    budget = validate_budget(requested) or recorded
    return apply_default_budget(budget.over(own_budget).over(engine.default_budget))


def build_task_spec(
    recording: Recording, directory: Directory, budget: Budget, defaulted: list[str]
) -> TaskSpec:
    """A goal that was sent without `allow=` gets today's default scope."""
    agent = get_first_agent(recording)
    spec = recording.spec | {
        "agent": agent,
        "budget": encode_budget(budget),
        "defaulted": defaulted,
    }
    spec.pop("conversation", None)
    spec.setdefault("scope", directory.get_default_scope(agent))
    return cast(TaskSpec, spec)


def seed_store(recording: Recording, spec: TaskSpec, unit_of_work: UnitOfWork) -> str:
    """Store what the task started from, start it, and return its id."""
    tx, key, now, agent = unit_of_work.tx, recording.key, unit_of_work.now, spec["agent"]
    for digest, data in recording.files.items():
        attachments.store_attachment(tx, key, digest, base64.b64decode(data))
    state_rows.write_fields(tx, key, recording.state, now)
    for owner, texts in recording.memories.items():
        for text in texts:
            memory_id = unit_of_work.services.clock.new_id("memory")
            memories.add_memory(tx, memory_id, key, owner, text, now, "")
    conversations.replace_turns(tx, key, agent, recording.history, "replay", now)
    if recording.compaction:
        conversations.save_compaction(tx, key, agent, recording.compaction)
    handoff_rows.set_active_agent(tx, key, agent, recording.spec["agent"])
    sources = JournalSources()
    for source in recording.sources:
        if source.trust is None:
            sources.index.record_write(source.text)
        else:
            sources.index.add_source(
                Source(source.label, source.text, Trust[source.trust], source.inputs)
            )
    # The cache key of a conversation whose first task has the number 1.
    unit_of_work.services.source_indexes.put_value((key, agent, 1), sources, 0)
    return start_or_queue_goal(unit_of_work, spec).id
