"""What goes into a request on every wire format: schemas, media, cache markers and the cap."""

import json
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.alibaba import AlibabaProvider
from pydantic_ai.providers.openai import OpenAIProvider
from support.provider import Provider, call, create_model_at
from support.provider_client import Conversation
from support.provider_wires import Chat, Responses

from delta_agents.errors import ConfigurationError
from delta_agents.models import Media, Price, PydanticAI, ToolSpec, Usage, resolve_model
from delta_agents.models.bounds import compute_preamble_bound

ALL_WIRES = ["chat", "responses", "anthropic", "bridge", "bridge-responses", "bridge-anthropic"]
STRING = {"type": "string"}
BY_ID = {"type": "object", "properties": {"id": STRING}, "required": ["id"]}
BY_EMAIL = {"type": "object", "properties": {"email": STRING}, "required": ["email"]}


def create_variant(kind, value_schema):
    properties = {"kind": {"const": kind}, "value": value_schema}
    return {"properties": properties, "required": ["kind", "value"]}


# Each row: the schema, arguments that it accepts, and the names that it always requires.
ROOT_SCHEMAS = {
    "anyOf": ({"anyOf": [BY_ID, BY_EMAIL]}, [{"id": "1"}, {"email": "a"}], []),
    "anyOf of required names": (
        {
            "type": "object",
            "properties": {"id": STRING, "email": STRING},
            "anyOf": [{"required": ["id"]}, {"required": ["email"]}],
        },
        [{"id": "1"}, {"email": "a"}],
        [],
    ),
    "oneOf with a discriminator": (
        {"oneOf": [create_variant("text", STRING), create_variant("count", {"type": "integer"})]},
        [{"kind": "text", "value": "a"}, {"kind": "count", "value": 1}],
        ["kind", "value"],
    ),
    "allOf": ({"allOf": [BY_ID, BY_EMAIL]}, [{"id": "1", "email": "a"}], ["id", "email"]),
    "references": (
        {"anyOf": [{"$ref": "#/$defs/Id"}, BY_EMAIL], "$defs": {"Id": BY_ID}},
        [{"id": "1"}, {"email": "a"}],
        [],
    ),
    "root reference": ({"$ref": "#/$defs/Id", "$defs": {"Id": BY_ID}}, [{"id": "1"}], ["id"]),
    "nested": (
        {"allOf": [BY_ID, {"oneOf": [BY_EMAIL]}]},
        [{"id": "1", "email": "a"}],
        ["id", "email"],
    ),
    "nullable": ({"anyOf": [BY_ID, {"type": "null"}]}, [{"id": "1"}], []),
    "not": (BY_ID | {"not": {"required": ["email"]}}, [{"id": "1"}], ["id"]),
    "no type": ({"properties": {"id": STRING}}, [{"id": "1"}], []),
    "pointer into a member": (
        {"anyOf": [BY_ID, {"properties": {"parent": {"$ref": "#/anyOf/0/properties/id"}}}]},
        [{"id": "1"}, {"parent": "2"}],
        [],
    ),
}


@pytest.mark.parametrize("wire", ALL_WIRES)
async def test_a_schema_with_a_combinator_at_its_root_is_sent_as_a_plain_object(wire):
    with Provider(lambda seen: "ok") as provider:
        model = provider.create_model(wire, hidden_prompt_tokens=0)
        for label, (schema, examples, required) in ROOT_SCHEMAS.items():
            tools = (ToolSpec("find", "Find a customer.", schema),)
            await Conversation(model, tools=tools).send_request()
            seen = provider.requests[-1]
            sent = seen.tools["find"]
            assert sent.get("required", []) == required, label
            for arguments in examples:
                assert arguments.keys() <= sent["properties"].keys(), label
                Draft202012Validator(sent).validate(arguments)
            if not wire.startswith("bridge"):
                as_sent = ToolSpec("find", seen.descriptions["find"], sent)
                assert model.preamble_tokens("", tools) >= compute_preamble_bound("", [as_sent]), (
                    label
                )
    assert provider.requests[2].descriptions["find"] == (
        "Find a customer.\nThe arguments must match exactly one of: "
        '(kind="text", value); (kind="count", value).'
    )


async def test_a_root_reference_that_is_cyclic_or_dangling_still_gives_an_object():
    cyclic = {"anyOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/missing"}, {"$ref": "#"}, BY_ID]}
    tools = (ToolSpec("find", "", cyclic | {"$defs": {"A": cyclic}}),)
    with Provider(["ok"]) as provider:
        await Conversation(provider.create_model("anthropic"), tools=tools).send_request()
    assert provider.requests[0].tools["find"]["properties"] == {"id": STRING}


@pytest.mark.parametrize("schema", [{"anyOf": 5}, {"$ref": 5}, {"allOf": [{"required": True}]}])
async def test_a_malformed_root_does_not_fail_the_request(schema):
    with Provider(["ok"]) as provider:
        tools = (ToolSpec("find", "", schema),)
        assert (
            await Conversation(provider.create_model("anthropic"), tools=tools).send_request()
        ).text == "ok"


@pytest.mark.parametrize("wire", ALL_WIRES)
@pytest.mark.parametrize("media_type", ["image/png", "application/pdf"])
@pytest.mark.parametrize("text", ["See the label.", ""])
async def test_media_in_a_result_reaches_the_model_as_media(wire, media_type, text):
    with Provider([[call("lookup", order="A1"), call("lookup", order="B2")], "ok"]) as provider:
        conversation = Conversation(provider.create_model(wire, "gpt-5.5"))
        conversation.append_results(await conversation.send_request(), text)
        conversation.messages[2].media = [Media("label", media_type, b"label bytes")]
        await conversation.send_request()
    messages = provider.requests[1].messages
    (carrier,) = [message for message in messages if message.media]
    assert [(each.media_type, each.data) for each in carrier.media] == [
        (media_type, b"label bytes")
    ]
    assert carrier is messages[2] or wire in ("chat", "bridge")
    assert text in messages[2].text


@pytest.mark.parametrize("wire", ["chat", "responses", "bridge-responses"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [("gpt-5.6-sol", True), ("gpt-6-luna", True), ("gpt-5.5", False), ("gpt-4o", False)],
)
async def test_instructions_end_in_a_cache_breakpoint_from_gpt_5_6(wire, name, expected):
    with Provider(["ok"]) as provider:
        await Conversation(provider.create_model(wire, name)).send_request()
    (seen,) = provider.requests
    assert seen.instructions == "Be brief."
    assert ("prompt_cache_breakpoint" in json.dumps(seen.body)) == expected
    if expected:
        (part,) = seen.body.get("input", seen.body.get("messages"))[0]["content"]
        assert (part["text"], part["prompt_cache_breakpoint"]) == (
            "Be brief.",
            {"mode": "explicit"},
        )


async def test_the_bridge_reads_claudes_prompt_cache_on_the_second_request():
    with Provider([call("lookup", order="A1"), "ok"]) as provider:
        conversation = Conversation(provider.create_model("bridge-anthropic", "claude-haiku-4-5"))
        first = await conversation.send_request()
        conversation.append_results(first)
        assert (await conversation.send_request()).usage.cached_tokens == first.usage.input_tokens


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("openai:gpt-6-luna", "5"),
        ("openrouter:anthropic/claude-haiku-4.5", "5"),
        ("pydantic-ai:anthropic:deployment", "5"),
        ("openai:gpt-5.5", "4"),
    ],
)
def test_a_price_without_a_write_rate_gets_the_models_usual_surcharge(spec, expected):
    pricing = resolve_model(spec, price=Price(input=4, output=20)).pricing()
    assert pricing.cost(Usage(10**6, 0, 0, 10**6)) == Decimal(expected)
    assert pricing.dearest_rates(1)[0] * 10**6 == Decimal(expected)


@pytest.mark.parametrize("wire", ["chat", "responses", "bridge", "bridge-responses", "wrapped"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"total_tokens": 1900}, Usage(1000, 900)),
        ({"total_tokens": 1900, "out_details": {"reasoning_tokens": 890}}, Usage(1000, 900)),
        ({"total_tokens": 0}, Usage(1000, 10)),
        ({"num_cached_tokens": 800}, Usage(1000, 10, 800)),
        (
            {"in_details": {"cached_tokens": 900, "cache_write_tokens": 900}},
            Usage(1000, 10, 100, 900),
        ),
        (
            {"in_details": {"cached_tokens": 500, "cache_write_tokens": 300}},
            Usage(1000, 10, 500, 300),
        ),
    ],
)
async def test_usage_is_read_wherever_a_host_reports_it(
    wire, streaming, fields, expected, monkeypatch
):
    is_responses = wire.endswith("responses")
    input_key, output_key = (
        ("input_tokens", "output_tokens")
        if is_responses
        else ("prompt_tokens", "completion_tokens")
    )
    names = {"in_details": f"{input_key}_details", "out_details": f"{output_key}_details"}
    usage = {input_key: 1000, output_key: 10, "total_tokens": 1010}
    usage |= {names.get(key, key): value for key, value in fields.items()}
    server = Responses if is_responses else Chat
    create_reply = server.build_reply
    monkeypatch.setattr(server, "build_reply", lambda *args: create_reply(*args) | {"usage": usage})
    with Provider(["ok"]) as provider:
        if wire == "wrapped":
            inner = OpenAIChatModel("m", provider=OpenAIProvider(provider.url, "key"))
            model = PydanticAI(WrapperModel(inner))
        else:
            model = provider.create_model(wire)
        assert (await Conversation(model, streaming).send_request(cap=2000)).usage == expected


@pytest.mark.parametrize("is_bridged", [False, True])
async def test_alibaba_gets_the_cap_that_includes_reasoning(is_bridged):
    with Provider(["ok"]) as provider:
        model = resolve_model("alibaba:qwen-plus", base_url=provider.url)
        if is_bridged:
            alibaba = AlibabaProvider(api_key="key", base_url=provider.url)
            model = PydanticAI(OpenAIChatModel("qwen-plus", provider=alibaba))
        await Conversation(model, tools=()).send_request(cap=300)
    body = provider.requests[0].body
    assert {key: body[key] for key in body if key.startswith("max_")} == {
        "max_completion_tokens": 300
    }


@pytest.mark.parametrize("wire", ["responses", "anthropic", "bridge-responses", "bridge-anthropic"])
def test_alibaba_is_refused_on_a_format_whose_cap_may_leave_out_reasoning(wire):
    # Building a model sends nothing.
    url = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"
    with pytest.raises(ConfigurationError, match="use 'alibaba:qwen-plus'"):
        create_model_at(url, wire, "qwen-plus")
    assert create_model_at(url, wire, "qwen-plus", allow_unbounded=True).name == "qwen-plus"
    assert create_model_at(url, "chat", "qwen-plus").provider == "alibaba"


@pytest.mark.parametrize(
    "spec",
    [
        "openrouter:openai/gpt-5.6-sol-pro",
        "openrouter:openai/gpt-6.1-sol-pro:nitro",
        "openrouter:openai/gpt-5.6-sol-pro-20260709",
        "pydantic-ai:openrouter:openai/gpt-6-luna-pro",
    ],
)
def test_a_name_that_selects_pro_mode_is_refused(spec):
    with pytest.raises(ConfigurationError, match="pro mode"):
        resolve_model(spec)
    assert resolve_model("openrouter:google/gemini-2.5-pro").provider == "openrouter"
