"""Restores the `tool_use_failed` error that Pydantic AI's Groq model turns into a response."""

from typing import Any, NoReturn

from pydantic_ai.exceptions import ModelHTTPError

from delta_agents.models.client.errors import build_reported_error


def raise_rejected_calls(model: Any) -> None:
    """Make `model`, a private copy, raise an invalid turn where Groq rejects its output."""
    while hasattr(model, "wrapped"):
        model = model.wrapped
    if all(base.__name__ != "GroqModel" for base in type(model).__mro__):
        return
    create_completion, create_stream = model._completions_create, model._process_streamed_response

    async def create_completion_or_raise(*arguments: Any, **options: Any) -> Any:
        try:
            return await create_completion(*arguments, **options)
        except ModelHTTPError as error:
            if (failure := build_reported_error(error.body)).fault == "invalid":
                raise failure from None
            raise

    async def create_raising_stream(*arguments: Any, **options: Any) -> Any:
        stream = await create_stream(*arguments, **options)
        stream._map_tool_use_failed = _raise_rejection
        return stream

    model._completions_create = create_completion_or_raise
    model._process_streamed_response = create_raising_stream


def _raise_rejection(generation: object) -> NoReturn:
    raise build_reported_error(
        {"code": "tool_use_failed", "message": "Invalid call.", "failed_generation": generation}
    )
