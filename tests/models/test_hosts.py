"""Model strings, host profiles, keys and settings. No test here connects to a vendor."""

import subprocess
import sys

import pytest
from support.provider import API_KEY, Provider, Turn, call, create_model_at
from support.provider_client import Conversation

from delta_agents.errors import ConfigurationError
from delta_agents.models import (
    Anthropic,
    OpenAIChat,
    OpenAIResponses,
    Price,
    ToolCall,
    resolve_model,
)
from delta_agents.models.bounds import compute_message_bound


@pytest.mark.parametrize(
    ("spec", "adapter", "variable"),
    [
        ("openai:gpt-5-mini", OpenAIResponses, "OPENAI_API_KEY"),
        ("openai-chat:gpt-5-mini", OpenAIChat, "OPENAI_API_KEY"),
        ("anthropic:claude-haiku-4-5", Anthropic, "ANTHROPIC_API_KEY"),
        ("google:gemini-2.5-pro", OpenAIChat, "GOOGLE_API_KEY"),
        ("openrouter:meta/llama:free", OpenAIChat, "OPENROUTER_API_KEY"),
        ("deepseek:deepseek-chat", OpenAIChat, "DEEPSEEK_API_KEY"),
        ("groq:openai/gpt-oss-20b", OpenAIChat, "GROQ_API_KEY"),
    ],
)
def test_a_model_string_needs_its_key_only_when_checked(spec, adapter, variable, monkeypatch):
    model = resolve_model(spec)
    assert (type(model), model.name) == (adapter, spec.partition(":")[2])
    with pytest.raises(ConfigurationError, match=f"set {variable} or pass api_key="):
        model.check()
    monkeypatch.setenv(variable, "set-later")
    model.check()


def test_azure_asks_for_its_address():
    with pytest.raises(ConfigurationError, match="set AZURE_OPENAI_ENDPOINT"):
        resolve_model("azure:my-deployment").check()


@pytest.mark.parametrize(
    ("prefix", "variable", "key_variable", "wire"),
    [
        ("openai", "OPENAI_BASE_URL", "OPENAI_API_KEY", "responses"),
        ("openai-chat", "OPENAI_BASE_URL", "OPENAI_API_KEY", "chat"),
        ("anthropic", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "anthropic"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "responses"),
        ("ollama", "OLLAMA_BASE_URL", "OLLAMA_API_KEY", "chat"),
        ("vllm", "VLLM_BASE_URL", "VLLM_API_KEY", "chat"),
    ],
)
async def test_the_usual_variables_give_the_address_and_key(
    prefix, variable, key_variable, wire, monkeypatch
):
    with Provider(["ok"], api_key=API_KEY) as provider:
        whole = variable == "OPENAI_BASE_URL"
        monkeypatch.setenv(variable, provider.url if whole else provider.url.removesuffix("v1"))
        monkeypatch.setenv(key_variable, f"{API_KEY}\n")
        model = resolve_model(f"{prefix}:gpt-5-mini")
        assert provider.url.split("/")[2] == model._endpoint.origin
        await Conversation(model).send_request()
    assert provider.requests[0].wire == wire
    assert model.pricing() is None


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("opnai:gpt-5", "did you mean 'openai'"),
        ("claude-haiku-4-5", "did you mean 'anthropic:claude-haiku-4-5'"),
        ("mistral:large", "write 'pydantic-ai:mistral:large'"),
        ("openai:", "needs a name"),
        (None, "not NoneType"),
    ],
)
def test_an_unknown_model_string_suggests_the_nearest(spec, advice):
    with pytest.raises(ConfigurationError, match=advice):
        resolve_model(spec)


@pytest.mark.parametrize(
    "spec",
    ["xai:grok-4", "openrouter:x-ai/grok-4", "openrouter:a/b:online", "groq:groq/compound"],
)
def test_a_model_that_no_cap_bounds_is_refused_unless_opted_into(spec):
    with pytest.raises(ConfigurationError, match="allow_unbounded=True"):
        resolve_model(spec)
    assert resolve_model(spec, allow_unbounded=True).name == spec.partition(":")[2]
    assert resolve_model("xai:grok-4-fast-non-reasoning").provider == "xai"


@pytest.mark.parametrize(
    ("host", "field"),
    [
        (None, "max_tokens"),
        ("ollama", "max_tokens"),
        ("deepseek", "max_tokens"),
        ("openrouter", "max_tokens"),
        ("openai", "max_completion_tokens"),
    ],
)
async def test_each_host_gets_the_cap_in_the_field_that_it_obeys(host, field):
    with Provider(["ok"]) as provider:
        await Conversation(provider.create_model(host=host)).send_request(cap=300)
    body = provider.requests[0].body
    assert {key: body[key] for key in body if key.startswith("max_")} == {field: 300}
    assert body.get("service_tier") == ("default" if host == "openai" else None)


async def test_a_vendors_secrets_stay_away_from_another_address(own_wire, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "ANTHROPIC_API_KEY", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(variable, "private-value")
    for variable in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(variable, "X-Gateway: private-value")
    with Provider(["ok"]) as provider:
        await Conversation(
            provider.create_model(own_wire, api_key=None, headers={"X-App": "a"})
        ).send_request()
    assert "private-value" not in str(provider.requests[0].headers)
    assert provider.requests[0].headers["x-app"] == "a"


def test_only_the_vendors_own_domain_gets_its_profile():
    assert OpenAIChat("m", base_url="https://eu.api.openai.com/v1").provider == "openai"
    assert OpenAIChat("m", base_url="https://api.openai.com.example/v1").provider == "compatible"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"base_url": "localhost:8080"}, "must look like"),
        ({"base_url": "https://me:hunter2@host.example/v1"}, "credentials go in api_key="),
        ({"base_url": "http://host.example:port"}, "must look like"),
        ({"api_key": "hunter2\nX: y"}, "line break"),
        ({"headers": {"X": "hunter2\r\n"}}, "line break"),
        ({"host": "vlm"}, "did you mean 'vllm'"),
        ({"max_output_tokens": 0}, "positive whole number"),
        ({"max_concurrency": 1.5}, "positive whole number"),
        ({"price": 3}, "must be a Price"),
        ({"temperature": 0}, "go in settings="),
        ({"settings": {"temprature": 0}}, "did you mean 'temperature'"),
        ({"settings": {"seed": object()}}, "JSON values"),
    ],
)
def test_a_bad_option_is_named_with_its_remedy(options, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        OpenAIChat("m", **options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "settings",
    [
        {"n": 2},
        {"max_tokens": 10**6},
        {"max_completion_tokens": 10**6},
        {"n_predict": -1},
        {"extra_body": {"n": 2}},
        {"tools": [{"type": "web_search"}]},
        {"previous_response_id": "resp_1"},
        {"model": "a-dearer-one"},
        {"reasoning": {"max_tokens": 10**6}},
        {"reasoning": {"mode": "pro"}},
        {"something_new": True},
    ],
    ids=str,
)
def test_no_setting_can_lift_the_cap(wire, settings, dead_url):
    with pytest.raises(ConfigurationError, match="setting"):
        create_model_at(dead_url, wire, settings=settings)


async def test_settings_pass_through_in_each_formats_own_words(own_wire):
    settings = {"temperature": 0.2, "reasoning_effort": "low", "parallel_tool_calls": False}
    with Provider(["ok", "ok"]) as provider:
        model = provider.create_model(own_wire, settings=settings)
        settings["n"] = 5
        await Conversation(model).send_request()
        await Conversation(model, tools=()).send_request()
    body, toolless = (seen.body for seen in provider.requests)
    expected = {
        "chat": {"reasoning_effort": "low", "parallel_tool_calls": False},
        "responses": {"reasoning": {"effort": "low"}, "parallel_tool_calls": False, "store": False},
        "anthropic": {
            "output_config": {"effort": "low"},
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        },
    }[own_wire]
    assert body == body | expected | {"temperature": 0.2}
    assert "n" not in body
    assert not {"tools", "tool_choice", "parallel_tool_calls"} & toolless.keys()


async def test_a_thinking_budget_shrinks_to_fit_the_cap():
    settings = {"thinking": {"type": "enabled", "budget_tokens": 8000}}
    with Provider(lambda seen: "ok") as provider:
        talk = Conversation(provider.create_model("anthropic", settings=settings))
        for cap in (30_000, 4000, 500):
            await talk.send_request(cap)
    budgets = [seen.body.get("thinking", {}).get("budget_tokens") for seen in provider.requests]
    assert budgets == [8000, 3744, None]
    assert [bool(seen.body.get("stream")) for seen in provider.requests] == [True, False, False]


async def test_anthropics_prompt_cache_is_used_and_priced(streaming):
    price = Price(input=4, output=20, cached_input="0.4")
    with Provider([call("lookup", order="A1"), "Shipped."]) as provider:
        talk = Conversation(provider.create_model("anthropic", price=price), streaming)
        first = await talk.send_request()
        talk.append_results(first, "")
        second = (await talk.send_request()).usage
    read, written = second.cached_tokens, second.cache_write_tokens
    assert (read, read + written) == (first.usage.input_tokens, second.input_tokens)
    micro_dollars = talk.model.pricing().cost(second) * 10**6
    assert micro_dollars * 10 == 4 * read + 50 * written + 200 * second.output_tokens


@pytest.mark.parametrize(
    ("wire", "host"), [("responses", "openai"), ("anthropic", "anthropic"), ("chat", "vllm")]
)
async def test_a_token_counter_gives_a_tighter_bound_for_free(wire, host):
    with Provider(["ok"]) as provider:
        talk = Conversation(provider.create_model(wire, host=host), goal="plain words " * 500)
        counted = await talk.model.count_tokens(talk.build_request())
        assert (talk.model.counts_tokens, provider.billed) == (True, 0)
        billed = (await talk.send_request()).usage.input_tokens
        provider.api_key = "another"
        assert await talk.model.count_tokens(talk.build_request()) is None
    assert billed <= counted < 1.1 * billed < compute_message_bound(talk.messages[0])


async def test_a_host_that_demands_signed_calls_takes_over_a_conversation():
    with Provider([call("lookup", order="A1"), "ok"]) as provider:
        talk = Conversation(provider.create_model())
        talk.append_results(await talk.send_request())
        talk.model = provider.create_model(host="google")
        await talk.send_request()
    (sent,) = provider.requests[1].body["messages"][2]["tool_calls"]
    assert sent["extra_content"]["google"]["thought_signature"]


async def test_a_chat_hosts_quirks_are_read_rightly():
    stream = b"""
: keep-alive\r
\r
data:{"choices":[{"delta":{"tool_calls":[{"function":{"name":"lookup","arguments":{"order":"A"}},\r
data: "extra_content":{"google":{"thought_signature":"sig"}},"id":"a"}]}}]}\r
\r
data: {"choices":[{"delta":{"tool_calls":[{"id":"b","function":{"name":"lookup"}}]}}]}

data: {"choices":[{"delta":{"reasoning_details":[{"type":"reasoning.text","text":"Thou"}]}}]}

data: {"choices":[{"delta":{"reasoning_details":[{"type":"reasoning.text","text":"ght"}]}}]}

data: {"choices":[{"finish_reason":"stop"}]}

data: {"usage":{"prompt_tokens":10,"completion_tokens":5,"total_tokens":90}}
"""
    with Provider([Turn(raw=stream), "ok"]) as provider:
        talk = Conversation(provider.create_model(), streaming=True)
        reply = await talk.send_request()
        talk.append_results(reply)
        sent = talk.model._encode_message(talk.messages[1])[0]
    assert reply.calls == [ToolCall("lookup", '{"order":"A"}', "a"), ToolCall("lookup", "{}", "b")]
    assert reply.usage.output_tokens == 80
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "text": "Thought"}]
    assert ["extra_content" in each for each in sent["tool_calls"]] == [True, False]


def test_no_sdk_loads_until_it_is_needed_and_a_missing_one_gives_the_install_command():
    program = """
import sys
sys.modules.update(anthropic=None, pydantic_ai=None, pypdf=None)
import delta_agents.testing
from delta_agents.errors import ConfigurationError
from delta_agents.models import Media, resolve_model
local = resolve_model("ollama:m")
local.check(), local.pricing(), local.context_window
pdf = lambda: resolve_model("openai:m").media_tokens(Media("a.pdf", "application/pdf", b""))
for use in (resolve_model("anthropic:m").check, resolve_model("pydantic-ai:a:b").check, pdf):
    try:
        use()
    except ConfigurationError as error:
        print(str(error).split()[-1])
print(sorted({"openai", "httpx2", "aiohttp", "genai_prices"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    extras = [f"'delta-agents[{extra}]'" for extra in ("anthropic", "pydantic-ai", "pdf")]
    assert output == [*extras, "[]"]
