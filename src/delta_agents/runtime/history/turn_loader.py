"""Loading a conversation's earlier turns, and keeping them in memory for its next turn."""

from collections.abc import Iterable, Sequence
from itertools import batched

from delta_agents.governance.sizing import UNLIMITED
from delta_agents.runtime.caches import CheckoutCache
from delta_agents.runtime.history.history_format import decode_turn
from delta_agents.runtime.history.turn_closing import close_turn
from delta_agents.runtime.journal.compaction_state import START, Compaction
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.journal.loader import fold_ended_tasks
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.turn_log import TurnLog
from delta_agents.store.history import conversations
from delta_agents.store.history.conversations import ConversationRow
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task

_BYTES_PER_MESSAGE = 800
_TEXT_COPIES = 2
"""A message holds its text, and its encoding for the provider."""
_TASKS_PER_QUERY = 500


def get_turn_limit(history: bool | int) -> int:
    """Return the number of earlier turns that `Agent(history=)` selects."""
    return UNLIMITED if history is True else min(int(history), UNLIMITED)


def cache_view(
    cache: CheckoutCache[ContextView], task: Task, projection: TaskProjection, view: ContextView
) -> None:
    """Keep the view of a task whose end has committed, for the conversation's next turn."""
    if any(logged.is_rejected for logged in close_turn(projection).messages):
        return  # The view has those messages untruncated.
    view.sync_messages()
    _put_view(cache, task, view)


def cache_earlier_turns(cache: CheckoutCache[ContextView], task: Task, view: ContextView) -> None:
    """Keep the turns before that of `task`, for the agent that it has been handed off to."""
    earlier = ContextView(view.compaction, view.revision, view.has_removed_turns)
    for turn in view.turns[:-1]:
        if turn.hidden_media:
            return  # The next agent's model may be able to read those.
        earlier.add_turn(turn)
    _put_view(cache, task, earlier)


def _put_view(cache: CheckoutCache[ContextView], task: Task, view: ContextView) -> None:
    size_bytes = _TEXT_COPIES * view.logged_bytes + _BYTES_PER_MESSAGE * len(view.shown)
    cache.put_value((task.key, task.conversation_agent), view, size_bytes)


def load_history_view(
    session: TaskSession, task: Task, turn_limit: int, cached: ContextView | None
) -> ContextView:
    """A view of the turns before `task`. Only those that `cached` lacks are read."""
    conversation = conversations.get_conversation(session.tx, task.key, task.conversation_agent)
    compaction = Compaction.from_stored(conversation.compaction)
    first_kept = compaction.kept_from[0]
    if turn_limit == UNLIMITED:
        ordinals = conversations.list_ordinals(session.tx, conversation, first_kept, turn_limit)
        has_removed_turns = compaction.removed_turns
    else:
        ordinals = conversations.list_ordinals(session.tx, conversation, START[0], turn_limit)
        has_removed_turns = bool(ordinals) and ordinals[0] < first_kept
        ordinals = [ordinal for ordinal in ordinals if ordinal >= first_kept]
    # A measurement made with a smaller `history` is no longer an upper bound.
    revision = f"{conversation.revision}/{turn_limit}"
    known = cached.turns if cached and cached.revision == revision else []
    if (
        cached
        and known
        and (cached.compaction, cached.has_removed_turns) == (compaction, has_removed_turns)
        and [turn.ordinal for turn in known] == ordinals[: len(known)]
    ):
        view, ordinals, known = cached, ordinals[len(known) :], []
    else:
        view = ContextView(compaction, revision, has_removed_turns)
    for turn in load_turns(session, conversation, ordinals, known):
        view.add_turn(turn)
    return view


def load_last_turns(
    session: TaskSession, key: str, agent: str, turn_limit: int, known: Iterable[TurnLog] = ()
) -> list[TurnLog]:
    """Load the most recent ended turns, ignoring compaction."""
    conversation = conversations.get_conversation(session.tx, key, agent)
    ordinals = conversations.list_ordinals(session.tx, conversation, START[0], turn_limit)
    return load_turns(session, conversation, ordinals, known)


def load_turns(
    session: TaskSession,
    conversation: ConversationRow,
    ordinals: Sequence[int],
    known: Iterable[TurnLog],
) -> list[TurnLog]:
    turns = {turn.ordinal: turn for turn in known}
    missing = [ordinal for ordinal in ordinals if ordinal not in turns]
    if missing and missing[0] < 0:
        imported = conversations.get_imported_turns(session.tx, conversation)
        turns.update((n, decode_turn(n, imported[n])) for n in missing if n < 0)
    for batch in batched((n for n in missing if n > 0), _TASKS_PER_QUERY, strict=False):
        for task, projection in fold_ended_tasks(
            session, conversations.get_tasks(session.tx, batch)
        ):
            turns[task.n] = close_turn(projection)
            turns[task.n].ordinal = task.n
    return [turns[ordinal] for ordinal in ordinals]
