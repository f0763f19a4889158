"""The bridge with the Pydantic AI models that use their vendors' own SDKs."""

import json

import pytest
from pydantic_ai.models.groq import GroqModel
from pydantic_ai.models.huggingface import HuggingFaceModel
from pydantic_ai.models.mistral import MistralModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.groq import GroqProvider
from pydantic_ai.providers.huggingface import HuggingFaceProvider
from pydantic_ai.providers.mistral import MistralProvider
from support.provider import Provider, Turn
from support.provider_client import Conversation

from delta_agents.models import PydanticAI

SDK_CLASSES = {
    "groq": (GroqModel, GroqProvider),
    "huggingface": (HuggingFaceModel, HuggingFaceProvider),
    "mistral": (MistralModel, MistralProvider),
}
HEADER = {"id": "1", "created": 1, "model": "m", "system_fingerprint": "f"}


def create_sdk_model(sdk, provider):
    model_class, provider_class = SDK_CLASSES[sdk]
    base_url = provider.url.removesuffix("/v1")
    return model_class("m", provider=provider_class(base_url=base_url, api_key="key"))


def encode_events(*events):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def create_chunk(text, finish_reason=None, **fields):
    delta = {"role": "assistant", "content": text}
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return HEADER | {"object": "chat.completion.chunk", "choices": [choice], **fields}


def encode_reply(sdk, streaming, total_tokens):
    usage = {"prompt_tokens": 50, "completion_tokens": 9, "total_tokens": total_tokens}
    if streaming:
        fields = {"x_groq": {"usage": usage}} if sdk == "groq" else {"usage": usage}
        return encode_events(create_chunk("H", **fields), create_chunk("i", "stop", **fields))
    message = {"role": "assistant", "content": "Hi"}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    body = HEADER | {"object": "chat.completion", "choices": [choice], "usage": usage}
    return json.dumps(body).encode()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("sdk", SDK_CLASSES)
@pytest.mark.parametrize(("total_tokens", "expected"), [(59, 9), (359, 309)])
async def test_reasoning_only_in_total_tokens_is_output(sdk, streaming, total_tokens, expected):
    with Provider([Turn(raw=encode_reply(sdk, streaming, total_tokens))]) as provider:
        model = PydanticAI(WrapperModel(create_sdk_model(sdk, provider)))
        reply = await Conversation(model, streaming).send_request()
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("Hi", 50, expected)
    assert provider.requests[0].cap == 500


async def test_a_call_that_groq_rejects_is_an_invalid_turn(streaming):
    error = {
        "message": "Failed to call a function. See 'failed_generation' for more details.",
        "type": "invalid_request_error",
        "code": "tool_use_failed",
        "failed_generation": '{"name": "lookup", "arguments": {"ordr": "A1"}}',
    }
    turn = Turn(raw=encode_events(create_chunk(""), {"error": error}))
    with Provider([turn if streaming else Turn(status=400, error=error)]) as provider:
        model = PydanticAI(create_sdk_model("groq", provider))
        failure = await Conversation(model, streaming).expect_failure()
    assert (failure.fault, failure.billed, model.rejects_invalid_calls) == ("invalid", True, True)
    assert "ordr" in str(failure)
