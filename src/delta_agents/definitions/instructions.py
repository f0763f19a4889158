"""An agent's instructions: static text, and functions that produce text for each task."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from delta_agents.definitions.callback import Callback
from delta_agents.definitions.task_context import TaskContext
from delta_agents.text import replace_surrogates

type InstructionFunction = Callable[[TaskContext[Any]], Awaitable[str | None] | str | None]
type Instructions = str | InstructionFunction | Sequence[str | InstructionFunction]


def split_instructions(agent_name: str, instructions: Any) -> tuple[str, tuple[Callback, ...]]:
    """Return the joined static text, and the functions in order.

    Raises:
        ConfigurationError: A part is neither text nor a function of `ctx`.
    """
    parts = instructions if isinstance(instructions, list | tuple) else [instructions]
    text = "\n\n".join(part for part in parts if isinstance(part, str) and part)
    subject = f"the instructions of agent {agent_name!r}"
    functions = tuple(Callback(subject, part) for part in parts if not isinstance(part, str))
    return replace_surrogates(text), functions
