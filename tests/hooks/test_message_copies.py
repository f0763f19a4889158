"""The messages that a model hook gets."""

from delta_agents import Agent, Hooks
from delta_agents.models import Message
from delta_agents.testing import ScriptedModel


async def list_sent_texts(engine, hook):
    model = ScriptedModel(["One.", "Two."])
    agent = Agent("desk", history=True, hooks=[Hooks(before_model=hook)])
    async with engine([agent], model) as delta:
        for goal in ("a", "b"):
            (await delta.send(goal, key="k")).raise_for_status()
    return [message.text for message in model.requests[-1].messages]


async def test_a_message_that_a_hook_mutates_changes_only_that_request(engine):
    def mark_last_message(ctx, request):
        request.messages[-1:][0].text += "!"

    assert await list_sent_texts(engine, mark_last_message) == ["a", "One.", "b!"]


async def test_a_hook_can_concatenate_messages_with_lists(engine):
    def add_notes(ctx, request):
        notes = [Message("user", "note")]
        assert (notes + request.messages)[1:] == request.messages
        return request.replace(messages=request.messages + notes)

    assert await list_sent_texts(engine, add_notes) == ["a", "One.", "b", "note"]
