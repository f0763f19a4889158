"""Builds the notice that a turn gets if tokens allow: merged goals, roster changes and mail."""

from delta_agents.models.bounds import PER_MESSAGE, compute_text_bound
from delta_agents.runtime.journal import model_text
from delta_agents.runtime.lifecycle.start import trim_inbox
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.store.teams import mail, roster
from delta_agents.text import load_json

MAX_BOUND = 32_000
MESSAGES_PER_TURN = 100
_MIN_EXCERPT_LENGTH = 200


class NoticeBuilder:
    """Builds one engine-generated message within a token bound."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.bound = 0
        self.has_merged_goals = False
        self.roster: dict[str, str] = {}
        self.mail_texts: dict[str, str] | None = None
        self.low_budget_axis: str | None = None
        self.messages: list[mail.MessageRow] = []

    def add_paragraph(self, text: str, available_tokens: int | None = None) -> bool:
        """Add a paragraph, unless the notice would then exceed `available_tokens`."""
        bound = self.bound + compute_text_bound(text) + (2 if self.parts else PER_MESSAGE)
        if available_tokens is not None and bound > available_tokens:
            return False
        self.parts.append(text)
        self.bound = bound
        return True

    def add_line(self, heading: str, line: str, available_tokens: int) -> bool:
        """Add a line under a heading, which is inserted before the first line."""
        if not (self.parts and self.parts[-1].startswith(heading)):
            return self.add_paragraph(heading + line, available_tokens)
        bound = self.bound + compute_text_bound(line)
        if bound <= available_tokens:
            self.parts[-1] += line
            self.bound = bound
        return bound <= available_tokens


def add_merged_goals(step: StepContext, notice: NoticeBuilder, available_tokens: int) -> None:
    """A goal that never fits stays queued, and so becomes a task of its own."""
    for message_id in step.task.merging or ():
        message = mail.find_message(step.unit_of_work.tx, message_id)
        if message is None or message.unsent_at or message.read_at:
            continue
        if not notice.add_paragraph(
            model_text.format_merged_goal(load_json(message.payload)), available_tokens
        ):
            return
        notice.messages.append(message)
        notice.has_merged_goals = True
    step.task.merging = None


def add_roster_changes(step: StepContext, notice: NoticeBuilder, available_tokens: int) -> None:
    unit_of_work, task, known = step.unit_of_work, step.task, step.projection.roster
    unit_of_work.flush_changes()
    busy = roster.read_loads_by_agent(unit_of_work.tx, task.key, excluded_task_id=task.agent)
    # A teammate's goal has not passed this agent's guardrails.
    shows_goals = not (step.gates and _has_goal_guardrails(step))
    for name, profile in unit_of_work.directory.get_peers(task.agent).items():
        load = model_text.format_load(busy.get(name), shows_goals)
        if known.get(name) == load:
            continue
        line = model_text.format_teammate(name, "" if name in known else profile.description, load)
        if notice.add_line(model_text.ROSTER, line, available_tokens):
            notice.roster[name] = load


def _has_goal_guardrails(step: StepContext) -> bool:
    profiles, task = step.unit_of_work.directory.profiles, step.task
    names = task.agent, task.conversation_agent
    return any(profiles[name].guards_goals for name in names if name in profiles)


def add_mail(step: StepContext, notice: NoticeBuilder, available_tokens: int) -> None:
    """Add the oldest mail in a quarter of `available_tokens`, so a backlog spans several turns."""
    task = step.task
    waiting = mail.list_unread(step.unit_of_work.tx, task.key, task.agent, False, MESSAGES_PER_TURN)
    spare_tokens = available_tokens - notice.bound
    usual, for_first = notice.bound + spare_tokens // 4, notice.bound + spare_tokens // 2
    for position, message in enumerate(waiting):
        line = model_text.format_mail(message.sender, message.payload)
        if len(line) > available_tokens or not notice.add_line(
            model_text.MAIL, line, usual if position else for_first
        ):
            if position == 0 and "read_result" in step.tools.targets:
                _add_excerpt(notice, message, usual)
            return
        notice.messages.append(message)
    task.has_mail = len(waiting) == MESSAGES_PER_TURN


def _add_excerpt(notice: NoticeBuilder, message: mail.MessageRow, available_tokens: int) -> None:
    length = available_tokens - notice.bound
    while length >= _MIN_EXCERPT_LENGTH:
        line = model_text.format_mail(
            message.sender, model_text.format_truncated(message.payload, length, message.id)
        )
        if notice.add_line(model_text.MAIL, line, available_tokens):
            notice.messages.append(message)
            notice.mail_texts = {message.id: message.payload}
            return
        length = length * 3 // 4


def mark_messages_read(step: StepContext, notice: NoticeBuilder) -> None:
    unit_of_work = step.unit_of_work
    for message in notice.messages:
        mail.mark_read(unit_of_work.tx, message, step.task.id, unit_of_work.now)
        unit_of_work.topics.append(message.id)
    trim_inbox(unit_of_work, step.task.agent)
