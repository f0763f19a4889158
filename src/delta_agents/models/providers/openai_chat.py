"""The Chat Completions format, which most hosts support."""

import re
from collections.abc import Sequence

from delta_agents.models.client.errors import build_reported_error
from delta_agents.models.client.fold_cache import IncrementalFold
from delta_agents.models.client.http import encode_json, encode_members
from delta_agents.models.client.media import PDF, build_data_url
from delta_agents.models.client.reasoning import Json, ReplyBuilder, replay_parts
from delta_agents.models.client.transport import REPLY_BYTES
from delta_agents.models.messages import Media, Message, Reply, Request, ToolCall, ToolSpec
from delta_agents.models.providers.chat_stream import (
    POSSIBLY_TRUNCATED,
    ChatAssembler,
    get_arguments,
    get_text,
)
from delta_agents.models.providers.openai_base import OpenAIModel, read_usage

_STREAM = encode_members({"stream": True, "stream_options": {"include_usage": True}})
_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
# A server's counter and its chat endpoint may differ by a few special tokens.
_COUNTER_MARGIN = 8
# Both are short enough for the allowances `PER_MESSAGE` and `PER_CALL` to cover them.
ROLE_FILLER = Message("assistant", "Go on.")
_RESULT_MEDIA_LABEL = "Result attachments:"
_CUT_REASONS = ("length", "model_length", "max_tokens", "max_output_tokens", "token_limit")
_REFUSAL_REASONS = ("content_filter", "safety", "prohibited_content", "sensitive", "refusal")
_ERROR_REASONS = ("error", "abort", "insufficient_system_resource", "network_error")


class _ChatHistory(bytearray):
    """The encoded messages, and the state that decides how the next one is encoded."""

    last_role = ""
    unanswered_count = 0
    result_media: Sequence[Media] = ()


class OpenAIChat(OpenAIModel):
    """A model on any host that speaks OpenAI's Chat Completions API."""

    _wire = "chat"
    _path = "/chat/completions"
    _assembler = ChatAssembler

    def _configure_adapter(self) -> None:
        self.counts_tokens = self._host.counter in ("vllm", "llamacpp")
        self._cap_member = f'"{self._host.chat_cap_field}":%d,'.encode()
        self._history = IncrementalFold(_ChatHistory, self._append_message)
        pattern = self._host.chat_cache_control_models
        self._needs_cache_control = bool(pattern and re.search(pattern, self.name.lower()))

    def _build_fixed_fields(self) -> Json:
        # At the top level it marks the last message, so no message changes between requests.
        return super()._build_fixed_fields() | (_CACHE_CONTROL if self._needs_cache_control else {})

    def _encode_call_fields(self, request: Request, streaming: bool) -> bytes:
        return self._cap_member % request.max_output_tokens + (_STREAM if streaming else b"")

    def _encode_preamble(self, instructions: str, tools: tuple[ToolSpec, ...]) -> bytes:
        listed = [
            {"type": "function", "function": self._build_function_spec(tool)} for tool in tools
        ]
        marker = _CACHE_CONTROL if self._needs_cache_control else self._get_cache_breakpoint()
        content = [{"type": "text", "text": instructions, **marker}] if marker else instructions
        system = encode_json({"role": "system", "content": content}) + b"," if instructions else b""
        return encode_members(self._build_model_and_tools(listed)) + b'"messages":[' + system

    def _append_message(self, history: bytearray, message: Message) -> bytearray:
        """Only appends, so that each request starts with the bytes of the one before."""
        assert isinstance(history, _ChatHistory)
        breaks_alternation = message.role == "user" and history.last_role in ("user", "tool")
        if breaks_alternation and not self._host.chat_accepts_any_role_order:
            super()._append_message(history, ROLE_FILLER)
        super()._append_message(history, message)
        history.last_role = message.role
        if message.role != "tool":
            history.unanswered_count = len(message.calls)
            return history
        # A tool message holds only text, and nothing may come between the results of one turn.
        history.unanswered_count -= 1
        history.result_media = (*history.result_media, *message.media)
        if history.result_media and history.unanswered_count <= 0:
            media, history.result_media = history.result_media, ()
            self._append_message(history, Message("user", _RESULT_MEDIA_LABEL, media=media))
        return history

    def _encode_message(self, message: Message) -> list[Json]:
        item: Json = {"role": message.role, "content": message.text}
        if message.call:
            item["tool_call_id"] = message.call.id
        elif message.media:
            text = [{"type": "text", "text": message.text}] if message.text else []
            item["content"] = [*text, *map(_build_media_part, message.media)]
        elif message.role == "assistant":
            calls: list[Json] = []

            def add_call(call: ToolCall, extra: Json) -> None:
                function = {"name": call.name, "arguments": call.arguments}
                calls.append({"id": call.id, "type": "function", "function": function, **extra})

            replay_parts(message, self._author, item.update, lambda *_: None, add_call)
            if calls:
                calls[0] = {**self._host.foreign_call, **calls[0]}
                item = {**self._host.foreign_turn, **item, "tool_calls": calls}
                item["content"] = message.text or None
        return [item]

    def _parse_reply(self, body: Json) -> Reply:
        choice = body["choices"][0]
        message, finish = choice.get("message") or {}, str(choice.get("finish_reason")).lower()
        if choice.get("error") or finish in _ERROR_REASONS:
            raise build_reported_error(
                choice.get("error") or choice.get("native_finish_reason", finish)
            )
        builder = ReplyBuilder()
        fields = self._host.chat_reasoning_fields
        if thought := {key: message[key] for key in fields if message.get(key)}:
            builder.add_reasoning(thought)
        builder.add_text(get_text(message.get("content") or message.get("refusal") or ""))
        legacy = [{"function": message["function_call"]}] if message.get("function_call") else ()
        for tool_call in message.get("tool_calls") or legacy:
            function = tool_call.get("function") or {}
            name, arguments = function.get("name") or "", get_arguments(function) or "{}"
            extra = (
                {"extra_content": tool_call["extra_content"]}
                if tool_call.get("extra_content")
                else {}
            )
            call = ToolCall(name, arguments, str(tool_call.get("id") or ""))
            builder.add_call(call, extra, needed=bool(extra))
        reply = builder.build_reply(self._author)
        reply.usage = read_usage(body.get("usage"), "prompt_tokens", "completion_tokens")
        if message.get("refusal") or finish.startswith(_REFUSAL_REASONS):
            reply.stop = "refusal"
        elif finish in _CUT_REASONS:
            reply.stop = "cut"
        elif finish == "model_context_window_exceeded":
            raise build_reported_error(finish)
        elif finish == POSSIBLY_TRUNCATED:
            reply.invalid = "the reply may be truncated. Send it again, shorter."
        elif "malformed" in finish or (finish == "tool_calls" and not reply.calls):
            reply.invalid = "the host could not parse the call. Send it again, or answer."
        return reply

    async def _count_input_tokens(self, request: Request) -> int | None:
        root = self._endpoint.url.removesuffix("/v1")
        body = self._build_body(request, self._fixed)
        if self._host.counter == "llamacpp":
            if any(message.media for message in request.messages):
                return None
            limit = REPLY_BYTES + 2 * len(body)
            prompt = await self._post_json(
                f"{root}/apply-template", body, limit, lambda b: b["prompt"]
            )
            body = encode_json({"content": prompt, "add_special": True})
        count = await self._request_token_count(
            f"{root}/tokenize", body, lambda b: len(b["tokens"])
        )
        return count and count + _COUNTER_MARGIN


def _build_media_part(media: Media) -> Json:
    if media.media_type == PDF:
        return {
            "type": "file",
            "file": {"filename": media.name, "file_data": build_data_url(media)},
        }
    # By default, newer models keep an image's full size, which has no useful maximum.
    return {"type": "image_url", "image_url": {"url": build_data_url(media), "detail": "high"}}
