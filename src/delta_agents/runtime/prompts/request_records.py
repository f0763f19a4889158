"""Recording what a request had besides the journal, and rebuilding the request from both."""

from delta_agents.errors import NotFoundError
from delta_agents.models.messages import Message, Request, join_instructions
from delta_agents.runtime.history.turn_loader import load_turns
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.journal.compaction_state import ViewLayout
from delta_agents.runtime.journal.context_view import ContextView
from delta_agents.runtime.journal.loader import fold_entries
from delta_agents.runtime.journal.turn_log import TurnLog
from delta_agents.runtime.prompts.unsupported_media import remove_unsupported_media
from delta_agents.runtime.registry.prompt import Prompt
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.store.history import conversations
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import prompts
from delta_agents.store.tasks.task import Task


def record_prompt(step: StepContext, prompt: Prompt) -> str:
    """Store `prompt` unless this engine already has, and return its digest."""
    task, unit_of_work = step.task, step.unit_of_work
    if prompt.is_private:
        tree = "" if task.key and prompt.message is None else task.tree
        prompts.save_prompt(unit_of_work.tx, prompt.digest, prompt.body, task.key, tree)
    elif not prompt.is_saved:
        prompts.save_prompt(unit_of_work.tx, prompt.digest, prompt.body)
        unit_of_work.after_commit(lambda: setattr(prompt, "is_saved", True))
    return prompt.digest


def rebuild_request(session: TaskSession, task: Task, turn: int) -> Request:
    """Return the request of `TaskState.turns[turn - 1]`."""
    journal = [entry for entry, _ in reader.read_entries(session.tx, task)]
    calls = [(seq, e) for seq, e in enumerate(journal, 1) if isinstance(e, entries.ModelCall)]
    if not 1 <= turn <= len(calls):
        raise NotFoundError(f"task {task.id} has no turn {turn}; it made {len(calls)} requests")
    seq, call = calls[turn - 1]
    projection = fold_entries(session, task, journal[:seq])
    digest = call.prompt if call.purpose else projection.prompt_digest
    if (body := digest and prompts.find_prompt(session.tx, task, digest)) is None:
        raise NotFoundError(
            f"turn {turn} of task {task.id} was made with store format 1, which kept no prompts"
        )
    prompt = Prompt.from_body(body)
    instructions, messages = prompt.instructions, [Message("user", prompt.message or "")]
    if not call.purpose:
        if (dynamic := projection.log.dynamic_prompt) and dynamic.system_text:
            instructions = join_instructions(instructions, dynamic.system_text)
        view = _rebuild_view(session, task, projection.log, projection.layout)
        messages = list(view.get_transcript())
    later_handoffs = (entry for entry in journal[seq:] if isinstance(entry, entries.HandedOff))
    agent = next((handoff.from_agent for handoff in later_handoffs), task.agent)
    return Request(instructions, messages, tuple(prompt.tools), call.output_cap, agent)


def _rebuild_view(
    session: TaskSession, task: Task, log: TurnLog, layout: ViewLayout
) -> ContextView:
    view = ContextView(layout.compaction, layout.revision, layout.has_removed_turns)
    log.ordinal = 0 if layout.revision is None else task.n
    for earlier in load_earlier_turns(session, task, layout) if layout.turn_count else ():
        view.add_turn(earlier)
    view.add_turn(log)
    return remove_unsupported_media(view, (), lambda media: media.name not in layout.hidden_media)


def load_earlier_turns(session: TaskSession, task: Task, layout: ViewLayout) -> list[TurnLog]:
    conversation = conversations.get_conversation(session.tx, task.key, task.conversation_agent)
    has_same_import = (layout.revision or "").rpartition("/")[0] == conversation.revision
    imported = range(layout.first_ordinal, 0) if has_same_import else range(0)
    # Tasks that came before an import are not part of the conversation.
    first = max(layout.first_ordinal, conversation.start_after + 1 if imported else 0)
    ordinals = [*imported, *conversations.list_turns_before(session.tx, task, first)]
    if len(ordinals) != layout.turn_count or ordinals[0] != layout.first_ordinal:
        raise NotFoundError(
            f"the requests of task {task.id} had earlier turns that were since pruned or replaced"
        )
    return load_turns(session, conversation, ordinals, ())
