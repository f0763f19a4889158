"""Reading the journals of a tree or a conversation into an index of sources."""

from collections import Counter

from delta_agents.definitions.attachment import TEXT
from delta_agents.governance.provenance import Source, SourceIndex, Trust
from delta_agents.governance.value_matching import SEPARATOR
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.loader import create_projection, load_projection
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.result_attachments import load_result_attachments
from delta_agents.runtime.provenance.labels import extract_text, extract_trusted_text, remove_spans
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import journal
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail
from delta_agents.text import load_json


class JournalSources:
    """Only callers and the user's own code are sources of trust. A model's text never is."""

    def __init__(self) -> None:
        self.index = SourceIndex()
        self.agents: set[str] = set()
        self.memory_readers: set[str] = set()
        self._read_seqs: Counter[int] = Counter()
        """The number of indexed entries of each task, by `n`."""
        self._last_task_n = 0
        self._projections: dict[int, TaskProjection] = {}
        """The projections of the tasks that had not ended, by `n`."""

    @property
    def first_unread_task_n(self) -> int:
        return min(self._projections, default=self._last_task_n + 1)

    def read_journals(self, tx: Tx, tasks: list[Task]) -> None:
        """Index the new entries of `tasks`, in the order of their commits."""
        by_number = {task.n: task for task in tasks}
        unread = {n: self._read_seqs[n] for n in by_number if self._read_seqs[n] < by_number[n].seq}
        for _, n, kind, data in journal.read_entries_after(tx, unread):
            task, entry = by_number[n], entries.decode_entry(kind, load_json(data))
            self._read_seqs[n] += 1
            self._last_task_n = max(self._last_task_n, n)
            if isinstance(entry, entries.TaskCreated):
                self._projections[n] = self._start_task(tx, task, entry)
            if projection := self._projections.get(n):
                self._index_entry(tx, task, projection, entry)
                projection.apply_entry(load_result_attachments(tx, task.key, entry))
            if isinstance(entry, entries.EndEntry):
                del self._projections[n]

    def _start_task(self, tx: Tx, task: Task, entry: entries.TaskCreated) -> TaskProjection:
        session, spec = TaskSession(tx, 0), entry.spec
        if task.retry_of:
            projection = load_projection(session, session.get_task(task.retry_of))
        else:
            projection = create_projection(session, task, spec)
        self.agents |= {task.agent, spec["agent"]}
        for ref, content in zip(spec.get("attachments", ()), projection.goal_files, strict=True):
            if ref["media_type"] == TEXT:
                trust = Trust.CALLER if ref.get("trusted") else Trust.NONE
                self.index.add_source(Source(f"attachment {ref['name']}", content.decode(), trust))
        if not task.parent_id:
            goal, marked = spec["goal"], spec.get("untrusted", False)
            workflow_input = extract_text(spec.get("input", ""))
            trusted = [extract_text(spec.get("deps", ""))]
            if marked:
                self.index.add_source(Source("the goal", f"{goal} {workflow_input}", Trust.NONE))
            if marked is not True:
                trusted += [remove_spans(goal, marked)] if marked else [goal, workflow_input]
            self.index.add_source(Source("the goal", SEPARATOR.join(trusted), Trust.CALLER))
        return projection

    def _index_entry(
        self, tx: Tx, task: Task, projection: TaskProjection, entry: entries.Entry
    ) -> None:
        """`projection` is as it was before `entry`."""
        match entry:
            case entries.CallStarted(read_only=False):
                self.index.record_write(extract_text(projection.calls[entry.call_index].arguments))
            case entries.CallFinished():
                self._index_result(projection.calls[entry.call_index], entry)
            case entries.ApprovalDecided(approved=approved) if approved and approved.edited:
                proposed = extract_text(projection.calls[entry.call_index].arguments)
                edited = extract_text(approved.arguments)
                self.index.add_source(Source("an approver's edit", edited, Trust.CALLER, proposed))
            case entries.HandedOff():
                self.agents |= {entry.from_agent, entry.to_agent}
            case entries.TaskConfigured():  # It may quote state or notes that a model wrote.
                self.index.add_source(
                    Source("dynamic instructions", entry.instructions, Trust.NONE)
                )
            case entries.MemoryUsed():
                self.memory_readers.add(task.agent)
            case entries.ModelCall():
                for message_id in entry.read_message_ids:
                    self._index_message(tx, message_id)

    def _index_result(self, call: Call, entry: entries.CallFinished) -> None:
        label, trust = f"the result of {call.name}", entry.trust
        if trust and trust.is_from_caller:
            self.index.add_source(Source(label, extract_text(entry.result.text), Trust.CALLER))
        elif trust:
            inputs = SEPARATOR.join(map(extract_text, [call.arguments, *trust.relayed_texts]))
            text = extract_trusted_text(entry.result, trust)
            self.index.add_source(Source(label, text, Trust.RESULT, inputs))
        # A built-in tool, which is never admitted as an action, only repeats other text.
        if call.admitted and trust != entries.ResultTrust():
            self.index.add_source(Source(label, extract_text(entry.result.text), Trust.NONE))

    def _index_message(self, tx: Tx, message_id: str) -> None:
        if message := mail.find_message(tx, message_id):
            text = extract_text(message.payload)
            if message.is_goal and not message.sender:  # The caller's goal, merged into the task.
                self.index.add_source(Source("the goal", text, Trust.CALLER))
            else:
                label = f"mail from {message.sender or 'outside the team'}"
                author = message.task_id if message.sender else None
                self.index.add_source(Source(label, text, Trust.NONE, author_task_id=author))
