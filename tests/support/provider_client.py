"""Drive a model directly, as the engine would."""

import json

import pytest

from delta_agents.models import Message, ModelError, Request, ToolSpec

LOOKUP = ToolSpec(
    "lookup",
    "Look up an order.",
    {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
)


class Conversation:
    def __init__(self, model, streaming=False, *, goal="Where is A1?", tools=(LOOKUP,), media=()):
        self.model = model
        self.tools = tools
        self.instructions = "Be brief."
        self.messages = [Message("user", goal, media=media)]
        self.pieces = []
        self.on_text = self.pieces.append if streaming else None

    def build_request(self, cap=500):
        return Request(self.instructions, self.messages, self.tools, cap, "clerk", self.on_text)

    async def send_request(self, cap=500):
        await self.model.open()
        try:
            return await self.model.request(self.build_request(cap))
        finally:
            await self.model.close()

    async def expect_failure(self, cap=500):
        with pytest.raises(ModelError) as caught:
            await self.send_request(cap)
        return caught.value

    def append_results(self, reply, result="shipped"):
        stored = json.loads(json.dumps(reply.echo))
        self.messages.append(Message("assistant", reply.text, reply.calls, echo=stored))
        self.messages += [Message("tool", result, call=each) for each in reply.calls]
