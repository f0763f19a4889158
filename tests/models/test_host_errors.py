"""Errors in each host's wording, under an error status or inside a 200 response."""

import json

import pytest
from support.provider import Provider, Turn, call
from support.provider_client import Conversation
from support.single_agent import sqlite_only

from delta_agents import Agent, tool

QUOTA = Turn(status=429, error="insufficient_quota")


@pytest.fixture(scope="module")
def host():
    """One provider for the module, which answers with its attribute `turn`."""
    with Provider(lambda seen: provider.turn) as provider:
        yield provider


@pytest.mark.parametrize(
    ("status", "message", "fault"),
    [
        (400, "prompt is too long: 9 tokens > 8 maximum", "context"),
        (400, "Input is too long for requested model.", "context"),
        (400, "The input token count (9) exceeds the maximum", "context"),
        (400, "Input tokens exceed the configured limit of 8 tokens", "context"),
        (400, "Your request exceeded model token limit: 8", "context"),
        (400, "Range of input length should be [1, 8]", "context"),
        (400, "prompt token count of 9 exceeds the limit of 8", "context"),
        (400, "too many tokens: size limit exceeded", "context"),
        (400, "Prompt exceeds max length", "context"),
        (400, "Input length 9 exceeds the maximum allowed", "context"),
        (400, "max_tokens must be at least 1, got -5.", "context"),
        (400, "Prompt 超长", "context"),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 8", "context"),
        (429, "Request too large on tokens per min: Limit 8, Requested 9", "context"),
        (500, "the request exceeds the available context size", "context"),
        (503, "context overflow", "context"),
        (429, "Too many tokens, please wait before trying again.", "overloaded"),
        (400, "max_tokens is above the output token limit", "permanent"),
        (400, "Your credit balance is too low", "quota"),
        (400, "You have reached your specified API usage limits.", "quota"),
        (402, "Payment required", "quota"),
        (403, "Your team has reached its monthly spending limit.", "quota"),
        (403, "Key limit exceeded", "quota"),
        (400, "tool_use_failed", "invalid"),
        (400, "output_parse_failed", "invalid"),
        (500, "error parsing tool call: raw='{'", "invalid"),
        (500, "Failed to parse tool call arguments as JSON", "invalid"),
    ],
)
async def test_an_error_is_classified_by_status_and_wording(host, status, message, fault):
    host.turn = Turn(status=status, error=message)
    error = await Conversation(host.create_model()).expect_failure()
    assert (error.fault, error.billed) == (fault, fault == "invalid")


UPSTREAM = {"code": 400, "message": "Provider error", "metadata": {"raw": "prompt is too long"}}
ERROR_BODIES = [
    ({"error": {"code": 401, "message": "No"}}, "permanent", False),
    ({"error": {"type": "authentication_error", "message": "No"}}, "permanent", False),
    ({"object": "error", "code": "400", "message": "No"}, "permanent", False),
    ({"status": 403, "msg": "No"}, "permanent", False),
    ([{"error": {"status": "RESOURCE_EXHAUSTED", "message": "No"}}], "overloaded", False),
    ({"error": {"code": "insufficient_quota", "message": "No"}}, "quota", False),
    ({"error": UPSTREAM}, "context", False),
    ({"error": {"code": 502, "message": "No"}}, "transient", True),
    ({"error": "No"}, "transient", True),
    ({"error": {"code": 402, "message": "No"}, "usage": {"prompt_tokens": 1}}, "quota", True),
]


@pytest.mark.parametrize(("body", "fault", "billed"), ERROR_BODIES)
async def test_an_error_in_a_200_is_classified_as_that_error(host, own_wire, body, fault, billed):
    conversation = Conversation(host.create_model(own_wire), streaming=True)
    for framing in (b"%b", b"data: %b\n\n"):
        host.turn = Turn(raw=framing % json.dumps(body).encode())
        error = await conversation.expect_failure()
        assert (error.fault, error.billed) == (fault, billed)


@pytest.mark.parametrize(
    "event",
    [
        b'data: {"error":{"code":402,"message":"No"}}',
        b'data: {"choices":[{"error":{"code":402,"message":"No"}}]}',
        b'error: {"code":402,"message":"No"}',
        b"event: error\ndata: Insufficient credits",
    ],
)
async def test_an_error_after_output_is_billed(host, event):
    host.turn = Turn(raw=b'data: {"choices":[{"delta":{"content":"Hi"}}]}\n\n%b\n\n' % event)
    error = await Conversation(host.create_model(), streaming=True).expect_failure()
    assert (error.fault, error.billed) == ("quota", True)


async def test_a_model_that_needs_responses_for_tools_names_the_prefix(host):
    message = "Function tools are not supported in /v1/chat/completions. Use /v1/responses."
    host.turn = Turn(status=400, error=message)
    assert "prefix 'openai:'" in str(await Conversation(host.create_model()).expect_failure())


@pytest.mark.parametrize(
    ("first_turns", "second_turns", "expected"),
    [
        ([QUOTA], ["Done"], "Done"),
        ([QUOTA], [QUOTA], "model_error"),
        ([Turn(status=529), "Done"], [QUOTA], "Done"),
    ],
)
@sqlite_only
async def test_an_exhausted_quota_moves_to_the_fallback(
    engine, first_turns, second_turns, expected
):
    with Provider(first_turns) as first, Provider(second_turns) as second:
        async with engine([Agent("a")], [first.create_model(), second.create_model()]) as delta:
            result = await delta.send("Go")
    assert (result.output or result.code) == expected
    assert (len(first.requests), len(second.requests)) == (len(first_turns), len(second_turns))


@tool
def get_weather() -> str:
    return "rain"


@sqlite_only
async def test_a_call_that_the_host_rejects_is_an_invalid_turn(engine, wire):
    rejection = Turn(status=400, error="tool_use_failed: missing property 'city'")
    with Provider([rejection, call("get_weather"), "Done"]) as provider:
        async with engine([Agent("a", tools=[get_weather])], provider.create_model(wire)) as delta:
            assert (await delta.send("Go")).output == "Done"
    assert "missing property 'city'" in provider.requests[1].last
    assert "127.0.0.1" not in provider.requests[1].last


@sqlite_only
async def test_repeated_rejections_fail_the_task_as_invalid_calls(engine):
    with Provider(lambda seen: Turn(status=400, error="tool_use_failed")) as provider:
        async with engine([Agent("a", tools=[get_weather])], provider.create_model()) as delta:
            assert (await delta.send("Go")).code == "invalid_calls"


@pytest.mark.parametrize(
    ("instruction_bytes", "rejection_count"), [(100, 2), (2000, 1), (3000, 1), (6000, 1)]
)
@sqlite_only
async def test_default_budget_leaves_room_to_correct_a_call_that_groq_rejects(
    engine, instruction_bytes, rejection_count
):
    instructions = "Be kind to all. " * (instruction_bytes // 16)
    rejections = [Turn(status=400, error="tool_use_failed")] * rejection_count
    with Provider([*rejections, call("get_weather"), "Done"]) as provider:
        agent = Agent("a", instructions=instructions, tools=[get_weather])
        async with engine([agent], provider.create_model(host="groq")) as delta:
            result = await delta.send("Go")
    assert result.output == "Done"
    worst_case = sum(seen.input_tokens + seen.cap for seen in provider.requests[:rejection_count])
    assert provider.billed + worst_case <= result.spent.tokens <= 10_000
