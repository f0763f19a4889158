"""Irregular replies on the Messages and Responses formats, and through the Pydantic AI bridge."""

import json

import pytest
from support.provider import Provider, Turn, call
from support.provider_client import Conversation

from delta_agents.models import Message

A1, B2 = '{"order":"A1"}', '{"order":"B2"}'
USAGE = {"input_tokens": 50, "output_tokens": 9}


def encode_body(body):
    """Encode a list as a stream of events, and anything else as one document."""
    if isinstance(body, list):
        return "".join(f"data: {json.dumps(event)}\n\n" for event in body).encode()
    return json.dumps(body).encode()


async def read_reply(wire, body):
    with Provider([Turn(raw=encode_body(body))]) as provider:
        conversation = Conversation(provider.create_model(wire), isinstance(body, list))
        reply = await conversation.send_request()
    assert not conversation.on_text or "".join(conversation.pieces) == reply.text
    return reply


async def read_error(wire, body):
    with Provider([Turn(raw=encode_body(body))]) as provider:
        return await Conversation(
            provider.create_model(wire), isinstance(body, list)
        ).expect_failure()


def summarize(reply):
    """Return the text, the arguments of each call, or why the reply is unusable."""
    if reply.invalid or reply.stop != "end":
        return "invalid" if reply.invalid else reply.stop
    assert {each.name for each in reply.calls} <= {"lookup"}
    return [each.arguments for each in reply.calls] or reply.text


def create_message(content, stop_reason="end_turn"):
    return {"type": "message", "content": content, "stop_reason": stop_reason, "usage": USAGE}


def create_message_stream(*events, stop_reason="end_turn", usage=USAGE):
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 0}}}
    ending = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}
    return [start, *events, ending, {"type": "message_stop"}]


def create_tool_use(call_id="a", **fields):
    return {"type": "tool_use", "id": call_id, "name": "lookup", **fields}


def start_block(block):
    return {"type": "content_block_start", "index": 0, "content_block": block}


def add_to_block(**delta):
    return {"type": "content_block_delta", "index": 0, "delta": delta}


MESSAGES_REPLIES = {
    "content is a string": (create_message("Hi"), "Hi"),
    "content is null": (create_message(None), ""),
    "input is a string": (create_message([create_tool_use(input=A1)]), [A1]),
    "input is null": (create_message([create_tool_use(input=None)]), ["{}"]),
    "unknown block": (create_message([{"type": "new"}, {"type": "text", "text": "Hi"}]), "Hi"),
    "tool_use without a call": (create_message([], "tool_use"), "invalid"),
    "OpenAI's stop reason": (create_message([create_tool_use(input={})], "length"), "cut"),
    "text without a start": (create_message_stream(add_to_block(text="Hi")), "Hi"),
    "null fragment": (
        create_message_stream(add_to_block(text=None), add_to_block(text="Hi")),
        "Hi",
    ),
    "split surrogate pair": (
        create_message_stream(add_to_block(text="a\ud83d"), add_to_block(text="\ude00")),
        "a😀",
    ),
    "no stop reason": (create_message_stream(add_to_block(text="Hi"), stop_reason=None), "Hi"),
    "no stop reason at the cap": (
        create_message_stream(
            start_block(create_tool_use()), stop_reason=None, usage=USAGE | {"output_tokens": 500}
        ),
        "cut",
    ),
    "input in the start": (
        create_message_stream(
            start_block(create_tool_use(input={"order": "A1"})), add_to_block(partial_json="")
        ),
        [A1],
    ),
    "one index for every block": (
        create_message_stream(
            add_to_block(text="Looking."),
            start_block(create_tool_use("a")),
            add_to_block(partial_json=A1),
            start_block(create_tool_use("b")),
            add_to_block(partial_json=B2),
        ),
        [A1, B2],
    ),
    "repeated start": (
        create_message_stream(
            start_block(create_tool_use()),
            add_to_block(partial_json=A1[:5]),
            start_block(create_tool_use()),
            add_to_block(partial_json=A1[5:]),
        ),
        [A1],
    ),
}


def create_response(output, **fields):
    return {"status": "completed", "output": output, "usage": USAGE, **fields}


def create_response_stream(*events, output=None, ending="completed"):
    return [*events, create_event(ending, response={"output": output, "usage": USAGE})]


def create_event(name, **fields):
    return {"type": f"response.{name}", "output_index": 0, **fields}


def create_function_call(arguments="", call_id="a", **fields):
    item = {"type": "function_call", "call_id": call_id, "name": "lookup"}
    return item | {"arguments": arguments, **fields}


def add_call(call_id="a"):
    item = create_function_call("", call_id, status="in_progress")
    return create_event("output_item.added", item=item)


def add_arguments(fragment):
    return create_event("function_call_arguments.delta", delta=fragment)


def add_text(fragment):
    return create_event("output_text.delta", delta=fragment)


def create_unindexed_stream(*items):
    """As llama.cpp: a delta names its item's `id` or `call_id`, and all items end at the end."""
    events = []
    for item in items:
        is_call = item["type"] == "function_call"
        field = "arguments" if is_call else "content"
        kind = "function_call_arguments" if is_call else "output_text"
        item_id = item["call_id" if is_call else "id"]
        events += [
            {"type": "response.output_item.added", "item": item | {field: ""}},
            {"type": f"response.{kind}.delta", "item_id": item_id, "delta": item[field]},
        ]
    events += [{"type": "response.output_item.done", "item": item} for item in items]
    return create_response_stream(*events, output=list(items))


EMPTY_MESSAGE = {"type": "message", "content": []}
RESPONSES_REPLIES = {
    "output is null": (create_response(None), ""),
    "content is a string": (create_response([{"type": "message", "content": "Hi"}]), "Hi"),
    "arguments are an object": (create_response([create_function_call({"order": "A1"})]), [A1]),
    "arguments encoded twice": (create_response([create_function_call(json.dumps(A1))]), [A1]),
    "incomplete call": (create_response([create_function_call(A1, status="incomplete")]), "cut"),
    "completed with a cut reason": (
        create_response([create_function_call(A1)], incomplete_details={"reason": "max_tokens"}),
        "cut",
    ),
    "text only in deltas": (
        create_response_stream(
            add_text("Hi"),
            create_event("output_item.done", item=EMPTY_MESSAGE),
            output=[EMPTY_MESSAGE],
        ),
        "Hi",
    ),
    "split surrogate pair": (
        create_response_stream(add_text("a\ud83d"), add_text("\ude00")),
        "a😀",
    ),
    "ends in response.done": (create_response_stream(add_text("Hi"), ending="done"), "Hi"),
    "incomplete without a status": (
        create_response_stream(add_call(), add_arguments(A1), ending="incomplete"),
        "cut",
    ),
    "arguments only in deltas": (
        create_response_stream(add_call(), add_arguments(A1[:5]), add_arguments(A1[5:])),
        [A1],
    ),
    "arguments only in their done event": (
        create_response_stream(
            add_call(), create_event("function_call_arguments.done", arguments=A1)
        ),
        [A1],
    ),
    "final output corrects the deltas": (
        create_response_stream(
            add_call(), add_arguments(A1[:5]), output=[create_function_call(A1)]
        ),
        [A1],
    ),
    "text with no index": (
        create_unindexed_stream({"type": "message", "id": "msg_1", "content": "Hi"}),
        "Hi",
    ),
    "calls with no index": (
        create_unindexed_stream(create_function_call(A1, "a"), create_function_call(B2, "b")),
        [A1, B2],
    ),
    "one index for every call": (
        create_response_stream(add_call("a"), add_arguments(A1), add_call("b"), add_arguments(B2)),
        [A1, B2],
    ),
}


@pytest.mark.parametrize(("body", "expected"), MESSAGES_REPLIES.values(), ids=MESSAGES_REPLIES)
async def test_an_irregular_messages_reply_gets_its_only_interpretation(body, expected):
    reply = await read_reply("anthropic", body)
    assert (summarize(reply), reply.usage.input_tokens) == (expected, 50)


@pytest.mark.parametrize(("body", "expected"), RESPONSES_REPLIES.values(), ids=RESPONSES_REPLIES)
async def test_an_irregular_responses_reply_gets_its_only_interpretation(body, expected):
    reply = await read_reply("responses", body)
    assert (summarize(reply), reply.usage.input_tokens) == (expected, 50)


@pytest.mark.parametrize(
    ("wire", "body"),
    [
        (
            "anthropic",
            create_message_stream(start_block(create_tool_use()), stop_reason=None, usage=None),
        ),
        ("anthropic", create_message_stream(start_block(create_tool_use()))[:-2]),
        ("responses", [add_call(), add_arguments(A1)]),
    ],
)
async def test_a_stream_that_may_be_truncated_gives_no_call(wire, body):
    error = await read_error(wire, body)
    assert (error.fault, error.billed) == ("transient", True)


async def test_an_empty_thinking_block_is_not_sent_back():
    empty = {"type": "thinking", "thinking": "", "signature": ""}
    assert (await read_reply("anthropic", create_message([empty, create_tool_use()]))).echo is None


@pytest.mark.parametrize("wire", ["anthropic", "responses", "bridge"])
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ({"code": 401, "message": "No auth credentials found"}, "permanent"),
        ({"type": "authentication_error", "message": "invalid x-api-key"}, "permanent"),
        ({"code": "insufficient_quota", "message": "You exceeded your current quota"}, "quota"),
        ({"code": "context_length_exceeded", "message": "Too many tokens"}, "context"),
        ({"code": "tool_use_failed", "message": "Failed to call a function"}, "invalid"),
        ({"type": "overloaded_error", "message": "Overloaded"}, "overloaded"),
    ],
)
async def test_an_error_in_a_200_response_is_classed_as_that_error(
    wire, streaming, error, expected
):
    body = {"type": "error", "error": error}
    assert (await read_error(wire, [body] if streaming else body)).fault == expected


async def test_a_failed_response_is_classed_by_its_error():
    response = {"error": {"code": "insufficient_quota", "message": "No credit"}, "output": []}
    body = [create_event("created", response={}), create_event("failed", response=response)]
    assert (await read_error("responses", body)).fault == "quota"


def create_chunk(delta, finish_reason=None, output_tokens=9):
    usage = {
        "prompt_tokens": 50,
        "completion_tokens": output_tokens,
        "total_tokens": 50 + output_tokens,
    }
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return chunk | {"choices": [choice], "usage": usage}


def create_call_chunk(arguments, finish_reason="tool_calls"):
    function = {"name": "lookup", "arguments": arguments}
    tool_call = {"index": 0, "id": "a", "type": "function", "function": function}
    return create_chunk({"tool_calls": [tool_call]}, finish_reason)


BRIDGE_REPLIES = {
    "usage in every chunk": (
        [create_chunk({"content": "H"}, None, 4), create_chunk({"content": "i"}, "stop")],
        "Hi",
    ),
    "no finish reason": ([create_chunk({"content": "Hi"})], "Hi"),
    "split surrogate pair": (
        [create_chunk({"content": "a\ud83d"}), create_chunk({"content": "\ude00"}, "stop")],
        "a😀",
    ),
    "arguments encoded twice": ([create_call_chunk(json.dumps(A1))], [A1]),
    "a key with two values": ([create_call_chunk('{"order":"A1","order":"B2"}')], "invalid"),
    "cut call": ([create_call_chunk(A1, "length")], "cut"),
}


@pytest.mark.parametrize(("body", "expected"), BRIDGE_REPLIES.values(), ids=BRIDGE_REPLIES)
async def test_an_irregular_bridged_reply_gets_its_only_interpretation(body, expected):
    reply = await read_reply("bridge", body)
    assert summarize(reply) == expected
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (50, 9)


async def test_the_bridge_names_the_responses_api_for_a_model_that_takes_tools_only_there():
    with Provider([]) as provider:
        error = await Conversation(provider.create_model("bridge", "gpt-6-luna")).expect_failure()
    assert (error.fault, error.billed, provider.requests) == ("permanent", False, [])
    assert "OpenAIResponsesModel" in str(error)


async def test_the_bridge_sends_an_unknown_chat_host_no_user_message_after_a_result():
    with Provider([call("lookup", order="A1"), "ok"]) as provider:
        conversation = Conversation(provider.create_model("bridge"))
        conversation.append_results(await conversation.send_request())
        conversation.messages.append(Message("user", "Mail arrived."))
        await conversation.send_request()
    roles = [message.role for message in provider.requests[1].messages]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
