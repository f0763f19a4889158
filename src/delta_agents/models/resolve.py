"""Turn a model string such as `openai:gpt-6-luna` into a model."""

import os
from typing import Any

from delta_agents.errors import ConfigurationError, format_unknown_name
from delta_agents.models.base import Model
from delta_agents.models.hosts import HOSTS, WireFormat
from delta_agents.models.providers.bridge import PydanticAI, is_pydantic_ai_model
lazy from delta_agents.models.client.http import HttpModel
lazy from delta_agents.models.providers.anthropic import Anthropic
lazy from delta_agents.models.providers.openai_chat import OpenAIChat
lazy from delta_agents.models.providers.openai_responses import OpenAIResponses

_BRIDGE = "pydantic-ai"
_PREFIXES = (*HOSTS, "openai-chat", _BRIDGE)
_USUAL_HOSTS = {"gpt": "openai", "claude": "anthropic", "gemini": "google", "deepseek": "deepseek"}


def resolve_model(spec: str | Model, **options: Any) -> Model:
    """The model that a string names. It imports no SDK, and needs no key until it is used.

    Args:
        spec: `"host:name"`. A `Model` is returned as it is, and a Pydantic AI model is bridged.
        options: For the model's constructor, such as `base_url`, `price` or `settings`.
    """
    if isinstance(spec, Model):
        if options:
            raise ConfigurationError("options go to the model's constructor, or with a string")
        return spec
    if is_pydantic_ai_model(spec):
        return PydanticAI(spec, **options)
    if not isinstance(spec, str):
        raise ConfigurationError(
            f"a model is a string such as 'openai:gpt-6-luna' or a Model, not {type(spec).__name__}"
        )
    prefix, colon, name = spec.strip().partition(":")
    if not colon:
        host = next((host for stem, host in _USUAL_HOSTS.items() if stem in prefix), "openai")
        raise ConfigurationError(
            f"the model string {prefix[:80]!r} names no host; did you mean "
            f"'{host}:{prefix[:80]}'? Hosts: {', '.join(_PREFIXES)}."
        )
    if prefix not in _PREFIXES:
        raise ConfigurationError(
            f"{format_unknown_name('model host', prefix, _PREFIXES)} For another of Pydantic AI's "
            f"providers, write '{_BRIDGE}:{spec[:80]}'."
        )
    if prefix == _BRIDGE:
        return PydanticAI(name, **options)
    profile = HOSTS[prefix.removesuffix("-chat")]
    if profile.name not in ("openai", "anthropic"):
        options.setdefault("host", profile.name)
    elif options.get("base_url"):
        # At another address these two prefixes name a format and a key, not the vendor's traits.
        options.setdefault("api_key", os.environ.get(profile.key_variables[0]))
    return _get_adapter("chat" if prefix == "openai-chat" else profile.wire)(name, **options)


def _get_adapter(wire: WireFormat) -> type[HttpModel]:
    match wire:
        case "chat":
            return OpenAIChat
        case "responses":
            return OpenAIResponses
        case "anthropic":
            return Anthropic
