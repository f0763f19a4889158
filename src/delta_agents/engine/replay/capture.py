"""Building the `Recording` of a stored task. It only reads the store."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from delta_agents import limits
from delta_agents.engine.replay.recording import Json, RecordedSource, Recording
from delta_agents.engine.replay.run_log import RunLog
from delta_agents.errors import ConflictError
from delta_agents.governance.amount import ZERO, Amount, as_money
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import COUNTED_AXES, decode_budget, encode_budget
from delta_agents.governance.provenance import Source, SourceIndex
from delta_agents.governance.sizing import UNLIMITED
from delta_agents.records import to_datetime
from delta_agents.runtime.history.history_format import encode_message
from delta_agents.runtime.history.turn_loader import load_turns
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.journal.compaction_state import NO_COMPACTION, START, Compaction, Position
from delta_agents.runtime.journal.loader import fold_until, list_attempts
from delta_agents.runtime.journal.turn_log import TurnLog
from delta_agents.runtime.prompts.request_records import load_earlier_turns
from delta_agents.runtime.provenance.journal_sources import JournalSources
from delta_agents.store.history import conversations
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import attachments, task_rows
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import memories

_SPEC_KEYS = (
    "agent", "goal", "conversation", "untrusted", "deps", "deps_type", "attachments", "workflow",
    "input",
)  # fmt: skip


def capture_task(session: TaskSession, task_id: str) -> Recording:
    task = session.get_task(task_id)
    if not task.status.ended:
        raise ConflictError(
            f"task {task.id} is {task.status}, and only an ended task can be replayed; "
            "wait for it or abort it first"
        )
    attempts, log = list_attempts(session, task), RunLog()
    first = attempts[0]
    # A replay repeats the work of every attempt, so its cost and its budget cover them all.
    earlier_spent = reduce(Amount.plus, (attempt.ledger.spent for attempt in attempts[:-1]), ZERO)
    earlier_duration_ms = sum(attempt.duration_ms for attempt in attempts[:-1])
    budget = _increase_budget(decode_budget(task.budget), earlier_spent, earlier_duration_ms)
    log.read_task(session, task)
    stored: Json = dict(reader.read_task_spec(session.tx, first))
    spec = {name: stored[name] for name in _SPEC_KEYS if name in stored}
    spec |= {"budget": encode_budget(budget), "defaulted": task.defaulted or []}
    if stored.get("has_explicit_scope") or task.parent_id:
        spec["scope"] = stored["scope"]
    turns, compaction = _load_history(session, first)
    outcome = reader.read_end_entry(session.tx, task).outcome
    senders = {call.agent for call in log.calls if call.action == "send_message"}
    digests = log.digests | {reference["digest"] for reference in spec.get("attachments", ())}
    return Recording(
        task_id=task.id,
        key=task.key,
        spec=spec,
        status=task.status,
        code=outcome.code,
        output=outcome.output,
        is_output_json=outcome.is_json,
        cost=task.ledger.spent.plus(earlier_spent).to_stored(),
        duration_ms=task.duration_ms + earlier_duration_ms,
        turn_count=log.turn_count,
        calls=log.calls,
        replies=log.replies,
        # The replay's own models send the rest again.
        mail=[
            recorded
            for row, recorded in log.mail
            if not (row.sender in senders and row.task_id in log.task_ids)
        ],
        state=log.state or {},
        memories=_read_memories(session, first, {*stored["scope"], first.agent}, log.task_ids),
        history=[[encode_message(logged.message) for logged in turn.messages] for turn in turns],
        compaction=None if compaction == NO_COMPACTION else compaction.to_stored(),
        sources=_read_sources(session, first) if turns else [],
        files={
            digest: base64.b64encode(
                attachments.read_attachment(session.tx, task.key, digest)
            ).decode()
            for digest in sorted(digests)
        },
    )


def _increase_budget(budget: Budget, spent: Amount, duration_ms: int) -> Budget:
    """Add `spent` and `duration_ms` to the axes that `budget` limits."""
    increments = {axis: getattr(spent, axis) for axis in COUNTED_AXES}
    changes = {
        axis: limit + increment
        for axis, increment in (increments | {"duration_ms": duration_ms}).items()
        if (limit := getattr(budget, axis)) is not None
    }
    if money := budget.money:
        value = money.value + spent.money.get(money.currency, 0)
        changes["money"] = as_money(value, money.currency)
    return replace(budget, **changes)


def _load_history(session: TaskSession, task: Task) -> tuple[list[TurnLog], Compaction]:
    """The turns of the task's first request, and their compaction as imported turns."""
    if task.parent_id or not task.key:
        return [], NO_COMPACTION
    journal = reader.read_entries(session.tx, task)
    request_seqs = (
        seq
        for seq, (entry, _) in enumerate(journal, 1)
        if isinstance(entry, entries.ModelCall) and not entry.purpose
    )
    if (seq := next(request_seqs, None)) is None:
        return [], NO_COMPACTION
    projection = fold_until(session, task, seq)
    if not projection.prompt_digest:  # Store format 1 recorded no layout.
        conversation = conversations.get_conversation(session.tx, task.key, task.conversation_agent)
        ordinals = conversations.list_turns_before(session.tx, task, 0)
        return load_turns(session, conversation, ordinals, ()), NO_COMPACTION
    layout = projection.layout
    turns = load_earlier_turns(session, task, layout) if layout.turn_count else []

    def convert_position(position: Position) -> Position:
        later = [turn.ordinal for turn in turns if turn.ordinal >= position[0]]
        index = position[1] if position[0] in later else 0
        return position if position == START else (-len(later), index)

    return turns, layout.compaction._replace(
        results_before=convert_position(layout.compaction.results_before),
        kept_from=convert_position(layout.compaction.kept_from),
    )


def _read_memories(
    session: TaskSession, task: Task, agents: Iterable[str], own_task_ids: set[str]
) -> dict[str, list[str]]:
    """The memories that predate `task`, oldest first."""
    started_at, texts_by_agent = to_datetime(task.created_at), {}
    for agent in sorted(agents):
        newest = memories.list_newest(session.tx, task.key, agent, UNLIMITED, limits.PAGE_SIZE)
        if texts := [
            memory.text
            for memory in reversed(newest.values())
            if memory.created_at < started_at
            or (
                memory.created_at == started_at
                and memories.find_author(session.tx, memory.id) not in own_task_ids
            )
        ]:
            texts_by_agent[agent] = texts
    return texts_by_agent


class _SourceCollector(SourceIndex):
    def __init__(self) -> None:
        super().__init__()
        self.recorded: list[RecordedSource] = []

    def add_source(self, source: Source) -> None:
        self.recorded.append(
            RecordedSource(
                label=source.label, text=source.text, trust=source.trust.name, inputs=source.inputs
            )
        )

    def record_write(self, text: str) -> None:
        self.recorded.append(RecordedSource(text=text))


def _read_sources(session: TaskSession, task: Task) -> list[RecordedSource]:
    """Imported turns have no trusted values, so the sources of the real ones are copied."""
    conversation = conversations.get_conversation(session.tx, task.key, task.conversation_agent)
    first_n = conversation.start_after + 1 if task.n > conversation.start_after else 0
    earlier = [
        other for other in task_rows.list_by_key(session.tx, task.key, first_n) if other.n < task.n
    ]
    sources = JournalSources()
    collector = sources.index = _SourceCollector()
    sources.read_journals(session.tx, earlier)
    return collector.recorded
