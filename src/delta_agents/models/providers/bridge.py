"""Any model of Pydantic AI's as a model of the engine's. Needs the `pydantic-ai` extra."""

import sys
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Unpack

from delta_agents.errors import ConfigurationError, build_missing_extra_error
from delta_agents.models.catalog import find_catalog_for_url
from delta_agents.models.client.errors import sanitize_error
from delta_agents.models.client.remote_model import ModelOptions, RemoteModel, normalize_reply
from delta_agents.models.client.settings import validate_settings
from delta_agents.models.hosts import Host, find_bridged_host
from delta_agents.models.messages import Reply, Request
lazy from delta_agents.models.providers.bridge_calls import BridgeClient

# Keyed by a base class's name, since importing one needs its provider's SDK.
_UNBOUNDED = {
    "FallbackModel": "one call may make several requests; give the engine a list of models",
    "GoogleModel": "its SDK goes on with a cut reply by itself; use a 'google:' model string",
    "GoogleInteractionsModel": "its SDK retries by itself; use a 'google:' model string",
    "XaiModel": "its SDK's retries cannot be turned off; use an 'xai:' model string",
    "ClaudeAgentModel": "it runs a loop of its own; use an 'anthropic:' model string",
}
_REPRICED_BY_ROUTE = ("azure", "bedrock", "bedrock-mantle", "openrouter")
_DROPPED_SETTINGS = "openai_unsupported_model_settings"
_REPLACED_SETTINGS = ("max_retries", "max_tokens")
_TRANSPORT_SETTINGS = ("extra_headers", "first_event_timeout", "request_timeout", "timeout")


def is_pydantic_ai_model(value: object) -> bool:
    module = sys.modules.get("pydantic_ai.models")
    return module is not None and isinstance(value, module.Model)


class PydanticAI(RemoteModel):
    """Sends requests through a Pydantic AI model, with the cap set and its retries off.

    Args:
        model: A `pydantic_ai.models.Model`, or one of that library's model strings.
        options: As for the other models. `settings` uses Pydantic AI's names.
    """

    def __init__(self, model: Any, **options: Unpack[ModelOptions]) -> None:
        if is_pydantic_ai_model(model):
            system, name = model.system, model.model_name
        elif isinstance(model, str) and ":" in model:
            system, _, name = model.partition(":")
        else:
            raise ConfigurationError(
                "PydanticAI takes one of that library's models, or a string such as "
                "'mistral:mistral-large-latest'"
            )
        self._model = model
        self._request_settings = dict(options.get("settings") or {})
        own_settings = dict(getattr(model, "settings", None) or {})
        options["max_output_tokens"] = options.get("max_output_tokens") or own_settings.get(
            "max_tokens"
        )
        for setting in _REPLACED_SETTINGS:
            own_settings.pop(setting, None)
        options["settings"] = _normalize_setting_names(
            own_settings | self._request_settings, system
        )
        host = Host(system, fixed_prices=system not in _REPRICED_BY_ROUTE)
        super().__init__(name, host, False, **options)
        profile = find_bridged_host(getattr(model, "base_url", None), system)
        self.rejects_invalid_calls = profile.rejects_invalid_calls
        self._entered: list[AsyncExitStack] = []
        if not isinstance(model, str):
            self._check_bounded(model)

    def check(self) -> None:
        if not self._client.is_local:
            super().check()

    async def open(self) -> None:
        stack = AsyncExitStack()
        self._entered.append(stack)
        with suppress(ConfigurationError):
            await stack.enter_async_context(self._client.model)

    async def close(self) -> None:
        if self._entered:
            await self._entered.pop().aclose()

    async def _send_request(self, request: Request) -> Reply:
        self._check_before_sending()
        caller = self._client
        try:
            async with caller.model:
                return normalize_reply(await caller.send_request(request), request)
        except Exception as error:
            failure = caller.classify_error(error)
        raise sanitize_error(failure, f"model {self.name!r}", caller.get_secrets())

    async def count_tokens(self, request: Request) -> int | None:
        with suppress(Exception):
            self.check()
            async with self._client.model:
                return await self._client.count_tokens(self._omit_stale_echoes(request))
        return None

    @property
    def counts_tokens(self) -> bool:  # type: ignore[override]
        return self._client.counts_tokens

    @cached_property
    def _catalog(self) -> str | None:
        return find_catalog_for_url(self._client.model.base_url)

    @cached_property
    def _client(self) -> BridgeClient:
        if find_spec("pydantic_ai") is None:
            raise build_missing_extra_error(f"model {self.name!r}", "pydantic-ai")
        caller = BridgeClient(self._model, self._request_settings)
        self._check_bounded(caller.model)
        return caller

    def _check_bounded(self, model: Any) -> None:
        while hasattr(model, "wrapped"):
            model = model.wrapped
        kinds = [kind.__name__ for kind in type(model).__mro__]
        if "OpenAIChatModel" not in kinds:
            self._require_chat_cap(find_bridged_host(model.base_url, model.system))
        reason = next((_UNBOUNDED[kind] for kind in kinds if kind in _UNBOUNDED), None)
        if "BedrockConverseModel" in kinds and _get_boto_attempts(model.client) != 1:
            reason = (
                "boto repeats a request that timed out; set AWS_MAX_ATTEMPTS=1, or give the "
                "client Config(retries={'total_max_attempts': 1})"
            )
        if not reason and "max_tokens" in model.profile.get(_DROPPED_SETTINGS, ()):
            reason = "it takes no output cap; use an 'openai:' model string"
        if reason and not self._allow_unbounded:
            raise ConfigurationError(
                f"no budget can bound model {self.name!r}: {reason}, or pass "
                "allow_unbounded=True to accept overspending"
            )


def _get_boto_attempts(client: Any) -> object:
    return (client.meta.config.retries or {}).get("total_max_attempts")


def _normalize_setting_names(settings: dict[str, Any], system: str) -> dict[str, Any]:
    """The settings that reach the model, without the prefix that names their provider."""
    common: dict[str, Any] = {}
    for name, value in settings.items():
        bare = name.removeprefix(f"{system}_").removeprefix("openai_")
        if bare in ("effort", "reasoning_summary", "text_verbosity", "thinking_summary"):
            continue
        if name not in _TRANSPORT_SETTINGS:
            # One at a time, since two prefixed names can share a bare one.
            common |= validate_settings({bare: value})
    return common
