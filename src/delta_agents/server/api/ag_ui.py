"""The AG-UI endpoint."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from ag_ui.core import RunAgentInput, RunErrorEvent
from ag_ui.encoder import EventEncoder
from fastapi import Body, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from delta_agents.errors import DeltaError
from delta_agents.server.ag_ui.run import Run
from delta_agents.server.problems import to_problem_error
from delta_agents.server.web.routing import GOAL_BODY_BYTES, CurrentCaller, Routes
from delta_agents.server.web.streams import MEDIA_TYPE, build_stream_response

routes = Routes(tags=["ag-ui"], response_class=Response)
RunBody = Annotated[dict[str, Any], Body(description="A `RunAgentInput`, as AG-UI specifies it.")]


@routes(
    "POST",
    "/v1/agents/{agent}/ag-ui",
    "answer",
    name="run_ag_ui",
    body_bytes=GOAL_BODY_BYTES,
    responses={200: {"content": {MEDIA_TYPE: {}}}},
)
async def run_ag_ui(request: Request, caller: CurrentCaller, agent: str, body: RunBody) -> Response:
    """An AG-UI run. `threadId` is the key. A new message needs a sender, a decision an approver."""
    try:
        run_input = RunAgentInput.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    return build_stream_response(request, _iter_frames(Run(caller, agent, run_input)))


async def _iter_frames(run: Run) -> AsyncGenerator[bytes]:
    encoder = EventEncoder()
    async with aclosing(run.iter_events()) as events:
        yield encoder.encode(await anext(events)).encode()
        try:
            async for event in events:
                yield encoder.encode(event).encode()
        except DeltaError as error:
            problem = to_problem_error(error)
            yield encoder.encode(RunErrorEvent(message=problem.detail, code=problem.code)).encode()
