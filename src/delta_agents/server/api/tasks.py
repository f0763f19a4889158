"""Routes that send goals, and inspect and control their tasks."""

from datetime import date
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from pydantic import AwareDatetime

from delta_agents.governance.cost import Cost
from delta_agents.governance.status import Status
from delta_agents.governance.waits import should_return
from delta_agents.records import Result, TaskState, TaskSummary
from delta_agents.runtime.history.history_format import encode_request
from delta_agents.server.api.schemas import (
    After,
    AnswerBody,
    GoalBody,
    Limit,
    Listing,
    ReasonBody,
    ReleaseBody,
    RetryBody,
    SignalBody,
    as_budget,
    build_listing_response,
    build_response,
)
from delta_agents.server.web.middleware import get_path_prefix
from delta_agents.server.web.routing import GOAL_BODY_BYTES, CurrentCaller, Routes
from delta_agents.server.web.streams import long_poll

routes = Routes(tags=["tasks"])
IdempotencyKey = Annotated[
    str | None, Header(description="Sending it again returns the first goal's result.")
]
WaitMs = Annotated[
    int, Query(ge=0, le=600_000, description="How long to wait for the task to end or block.")
]
_STARTS: dict[str, Any] = {
    "response_model": Result,
    "response_description": "The task has ended, is blocked, or waits for input or a timer.",
    "responses": {202: {"model": Result, "description": "The goal is stored and under way."}},
}


@routes("POST", "/v1/tasks", "send", name="send_goal", body_bytes=GOAL_BODY_BYTES, **_STARTS)
async def send_goal(
    request: Request,
    caller: CurrentCaller,
    body: GoalBody,
    wait_ms: WaitMs = 0,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Give an agent a goal. Disconnecting does not abort it."""
    options = await caller.restrict_goal(body.to_goal_options(idempotency_key))
    options.setdefault("interactive", wait_ms > 0)
    return await _build_started_response(
        request, await caller.delta.submit(body.goal, **options), wait_ms
    )


@routes("GET", "/v1/tasks", "read", name="list_tasks", response_model=Listing[TaskSummary])
async def list_tasks(
    caller: CurrentCaller,
    agent: str | None = None,
    key: str | None = None,
    status: Status | None = None,
    roots_only: bool = False,
    text: str | None = None,
    since: date | AwareDatetime | None = None,
    until: date | AwareDatetime | None = None,
    code: str | None = None,
    account: str | None = None,
    limit: Limit = 100,
    after: After = None,
) -> Response:
    """Tasks, newest first. `text` searches goals, call arguments and answers, in any case."""
    if account and caller.bound_account:
        await caller.require_own_account(account)
    page = await caller.delta.tasks(
        agent=agent,
        key=caller.resolve_listing_key(key),
        status=status,
        roots_only=roots_only,
        text=text,
        since=since,
        until=until,
        code=code,
        # Otherwise the cursor would reveal whether another account has a match.
        account=account or (caller.bound_account if text or code else None),
        limit=limit,
        after=after,
    )
    return build_listing_response(await caller.filter_page("task", page))


@routes("GET", "/v1/tasks/{task_id}", "read", name="inspect_task", response_model=TaskState)
async def inspect_task(caller: CurrentCaller, task_id: str, detail: bool = True) -> Response:
    """A task with its subtasks. `detail=false` leaves out executions and turns."""
    return build_response(
        await caller.delta.inspect(await caller.require_own_id("task", task_id), detail=detail)
    )


@routes("GET", "/v1/tasks/{task_id}/requests/{turn}", "read_prompts", name="get_request")
async def get_request(caller: CurrentCaller, task_id: str, turn: int) -> Response:
    """The instructions, tools and messages of one model request. Turns count from 1."""
    caller.require_every_key()  # The prompt is the operator's, not a customer's.
    request = await caller.delta.get_request(await caller.require_own_id("task", task_id), turn)
    return build_response(encode_request(request))


@routes("GET", "/v1/tasks/{task_id}/result", "read", name="get_result", response_model=Result)
async def get_result(
    request: Request, caller: CurrentCaller, task_id: str, wait_ms: WaitMs = 0
) -> Response:
    """A task's current result. The id may also be a queued goal's `message_id`."""
    return build_response(await long_poll(request, await caller.require_own_goal(task_id), wait_ms))


@routes("POST", "/v1/tasks/{task_id}/abort", "abort", name="abort_task", response_model=Result)
async def abort_task(
    caller: CurrentCaller, task_id: str, body: ReasonBody | None = None
) -> Response:
    """End a task and its descendants, or withdraw a queued goal by its `message_id`."""
    return build_response(await caller.abort_goal(task_id, body.reason if body else None))


@routes("POST", "/v1/tasks/{task_id}/pause", "decide", name="pause_task", response_model=Result)
async def pause_task(caller: CurrentCaller, task_id: str) -> Response:
    """Let calls in flight settle, and start nothing more in the subtree."""
    return build_response(await caller.delta.pause(await caller.require_own_id("task", task_id)))


@routes("POST", "/v1/tasks/{task_id}/resume", "decide", name="resume_task", response_model=Result)
async def resume_task(caller: CurrentCaller, task_id: str) -> Response:
    """Undo a pause."""
    return build_response(await caller.delta.resume(await caller.require_own_id("task", task_id)))


@routes(
    "POST", "/v1/tasks/{task_id}/release", "manage", name="release_unconfirmed", response_model=Cost
)
async def release_unconfirmed(caller: CurrentCaller, task_id: str, body: ReleaseBody) -> Response:
    """Refund the unconfirmed spend of a task and its subtasks, in the token's name."""
    return build_response(await caller.release_unconfirmed(task_id, body.reason))


@routes("POST", "/v1/tasks/{task_id}/retry", "send", name="retry_task", **_STARTS)
async def retry_task(
    request: Request,
    caller: CurrentCaller,
    task_id: str,
    body: RetryBody | None = None,
    wait_ms: WaitMs = 0,
) -> Response:
    """Continue a failed root task from where it stopped, as a new task with a fresh budget."""
    result = await caller.retry_task(task_id, as_budget(body.budget) if body else None)
    return await _build_started_response(request, result, wait_ms)


@routes("POST", "/v1/tasks/{task_id}/signals", "decide", name="send_signal", **_STARTS)
async def send_signal(
    request: Request,
    caller: CurrentCaller,
    task_id: str,
    body: SignalBody,
    wait_ms: WaitMs = 0,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Send a signal to a workflow. It is kept until a step consumes it."""
    target = await caller.require_own_goal(task_id)
    result = await caller.delta.send_signal(
        target, body.name, body.payload, idempotency_key=idempotency_key
    )
    return await _build_started_response(request, result, wait_ms)


@routes("POST", "/v1/tasks/{task_id}/answer", "answer", name="answer_question", **_STARTS)
async def answer_question(
    request: Request, caller: CurrentCaller, task_id: str, body: AnswerBody, wait_ms: WaitMs = 0
) -> Response:
    """Answer the question that a task or one of its subtasks has asked."""
    target = await caller.require_own_goal(task_id)
    result = await caller.delta.answer(target, body.text, question_id=body.question_id)
    return await _build_started_response(request, result, wait_ms)


async def _build_started_response(request: Request, result: Result, wait_ms: int) -> Response:
    if wait_ms:
        result = await long_poll(request, result, wait_ms)
    stopped = should_return(result.status, result.code)
    location = f"{get_path_prefix(request)}/v1/tasks/{result.id}/result"
    return build_response(result, 200 if stopped else 202, {"Location": location})
