"""The adapters use a small part of each SDK, and leave the rest as a program expects it."""

import json

import anthropic
import openai
import pytest
from support.provider import API_KEY, Provider
from support.provider_client import Conversation
from support.running import start_python_process

FIRST_ANSWER = """
import json, sys
from delta_agents import Agent, SyncDelta, models

model = getattr(models, sys.argv[1])("loopback", base_url=sys.argv[2], api_key="key")
with SyncDelta([Agent("clerk", "Answer.")], model, ":memory:") as delta:
    output = delta.send("Hello.").output
modules = list(sys.modules)

request = {"model": "loopback", "max_tokens": 50, "messages": [{"role": "user", "content": "Hi."}]}
if sys.argv[1] == "Anthropic":
    from anthropic import Anthropic
    client = Anthropic(base_url=sys.argv[2].removesuffix("/v1"), api_key="key")
    sdk_output = client.messages.create(**request).content[0].text
else:
    from openai import OpenAI
    client = OpenAI(base_url=sys.argv[2], api_key="key")
    sdk_output = client.chat.completions.create(**request).choices[0].message.content
print(json.dumps([[output, sdk_output], modules]))
"""

LIST_PUBLIC_NAMES = """
import importlib, json, sys
from delta_agents.models.client.sdk_import import import_sdk

def iter_public_names(package):
    for name in dir(package):
        value = getattr(package, name)
        if not name.startswith("_") and not isinstance(value, type(sys)):
            yield f"{package.__name__}.{name}: {type(value).__name__}"

sdk = (import_sdk if sys.argv[1] == "lazy" else importlib.import_module)("openai")
packages = [sdk, sdk.types, sdk.types.chat, sdk.types.responses, sdk.types.graders, sdk.lib]
packages.append(importlib.import_module("httpcore2"))
print(json.dumps([name for package in packages for name in iter_public_names(package)]))
"""


def read_json_output(source, *arguments):
    with start_python_process(source, *arguments) as child:
        return json.load(child.stdout)


@pytest.mark.parametrize(
    ("adapter", "unused_modules"),
    [
        ("OpenAIChat", {"openai.types.batch", "openai.lib._parsing", "anthropic"}),
        ("Anthropic", {"anthropic.types.beta.vaults.beta_managed_agents_credential", "openai"}),
    ],
)
def test_unused_sdk_modules_load_only_when_the_program_calls_the_sdk(adapter, unused_modules):
    with Provider(["first", "second"]) as provider:
        outputs, modules = read_json_output(FIRST_ANSWER, adapter, provider.url)
    assert outputs == ["first", "second"]
    unused_libraries = {"genai_prices", "h11", "jsonschema", "rich"}
    assert (unused_modules | unused_libraries) & set(modules) == set()


def test_a_lazily_imported_sdk_has_the_names_of_an_eagerly_imported_one():
    names = read_json_output(LIST_PUBLIC_NAMES, "lazy")
    assert "openai.types.Batch: ModelMetaclass" in names
    assert names == read_json_output(LIST_PUBLIC_NAMES, "eager")


@pytest.mark.parametrize(
    ("wire", "client_class"),
    [("chat", openai.AsyncOpenAI), ("anthropic", anthropic.AsyncAnthropic)],
)
async def test_a_request_has_the_headers_that_the_sdk_would_send(wire, client_class):
    with Provider(["ok", "ok"]) as provider:
        model = provider.create_model(wire, headers={"user-agent": "shop/1"})
        await Conversation(model).send_request()
        path = "/chat/completions" if wire == "chat" else "/messages"
        async with client_class(
            api_key=API_KEY, default_headers={"user-agent": "shop/1"}
        ) as client:
            await client.post(provider.url + path, cast_to=object, body=provider.requests[0].body)
    actual, expected = (
        {
            name: value
            for name, value in request.headers.items()
            if not name.startswith(("x-stainless-", "content-length"))
        }
        for request in provider.requests
    )
    assert actual == expected
