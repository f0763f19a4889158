"""One turn of a conversation: the messages of one task, derived from its journal."""

from dataclasses import dataclass, field
from typing import NamedTuple

from delta_agents.models.bounds import compute_message_bound
from delta_agents.models.estimates import estimate_message_tokens
from delta_agents.models.messages import Message
from delta_agents.values import define_value

GOAL_REF = "goal"


@dataclass(slots=True, eq=False)
class LoggedMessage:
    """An untruncated message, with the metadata that determines its form in a request."""

    message: Message
    ref: str | None = None
    """The identifier of a result or a goal for `read_result`, unique within its turn."""
    cut_length: int | None = None
    """The number of characters sent to the model, if the message was truncated."""
    reasoning_tokens: int = 0
    pinned: bool = False
    """It states the goal, so compaction keeps it while any message of its turn remains."""
    is_notice: bool = False
    """It is engine-generated, so `get_history` omits it."""
    is_rejected: bool = False
    """The provider may have refused a request because of it, so later turns get its reference."""
    bound_tokens: int = 0
    """An upper bound from its bytes, without media."""
    _estimated_tokens: int = field(default=0, repr=False)

    def __post_init__(self) -> None:
        self.bound_tokens = (
            self.bound_tokens or compute_message_bound(self.message) + self.reasoning_tokens
        )

    @property
    def estimated_tokens(self) -> int:
        if not self._estimated_tokens:
            self._estimated_tokens = estimate_message_tokens(self.message) + self.reasoning_tokens
        return self._estimated_tokens


@define_value
class Measurement:
    """An upper bound on the input of one request. It holds for any later one with that prefix."""

    shape: str
    previous_ordinal: int | None
    """The turn that came before this one in the request."""
    message_count: int
    """The number of this turn's messages in the request."""
    input_tokens: int
    reported: bool
    """Whether the provider reported it. Otherwise it is the bound that was held."""


class DynamicPrompt(NamedTuple):
    """How a turn's dynamic instructions reached the model."""

    system_text: str
    """The text after the static instructions in the system prompt."""
    has_notice: bool
    """Whether a notice after the goal replaced `system_text`."""
    tool_choice: str


@dataclass(slots=True, eq=False)
class TurnLog:
    label: str
    """Makes references to its messages unique within the conversation."""
    ordinal: int = 0
    """Orders turns: the `n` of its latest task, or negative for an imported turn."""
    messages: list[LoggedMessage] = field(default_factory=list)
    mail_texts: dict[str, str] = field(default_factory=dict)
    """By message id, the full text of mail that was truncated in a request."""
    shape: str = ""
    """A digest of everything that determines a request's text, except its messages."""
    previous_ordinal: int | None = None
    measurements: dict[int, Measurement] = field(default_factory=dict)
    """The latest, by the model's index in the agent's list."""
    dynamic_prompt: DynamicPrompt | None = None
    hidden_media: tuple[str, ...] = ()
    """The names of the attachments that were removed because the model cannot read them."""
    warned_of_budget: bool = False
    exhausted_budget: bool = False
    """It failed as `budget_exhausted` after at least one reply."""

    @property
    def has_only_goal(self) -> bool:
        """Whether nothing follows the goal and the notice of its dynamic instructions."""
        return len(self.messages) == 1 + bool(
            self.dynamic_prompt and self.dynamic_prompt.has_notice
        )

    @property
    def reply_count(self) -> int:
        return sum(logged.message.role == "assistant" for logged in self.messages)

    def record_measurement(self, model_index: int, input_tokens: int, reported: bool) -> None:
        self.measurements[model_index] = Measurement(
            self.shape, self.previous_ordinal, len(self.messages), input_tokens, reported
        )
