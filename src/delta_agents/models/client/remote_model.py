"""What every model that reaches a provider has in common, however it sends its requests."""

import asyncio
import re
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypedDict, Unpack

from delta_agents.errors import ConfigurationError, InvalidArgumentError, format_unknown_name
from delta_agents.models.base import Model, ModelError, Pricing
from delta_agents.models.bounds import UNKNOWN_HIDDEN_PROMPT
from delta_agents.models.catalog import find_listing, find_price
from delta_agents.models.client.binding import ThinkingBinder
from delta_agents.models.client.errors import classify_bad_gateway
from delta_agents.models.client.media import IMAGE_TYPES, PDF, compute_pdf_bound
from delta_agents.models.client.settings import changes_price, validate_settings
from delta_agents.models.client.tool_schemas.arguments import repair_calls
from delta_agents.models.client.tool_schemas.root_schema import flatten_root
from delta_agents.models.guard import check_allowed
from delta_agents.models.hosts import (
    CACHE_BREAKPOINT_MODELS,
    IMAGE_TOKENS_BY_MODEL,
    UNBOUND_THINKING_MODELS,
    UNBOUNDED_MODELS,
    Host,
)
from delta_agents.models.messages import Media, Reply, Request, ToolSpec, Usage
from delta_agents.models.price import Price, add_cache_write_rate

DEFAULT_CONCURRENCY = 64


class ModelOptions(TypedDict, total=False):
    price: Pricing | None
    """By default the listed price, at the vendor's own address only."""
    max_output_tokens: int | None
    context_window: int | None
    max_concurrency: int | None
    """Requests in flight per engine; 64 by default."""
    requests_per_minute: int | None
    tokens_per_minute: int | None
    """Both limits are shared by all workers; by default, learned from rate-limit headers."""
    stream_idle_timeout_ms: int | None
    """How long a stream may send nothing; by default half the task's remaining time."""
    hidden_prompt_tokens: int | None
    """The most that the host adds to a request."""
    image_tokens: int | None
    """The most that an image can cost. Stating it lets a model on any host take images."""
    settings: Mapping[str, Any] | None
    """Fields of the request, such as `temperature` and `reasoning_effort`."""
    allow_unbounded: bool
    """Use a model whose bill no cap bounds, giving up the budget promise."""
    estimates_tokens: bool
    """False holds every request at a strict bound, even where only an estimate would fit."""


class RemoteModel(Model):
    def __init__(
        self, name: str, host: Host, is_vendor: bool, /, **options: Unpack[ModelOptions]
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigurationError(f"a model needs a name such as 'gpt-6-luna', not {name!r}")
        _check_options(options)
        for pattern, reason in UNBOUNDED_MODELS.items():
            if re.search(pattern, name.lower()) and not options.get("allow_unbounded"):
                raise ConfigurationError(
                    f"no budget can bound model {name!r}: {reason}; choose another model, "
                    "or pass allow_unbounded=True to accept overspending"
                )
        self.name = name
        self.provider = host.name
        self.max_output_tokens = options.get("max_output_tokens") or host.max_output_tokens
        self.max_concurrency = options.get("max_concurrency") or DEFAULT_CONCURRENCY
        self.requests_per_minute = options.get("requests_per_minute")
        self.tokens_per_minute = options.get("tokens_per_minute")
        self.limits_cached_tokens = host.name != "anthropic"
        self.stream_idle_timeout_ms = options.get("stream_idle_timeout_ms")
        hidden = options.get("hidden_prompt_tokens")
        self.hidden_prompt_tokens = UNKNOWN_HIDDEN_PROMPT if hidden is None else hidden
        self.estimates_tokens = options.get("estimates_tokens", True)
        self.rejects_invalid_calls = host.rejects_invalid_calls
        self._host = host
        self._is_vendor = is_vendor
        self._settings = validate_settings(options.get("settings") or {})
        self._uses_cache_breakpoints = bool(re.search(CACHE_BREAKPOINT_MODELS, name.lower()))
        price = options.get("price")
        is_claude = self._uses_messages_api or "claude" in name.lower()
        if isinstance(price, Price) and (is_claude or self._uses_cache_breakpoints):
            price = add_cache_write_rate(price)
        self._given_price = price
        self._allow_unbounded = options.get("allow_unbounded", False)
        self._image_tokens = options.get("image_tokens") or _get_image_tokens(host, name)
        if window := options.get("context_window"):
            self.context_window = window

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, host={self.provider!r})"

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        listing = self._catalog and find_listing(self._catalog, self.name)
        return listing.context_window if listing else None

    def check(self) -> None:
        check_allowed(self.name)

    def _shape_tools(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        return tuple(map(flatten_root, tools))

    def _require_chat_cap(self, host: Host) -> None:
        """Refuse `host` on a wire format other than Chat if only that one bounds its bill."""
        if host.cap_needs_chat and not self._allow_unbounded:
            raise ConfigurationError(
                f"no budget can bound model {self.name!r}: at host {host.name!r} the cap of this "
                f"API may leave out reasoning; use '{host.name}:{self.name}', or pass "
                "allow_unbounded=True to accept overspending"
            )

    async def request(self, request: Request) -> Reply:
        if self._binder is None:
            return await self._send_timed_request(request)
        return await self._binder.send_request(request, self._send_timed_request)

    async def _send_timed_request(self, request: Request) -> Reply:
        loop = asyncio.get_running_loop()
        started = loop.time()
        try:
            return await self._send_request(request)
        except ModelError as error:
            classify_bad_gateway(error, loop.time() - started)
            raise

    @abstractmethod
    async def _send_request(self, request: Request) -> Reply:
        """Send exactly one request."""

    def _omit_stale_echoes(self, request: Request) -> Request:
        return self._binder.omit_stale_echoes(request)[0] if self._binder else request

    @cached_property
    def _binder(self) -> ThinkingBinder | None:
        name = self.name.lower()
        # A deployment of Claude can have any name, so the wire format counts too.
        if "claude" in name or (
            self._uses_messages_api and not re.search(UNBOUND_THINKING_MODELS, name)
        ):
            return ThinkingBinder(f"{type(self).__name__}:{self.provider}:{self.name}")
        return None

    @property
    def _uses_messages_api(self) -> bool:
        return self.provider == "anthropic"

    def _check_before_sending(self) -> None:
        try:
            self.check()
        except ConfigurationError as error:
            raise ModelError(str(error), fault="permanent", billed=False) from None

    @cached_property
    def _catalog(self) -> str | None:
        """The price list that applies at this model's address."""
        return self._host.catalog if self._is_vendor else None

    def pricing(self) -> Pricing | None:
        return self._given_price or self._listed_price

    @cached_property
    def _listed_price(self) -> Pricing | None:
        if self._catalog and self._host.fixed_prices and not changes_price(self._settings):
            return find_price(self._catalog, self.name)
        return None

    def media_tokens(self, media: Media) -> int:
        if media.media_type in IMAGE_TYPES:
            if self._image_tokens is None:
                raise InvalidArgumentError(
                    f"the tokens of the attachment {media.name!r} can't be bounded on model "
                    f"{self.name!r}; if it takes images, pass image_tokens= with the most that "
                    "one can cost"
                )
            return self._image_tokens
        if media.media_type == PDF and self._host.reads_pdfs and self._image_tokens:
            return compute_pdf_bound(media, self._image_tokens)
        return super().media_tokens(media)


def _check_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in ModelOptions.__annotations__:
            unknown = format_unknown_name("model option", name, ModelOptions.__annotations__)
            raise ConfigurationError(f"{unknown} Request fields go in settings={{...}}.")
        if value is None or name in ("settings", "allow_unbounded", "estimates_tokens"):
            continue
        if name == "price":
            if not hasattr(value, "dearest_rates"):
                raise ConfigurationError("price must be a Price(input=..., output=...)")
        elif type(value) is not int or value < int(name != "hidden_prompt_tokens"):
            raise ConfigurationError(f"{name} must be a positive whole number, not {value!r}")


def _get_image_tokens(host: Host, name: str) -> int | None:
    model_overrides = (tokens for part, tokens in IMAGE_TOKENS_BY_MODEL.items() if part in name)
    return host.image_tokens and next(model_overrides, host.image_tokens)


def validate_usage(input: Any, output: Any, cached: Any = 0, written: Any = 0) -> Usage | None:
    """Return None for impossible counts, so that the call is charged its whole hold."""
    cached, written = cached or 0, written or 0
    for count in (input, output, cached, written):
        if type(count) is not int or not 0 <= count < 2**40:
            return None
    # No request is empty: hosts that don't count report zeros.
    if input < max(1, cached, written):
        return None
    # A token that is reported as both read and written counts once, at the higher write rate.
    return Usage(input, output, min(cached, input - written), written)


def add_reasoning_tokens(usage: Usage | None, count: Any) -> Usage | None:
    """Record `count` as reasoning if it is a possible part of the output, and return `usage`."""
    if usage and type(count) is int and 0 <= count <= usage.output_tokens:
        usage.reasoning_tokens = count
    return usage


def add_margin(estimate: int | None) -> int | None:
    """An upper bound from a counter that promises only an estimate."""
    return estimate + estimate // 20 + 32 if estimate else None


def normalize_reply(reply: Reply, request: Request) -> Reply:
    """Normalize the parts of a reply that wire formats leave unspecified."""
    usage, cap = reply.usage, request.max_output_tokens
    if usage and not usage.output_tokens and (reply.text or reply.calls):
        reply.usage = None
    # Some servers say that a reply is complete when the cap ended it.
    if usage and usage.output_tokens == cap and reply.stop == "end":
        reply.stop = "cut"
    if reply.stop == "cut":
        # Reasoning that was cut off has no signature, and would be refused.
        reply.echo = None
    repair_calls(reply, request.tools)
    return reply
