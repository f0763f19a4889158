"""What every adapter must do, streaming and not, through its real SDK."""

import asyncio
import json
import logging
import threading
import time
import traceback
from email.utils import formatdate

import pytest
from support.provider import API_KEY, Provider, Turn, call, create_model_at
from support.provider_client import LOOKUP, Conversation

from delta_agents.errors import ConfigurationError
from delta_agents.models import Message, ToolCall
from delta_agents.models.bounds import compute_message_bound
from delta_agents.testing import forbid_real_models

AWKWARD = 'Line one\n\ndata: [DONE]\n"é" 漢字 😀 \\ \u2028 end'


async def test_text_and_usage_arrive_as_the_provider_billed_them(wire, streaming):
    with Provider([Turn(AWKWARD, reasoning_tokens=30)]) as provider:
        talk = Conversation(provider.create_model(wire), streaming, goal=AWKWARD)
        reply = await talk.send_request(cap=321)
    (seen,) = provider.requests
    assert (seen.cap, seen.goal, seen.instructions) == (321, AWKWARD, "Be brief.")
    assert bool(seen.body.get("stream")) == streaming
    assert (reply.text, reply.stop, list(reply.calls)) == (AWKWARD, "end", [])
    assert reply.usage.input_tokens == provider.bill.input_tokens
    assert reply.usage.output_tokens == provider.bill.output_tokens
    assert reply.usage.reasoning_tokens == 30
    assert "".join(talk.pieces) == (AWKWARD if streaming else "")
    assert (len(talk.pieces) > 1) == streaming


async def test_calls_and_their_results_make_the_round_trip(wire, streaming):
    first = ["Looking.", call("lookup", order=AWKWARD), call("lookup", order="B2")]
    with Provider([first, "Both shipped."]) as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        reply = await talk.send_request()
        talk.append_results(reply)
        talk.messages.append(Message("user", "Mail arrived."))
        assert (await talk.send_request()).text == "Both shipped."
    assert [json.loads(each.arguments)["order"] for each in reply.calls] == [AWKWARD, "B2"]
    seen = provider.requests[1]
    filler = ["assistant"] if wire in ("chat", "bridge") else []
    roles = [each.role for each in seen.messages]
    assert roles == ["user", "assistant", "tool", "tool", *filler, "user"]
    assert (seen.messages[1].text, seen.results) == ("Looking.", ["shipped", "shipped"])
    assert seen.tools["lookup"]["properties"] == LOOKUP.parameters["properties"]


async def test_the_byte_bound_covers_what_is_billed(wire):
    with Provider(["ok"], hidden_prompt_tokens=1000) as provider:
        talk = Conversation(provider.create_model(wire), goal="1,2," * 500)
        await talk.send_request()
    bound = talk.model.preamble_tokens("Be brief.", talk.tools) + compute_message_bound(
        talk.messages[0]
    )
    assert 3000 < provider.bill.input_tokens <= bound


async def test_a_reply_that_meets_the_cap_is_cut(wire, streaming):
    with Provider([Turn("x" * 99, [call("lookup", order="A1")], output_tokens=10**5)]) as provider:
        reply = await Conversation(provider.create_model(wire), streaming).send_request(cap=300)
    assert (reply.stop, reply.usage.output_tokens) == ("cut", 300)


async def test_a_cut_is_noticed_even_if_the_host_calls_the_reply_complete(wire, streaming):
    with Provider([Turn("half an ans", output_tokens=300)]) as provider:
        assert (
            await Conversation(provider.create_model(wire), streaming).send_request(cap=300)
        ).stop == "cut"


async def test_a_host_that_ignores_the_cap_has_its_true_usage_reported(wire, streaming):
    with Provider([Turn("long", output_tokens=900, honours_cap=False)]) as provider:
        reply = await Conversation(provider.create_model(wire), streaming).send_request(cap=300)
    assert reply.usage.output_tokens == 900


async def test_a_refusal_is_marked_and_billed(wire, streaming):
    with Provider([Turn("I can't help with that.", refusal=True)]) as provider:
        reply = await Conversation(provider.create_model(wire), streaming).send_request()
    assert (reply.stop, reply.text) == ("refusal", "I can't help with that.")
    assert reply.usage.input_tokens + reply.usage.output_tokens == provider.billed


async def test_missing_usage_is_not_zero(wire, streaming):
    with Provider([Turn("Done.", usage=False)]) as provider:
        reply = await Conversation(provider.create_model(wire), streaming).send_request()
    assert (reply.text, reply.usage) == ("Done.", None)


async def test_each_status_is_one_request_and_says_whether_it_was_billed(wire, streaming):
    expected = {
        400: ("permanent", False),
        402: ("quota", False),
        403: ("permanent", False),
        404: ("permanent", False),
        408: ("transient", True),
        413: ("context", False),
        429: ("overloaded", False),
        500: ("transient", False),
        502: ("overloaded", False),
        503: ("overloaded", False),
        504: ("transient", True),
        529: ("overloaded", False),
    }
    with Provider([Turn(status=status) for status in expected]) as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        for count, (status, outcome) in enumerate(expected.items(), 1):
            before = provider.billed
            error = await talk.expect_failure()
            assert (error.fault, error.billed) == outcome, status
            assert f"HTTP {status}: scripted failure" in str(error)
            assert (len(provider.requests), provider.billed > before) == (count, error.billed)


async def test_retry_after_is_read_as_seconds_or_a_date(wire, streaming):
    headers = [7, formatdate(time.time() + 3600, usegmt=True), "soon", "nan", -3]
    with Provider([Turn(status=429, retry_after=header) for header in headers]) as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        waits = [(await talk.expect_failure()).retry_after for _ in headers]
    assert waits == [7, pytest.approx(3500, abs=100), None, None, 0]


async def test_an_empty_account_is_not_retried(wire):
    with Provider([Turn(status=429, error="insufficient_quota")]) as provider:
        assert (await Conversation(provider.create_model(wire)).expect_failure()).fault == "quota"


async def test_a_full_context_window_is_told_apart(wire, streaming):
    with Provider([], context_window=100) as provider:
        error = await Conversation(provider.create_model(wire), streaming).expect_failure()
    assert (error.fault, error.billed) == ("context", False)


@pytest.mark.parametrize("turn", [Turn("a" * 200, drop=True), Turn("a" * 200, broken=True)])
async def test_a_lost_reply_is_charged_and_not_asked_for_again(wire, streaming, turn):
    with Provider([turn, "never"]) as provider:
        error = await Conversation(provider.create_model(wire), streaming).expect_failure()
    assert (error.fault, error.billed, len(provider.requests)) == ("transient", True, 1)


async def test_a_body_that_is_no_reply_is_an_error_and_charged(wire, streaming):
    bodies = [
        b"",
        b"<html>",
        b"[]",
        b"{}",
        b"data: 7\n\n",
        b"data: {}\n\n",
        b"[" * 9000,
    ]
    with Provider([Turn(raw=body) for body in bodies]) as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        assert [(await talk.expect_failure()).billed for _ in bodies] == [True] * len(bodies)


async def test_an_error_inside_a_reply_is_charged(own_wire, streaming):
    body = b'{"type":"error","error":{"type":"overloaded_error","message":"Busy"}}'
    with Provider([Turn(raw=b"data: %b\n\n" % body if streaming else body)]) as provider:
        error = await Conversation(provider.create_model(own_wire), streaming).expect_failure()
    assert (error.fault, error.billed) == ("overloaded", True)


@pytest.mark.parametrize("filler", [b"x" * 65536, b": ping%b\n\n" % (b" " * 999) * 64], ids=len)
async def test_an_endless_reply_is_cut_off(own_wire, streaming, filler):
    with Provider([Turn(endless=filler), Turn(endless=filler, status=503)]) as provider:
        talk = Conversation(provider.create_model(own_wire), streaming)
        error, refusal = await talk.expect_failure(), await talk.expect_failure()
    assert error.billed
    assert "passed 4,706,304 bytes" in str(error)
    assert (refusal.fault, refusal.billed) == ("overloaded", False)


async def test_a_request_that_never_connected_costs_nothing(wire, streaming, dead_url):
    error = await Conversation(create_model_at(dead_url, wire), streaming).expect_failure()
    assert (error.fault, error.billed) == ("overloaded", False)
    assert "could not connect" in str(error)


async def test_a_wrong_key_fails_at_once_and_no_key_is_ever_shown(wire, streaming, caplog):
    caplog.set_level(logging.DEBUG)
    with Provider([Turn(status=400, error=f"bad {API_KEY}\x1b[2J")], api_key="other") as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        wrong = await talk.expect_failure()
        provider.api_key = API_KEY
        quoted = await talk.expect_failure()
    assert (wrong.fault, wrong.billed) == ("permanent", False)
    assert "API key is wrong" in str(wrong)
    assert "bad [hidden][2J" in str(quoted)
    shown = [*traceback.format_exception(wrong), *traceback.format_exception(quoted)]
    assert API_KEY not in "".join([*shown, repr(talk.model), caplog.text])
    assert wrong.__context__ is None


async def test_reasoning_goes_back_unchanged_to_a_new_instance(wire, streaming):
    thinking = Turn("Checking.", [call("lookup", order="A1")], reasoning_tokens=200)
    with Provider([thinking, "Shipped."]) as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        reply = await talk.send_request()
        # As the engine does with an id or arguments that it can't use.
        reply.calls = [ToolCall("lookup", "{}", "repaired")]
        talk.append_results(reply)
        talk.model = provider.create_model(wire)
        await talk.send_request()
    echoed = provider.requests[1].messages[1]
    assert echoed.echo["text"] == "Thought 0 — é\n" + "hm " * 20
    assert echoed.echo["seal"] or wire == "bridge"
    assert (echoed.text, echoed.calls[0].id) == ("Checking.", "repaired")


@pytest.mark.parametrize("other", ["chat", "responses", "anthropic"])
async def test_another_model_gets_the_conversation_without_the_reasoning(wire, other):
    thinking = Turn(calls=[call("lookup", order="A1")], reasoning_tokens=200)
    with Provider([thinking, "One.", "Two."]) as provider:
        talk = Conversation(provider.create_model(wire))
        talk.append_results(await talk.send_request())
        await talk.send_request()
        talk.model = provider.create_model(other, "another")
        await talk.send_request()
    assert [bool(seen.messages[1].echo) for seen in provider.requests[1:]] == [True, False]
    assert provider.requests[2].results == ["shipped"]


async def test_a_shortened_history_is_sent_as_it_now_is(wire):
    with Provider(lambda seen: call("lookup", order="A1")) as provider:
        talk = Conversation(provider.create_model(wire))
        for result in ("first", "second", "third"):
            talk.append_results(await talk.send_request(), result)
        talk.messages[2] = Message("tool", "(stored)", call=talk.messages[2].call)
        await talk.send_request()
    assert provider.requests[-1].results == ["(stored)", "second", "third"]


async def test_odd_calls_and_empty_replies_reach_the_engine_as_they_are(own_wire, streaming):
    odd = [ToolCall("lookup", '{"order": "A', ""), *[ToolCall("no such", "{}", "same")] * 2]
    with Provider([Turn(calls=odd, raw_ids=True), "", "half \ud83d pair"]) as provider:
        talk = Conversation(provider.create_model(own_wire), streaming)
        calls = (await talk.send_request()).calls
        empty, halved = await talk.send_request(), await talk.send_request()
    assert [(each.name, each.id) for each in calls] == [(each.name, each.id) for each in odd]
    assert calls[0].arguments in (odd[0].arguments, json.dumps(odd[0].arguments))
    assert (empty.text, list(empty.calls), halved.text) == ("", [], "half \ufffd pair")


async def test_a_cancelled_request_leaves_the_model_usable(wire, streaming):
    with Provider([Turn("late", wait=threading.Event()), "next"]) as provider:
        talk = Conversation(provider.create_model(wire), streaming)
        await talk.model.open()
        waiting = asyncio.create_task(talk.send_request())
        while not provider.in_flight:
            await asyncio.sleep(0.005)
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
        assert (await talk.send_request()).text == "next"
        await talk.model.close()


async def test_one_model_serves_engines_on_several_loops(own_wire):
    with Provider(lambda seen: "ok") as provider:
        model = provider.create_model(own_wire)
        await model.open()
        elsewhere = await asyncio.to_thread(lambda: asyncio.run(Conversation(model).send_request()))
        here = await asyncio.gather(*(Conversation(model).send_request() for _ in range(5)))
        await model.close()
    assert [reply.text for reply in (elsewhere, *here)] == ["ok"] * 6


async def test_a_forbidden_model_sends_nothing(wire):
    with Provider(["ok"]) as provider:
        talk = Conversation(provider.create_model(wire))
        with forbid_real_models():
            with pytest.raises(ConfigurationError, match="forbid_real_models"):
                talk.model.check()
            error = await talk.expect_failure()
        assert (error.fault, error.billed, provider.requests) == ("permanent", False, [])
        assert (await talk.send_request()).text == "ok"
