"""Thinking blocks go back only after the prefix that they were produced under."""

from dataclasses import replace

import pytest
from support.provider import Provider, Turn, call
from support.provider_client import LOOKUP, Conversation

from delta_agents.models import Media, Message, ToolSpec
from delta_agents.models.messages import Transcript

MODELS = [("anthropic", "deployment"), ("bridge-anthropic", "deployment"), ("chat", "x/claude-6")]


def think_and_call(seen):
    return Turn(calls=[call("lookup", order="A1")], reasoning_tokens=50)


def list_sent_blocks(seen):
    return [int(bool(each.echo)) for each in seen.messages if each.role == "assistant"]


async def run_turns(conversation, count):
    for _ in range(count):
        conversation.append_results(await conversation.send_request())


def change_instructions(conversation):
    conversation.instructions = "Be thorough."


def add_tool(conversation):
    conversation.tools = (LOOKUP, ToolSpec("cancel", "Cancel.", LOOKUP.parameters))


def compact_second_result(conversation):
    conversation.messages[4] = replace(conversation.messages[4], text="(stored)")


def replace_attachment(conversation):
    media = [Media("a.png", "image/png", b"other")]
    conversation.messages[0] = replace(conversation.messages[0], media=media)


def import_history(conversation):
    conversation.messages[:0] = [Message("user", "Hello"), Message("assistant", "Hi")]


def drop_first_exchange(conversation):
    del conversation.messages[1:3]


def lose_second_block(conversation):
    conversation.messages[3].echo = None


def remove_digests_as_in_format_1(conversation):
    for message in conversation.messages[1::2]:
        del message.echo["prefix"]


@pytest.mark.parametrize(("wire", "name"), MODELS)
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda _: None, [1, 1, 1]),
        (change_instructions, [0, 0, 0]),
        (add_tool, [0, 0, 0]),
        (compact_second_result, [1, 1, 0]),
        (replace_attachment, [0, 0, 0]),
        (import_history, [0, 0, 0, 0]),
        (drop_first_exchange, [0, 0]),
        (lose_second_block, [1, 0, 0]),
        (remove_digests_as_in_format_1, [0, 0, 0]),
    ],
)
async def test_only_stale_blocks_are_omitted_after_a_restart(wire, name, change, expected):
    with Provider(think_and_call) as provider:
        conversation = Conversation(provider.create_model(wire, name))
        await run_turns(conversation, 3)
        change(conversation)
        conversation.model = provider.create_model(wire, name)
        await run_turns(conversation, 2)
    first, second = provider.requests[3:]
    assert (list_sent_blocks(first), list_sent_blocks(second)) == (expected, [*expected, 1])
    assert second.messages[: len(first.messages)] == first.messages


async def test_a_transcript_is_filtered_again_when_its_instructions_change_and_change_back():
    folds = {}
    with Provider(think_and_call) as provider:
        conversation = Conversation(provider.create_model("anthropic", host="anthropic"))
        for instructions in "AABBAA":
            request = replace(
                conversation.build_request(),
                instructions=instructions,
                messages=Transcript(conversation.messages, folds),
            )
            assert await conversation.model.count_tokens(request)
            conversation.append_results(await conversation.model.request(request))
    sent = [list_sent_blocks(seen) for seen in provider.requests]
    assert sent == [[], [1], [0, 0], [0, 0, 1], [1, 1, 0, 0], [1, 1, 0, 0, 1]]


async def test_a_refused_block_is_resent_once_without_thinking(streaming):
    refusal = Turn(status=400, error="The block is bound to a different conversation.")
    with Provider([think_and_call(None), refusal, "Done.", refusal, refusal]) as provider:
        conversation = Conversation(provider.create_model("anthropic"), streaming)
        await run_turns(conversation, 1)
        assert (await conversation.send_request()).text == "Done."
        assert (await conversation.expect_failure()).fault == "permanent"
    assert [list_sent_blocks(seen) for seen in provider.requests] == [[], [1], [0], [1], [0]]


@pytest.mark.parametrize(
    ("wire", "name"), [("anthropic", "deepseek-v4"), ("responses", "gpt-6-luna"), ("chat", "m")]
)
async def test_a_model_that_binds_nothing_keeps_its_reasoning_when_the_prefix_changes(wire, name):
    with Provider(think_and_call, binds_thinking=False) as provider:
        conversation = Conversation(provider.create_model(wire, name))
        await run_turns(conversation, 1)
        change_instructions(conversation)
        await conversation.send_request()
    assert list_sent_blocks(provider.requests[1]) == [1]


@pytest.mark.parametrize("change", [change_instructions, add_tool, lose_second_block])
async def test_the_loopback_server_refuses_a_stale_block(change):
    with Provider(think_and_call) as provider:
        conversation = Conversation(provider.create_model("anthropic", "deepseek-v4"))
        await run_turns(conversation, 3)
        change(conversation)
        assert "bound to a different conversation" in str(await conversation.expect_failure())
        provider.refusals.clear()
