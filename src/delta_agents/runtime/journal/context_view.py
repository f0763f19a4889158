"""The messages of a task's next request: earlier turns, then its own, after compaction."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from delta_agents.models.messages import Media, Message, ToolCall, Transcript
from delta_agents.runtime.journal import model_text
from delta_agents.runtime.journal.compaction_state import (
    NO_COMPACTION,
    START,
    Compaction,
    Position,
    ViewLayout,
)
from delta_agents.runtime.journal.turn_log import GOAL_REF, LoggedMessage, TurnLog
from delta_agents.text import compute_digest, truncate_text
from delta_agents.values import define_value

_LONG_GOAL_TOKENS = 2000
_GOAL_EXCERPT_LENGTH = 300


@define_value
class KnownPrefix:
    """The first messages of the view, with an upper bound on a request that ends there."""

    message_count: int
    input_tokens: int
    reported: bool


class ContextView:
    """An append-only view. Any other change creates a new view, with a new prefix."""

    def __init__(
        self,
        compaction: Compaction = NO_COMPACTION,
        revision: str | None = None,
        has_removed_turns: bool = False,
    ) -> None:
        self.compaction = compaction
        self.revision = revision
        """Changes when the conversation is replaced. None for a task without history."""
        self.has_removed_turns = has_removed_turns
        self.turns: list[TurnLog] = []
        """The last is the task's own."""
        self.shown: list[LoggedMessage] = []
        self.positions: list[Position] = []
        self.media: list[tuple[int, Media]] = []
        """Each with the index of its message."""
        self.removed_text: str | None = None
        """The text that `read_result` paginates. Computed on first use."""
        self.logged_bytes = 0
        """The approximate memory size of `turns`."""
        self._messages: list[Message] = []
        self._folds: dict[object, Any] = {}
        self._bound_totals = [0]
        self._estimate_totals = [0]
        self._synced_count = 0
        self._call_ids: set[str] = set()
        self._renamed_calls: dict[str, ToolCall] = {}
        self._shapes: dict[str, str] = {}
        self._layout: ViewLayout | None = None
        if has_removed_turns:
            self._append_message(START, self._build_removal_notice())

    @property
    def previous_ordinal(self) -> int | None:
        return self.turns[-2].ordinal if len(self.turns) > 1 else None

    def add_turn(self, turn: TurnLog) -> None:
        self.turns.append(turn)
        self._synced_count, self._layout = 0, None
        self.sync_messages()

    def sync_messages(self) -> None:
        """Append the last turn's new messages to the view."""
        turn = self.turns[-1]
        if self._synced_count == len(turn.messages):
            return
        kept_from = self.compaction.kept_from
        for index in range(self._synced_count, len(turn.messages)):
            position, logged = (turn.ordinal, index), turn.messages[index]
            self.logged_bytes += logged.bound_tokens
            for media in logged.message.media:
                self.logged_bytes += len(media.data)
            if index and position == kept_from and not self.has_removed_turns:
                self._append_message(position, self._build_removal_notice())
            if position >= kept_from or logged.pinned:
                self._append_message(position, self._render_message(turn, position, logged))
        self._synced_count = len(turn.messages)

    def apply_compaction(self, compaction: Compaction) -> ContextView:
        """Return a new view of the same turns. `compaction` must not restore removed messages."""
        turns = [turn for turn in self.turns if turn.ordinal >= compaction.kept_from[0]]
        has_removed_turns = self.has_removed_turns or len(turns) < len(self.turns)
        view = ContextView(compaction, self.revision, has_removed_turns)
        for turn in turns:
            view.add_turn(turn)
        return view

    def get_transcript(self) -> Transcript:
        return Transcript(self._messages, self._folds)

    def preview_messages(self, added: Sequence[Message]) -> list[Message]:
        """Return a copy of the messages with these results and notices appended."""
        return [*self._messages, *(self._deduplicate_call_ids(m) if m.call else m for m in added)]

    def get_layout(self) -> ViewLayout:
        if self._layout is None:
            turns = self.turns
            self._layout = ViewLayout(
                self.compaction,
                self.revision,
                self.has_removed_turns,
                turns[0].ordinal,
                len(turns) - 1,
                tuple(name for turn in turns for name in turn.hidden_media),
            )
        return self._layout

    def get_shape(self, tools_shape: str) -> str:
        if self.revision is None and self.compaction is NO_COMPACTION:
            return tools_shape
        if tools_shape not in self._shapes:
            self._shapes[tools_shape] = compute_digest(
                tools_shape, self.revision, self.compaction[:3]
            )
        return self._shapes[tools_shape]

    def get_bound_tokens(self, start: int = 0) -> int:
        """Return a byte-based upper bound on the tokens of the messages from index `start`."""
        return self._bound_totals[-1] - self._bound_totals[start]

    def get_estimated_tokens(self, start: int = 0) -> int:
        totals = self._estimate_totals
        for logged in self.shown[len(totals) - 1 :]:
            totals.append(totals[-1] + logged.estimated_tokens)
        return totals[-1] - totals[start]

    def find_known_prefix(self, model_index: int, shape: str) -> KnownPrefix | None:
        """Find the latest request to this model whose messages are a prefix of the view."""
        turns = self.turns
        for index in range(len(turns) - 1, -1, -1):
            measurement = turns[index].measurements.get(model_index)
            if measurement is None or measurement.shape != shape:
                continue
            # A retry moves its turn to the end, behind turns that its earlier requests lacked.
            previous = measurement.previous_ordinal
            if index and (previous is None or previous < turns[index - 1].ordinal):
                continue
            count = bisect_left(self.positions, (turns[index].ordinal, measurement.message_count))
            return KnownPrefix(count, measurement.input_tokens, measurement.reported)
        return None

    def qualify_ref(self, turn: TurnLog, ref: str) -> str:
        return ref if self.revision is None else f"{turn.label}-{ref}"

    def cut_result(self, turn: TurnLog, logged: LoggedMessage, length: int) -> LoggedMessage:
        ref = self.qualify_ref(turn, logged.ref or "")
        text = model_text.format_truncated(logged.message.text, length, ref)
        return LoggedMessage(replace(logged.message, text=text), logged.ref)

    def iter_references(self) -> Iterator[tuple[LoggedMessage, LoggedMessage]]:
        """Yield each message in its current form and with its content replaced by a reference."""
        turns = {turn.ordinal: turn for turn in self.turns}
        for (ordinal, _), logged in zip(self.positions, self.shown, strict=True):
            stays = logged.ref is None or (logged.pinned and ordinal == self.turns[-1].ordinal)
            yield logged, logged if stays else self._build_reference(turns[ordinal], logged)

    def _render_message(
        self, turn: TurnLog, position: Position, logged: LoggedMessage
    ) -> LoggedMessage:
        if logged.ref is None:
            return logged
        if logged.is_rejected:
            return self._build_reference(turn, logged)
        if logged.cut_length is not None:
            logged = self.cut_result(turn, logged, logged.cut_length)
        boundary = self.compaction.results_before
        if position < boundary and not (logged.pinned and position[0] == boundary[0]):
            return self._build_reference(turn, logged)
        return logged

    def _build_reference(self, turn: TurnLog, logged: LoggedMessage) -> LoggedMessage:
        """Return the reference that replaces a result or goal, or `logged` if it is short."""
        message, is_goal = logged.message, logged.ref == GOAL_REF
        threshold = _LONG_GOAL_TOKENS if is_goal else model_text.REFERENCE_BOUND
        if logged.bound_tokens <= threshold and not message.media:
            return logged
        text = model_text.format_removed(self.qualify_ref(turn, logged.ref or ""))
        if is_goal:
            text = f"{truncate_text(message.text, _GOAL_EXCERPT_LENGTH)}\n{text}"
        return LoggedMessage(replace(message, text=text, media=()), pinned=logged.pinned)

    def _build_removal_notice(self) -> LoggedMessage:
        return LoggedMessage(Message("user", model_text.describe_removal(self.compaction.summary)))

    def _append_message(self, position: Position, logged: LoggedMessage) -> None:
        message = logged.message
        if self.revision is not None and (message.calls or message.call):
            message = self._deduplicate_call_ids(message)
        for media in message.media:
            self.media.append((len(self.shown), media))
        self.shown.append(logged)
        self.positions.append(position)
        self._messages.append(message)
        self._bound_totals.append(self._bound_totals[-1] + logged.bound_tokens)

    def _deduplicate_call_ids(self, message: Message) -> Message:
        """Hosts reuse ids from turn to turn, and providers refuse a request that repeats one."""
        if message.call:
            renamed = self._renamed_calls.get(message.call.id)
            return replace(message, call=renamed) if renamed else message
        self._renamed_calls = {}
        for call in message.calls:
            call_id = call.id
            while call_id in self._call_ids:
                # Every host accepts nine alphanumeric characters.
                call_id = compute_digest(call_id, len(self._call_ids))[:9]
                self._renamed_calls[call.id] = replace(call, id=call_id)
            self._call_ids.add(call_id)
        if not self._renamed_calls:
            return message
        calls = [self._renamed_calls.get(call.id, call) for call in message.calls]
        return replace(message, calls=calls)
