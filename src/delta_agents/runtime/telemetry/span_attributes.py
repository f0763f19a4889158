"""Span attributes of tasks and calls, following OpenTelemetry's GenAI conventions."""

import hashlib
import re
from typing import Any

from opentelemetry.trace import SpanKind

from delta_agents.definitions.schemas.signature import to_json_text
from delta_agents.models.messages import Message, Usage
from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.commands import InvokeAction, RequestModel
from delta_agents.store.tasks.task import Task
from delta_agents.text import dump_json, truncate_text

Attributes = dict[str, Any]
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "moonshotai": "moonshot_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"end": "stop", "cut": "length", "refusal": "content_filter"}
_TEXT_SHOWN = 10_000
_EMAIL_OR_PHONE = re.compile(r"\S@\S|\+\d[\d ().-]{6}")


def build_task_attributes(task: Task) -> Attributes:
    attributes = {"gen_ai.agent.name": task.agent, "delta_agents.task.id": task.id}
    return attributes | {"gen_ai.conversation.id": _mask_key(task.key)} if task.key else attributes


def _mask_key(key: str) -> str:
    """Replace a key that is a personal address with its digest before it is exported."""
    return hashlib.sha256(key.encode()).hexdigest() if _EMAIL_OR_PHONE.search(key) else key


def get_token_counts(usage: Usage) -> dict[str, int]:
    """Keyed by the suffix that span attributes and counters share. A zero subtotal is omitted."""
    subtotals = {
        "cache_read.input_tokens": usage.cached_tokens,
        "cache_write.input_tokens": usage.cache_write_tokens,
        "reasoning.output_tokens": usage.reasoning_tokens,
    }
    totals = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    return totals | {name: count for name, count in subtotals.items() if count}


def get_operation(
    task: Task, command: RequestModel | InvokeAction
) -> tuple[str, SpanKind, Attributes]:
    """Return a span's name and kind, and the low-cardinality attributes that can label a metric."""
    labels = {"gen_ai.agent.name": task.agent}
    if isinstance(command, InvokeAction):
        labels |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": command.action.name}
        return f"execute_tool {command.action.name}", SpanKind.INTERNAL, labels
    model = command.model
    labels |= {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDERS.get(model.provider, model.provider),
        "gen_ai.request.model": model.name,
    }
    return f"chat {model.name}", SpanKind.CLIENT, labels


def get_failure(command: RequestModel | InvokeAction) -> str | None:
    """Return the error type. An error's own text may contain content or a secret."""
    if command.timed_out:
        return "timeout"
    if isinstance(command, RequestModel):
        return command.error.fault if command.error else None if command.reply else "lost"
    return "lost" if command.outcome is None else "tool_error" if command.outcome.is_error else None


def build_model_attributes(command: RequestModel) -> Attributes:
    attributes: Attributes = {
        "gen_ai.request.max_tokens": command.request.max_output_tokens,
        "delta_agents.held.tokens": command.held.tokens,
    }
    if command.reply:
        attributes["gen_ai.response.finish_reasons"] = [_get_finish_reason(command)]
        if usage := command.reply.usage:
            for name, count in get_token_counts(usage).items():
                attributes[f"gen_ai.usage.{name}"] = count
    return attributes


def _get_finish_reason(command: RequestModel) -> str:
    stop = command.reply.stop if command.reply else "end"
    return (
        "tool_call"
        if command.reply and command.reply.calls and stop == "end"
        else _FINISH_REASONS[stop]
    )


def build_call_attributes(command: InvokeAction) -> Attributes:
    return {
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": command.idempotency_key,
        "delta_agents.read_only": command.action.read_only,
    }


def build_content_attributes(command: RequestModel | InvokeAction) -> Attributes:
    if isinstance(command, InvokeAction):
        return {
            "gen_ai.tool.call.arguments": truncate_text(
                to_json_text(command.arguments), _TEXT_SHOWN
            ),
            "gen_ai.tool.call.result": truncate_text(
                command.outcome.text if command.outcome else "", _TEXT_SHOWN
            ),
        }
    request, reply = command.request, command.reply
    attributes = {
        "gen_ai.system_instructions": dump_json([_build_text_part(request.instructions)]),
        "gen_ai.input.messages": dump_json(
            [_encode_message(message) for message in request.messages]
        ),
    }
    if reply:
        reply_message = Message("assistant", reply.text, reply.calls)
        attributes["gen_ai.output.messages"] = _encode_answer(
            reply_message, _get_finish_reason(command)
        )
    return attributes


def build_goal_attributes(task: Task, outcome: entries.TaskOutcome) -> Attributes:
    attributes = {"gen_ai.input.messages": dump_json([_encode_message(Message("user", task.goal))])}
    if answer := outcome.output:
        attributes["gen_ai.output.messages"] = _encode_answer(Message("assistant", answer), "stop")
    return attributes


def _encode_answer(message: Message, finish_reason: str) -> str:
    return dump_json([_encode_message(message) | {"finish_reason": finish_reason}])


def _encode_message(message: Message) -> dict[str, Any]:
    if message.call:
        result = truncate_text(message.text, _TEXT_SHOWN)
        parts = [{"type": "tool_call_response", "id": message.call.id, "response": result}]
    else:
        parts = [_build_text_part(message.text)] if message.text else []
    for call in message.calls:
        arguments = truncate_text(call.arguments, _TEXT_SHOWN)
        parts += [{"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}]
    return {"role": message.role, "parts": parts}


def _build_text_part(text: str) -> dict[str, str]:
    return {"type": "text", "content": truncate_text(text, _TEXT_SHOWN)}
