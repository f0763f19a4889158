"""Each wire format against a real server, with no engine."""

import json

from support.provider import create_model_at
from support.provider_client import Conversation

from delta_agents.models.bounds import compute_message_bound


async def test_a_call_makes_the_round_trip_within_its_bounds(meter, wire, streaming):
    model = create_model_at(meter.url, wire, "smollm2")
    talk = Conversation(model, streaming, goal="Look up the order A1.")
    first = await talk.send_request(cap=100)
    talk.append_results(first, "Order A1 is in Lisbon.")
    second = await talk.send_request(cap=16)
    bound = model.preamble_tokens("Be brief.", talk.tools) + sum(
        map(compute_message_bound, talk.messages)
    )
    assert [(each.name, json.loads(each.arguments)) for each in first.calls] == [
        ("lookup", {"order": "A1"})
    ]
    used = [reply.usage for reply in (first, second)]
    assert sum(each.input_tokens + each.output_tokens for each in used) == meter.tokens
    assert second.usage.input_tokens <= bound


async def test_the_cap_cuts_a_long_reply(meter, wire, streaming):
    model = create_model_at(meter.url, wire, "smollm2")
    talk = Conversation(model, streaming, goal="Count from 1 to 500.", tools=())
    reply = await talk.send_request(cap=16)
    assert (reply.stop, reply.usage.output_tokens) == ("cut", 16)
    assert "".join(talk.pieces) == (reply.text if streaming else "")


async def test_the_servers_counter_bounds_the_input_closely(meter):
    for wire in ("chat", "anthropic"):
        talk = Conversation(create_model_at(meter.url, wire, "smollm2", host="llamacpp"))
        counted = await talk.model.count_tokens(talk.build_request())
        billed = (await talk.send_request(cap=1)).usage.input_tokens
        assert billed <= counted <= billed + 50
