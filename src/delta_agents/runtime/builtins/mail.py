"""The `send_message` and `unsend_message` tools."""

import pydantic

from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.builtins.signatures import (
    TEXT,
    CompactSignature,
)
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.operations import messaging
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.runtime.validation import encode_payload


def _send_message(step: StepContext, _: Call, arguments: Arguments) -> entries.CallResult:
    services, task = step.unit_of_work.services, step.task
    limit = services.settings.max_payload_bytes
    payload = encode_payload(arguments["payload"], "the payload", limit)
    message_id = services.clock.new_id("msg")
    messaging.send_mail(
        step.unit_of_work, message_id, payload, task.agent, arguments["to"], task.id
    )
    return entries.CallResult(text=f"Sent as {message_id}.")


def _unsend_message(step: StepContext, _: Call, arguments: Arguments) -> entries.CallResult:
    messaging.unsend_message(step.unit_of_work, arguments["message_id"], only_from=step.task.agent)
    return entries.CallResult(text="Unsent.")


SEND_MESSAGE = BuiltinTool(
    name="send_message",
    description="Mail a teammate, to read later.",
    signature=CompactSignature(
        "send_message",
        {"to": TEXT, "payload": TEXT},
        to=(str, ...),
        payload=(pydantic.JsonValue, ...),
    ),
    handler=_send_message,
    is_offered=lambda task: task.has_peers,
)
UNSEND_MESSAGE = BuiltinTool(
    name="unsend_message",
    description="Take back unread mail.",
    signature=CompactSignature("unsend_message", {"message_id": TEXT}, message_id=(str, ...)),
    handler=_unsend_message,
    is_offered=lambda task: task.has_peers,
)
