"""Ollama's context window is read from the server."""

import pytest
from support.provider import Provider, Turn

from delta_agents import Agent, Delta

LOADED_MODELS = [
    {"name": "other:latest", "context_length": 512},
    {"name": "loopback:latest", "context_length": 8192},
]


@pytest.mark.parametrize(
    ("loaded_models", "options", "expected_window"),
    [
        (LOADED_MODELS, {}, 8192),
        (LOADED_MODELS, {"context_window": 32_000}, 32_000),
        (LOADED_MODELS[:1], {}, None),
        (["malformed"], {}, None),
        (None, {}, None),
    ],
)
async def test_the_window_is_the_servers_unless_one_is_given(
    loaded_models, options, expected_window
):
    with Provider([Turn("Done")]) as provider:
        provider.loaded_models = loaded_models
        model = provider.create_model(host="ollama", **options)
        async with Delta([Agent("clerk")], model, ":memory:") as delta:
            assert (await delta.send("Go")).output == "Done"
    assert model.context_window == expected_window
