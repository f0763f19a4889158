"""Which request settings pass through. Only those known to leave the bill bounded do."""

from collections.abc import Mapping
from typing import Any

import orjson

from delta_agents.errors import ConfigurationError, format_unknown_name

# fmt: off
_ALLOWED = {
    "chat_template_kwargs", "frequency_penalty", "include_reasoning", "keep_alive", "logit_bias",
    "metadata", "min_p", "output_config", "parallel_tool_calls", "presence_penalty",
    "prompt_cache_key", "reasoning", "reasoning_effort", "reasoning_format", "repeat_penalty",
    "repetition_penalty", "safety_identifier", "seed", "stop", "stop_sequences", "store",
    "temperature", "text", "thinking", "top_k", "top_p", "typical_p", "user", "verbosity",
}
_REPRICING = {"inference_geo", "prompt_cache_retention", "provider", "service_tier", "speed"}
_ALLOWED_NESTED = {
    "output_config": {"effort"},
    "reasoning": {"context", "effort", "enabled", "exclude", "summary"},
    "text": {"verbosity"},
}
_REFUSED = {
    "would replace the output cap; pass max_output_tokens= to the model instead": {
        "max_completion_tokens", "max_new_tokens", "max_output_tokens", "max_tokens", "n_predict",
        "num_predict", "options",
    },
    "would multiply the output that is billed": {"best_of", "n", "prediction"},
    "would add work at the provider that no cap bounds; use an action or an MCP server": {
        "container", "mcp_servers", "native_tools", "plugins", "tools", "web_search_options",
    },
    "would add input that the engine can't count": {
        "conversation", "input", "instructions", "messages", "previous_response_id", "prompt",
        "system",
    },
    "would hide settings from this check; put them directly in settings=": {"extra_body"},
    "is the engine's to set; see output_type= and delta.stream()": {
        "response_format", "stream", "stream_options", "tool_choice",
    },
}
# fmt: on


def validate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validate and copy the settings, so that a later mutation cannot bypass the check."""
    try:
        copy: dict[str, Any] = orjson.loads(
            orjson.dumps(dict(settings), option=orjson.OPT_NON_STR_KEYS)
        )
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"settings must be a dict of JSON values: {error}") from None
    for name, value in copy.items():
        for reason, names in _REFUSED.items():
            if name in names:
                raise ConfigurationError(f"the setting {name!r} {reason}")
        if name not in _ALLOWED | _REPRICING:
            raise ConfigurationError(
                format_unknown_name("safe setting", name, _ALLOWED | _REPRICING)
            )
        if allowed := _ALLOWED_NESTED.get(name):
            if not isinstance(value, dict):
                raise ConfigurationError(f"the setting {name!r} must be a dict")
            for inner in value.keys() - allowed:
                raise ConfigurationError(
                    format_unknown_name(f"safe {name} setting", inner, allowed)
                )
    return copy


def changes_price(settings: Mapping[str, Any]) -> bool:
    """Whether the listed price may not be the one that these settings are billed at."""
    standard = ("default", "standard", "standard_only", "in_memory")
    return any(settings[name] not in standard for name in settings.keys() & _REPRICING)


def nest_setting(settings: dict[str, Any], name: str, group: str, inner: str) -> None:
    """Move a portable setting to where a wire format wants it."""
    if name in settings:
        settings.setdefault(group, {})[inner] = settings.pop(name)
