"""Continuation of a call that the server answered with `input_required`."""

import asyncio
from collections.abc import Awaitable, Callable

from mcp import types
from mcp.client import ClientRequestContext, ClientSession

from delta_agents.mcp.transport import log
from delta_agents.text import truncate_text

type CallResult = types.CallToolResult | types.InputRequiredResult

_MAX_INPUT_ROUNDS = 10
_FIRST_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 1


class UnavailableInputError(Exception):
    """The server asked for input that this client cannot give, so the call did not complete."""


async def continue_call(
    session: ClientSession, result: CallResult, send: Callable[..., Awaitable[CallResult]]
) -> types.CallToolResult:
    """Answer the server's requests and return its state, until it gives a final result.

    The caller's timeout bounds the polling of a server that returns only state.

    Raises:
        UnavailableInputError: A request has no answer, or there are too many rounds of them.
    """
    round_count, poll_seconds = 0, _FIRST_POLL_SECONDS
    while isinstance(result, types.InputRequiredResult):
        responses = None
        if requests := result.input_requests:
            if (round_count := round_count + 1) > _MAX_INPUT_ROUNDS:
                raise UnavailableInputError(
                    f"the tool asked for input more than {_MAX_INPUT_ROUNDS} times."
                )
            responses = {
                key: await _answer_request(session, key, requests[key]) for key in requests
            }
        else:
            await asyncio.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)
        result = await send(input_responses=responses, request_state=result.request_state)
    return result


async def _answer_request(
    session: ClientSession, key: str, request: types.InputRequest
) -> types.InputResponse:
    if not isinstance(request, types.ElicitRequest):
        raise UnavailableInputError(f"the tool needs {request.method}, which is not supported.")
    context = ClientRequestContext(session=session, request_id=key, meta=request.params.meta)
    try:
        response = await session.dispatch_input_request(context, request)
    except Exception as error:
        log.warning("elicitation_callback raised %s", type(error).__name__)
        response = types.ErrorData(code=types.INTERNAL_ERROR, message="the callback failed")
    if isinstance(response, types.ErrorData):
        raise UnavailableInputError(
            f"the tool asked {truncate_text(request.params.message, 500)!r}, and "
            f"MCPServer(elicitation_callback=) gave no answer: {response.message}."
        )
    return response
