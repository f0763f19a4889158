"""Reading the calls and replies of a task and its subtasks, of a stored run or of a replay."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

from delta_agents.definitions.trust import ROOT
from delta_agents.engine.replay.recording import (
    RecordedCall,
    RecordedDecision,
    RecordedMail,
    RecordedReply,
)
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.loader import create_projection, list_attempts
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.result_attachments import load_result_attachments
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail

_ACTION_SUBTASK_PREFIX = "ctx_"


def format_call_id(task_id: str, call_index: int) -> str:
    return f"{task_id}-{call_index}"


@dataclass(slots=True)
class RunLog:
    """Each subtask's calls follow the call that started it, so the order has no races."""

    calls: list[RecordedCall] = field(default_factory=list)
    replies: list[RecordedReply] = field(default_factory=list)
    mail: list[tuple[mail.MessageRow, RecordedMail]] = field(default_factory=list)
    task_ids: set[str] = field(default_factory=set)
    digests: set[str] = field(default_factory=set)
    """Of the attachments in results."""
    state: dict[str, Any] | None = None
    turn_count: int = 0
    _reply_counts: Counter[str] = field(default_factory=Counter)

    def read_task(self, session: TaskSession, task: Task, parent_turn: int | None = None) -> None:
        attempts = list_attempts(session, task)
        journals = reader.read_journals(session.tx, attempts)
        spec = reader.read_task_spec(session.tx, attempts[0])
        projection, turn = create_projection(session, attempts[0], spec), parent_turn or 0
        calls: list[tuple[RecordedCall, int]] = []
        for attempt in attempts:
            self.task_ids.add(attempt.id)
            for entry in journals[attempt.n]:
                projection.apply_entry(load_result_attachments(session.tx, task.key, entry))
                agent = projection.task_spec["agent"]
                if isinstance(entry, entries.ModelCall) and parent_turn is None and attempt is task:
                    turn = self.turn_count = turn + 1
                for call in projection.calls[len(calls) :]:
                    call_id = format_call_id(task.id, call.n)
                    recorded = RecordedCall(
                        id=call_id, agent=agent, action=call.name, arguments=call.arguments
                    )
                    calls.append((recorded, turn))
                self._read_task_entry(session, projection, entry, turn)
                if (index := getattr(entry, "call_index", None)) is not None:
                    self._read_call_entry(calls[index][0], entry)
        for (recorded, call_turn), call in zip(calls, projection.calls, strict=True):
            _copy_outcome(recorded, call)
            self.calls.append(recorded)
            for ref, subtask in projection.subtasks.items():
                # An action does not run in a replay, so the subtasks that it started do not.
                is_replayed = not ref.startswith(_ACTION_SUBTASK_PREFIX)
                if subtask.call_index == call.n and subtask.task_id and is_replayed:
                    self.read_task(session, session.get_task(subtask.task_id), call_turn)

    def _read_task_entry(
        self, session: TaskSession, projection: TaskProjection, entry: entries.Entry, turn: int
    ) -> None:
        agent = projection.task_spec["agent"]
        match entry:
            case entries.StateLoaded() if self.state is None:
                self.state = entry.fields
            case entries.ModelReply() if not projection.request.purpose:
                for message_id in projection.request.read_message_ids:
                    if row := mail.find_message(session.tx, message_id):
                        recorded = RecordedMail(
                            recipient=agent,
                            sender=row.sender,
                            payload=row.payload,
                            is_goal=bool(row.is_goal),
                            reply_count=self._reply_counts[agent],
                        )
                        self.mail.append((row, recorded))
                self._reply_counts[agent] += 1
                reply = RecordedReply(
                    agent=agent,
                    turn=turn,
                    text=entry.text,
                    calls=list(map(list, entry.calls)),
                    stop=cast(Any, entry.stop),
                    invalid=entry.invalid_reason,
                    usage=list(entry.usage) if entry.usage else None,
                    echo=entry.echo,
                )
                self.replies.append(reply)

    def _read_call_entry(self, recorded: RecordedCall, entry: entries.Entry) -> None:
        result = None
        match entry:
            case entries.ApprovalRequested():
                recorded.needed_approval = True
            case entries.ApprovalDecided():
                reason = entry.rejection.reason if entry.rejection else None
                decision = RecordedDecision(is_approved=entry.approved is not None, reason=reason)
                recorded.decisions.append(decision)
            case entries.WaitStarted():
                recorded.signal = entry.signal
            case entries.StateChanged():
                recorded.state_changes = entry.changes
            case entries.CallFinished():
                result, trust = entry.result, entry.trust
                recorded.untrusted_names = list(trust.except_names) if trust else [ROOT]
                recorded.relayed_texts = list(trust.relayed_texts) if trust else []
            case entries.CallResolved():
                result, recorded.untrusted_names = entry.resolution.result, [ROOT]
        if result:
            recorded.result = result.to_stored()
            self.digests.update(attachment.digest for attachment in result.attachments)


def _copy_outcome(recorded: RecordedCall, call: Call) -> None:
    recorded.action, recorded.has_started = call.name, call.admitted
    recorded.cost = call.cost.to_stored()
    recorded.is_inconclusive = call.is_inconclusive or bool(call.exception)
    if call.arguments != recorded.arguments:
        recorded.final_arguments = call.arguments
    if not call.done:
        return
    is_refused = call.verdict not in (None, "allowed", "approved")
    recorded.outcome = "succeeded" if call.ok else "refused" if is_refused else "failed"
    if call.exception or recorded.result is None:
        result = entries.CallResult(text=call.exception or call.result, is_error=not call.ok)
        recorded.result = result.to_stored()
