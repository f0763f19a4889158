"""The handler for a task's dynamic instructions and toolsets."""

from delta_agents.models.messages import Message
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.projection import TaskProjection
from delta_agents.runtime.journal.turn_log import DynamicPrompt, LoggedMessage
from delta_agents.text import dump_json

_ANCHOR_LENGTH = 60


def apply_task_configured(projection: TaskProjection, entry: entries.TaskConfigured) -> None:
    projection.configuration, log, retained = entry, projection.log, entry.retained_instructions
    log.dynamic_prompt = DynamicPrompt(
        retained or entry.instructions, retained is not None, describe_tool_choice(entry)
    )
    if retained is not None:
        anchor = dump_json(retained[:_ANCHOR_LENGTH])
        notice = (
            f"For this turn, the end of the system prompt, from {anchor} "
            f"onwards, is replaced by:\n{entry.instructions}"
        )
        log.messages.append(LoggedMessage(Message("user", notice), pinned=True, is_notice=True))


def describe_tool_choice(entry: entries.TaskConfigured) -> str:
    """Return a value that is equal for two turns that were given the same actions."""
    return dump_json([entry.excluded_actions, entry.toolset_actions])
