"""The functions that apply entries to a projection, in one module per topic."""

from delta_agents.runtime.journal.handlers import (
    calls,
    compensation,
    conversations,
    hooks,
    model,
    setup,
    subtasks,
    tasks,
    workflows,
)
from delta_agents.runtime.journal.projection import register_handlers

register_handlers(
    tasks, setup, model, calls, hooks, subtasks, conversations, workflows, compensation
)
