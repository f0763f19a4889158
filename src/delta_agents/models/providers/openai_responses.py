"""OpenAI's Responses format, used without state on the server."""

import re

from delta_agents.models.client.errors import build_reported_error
from delta_agents.models.client.http import encode_json, encode_members
from delta_agents.models.client.media import PDF, build_data_url
from delta_agents.models.client.reasoning import Json, ReplyBuilder, replay_parts
from delta_agents.models.client.settings import nest_setting
from delta_agents.models.messages import Media, Message, Reply, Request, ToolCall, ToolSpec
from delta_agents.models.providers.chat_stream import get_arguments
from delta_agents.models.providers.openai_base import OpenAIModel, read_usage
from delta_agents.models.providers.responses_stream import ResponsesAssembler

# These refuse a request that asks for encrypted reasoning.
_NEVER_REASONS = re.compile(r"(ft:)?(gpt-[34]|chatgpt)|.*-chat")


class OpenAIResponses(OpenAIModel):
    """A model on OpenAI's Responses API. The provider is asked to store nothing."""

    _wire = "responses"
    _path = "/responses"
    _assembler = ResponsesAssembler

    def _configure_adapter(self) -> None:
        self._require_chat_cap(self._host)
        self.counts_tokens = self._host.counter == "responses"
        nest_setting(self._settings, "reasoning_effort", "reasoning", "effort")
        nest_setting(self._settings, "verbosity", "text", "verbosity")

    def _build_fixed_fields(self) -> Json:
        fields: Json = {"store": False}
        if not _NEVER_REASONS.match(self.name):
            fields["include"] = ["reasoning.encrypted_content"]
        return fields | super()._build_fixed_fields()

    def _encode_call_fields(self, request: Request, streaming: bool) -> bytes:
        cap = b'"max_output_tokens":%d,' % request.max_output_tokens
        return cap + b'"stream":true,' if streaming else cap

    def _encode_preamble(self, instructions: str, tools: tuple[ToolSpec, ...]) -> bytes:
        # This API takes a tool to be strict unless it is told otherwise.
        listed = [
            {"type": "function", "strict": False, **self._build_function_spec(tool)}
            for tool in tools
        ]
        fields = self._build_model_and_tools(listed)
        if instructions and (marker := self._get_cache_breakpoint()):
            # The top-level field can't carry a breakpoint.
            content = [{"type": "input_text", "text": instructions, **marker}]
            developer_message = encode_json({"role": "developer", "content": content})
            return encode_members(fields) + b'"input":[%b,' % developer_message
        if instructions:
            fields["instructions"] = instructions
        return encode_members(fields) + b'"input":['

    def _encode_message(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return replay_parts(message, self._author, dict, _build_message_item, _build_call_item)
        text = [{"type": "input_text", "text": message.text}] if message.text else []
        content = [*text, *map(_build_media_part, message.media)] if message.media else message.text
        if message.call:
            return [{"type": "function_call_output", "call_id": message.call.id, "output": content}]
        return [{"role": "user", "content": content}]

    def _parse_reply(self, body: Json) -> Reply:
        status = body.get("status") or "completed"
        if body.get("error") or status not in ("completed", "incomplete"):
            raise build_reported_error(body.get("error") or status)
        builder = ReplyBuilder()
        incomplete_reason = (body.get("incomplete_details") or {}).get("reason")
        refused, is_cut = False, status == "incomplete" or bool(incomplete_reason)
        for item in body["output"] or ():
            extra = {key: item[key] for key in ("id", "phase") if item.get(key)}
            is_cut |= item.get("status") == "incomplete"
            if item["type"] == "function_call":
                name, arguments = item.get("name") or "", get_arguments(item) or "{}"
                builder.add_call(ToolCall(name, arguments, item.get("call_id") or ""), extra)
            elif item["type"] == "message":
                parts = item.get("content") or ()
                parts = (
                    [{"type": "output_text", "text": parts}] if isinstance(parts, str) else parts
                )
                refused |= any(part["type"] == "refusal" for part in parts)
                text = "".join(part.get("text") or part.get("refusal") or "" for part in parts)
                builder.add_text(text, extra, needed="phase" in extra)
            # A bare id refers to what the server was asked not to store, and would be refused.
            elif item["type"] == "reasoning" and (
                item.get("encrypted_content") or item.get("content")
            ):
                builder.add_reasoning(item)
        reply = builder.build_reply(self._author)
        reply.usage = read_usage(body.get("usage"), "input_tokens", "output_tokens")
        if refused or incomplete_reason == "content_filter":
            reply.stop = "refusal"
        elif is_cut:
            reply.stop = "cut"
        return reply

    async def _count_input_tokens(self, request: Request) -> int | None:
        shaping = self._settings.keys() & {"reasoning", "text"}
        body = self._build_body(
            request, encode_members({key: self._settings[key] for key in shaping})
        )
        url = self._build_url("/responses/input_tokens")
        return await self._request_token_count(url, body, lambda answer: answer["input_tokens"])


def _build_message_item(text: str, extra: Json) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    fields = {"role": "assistant", "status": "completed", "content": content}
    return {"type": "message", **fields, **extra}


def _build_call_item(call: ToolCall, extra: Json) -> Json:
    called = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
    return {"type": "function_call", **called, **extra}


def _build_media_part(media: Media) -> Json:
    if media.media_type == PDF:
        return {"type": "input_file", "filename": media.name, "file_data": build_data_url(media)}
    # By default, newer models keep an image's full size, which has no useful maximum.
    return {"type": "input_image", "image_url": build_data_url(media), "detail": "high"}
