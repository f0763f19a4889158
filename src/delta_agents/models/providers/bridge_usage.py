"""Token counts from Pydantic AI, with what that library drops or leaves among its details."""

from collections.abc import Iterator
from copy import copy
from typing import Any

from delta_agents.models.client.remote_model import add_reasoning_tokens, validate_usage
from delta_agents.models.messages import Usage

_REPEATS_USAGE_TOTALS = {"openai_chat_streaming_repeats_usage_totals": True}
# By name, since importing one needs its provider's SDK.
_SDK_MODEL_CLASSES = {"GroqModel", "HuggingFaceModel", "MistralModel"}


def copy_with_total_tokens(model: Any) -> Any:
    """Return a copy of `model` that counts as output whatever `total_tokens` has beyond input."""
    model = copy(model)
    if hasattr(model, "wrapped"):
        model.wrapped = copy_with_total_tokens(model.wrapped)
    elif hasattr(model, "_map_usage"):
        _include_total_tokens(model)
        create_stream = model._process_streamed_response

        async def create_counting_stream(*arguments: Any, **options: Any) -> Any:
            stream = await create_stream(*arguments, **options)
            _include_total_tokens(stream)
            # A host that reports usage in several chunks repeats the totals, which must not add up.
            if hasattr(stream, "_model_profile"):
                stream._model_profile = stream._model_profile | _REPEATS_USAGE_TOTALS
            return stream

        model._process_streamed_response = create_counting_stream
    elif any(base.__name__ in _SDK_MODEL_CLASSES for base in type(model).__mro__):
        _include_sdk_total_tokens(model)
    return model


def _include_total_tokens(reader: Any) -> None:
    """Wrap the hook of an OpenAI model or stream, the last code that sees `total_tokens`."""
    map_usage = reader._map_usage

    def map_usage_with_total(response: Any) -> Any:
        usage = map_usage(response)
        _apply_total_tokens(usage, response.usage)
        return usage

    reader._map_usage = map_usage_with_total


def _include_sdk_total_tokens(model: Any) -> None:
    """As `_include_total_tokens`, for the classes that map usage in a module-level function."""
    process_response, create_stream = model._process_response, model._process_streamed_response

    def process_response_with_total(response: Any) -> Any:
        processed = process_response(response)
        _apply_total_tokens(processed.usage, response.usage)
        return processed

    async def create_counting_stream(*arguments: Any, **options: Any) -> Any:
        stream = await create_stream(*arguments, **options)
        map_chunk = stream._map_chunk

        def map_chunk_with_total(chunk: Any) -> Iterator[Any]:
            reported = getattr(getattr(chunk, "x_groq", chunk), "usage", None)
            if reported:  # Each report has the totals so far, which must not add up.
                stream._usage = type(stream._usage)()
            yield from map_chunk(chunk)
            _apply_total_tokens(stream._usage, reported)

        stream._map_chunk = map_chunk_with_total
        return stream

    model._process_response = process_response_with_total
    model._process_streamed_response = create_counting_stream


def _apply_total_tokens(usage: Any, reported: Any) -> None:
    if type(total := getattr(reported, "total_tokens", None)) is int:
        usage.output_tokens = max(usage.output_tokens, total - usage.input_tokens)


def read_usage(usage: Any) -> Usage | None:
    """Convert a `RequestUsage`. Return None if the host reported no usable counts."""
    cached = usage.cache_read_tokens or usage.details.get("num_cached_tokens")
    counted = validate_usage(
        usage.input_tokens, usage.output_tokens, cached, usage.cache_write_tokens
    )
    reasoning = usage.details.get("reasoning_tokens") or usage.details.get("thinking_tokens")
    return add_reasoning_tokens(counted, reasoning)
