"""Requests and replies in Pydantic AI's types. Importing this imports that library."""

from copy import deepcopy
from typing import Any, cast

from pydantic_ai import exceptions
from pydantic_ai import messages as theirs
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_jsonable_python
lazy from openai import Omit

from delta_agents.errors import ConfigurationError
from delta_agents.models.base import ModelError
from delta_agents.models.catalog import find_catalog_for_url
from delta_agents.models.client.errors import (
    build_reported_error,
    build_status_error,
    build_stream_error,
    build_transport_error,
)
from delta_agents.models.client.fold_cache import IncrementalFold
from delta_agents.models.client.http import TextEmitter
from delta_agents.models.client.idle_timeout import limit_idle_time
from delta_agents.models.client.reasoning import Json, ReplyBuilder, replay_parts
from delta_agents.models.client.remote_model import add_margin
from delta_agents.models.client.tool_schemas.root_schema import flatten_root
from delta_agents.models.client.transport import get_reply_limit, validate_size
from delta_agents.models.hosts import find_bridged_host
from delta_agents.models.messages import Message, Reply, Request, ToolCall, ToolSpec
from delta_agents.models.providers.bridge_groq import raise_rejected_calls
from delta_agents.models.providers.bridge_usage import copy_with_total_tokens, read_usage
from delta_agents.models.providers.openai_chat import ROLE_FILLER
from delta_agents.text import dump_json

_KEY_REMEDY = "check the key given to the Pydantic AI provider"
_PROVIDER_FIELDS = ("id", "provider_name", "provider_details")
_LOCAL_MODULES = ("pydantic_ai.models.function", "pydantic_ai.models.test")
# What a streamed event counts for beside its text, so that endless empty ones are cut off too.
_EVENT_BYTES = 256


class BridgeClient:
    def __init__(self, model: Model | str, settings: Json) -> None:
        try:
            self.model = copy_with_total_tokens(infer_model(model))
        except (exceptions.UserError, ImportError, ValueError) as error:
            raise ConfigurationError(f"Pydantic AI can't set up {model!r}: {error}") from None
        raise_rejected_calls(self.model)
        self.is_local = type(self.model).__module__ in _LOCAL_MODULES
        self.counts_tokens = type(self.model).count_tokens is not Model.count_tokens
        self._settings = deepcopy(settings)
        vendor, inner = find_catalog_for_url(self.model.base_url), self.model
        while hasattr(inner, "wrapped"):
            inner = inner.wrapped
        # That class sends `max_completion_tokens`, which many compatible hosts ignore.
        is_chat = any(kind.__name__ == "OpenAIChatModel" for kind in type(inner).__mro__)
        host = find_bridged_host(self.model.base_url, self.model.system)
        self._renames_cap = is_chat and vendor is None and host.chat_cap_field == "max_tokens"
        self._alternates_roles = is_chat and not host.chat_accepts_any_role_order
        # Claude, and GPT-5.6 and later, cache the instructions only on request.
        self._settings["cache"] = True
        self._own_body = (self.model.settings or {}).get("extra_body")
        if vendor == "openai" and "service_tier" not in (self.model.settings or {}):
            self._settings.setdefault("service_tier", "default")  # An account's may be dearer.
        self._author = f"pydantic-ai:{self.model.system}:{self.model.model_name}"
        self._history: IncrementalFold[list[theirs.ModelMessage]] = IncrementalFold(
            list, self._append_message
        )

    async def send_request(self, request: Request) -> Reply:
        messages, settings, parameters = self._build_arguments(request)
        options: Json = {"model_settings": settings, "model_request_parameters": parameters}
        if request.on_text is None:
            return self._parse_response(await model_request(self.model, messages, **options))
        async with limit_idle_time(request.idle_timeout_ms) as restart_timer:
            restart_timer()
            async with model_request_stream(self.model, messages, **options) as stream:
                size, limit = 0, get_reply_limit(request.max_output_tokens)
                emitter = TextEmitter(request.on_text)
                emitter.on_arguments, tool_names = request.on_arguments, dict[int, str]()
                async for event in stream:
                    restart_timer()
                    _forward_arguments(event, emitter, tool_names)
                    size = validate_size(size + _EVENT_BYTES + _forward_text(event, emitter), limit)
                response = stream.get()
        # Some of its models report a finish reason for a truncated stream.
        ended = "finish_reason" in (response.provider_details or {}) or response.usage.output_tokens
        if response.state == "incomplete" or not (ended or self.is_local):
            raise build_stream_error()
        return self._parse_response(response)

    async def count_tokens(self, request: Request) -> int | None:
        return add_margin(
            (await self.model.count_tokens(*self._build_arguments(request))).input_tokens
        )

    def classify_error(self, error: Exception) -> ModelError:
        if isinstance(error, exceptions.ModelHTTPError):
            failure = build_status_error(
                error.status_code, error.body, error.headers or {}, _KEY_REMEDY
            )
            if error.in_stream:
                failure.billed, failure.status = True, None
            return failure
        if isinstance(error, exceptions.ModelAPIError) and error.body:
            return build_reported_error(error.body, _KEY_REMEDY)
        if isinstance(error, exceptions.ModelRequestRejectedError) and not error.in_stream:
            is_too_long = isinstance(error, exceptions.ModelContextWindowExceededError)
            return ModelError(
                str(error), fault="context" if is_too_long else "permanent", billed=False
            )
        if isinstance(error, exceptions.UserError):
            return ModelError(str(error), fault="permanent")
        return build_transport_error(error)

    def get_secrets(self) -> list[str]:
        key = getattr(getattr(self.model, "client", None), "api_key", None)
        return [key] if isinstance(key, str) else []

    def _build_arguments(
        self, request: Request
    ) -> tuple[list[theirs.ModelMessage], ModelSettings, ModelRequestParameters]:
        settings = self._settings | {"max_tokens": request.max_output_tokens}
        if self.model.system != "huggingface":  # Its SDK never retries, and the setting warns.
            settings["max_retries"] = 0
        if self._renames_cap:
            cap = {"max_tokens": request.max_output_tokens, "max_completion_tokens": Omit()}
            settings["extra_body"] = (
                cast(Json, settings.get("extra_body") or self._own_body or {}) | cap
            )
        tools = [_define_tool(tool) for tool in request.tools]
        *history, last = self._history.fold_messages(request.messages)
        parts = cast("theirs.ModelRequest", last).parts
        latest = theirs.ModelRequest(parts, instructions=request.instructions or None)
        instruction_parts = (
            [theirs.InstructionPart(request.instructions)] if request.instructions else None
        )
        parameters = ModelRequestParameters(
            function_tools=tools, instruction_parts=instruction_parts
        )
        return [*history, latest], cast("ModelSettings", settings), parameters

    def _append_message(
        self, history: list[theirs.ModelMessage], message: Message
    ) -> list[theirs.ModelMessage]:
        if message.role == "assistant":
            parts = replay_parts(
                message, self._author, _build_thinking_part, _build_text_part, _build_call_part
            )
            name, system = self.model.model_name, self.model.system
            history.append(theirs.ModelResponse(parts, model_name=name, provider_name=system))
            return history
        same_turn = history and isinstance(history[-1], theirs.ModelRequest)
        if same_turn and message.role == "user" and self._alternates_roles:
            return self._append_message(self._append_message(history, ROLE_FILLER), message)
        previous_parts: Any = history.pop().parts if same_turn else ()
        history.append(theirs.ModelRequest([*previous_parts, _build_request_part(message)]))
        return history

    def _parse_response(self, response: theirs.ModelResponse) -> Reply:
        if response.finish_reason == "error":
            raise build_reported_error(response.provider_details)
        builder = ReplyBuilder()
        for part in response.parts:
            provider_fields = {
                name: value for name in _PROVIDER_FIELDS if (value := getattr(part, name, 0))
            }
            extra = to_jsonable_python(provider_fields)
            needed = "provider_details" in extra
            if isinstance(part, theirs.ThinkingPart):
                builder.add_reasoning(
                    extra | {"content": part.content, "signature": part.signature}
                )
            elif isinstance(part, theirs.TextPart):
                builder.add_text(part.content, extra, needed=needed)
            elif isinstance(part, theirs.ToolCallPart):
                arguments = part.args if isinstance(part.args, str) else dump_json(part.args or {})
                call = ToolCall(part.tool_name, arguments or "{}", part.tool_call_id)
                builder.add_call(call, extra, needed=needed)
        reply = builder.build_reply(self._author)
        reply.usage = read_usage(response.usage)
        if response.finish_reason == "content_filter":
            reply.stop = "refusal"
            reply.text = reply.text or str((response.provider_details or {}).get("refusal", ""))
        elif response.finish_reason == "length" or response.state == "suspended":
            reply.stop = "cut"
        return reply


def _forward_text(event: object, emitter: TextEmitter) -> int:
    """Pass on an event's text, and return its length."""
    text = ""
    if isinstance(event, theirs.PartStartEvent) and isinstance(event.part, theirs.TextPart):
        text = event.part.content
    elif isinstance(event, theirs.PartDeltaEvent) and isinstance(event.delta, theirs.TextPartDelta):
        text = event.delta.content_delta
    emitter.emit_text(text)
    return len(text)


def _forward_arguments(event: object, emitter: TextEmitter, tool_names: dict[int, str]) -> None:
    """Pass on a piece of a call's arguments. `tool_names` is keyed by the part's index."""
    match event:
        case theirs.PartStartEvent(index=index, part=theirs.ToolCallPart() as part):
            tool_names[index] = part.tool_name
            emitter.emit_arguments(part.tool_name, part.args if isinstance(part.args, str) else "")
        case theirs.PartDeltaEvent(
            index=index, delta=theirs.ToolCallPartDelta(args_delta=str(text))
        ):
            emitter.emit_arguments(tool_names.get(index), text)


def _define_tool(tool: ToolSpec) -> ToolDefinition:
    flattened = flatten_root(tool)
    return ToolDefinition(
        name=tool.name,
        description=flattened.description,
        parameters_json_schema=flattened.parameters,
        # The library would take some merged schemas for strict ones, which the host refuses.
        strict=None if flattened is tool else False,
    )


def _build_request_part(message: Message) -> theirs.ModelRequestPart:
    media = [
        theirs.BinaryContent(attachment.data, media_type=attachment.media_type)
        for attachment in message.media
    ]
    content: Any = [*filter(None, [message.text]), *media] if media else message.text
    if message.call:
        return theirs.ToolReturnPart(message.call.name, content, message.call.id)
    return theirs.UserPromptPart(content)


def _build_thinking_part(block: Json) -> theirs.ModelResponsePart:
    return theirs.ThinkingPart(**block)


def _build_text_part(text: str, extra: Json) -> theirs.ModelResponsePart:
    return theirs.TextPart(text, **extra)


def _build_call_part(call: ToolCall, extra: Json) -> theirs.ModelResponsePart:
    return theirs.ToolCallPart(call.name, call.arguments, call.id, **extra)
