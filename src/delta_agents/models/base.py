"""The interface between the engine and a model provider."""

from abc import ABC, abstractmethod
from decimal import Decimal
from typing import Literal, Protocol

from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.providers.rate_limits import RateLimits
from delta_agents.models.bounds import UNKNOWN_HIDDEN_PROMPT, compute_preamble_bound
from delta_agents.models.estimates import estimate_preamble_tokens
from delta_agents.models.messages import Media, Reply, Request, ToolSpec, Usage

type Fault = Literal["overloaded", "transient", "context", "quota", "invalid", "permanent"]


class ModelError(Exception):
    """One request failed. The text is stored and shown, so it must hold no secret.

    Args:
        message: What happened and, where there is one, the remedy.
        fault: `overloaded` and `transient` move on to a fallback model, or wait for this one;
            `context` shortens the conversation; `quota` moves on to a fallback model, and fails
            the task if none is left; `invalid` means that the host rejected the model's output,
            and the model gets `message` as an invalid turn; `permanent` fails the task at once.
        billed: False only if the request was never sent, or was refused. Otherwise the call is
            charged its whole hold.
        retry_after: The seconds that the provider asked to be left alone.
        connected: False if no connection was made. Tasks do not wait for an endpoint that has
            never answered.
    """

    status: int | None = None
    """The response's HTTP status, if it was an error."""
    rate_limits: RateLimits | None = None
    """What the response's headers reported."""

    def __init__(
        self,
        message: str,
        *,
        fault: Fault = "transient",
        billed: bool = True,
        retry_after: float | None = None,
        connected: bool = True,
    ) -> None:
        super().__init__(message)
        self.fault = fault
        self.billed = billed
        self.retry_after = retry_after
        self.connected = connected


class Pricing(Protocol):
    """What a model's tokens cost."""

    @property
    def currency(self) -> str: ...

    def dearest_rates(self, input_tokens: int) -> tuple[Decimal, Decimal]:
        """Get the highest per-token prices.

        Args:
            input_tokens: The maximum input size to consider.

        Returns:
            The highest price of one input token, and of one output token.
        """

    def cost(self, usage: Usage) -> Decimal:
        """Compute the price of one request.

        Args:
            usage: The request's token counts.

        Returns:
            The price.
        """


class Model(ABC):
    """A model that the engine can call. One `request` is at most one billed request."""

    name: str
    """Names the model in the journal and in spend reports."""
    provider: str = "custom"
    max_output_tokens: int = 4096
    context_window: int | None = None
    max_concurrency: int | None = None
    """Requests in flight per engine. Further tasks queue, with their clocks stopped."""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    """Both limits are shared by all workers of a store. None uses what responses report."""
    limits_cached_tokens: bool = True
    """Whether input that is read from the provider's cache counts against its token limit."""
    stream_idle_timeout_ms: int | None = None
    """How long a stream may send nothing. None derives it from the task's remaining time."""
    hidden_prompt_tokens: int = UNKNOWN_HIDDEN_PROMPT
    """The most that the host adds to a request, such as its own prompt about tools."""
    counts_tokens: bool = False
    """Whether `count_tokens` is worth asking."""
    rejects_invalid_calls: bool = False
    """Whether an invalid tool call is a billed error, so that holds must leave room for more."""
    estimates_tokens: bool = True
    """Whether a request that no strict bound lets fit its budget may be held at an estimate."""

    @property
    def origin(self) -> str:
        """Where requests go. Reported usage is trusted only for the same name and origin."""
        return self.provider

    @property
    def endpoint_id(self) -> str:
        """Models with an equal value share a circuit breaker and rate limits."""
        return f"{self.origin} {self.name}"

    @abstractmethod
    async def request(self, request: Request) -> Reply:
        """Send one request, without retries.

        Args:
            request: The instructions, messages, tools and output cap.

        Returns:
            The model's reply and its token usage.

        Raises:
            ModelError: The request failed.
        """

    def check(self) -> None:  # noqa: B027 - optional hook
        """Validate the configuration. Called often, so keep it cheap.

        Raises:
            ConfigurationError: No request could succeed.
        """

    def pricing(self) -> Pricing | None:
        """Get the model's prices. Called often, so keep it cheap.

        Returns:
            The prices, or None if they are unknown.
        """
        return None

    def preamble_tokens(self, instructions: str, tools: tuple[ToolSpec, ...]) -> int:
        """Bound the input tokens of a request with no messages.

        Args:
            instructions: The system prompt.
            tools: The tools offered to the model.

        Returns:
            An upper bound on the token count.
        """
        return self.hidden_prompt_tokens + compute_preamble_bound(
            instructions, self._shape_tools(tools)
        )

    def estimate_preamble_tokens(self, instructions: str, tools: tuple[ToolSpec, ...]) -> int:
        """An estimate, with a margin, of what `preamble_tokens` bounds. Never above that bound.

        Whatever an override of `preamble_tokens` adds to the default is kept in full. An override
        that is below the default, as one with the model's own tokenizer is, is not reduced.

        Args:
            instructions: The system prompt.
            tools: The tools offered to the model.

        Returns:
            The estimated token count.
        """
        bound = self.preamble_tokens(instructions, tools)
        sent_tools = self._shape_tools(tools)
        added_tokens = bound - compute_preamble_bound(instructions, sent_tools)
        if added_tokens < self.hidden_prompt_tokens:
            return bound
        return added_tokens + estimate_preamble_tokens(instructions, sent_tools)

    def _shape_tools(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        """`tools` with the schemas that this model sends."""
        return tools

    def media_tokens(self, media: Media) -> int:
        """Bound the input tokens of an image or PDF.

        Args:
            media: The attachment.

        Returns:
            An upper bound on the token count.

        Raises:
            InvalidArgumentError: The model does not accept `media`, or its tokens have no bound.
        """
        raise InvalidArgumentError(
            f"model {self.name!r} can't take the attachment {media.name!r} ({media.media_type}); "
            "send it as text, or use a model that can"
        )

    async def count_tokens(self, request: Request) -> int | None:
        """Count a request's input with the provider's free token counter.

        Args:
            request: The request to count.

        Returns:
            An upper bound on the token count, or None if no count is available.
        """
        return None

    async def open(self) -> None:  # noqa: B027 - optional hook
        """An engine on the running loop will use this model, until it calls `close`."""

    async def close(self) -> None:  # noqa: B027 - optional hook
        """Undo one `open`. Other engines, on this loop or another, may still use the model."""
