"""What is particular to the Pydantic AI bridge. The contract suite runs it too."""

from decimal import Decimal

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from support.provider import Provider, Turn, call
from support.provider_client import Conversation

from delta_agents.errors import ConfigurationError
from delta_agents.models import PydanticAI, Usage, resolve_model
from delta_agents.testing import forbid_real_models


def responses_model(url, **options):
    provider = OpenAIProvider(base_url=url, api_key="key")
    return OpenAIResponsesModel("gpt-6-luna", provider=provider, **options)


def anthropic_model(url):
    provider = AnthropicProvider(base_url=url.removesuffix("/v1"), api_key="key")
    return AnthropicModel("claude-haiku-4-5", provider=provider)


@pytest.mark.parametrize("build", [responses_model, anthropic_model])
async def test_signed_reasoning_and_the_counter_work_through_the_bridge(build, streaming):
    thinking = Turn("Checking.", [call("lookup", order="A1")], reasoning_tokens=200)
    with Provider([thinking, "Shipped."]) as provider:
        talk = Conversation(resolve_model(build(provider.url)), streaming)
        talk.append_results(await talk.send_request())
        counted = await talk.model.count_tokens(talk.build_request())
        reply = await talk.send_request()
    assert provider.requests[1].messages[1].echo["seal"]
    assert reply.usage.input_tokens == provider.requests[1].input_tokens <= counted


async def test_the_models_own_cap_becomes_the_default_and_never_the_cap_sent():
    with Provider(["ok"]) as provider:
        model = PydanticAI(responses_model(provider.url, settings={"max_tokens": 9000}))
        await Conversation(model).send_request(cap=300)
    assert (model.max_output_tokens, provider.requests[0].cap) == (9000, 300)


def test_what_would_escape_the_cap_is_refused(dead_url):
    with pytest.raises(ConfigurationError, match="extra_body"):
        PydanticAI(responses_model(dead_url, settings={"extra_body": {"n": 2}}))
    with pytest.raises(ConfigurationError, match="native_tools"):
        PydanticAI(responses_model(dead_url), settings={"openai_native_tools": []})
    capless = {"openai_unsupported_model_settings": ("max_tokens",)}
    with pytest.raises(ConfigurationError, match="takes no output cap"):
        PydanticAI(responses_model(dead_url, profile=capless))
    with pytest.raises(ConfigurationError, match="give the engine a list of models"):
        PydanticAI(FallbackModel(responses_model(dead_url), anthropic_model(dead_url)))


def test_a_string_is_set_up_when_checked_and_priced_only_at_its_vendor(monkeypatch, dead_url):
    model = resolve_model("pydantic-ai:anthropic:claude-haiku-4-5")
    with pytest.raises(ConfigurationError, match="can't set up 'nobody:model'"):
        resolve_model("pydantic-ai:nobody:model").check()
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    assert model.pricing().cost(Usage(10**5, 0)) == Decimal("0.1")
    assert PydanticAI(anthropic_model(dead_url)).pricing() is None


async def test_that_librarys_test_models_are_not_forbidden():
    model = resolve_model(FunctionModel(lambda *_: ModelResponse([TextPart("local")])))
    with forbid_real_models():
        assert (await Conversation(model).send_request()).text == "local"


async def test_a_compatible_host_gets_the_cap_as_max_tokens():
    with Provider(["Hello"]) as provider:
        chat = OpenAIChatModel("local", provider=OpenAIProvider(provider.url, "key"))
        await Conversation(resolve_model(chat), False).send_request()
    body = provider.requests[0].body
    assert body["max_tokens"] > 0
    assert "max_completion_tokens" not in body
