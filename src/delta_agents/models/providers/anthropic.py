"""Anthropic's Messages format, with its prompt cache."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from delta_agents.errors import ConfigurationError
from delta_agents.models.base import Pricing
from delta_agents.models.client.http import HttpModel, encode_json, encode_members
from delta_agents.models.client.media import PDF, as_base64
from delta_agents.models.client.reasoning import Json, ReplyBuilder, replay_parts
from delta_agents.models.client.remote_model import add_margin, add_reasoning_tokens, validate_usage
from delta_agents.models.client.settings import nest_setting
from delta_agents.models.messages import (
    DynamicInstructions,
    Media,
    Message,
    Reply,
    Request,
    ToolCall,
    ToolSpec,
    Usage,
)
from delta_agents.models.providers.anthropic_stream import MessagesAssembler
from delta_agents.text import dump_json, load_exact_json

_CACHE = {"cache_control": {"type": "ephemeral"}}
_REGIONAL_FACTOR = Decimal("1.1")
_MIN_THINKING_TOKENS = 1024
_MIN_ANSWER_TOKENS = 256
_USER_TURN_END = b'],"role":"user"},'
_THINKING_TYPES = ("thinking", "redacted_thinking")
_THINKING_FIELDS = ("thinking", "signature", "data")
_REFUSED = ("refusal", "content_filter", "sensitive")
_TRUNCATION_REASONS = ("max_tokens", "length", "model_context_window_exceeded", "pause_turn")


@dataclass(frozen=True, slots=True)
class _RegionalPricing:
    """A workspace's default may keep requests in one region, and only the reply says so."""

    listed: Pricing

    @property
    def currency(self) -> str:
        return self.listed.currency

    def dearest_rates(self, input_tokens: int) -> tuple[Decimal, Decimal]:
        input_rate, output_rate = self.listed.dearest_rates(input_tokens)
        return input_rate * _REGIONAL_FACTOR, output_rate * _REGIONAL_FACTOR

    def cost(self, usage: Usage) -> Decimal:
        return self.listed.cost(usage) * (_REGIONAL_FACTOR if usage.regional else 1)


class Anthropic(HttpModel):
    """A model on Anthropic's Messages API. Needs the `anthropic` extra."""

    _wire = "anthropic"
    _sdk = "anthropic"
    _path = "/messages"
    _assembler = MessagesAssembler
    _uses_messages_api = True
    # A longer reply may take more time than an idle connection is kept.
    _always_stream_above = 21_000

    def _configure_adapter(self) -> None:
        self._require_chat_cap(self._host)
        self.counts_tokens = self._host.counter in ("anthropic", "llamacpp")
        settings = self._settings
        nest_setting(settings, "reasoning_effort", "output_config", "effort")
        if (stop := settings.pop("stop", None)) is not None:
            settings["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        self._disables_parallel_calls = settings.pop("parallel_tool_calls", True) is False
        self._thinking = settings.pop("thinking", {})
        thinking = self._thinking
        if not isinstance(thinking, dict) or type(thinking.get("budget_tokens", 0)) is not int:
            raise ConfigurationError("the setting 'thinking' must be like {'type': 'adaptive'}")

    @cached_property
    def _listed_price(self) -> Pricing | None:
        listed = super()._listed_price
        return listed and _RegionalPricing(listed)

    def _build_url(self, path: str) -> str:
        # This SDK's base URL omits the version, but users often include it.
        return f"{self._endpoint.url.removesuffix('/v1')}/v1{path}"

    def _build_fixed_fields(self) -> Json:
        # At the top level, the marker moves along with the end of the conversation.
        return _CACHE | self._settings

    def _encode_call_fields(self, request: Request, streaming: bool) -> bytes:
        fields = b'"max_tokens":%d,' % request.max_output_tokens
        if self._thinking:
            fields += encode_members(self._limit_thinking(request.max_output_tokens))
        return fields + b'"stream":true,' if streaming else fields

    def _limit_thinking(self, cap: int) -> Json:
        """The API refuses a thinking budget that the cap doesn't exceed."""
        if "budget_tokens" not in self._thinking:
            return {"thinking": self._thinking}
        budget = min(self._thinking["budget_tokens"], cap - _MIN_ANSWER_TOKENS)
        fitted = self._thinking | {"budget_tokens": budget}
        return {"thinking": fitted} if budget >= _MIN_THINKING_TOKENS else {}

    def _encode_preamble(self, instructions: str, tools: tuple[ToolSpec, ...]) -> bytes:
        fields: Json = {"model": self.name}
        if tools:
            fields["tools"] = [
                {"name": t.name, "description": t.description, "input_schema": t.parameters}
                for t in self._shape_tools(tools)
            ]
            if self._disables_parallel_calls:
                fields["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        blocks = [instructions]
        if isinstance(instructions, DynamicInstructions):
            length = instructions.static_length
            blocks = [instructions[:length], instructions[length:]]
            if tools and not blocks[0].strip():
                fields["tools"][-1] |= _CACHE
        # A marker after the static text lets all of an agent's tasks share it and the tools.
        if system := [{"type": "text", "text": text, **_CACHE} for text in blocks if text.strip()]:
            fields["system"] = system
        return encode_members(fields) + b'"messages":['

    def _append_message(self, history: bytearray, message: Message) -> bytearray:
        # The API refuses blank text, and a turn with nothing in it.
        items = [item for item in self._encode_message(message) if item.get("text", ".").strip()]
        blocks = encode_json(items or [_build_text_block("(empty)")])[1:-1]
        if message.role == "assistant":
            history += b'{"content":[%b],"role":"assistant"},' % blocks
        elif history.endswith(_USER_TURN_END):
            # All the results of a turn's calls belong in one user turn.
            history[-len(_USER_TURN_END) :] = b"," + blocks + _USER_TURN_END
        else:
            history += b'{"content":[' + blocks + _USER_TURN_END
        return history

    def _encode_message(self, message: Message) -> list[Json]:
        if message.call:
            result: Json = {"type": "tool_result", "tool_use_id": message.call.id}
            result["content"] = message.text if message.text.strip() else "(empty)"
            if message.media:
                text = [_build_text_block(message.text)] if message.text.strip() else []
                result["content"] = [*text, *map(_build_media_block, message.media)]
            return [result | {"is_error": True} if message.is_error else result]
        if message.role == "assistant":
            return replay_parts(
                message, self._author, dict, _build_text_block, _build_tool_use_block
            )
        return [*map(_build_media_block, message.media), _build_text_block(message.text)]

    def _parse_reply(self, body: Json) -> Reply:
        builder, content = ReplyBuilder(), body["content"] or ()
        for block in [_build_text_block(content)] if isinstance(content, str) else content:
            if block["type"] == "text":
                builder.add_text(block.get("text") or "")
            elif block["type"] == "tool_use":
                arguments = block.get("partial_json") or block.get("input") or "{}"
                arguments = arguments if isinstance(arguments, str) else dump_json(arguments)
                builder.add_call(
                    ToolCall(block.get("name") or "", arguments, block.get("id") or "")
                )
            # The API refuses a block with nothing in it.
            elif block["type"] in _THINKING_TYPES and any(map(block.get, _THINKING_FIELDS)):
                builder.add_reasoning(block)
        reply = builder.build_reply(self._author)
        reply.usage = _read_usage(body.get("usage"))
        if body.get("stop_reason") in _REFUSED:
            reply.stop = "refusal"
        elif body.get("stop_reason") in _TRUNCATION_REASONS:
            reply.stop = "cut"
        elif body.get("stop_reason") == "tool_use" and not reply.calls:
            reply.invalid = "the host could not parse the call. Send it again, or answer."
        return reply

    async def _count_input_tokens(self, request: Request) -> int | None:
        body = self._build_body(
            request, encode_members({"thinking": self._thinking} if self._thinking else {})
        )
        url = self._build_url("/messages/count_tokens")
        count = await self._request_token_count(url, body, lambda answer: answer["input_tokens"])
        return add_margin(count)


def _read_usage(usage: Any) -> Usage | None:
    if not isinstance(usage, dict) or type(plain := usage.get("input_tokens")) is not int:
        return None
    cached = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    counted = validate_usage(plain + cached + written, usage.get("output_tokens"), cached, written)
    if counted and usage.get("inference_geo") not in (None, "global", "not_available"):
        counted.regional = True
    details = usage.get("output_tokens_details")
    thinking = details.get("thinking_tokens") if isinstance(details, dict) else 0
    return add_reasoning_tokens(counted, thinking)


def _build_text_block(text: str, extra: Json | None = None) -> Json:
    return {"type": "text", "text": text}


def _build_tool_use_block(call: ToolCall, extra: Json) -> Json:
    arguments = load_exact_json(call.arguments)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _build_media_block(media: Media) -> Json:
    source = {"type": "base64", "media_type": media.media_type, "data": as_base64(media)}
    return {"type": "document" if media.media_type == PDF else "image", "source": source}
