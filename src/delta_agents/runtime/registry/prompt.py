"""The stored form of a request's instructions and tools."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

from delta_agents.models.messages import ToolSpec
from delta_agents.text import compute_digest, dump_json, load_json


@dataclass
class Prompt:
    instructions: str
    tools: Sequence[ToolSpec]
    message: str | None = None
    """The only message of a request that is not part of the conversation."""
    is_private: bool = False
    """Whether one key's data may be in it."""
    is_saved: bool = False

    @cached_property
    def body(self) -> str:
        return dump_json([self.instructions, list(map(astuple, self.tools)), self.message])

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.body)

    @staticmethod
    def from_body(body: str) -> Prompt:
        instructions, tools, message = load_json(body)
        return Prompt(instructions, [ToolSpec(*fields) for fields in tools], message)
