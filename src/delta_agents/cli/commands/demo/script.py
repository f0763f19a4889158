"""The scripted model that plays the demo's agents. It reacts to what the engine really returns."""

import asyncio
import json
import re
from collections.abc import Sequence

from delta_agents import Price
from delta_agents.models import Message, Request, ToolCall
from delta_agents.testing import ScriptedModel, call


def build_scripted_model(thinking_seconds: float) -> ScriptedModel:
    async def build_reply(request: Request) -> str | ToolCall:
        goal = request.messages[0].text.partition("\n")[0]
        results = [message for message in request.messages if message.role == "tool"]
        if request.agent == "researcher":
            await asyncio.sleep(thinking_seconds / 2)
            return call("read_reviews", page=len(results) + 1)
        await asyncio.sleep(thinking_seconds)
        if request.agent == "concierge":
            return _continue_conversation(request.messages)
        if not (order := re.search(r"ORD-[0-9]+", goal.upper())):
            return "This model is scripted. Ask it to refund or find an order, such as ORD-42."
        return _REPLY_FUNCTIONS[request.agent](goal, order[0], results)

    price = Price(input="1.00", output="5.00")
    return ScriptedModel(build_reply, price=price, max_output_tokens=600, keep_requests=0)


def _reply_as_triage(goal: str, order_id: str, results: list[Message]) -> str | ToolCall:
    if results:
        return results[-1].text
    if "refund" in goal.lower():
        return call("delegate", agent="billing", goal=f"Refund {order_id} in full.")
    return call("delegate", agent="shipping", goal=f"Find out where {order_id} is.")


def _reply_as_billing(goal: str, order_id: str, results: list[Message]) -> str | ToolCall:
    if not results:
        return call("lookup_order", order_id=order_id)
    last = results[-1]
    if last.is_error:
        return f"No refund was made. {last.text.splitlines()[-1]}"
    if len(results) == 1:
        return call("refund", order_id=order_id, amount=json.loads(last.text)["paid"])
    return last.text.splitlines()[-1]


def _reply_as_shipping(goal: str, order_id: str, results: list[Message]) -> str | ToolCall:
    return results[-1].text if results else call("track_parcel", order_id=order_id)


def _continue_conversation(messages: Sequence[Message]) -> str | ToolCall:
    last = messages[-1]
    if last.role == "tool":
        return last.text
    if order := re.search(r"ORD-[0-9]+", last.text.upper()):
        return call("track_parcel", order_id=order[0])
    results = [message.text for message in messages if message.role == "tool"]
    if not results:
        return "This model is scripted. Ask it where an order is, such as ORD-57."
    return f"The first order that you asked about was {results[0]}"


_REPLY_FUNCTIONS = {
    "triage": _reply_as_triage,
    "billing": _reply_as_billing,
    "shipping": _reply_as_shipping,
}
