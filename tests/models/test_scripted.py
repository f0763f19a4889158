import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.provider_client import Conversation

from delta_agents.errors import InvalidArgumentError
from delta_agents.models import Message, ModelError, Reply, Usage
from delta_agents.models.bounds import compute_message_bound
from delta_agents.testing import ScriptedModel, call


async def test_a_list_is_played_in_order_and_its_end_is_a_clear_failure():
    overloaded = ModelError("busy", fault="overloaded")
    script = [["One moment.", call("refund", name="Al", amount=Decimal("9.90"))], overloaded, "Ok"]
    talk = Conversation(ScriptedModel(script))
    reply = await talk.send_request()
    talk.append_results(reply, "refunded")
    assert reply.text == "One moment."
    assert json.loads(reply.calls[0].arguments) == {"name": "Al", "amount": "9.90"}
    assert await talk.expect_failure() is overloaded
    assert (await talk.send_request()).text == "Ok"
    error = await talk.expect_failure()
    assert (error.fault, error.billed) == ("permanent", False)
    assert "nobody scripted a reply to request 4" in str(error)
    assert "agent 'clerk' sent the tool message 'refunded'" in str(error)
    assert [len(request.messages) for request in talk.model.requests] == [1, 3, 3, 3]


async def test_an_async_function_answers_and_its_text_streams():
    async def shout(request):
        return f" {request.messages[-1].text.upper()}\n"

    talk = Conversation(ScriptedModel(shout, keep_requests=2), streaming=True)
    assert (await talk.send_request()).text == "".join(talk.pieces) == " WHERE IS A1?\n"
    assert len(talk.pieces) > 1
    for _ in range(3):
        await talk.send_request()
    assert (len(talk.model.requests), talk.model.request_count) == (2, 4)


@pytest.mark.parametrize("reply", ["word " * 1000, Reply("long", usage=Usage(5, 10**5))])
async def test_the_cap_is_honoured_unless_told_otherwise(reply):
    cut = await Conversation(ScriptedModel([reply])).send_request(cap=300)
    whole = await Conversation(ScriptedModel([reply], honours_cap=False)).send_request(cap=300)
    assert (cut.stop, cut.usage.output_tokens, whole.stop) == ("cut", 300, "end")
    assert whole.usage.output_tokens > 300
    assert len(cut.text) < len(whole.text)


async def test_a_script_of_the_wrong_kind_is_explained():
    with pytest.raises(InvalidArgumentError, match="a list of replies"):
        ScriptedModel("Hello")
    assert "got None" in str(
        await Conversation(ScriptedModel(lambda request: None)).expect_failure()
    )


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.text(), min_size=1, max_size=6), st.data())
async def test_usage_depends_only_on_the_request_and_stays_under_the_bound(results, data):
    model = ScriptedModel(lambda request: call("lookup", order=request.messages[-1].text))
    talk = Conversation(model)
    for result in results:
        talk.append_results(await talk.send_request(), result)
    shortened = 2 * data.draw(st.integers(1, len(results)))
    talk.messages[shortened] = Message("tool", "", call=talk.messages[shortened].call)
    used = (await talk.send_request()).usage.input_tokens
    talk.messages[0] = Message("user", talk.messages[0].text)
    bound = model.preamble_tokens("Be brief.", talk.tools) + sum(
        map(compute_message_bound, talk.messages)
    )
    assert used == (await talk.send_request()).usage.input_tokens <= bound
