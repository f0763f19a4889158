"""Replies that deviate from the Chat Completions format, and how each is interpreted."""

import json

import pytest
from pydantic import BaseModel
from support.provider import Provider, Turn
from support.provider_client import Conversation
from support.single_agent import sqlite_only

from delta_agents import Agent, Budget, TextDelta, tool
from delta_agents.models import ToolSpec
from delta_agents.models.client.events import DONE, BodyDecoder
from delta_agents.models.reasoning_blocks import ReasoningFilter, strip_reasoning

USAGE = {"prompt_tokens": 60, "completion_tokens": 20}
ORDER = '{"order":"A"}'
SEARCH = ToolSpec(
    "search",
    "",
    {
        "type": "object",
        "properties": {
            "ids": {"anyOf": [{"type": "array"}, {"type": "null"}]},
            "filter": {"$ref": "#/$defs/Filter"},
            "query": {"type": ["string", "array"]},
        },
        "$defs": {"Filter": {"type": "object"}},
    },
)


@pytest.fixture(scope="module")
def host():
    """One provider for the module, which answers with its attribute `body`."""
    with Provider(lambda seen: Turn(raw=provider.body)) as provider:
        yield provider


async def request_reply(host, body, streaming=False, cap=500, **options):
    host.body = body
    return await Conversation(host.create_model(), streaming, **options).send_request(cap)


def build_call(arguments=None, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def encode_reply(finish="stop", **message):
    choice = {"message": message, "finish_reason": finish}
    return json.dumps({"choices": [choice], "usage": USAGE}).encode()


def encode_stream(*deltas, finish="stop", usage=USAGE, done=True):
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    events.append({"choices": [{"delta": {}, "finish_reason": finish}], "usage": usage})
    payloads = [*map(json.dumps, events), *["[DONE]"] * done]
    return "".join(f"data: {payload}\n\n" for payload in payloads).encode()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"order": "A"}, ORDER),
        (json.dumps(ORDER), ORDER),
        (json.dumps(json.dumps(ORDER)), ORDER),
        (f"```JSON\n{ORDER}\n```", ORDER),
        (f"\ufeff{ORDER}", ORDER),
        (f"[{ORDER}]", ORDER),
        (f"{{}}{ORDER}", ORDER),
        (f"{ORDER} {ORDER}", ORDER),
        ('{"order":"A,}",}', '{"order":"A,}"}'),
        ("{'order': 'A', 'rush': True}", '{"order":"A","rush":true}'),
        ('{"order":"A\nB"}', '{"order":"A\\nB"}'),
        ('{"n":0.10000000000000000001,}', '{"n":0.10000000000000000001}'),
        ("null", "{}"),
        ('""', "{}"),
        (None, "{}"),
        ('{"ids":"[1, 2]","filter":"{}","query":"[3]"}', '{"ids":[1,2],"filter":{},"query":"[3]"}'),
    ],
)
async def test_arguments_with_one_interpretation_are_repaired(host, arguments, expected):
    body = encode_reply(tool_calls=[build_call(arguments, "search")])
    reply = await request_reply(host, body, tools=(SEARCH,))
    assert ([call.arguments for call in reply.calls], reply.invalid) == ([expected], None)


@pytest.mark.parametrize(
    "arguments",
    [
        '{"order":"A',
        '{"order":"A",',
        f'{ORDER}{{"order":',
        f'{ORDER}{{"order":"B"}}',
        f'[{ORDER},{{"order":"B"}}]',
        "{'order': 'A', 'order': 'B'}",
        '{"ids":"[1,"}',
        '"A"',
        "[" * 5000,
    ],
    ids=lambda text: text[:30],
)
async def test_truncated_or_ambiguous_arguments_are_not_repaired(host, arguments):
    body = encode_reply(tool_calls=[build_call(arguments, "search")])
    assert (await request_reply(host, body, tools=(SEARCH,))).calls[0].arguments == arguments


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("functions.lookup", "lookup"),
        ("lookup<|channel|>commentary", "lookup"),
        (" lookup\n", "lookup"),
        ("functions.other", "functions.other"),
    ],
)
async def test_template_text_is_removed_from_the_name_of_a_known_tool(host, name, expected):
    reply = await request_reply(host, encode_reply(function_call={"name": name}))
    assert reply.calls[0].name == expected


START, END, OTHER = '{"order":', '"A"}', '{"order":"B"}'
ONE_CALL = [("lookup", ORDER)]
TWO_CALLS = [("lookup", ORDER), ("lookup", OTHER)]
CHUNKINGS = {
    "cumulative": ([(0, "a", "lookup", START), (0, None, None, ORDER)], ONE_CALL),
    "placeholder": ([(0, "a", "lookup", {}), (0, None, None, ORDER)], ONE_CALL),
    "resent": (
        [(0, "a", "lookup", START), (0, None, None, END), (0, "a", "lookup", ORDER)],
        ONE_CALL,
    ),
    "repeated name": ([(None, "a", "lookup", START), (None, "a", "lookup", END)], ONE_CALL),
    "split name": ([(0, "a", "look", ""), (0, None, "up", ORDER)], ONE_CALL),
    "late name": ([(0, None, None, START), (0, "a", "lookup", END)], ONE_CALL),
    "changing id": ([(0, "a", "lookup", START), (0, "b", None, END)], ONE_CALL),
    "changing index": ([(0, "a", "lookup", START), (1, None, None, END)], ONE_CALL),
    "empty chunk": ([(0, "a", "lookup", ORDER), (1, "", "", "")], ONE_CALL),
    "shared index": ([(0, "a", "lookup", ORDER), (0, "b", "lookup", OTHER)], TWO_CALLS),
    "no index or id": ([(None, None, "lookup", ORDER), (None, None, "lookup", OTHER)], TWO_CALLS),
    "interleaved by id": (
        [(0, "a", "lookup", START), (0, "b", "lookup", OTHER), (0, "a", None, END)],
        TWO_CALLS,
    ),
    "split surrogate pair": (
        [(0, "a", "lookup", '{"order":"\ud83d'), (0, None, None, '\ude00"}')],
        [("lookup", '{"order":"😀"}')],
    ),
}


@pytest.mark.parametrize(("chunks", "expected"), CHUNKINGS.values(), ids=CHUNKINGS)
async def test_calls_are_assembled_however_they_are_chunked(host, chunks, expected):
    deltas = [
        {"tool_calls": [build_call(arguments, name, index=index, id=call_id)]}
        for index, call_id, name, arguments in chunks
    ]
    reply = await request_reply(host, encode_stream(*deltas), streaming=True)
    assert [(call.name, call.arguments) for call in reply.calls] == expected


STREAM = encode_stream({"content": "Hi \ud83d"}, {"content": "\ude00"})
FRAMINGS = {
    "split surrogate pair": STREAM,
    "BOM": b"\xef\xbb\xbf" + STREAM,
    "CR": STREAM.replace(b"\n", b"\r"),
    "CRLF": STREAM.replace(b"\n", b"\r\n"),
    "no blank lines": STREAM.replace(b"\n\n", b"\n"),
    "no final newline": STREAM.removesuffix(b"\n\ndata: [DONE]\n\n"),
    "no finish reason": encode_stream({"content": "Hi 😀"}, finish=None),
    "usage in x_groq": STREAM.replace(b'"usage": {', b'"x_groq": {"usage": {').replace(
        b"20}", b"20}}"
    ),
    "document": encode_reply(content="Hi 😀"),
    "document with BOM": b"\xef\xbb\xbf\n" + encode_reply(content="Hi 😀"),
    "content parts": encode_reply(content=[{"type": "thinking"}, {"text": "Hi "}, "😀"]),
}


@pytest.mark.parametrize("body", FRAMINGS.values(), ids=FRAMINGS)
async def test_each_framing_gives_the_same_reply(host, body, streaming):
    host.body = body
    conversation = Conversation(host.create_model(), streaming)
    reply = await conversation.send_request()
    assert (reply.text, reply.stop, reply.invalid) == ("Hi 😀", "end", None)
    assert reply.usage.output_tokens == 20
    assert "".join(conversation.pieces) == ("Hi 😀" if streaming else "")


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_events_do_not_depend_on_network_chunk_boundaries(newline):
    body = '\ufeffdata: ["é",\ndata: 1]\n\n: ping\n\ndata: [DONE]'.encode().replace(b"\n", newline)
    for size in range(1, len(body)):
        decoder = BodyDecoder()
        chunks = [body[start : start + size] for start in range(0, len(body), size)]
        events = [event for chunk in chunks for event in decoder.feed_chunk(chunk)]
        assert [*events, *decoder.flush_events()] == [["é", 1], DONE]


def encode_call_stream(arguments, **options):
    return encode_stream({"tool_calls": [build_call(arguments, "lookup", index=0)]}, **options)


UNUSABLE_REPLIES = {
    "no terminator": encode_call_stream(ORDER, finish=None, done=False),
    "no arguments, finish or usage": encode_call_stream("", finish=None, usage=None),
    "as long as the cap": encode_stream({"content": "x" * 200}, finish=None, usage=None),
    "uppercase reason": encode_call_stream(ORDER, finish="MAX_TOKENS"),
    "truncated arguments": encode_call_stream(START, finish=None),
    "two objects": encode_call_stream(ORDER + OTHER),
    "conflicting key": encode_call_stream('{"order":"A","order":"B"}'),
    "missing call": encode_reply("tool_calls", content="I will look."),
    "malformed call": encode_reply("function_call_filter: MALFORMED_FUNCTION_CALL", content="Hm"),
    "call as text": encode_reply(content='<tool_call>{"name":"lookup"}</tool_call>'),
    "only reasoning": encode_reply(content="<think>The order is"),
}


@pytest.mark.parametrize("body", UNUSABLE_REPLIES.values(), ids=UNUSABLE_REPLIES)
@sqlite_only
async def test_an_unusable_reply_neither_runs_nor_becomes_the_answer(engine, body):
    orders = []

    @tool
    def lookup(order: str = "all") -> str:
        orders.append(order)
        return "shipped"

    with Provider([Turn(raw=body), "Done"]) as provider:
        model = provider.create_model(max_output_tokens=200)
        async with engine([Agent("clerk", tools=[lookup])], model) as delta:
            result = await delta.send("Go")
    assert orders == []
    assert result.output == "Done" or (b"MAX_TOKENS" in body and result.code == "output_limit")


async def test_a_short_stream_without_finish_reason_or_usage_is_complete(host):
    reply = await request_reply(host, encode_call_stream(ORDER, finish=None, usage=None), True)
    assert (reply.calls[0].arguments, reply.stop, reply.invalid) == (ORDER, "end", None)


async def test_a_stream_without_finish_reason_is_cut_when_usage_reaches_the_cap(host):
    reply = await request_reply(host, encode_call_stream(ORDER, finish=None), True, cap=20)
    assert reply.stop == "cut"


class Label(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("text", "output_type", "expected"),
    [
        ('<think>{"name":"b"}?</think>\n{"name":"a"}', Label, Label(name="a")),
        ('\n<thinking>Hm</thinking>```JSON\n{"name":"a"}\n```', Label, Label(name="a")),
        ('[THINK]Hm[/THINK]{"name":"a"}', Label, Label(name="a")),
        ('Hm.</think>{"name":"a"}', Label, Label(name="a")),
        ('{"name":"</think>"}', Label, Label(name="</think>")),
        ("<think>Hm</think>\n\nYes", None, "Yes"),
        ("Close <think> with </think>.", None, "Close <think> with </think>."),
    ],
)
@sqlite_only
async def test_leading_reasoning_is_not_part_of_the_answer(engine, text, output_type, expected):
    with Provider([text]) as provider:
        async with engine([Agent("a", output_type=output_type)], provider.create_model()) as delta:
            assert (await delta.send("Go")).output == expected


@pytest.mark.parametrize("has_usage", [False, True])
@sqlite_only
async def test_a_budget_failure_names_missing_usage_only_when_it_was_missing(engine, has_usage):
    turn = Turn("x", output_tokens=10**5, usage=has_usage)
    with Provider(lambda seen: turn) as provider:
        async with engine([Agent("a")], provider.create_model()) as delta:
            result = await delta.send("Go", budget=Budget(tokens=3000))
    assert result.code == "budget_exhausted"
    assert ("reported no token usage" in result.reason) is not has_usage


STREAMED_TEXTS = [
    ("<think>Is it <b>so</b>?</think>\n\nYes, it is", "Yes, it is"),
    ("\n<thinking>Hm</thinking>Yes <think>", "Yes <think>"),
    ("[THINK]Hm[/THINK] Yes", "Yes"),
    ("<think></think>Yes", "Yes"),
    ("<think>Never closed", ""),
    ("<think>Only reasoning</think>\n", ""),
    *((text, text) for text in ("  <table>", "[1]", "<th", "[", "Close <think> with </think>.")),
]


@pytest.mark.parametrize(("text", "expected"), STREAMED_TEXTS)
def test_streamed_text_equals_the_answer_at_every_chunk_size(text, expected):
    assert strip_reasoning(text) == expected
    for size in range(1, len(text) + 1):
        deltas = []
        text_filter = ReasoningFilter(deltas.append)
        for index in range(0, len(text), size):
            text_filter.add_text(text[index : index + size])
        text_filter.flush_buffer()
        assert "".join(deltas) == expected


@pytest.mark.parametrize(("text", "expected"), [STREAMED_TEXTS[0], ("<th", "<th")])
@sqlite_only
async def test_stream_yields_no_leading_reasoning(engine, text, expected):
    with Provider(["<think>Only reasoning</think>", text]) as provider:
        async with engine([Agent("a")], provider.create_model()) as delta:
            items = [item async for item in delta.stream("Go")]
    streamed = "".join(item.text for item in items if isinstance(item, TextDelta))
    assert streamed == items[-1].output == expected
