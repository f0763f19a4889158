"""Role order, result images and cache markers in Chat Completions requests."""

from itertools import pairwise

import pytest
from support.provider import Provider
from support.provider_client import Conversation

from delta_agents.models import Media, Message, ToolCall

IMAGE = Media("chart.png", "image/png", b"\x89PNG\r\n\x1a\n")
CALLS = [ToolCall("lookup", "{}", "a"), ToolCall("lookup", "{}", "b")]
ADDED_MESSAGES = [
    [Message("user", "Teammates: none")],
    [Message("user", "Your reply was empty.")],
    [
        Message("assistant", calls=CALLS),
        Message("tool", "chart", call=CALLS[0], media=[IMAGE]),
        Message("tool", "shipped", call=CALLS[1]),
    ],
    [Message("user", "Mail")],
]
CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}


async def send_conversation(**options):
    with Provider(lambda seen: "Done") as provider:
        conversation = Conversation(provider.create_model(**options))
        for messages in ADDED_MESSAGES:
            conversation.messages += messages
            await conversation.send_request()
    return provider.requests


@pytest.mark.parametrize("host", [None, "vllm", "llamacpp", "openrouter"])
async def test_roles_alternate_on_hosts_that_may_require_it(host):
    messages = (await send_conversation(host=host))[-1].body["messages"][1:]
    assert ("tool", "user") not in pairwise(each["role"] for each in messages)
    # Mistral's chat templates skip calls and results when they check the order.
    roles = [each["role"] for each in messages if not {"tool_calls", "tool_call_id"} & each.keys()]
    assert roles == ["user", "assistant"] * 4 + ["user"]


async def test_no_message_is_inserted_on_a_host_that_accepts_any_order():
    roles = [each.role for each in (await send_conversation(host="groq"))[-1].messages]
    assert roles == ["user", "user", "user", "assistant", "tool", "tool", "user", "user"]


@pytest.mark.parametrize("host", [None, "groq", "openrouter"])
async def test_each_request_starts_with_the_messages_of_the_one_before(host):
    requests = await send_conversation(host=host, name="claude-x")
    for earlier, later in pairwise(each.body["messages"] for each in requests):
        assert later[: len(earlier)] == earlier


async def test_an_image_in_a_result_follows_the_last_result_of_its_turn():
    seen = (await send_conversation())[2]
    assert seen.results == ["chart", "shipped"]
    assert [media.data for media in seen.messages[-1].media] == [IMAGE.data]


@pytest.mark.parametrize(
    ("host", "name", "marker"),
    [
        ("openrouter", "anthropic/claude-x", CACHE_CONTROL),
        ("openrouter", "mistralai/mistral-x", {}),
        (None, "claude-x", {}),
        ("openai", "gpt-6-luna", {"prompt_cache_breakpoint": {"mode": "explicit"}}),
        ("openai", "gpt-4.1", {}),
    ],
)
async def test_instructions_carry_the_cache_marker_of_the_host_and_model(host, name, marker):
    body = (await send_conversation(host=host, name=name))[0].body
    expected = [{"type": "text", "text": "Be brief.", **marker}] if marker else "Be brief."
    assert body["messages"][0]["content"] == expected
    assert body.get("cache_control") == marker.get("cache_control")
