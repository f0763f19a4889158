"""Replays and evaluations. They spend outside every account, so they need an unbound admin."""

from typing import Annotated, Any

from fastapi import Response
from pydantic import Field

from delta_agents.engine.replay.options import ReplayOptions
from delta_agents.replay import Recording, ReplayResult, render_pytest
from delta_agents.server.api.schemas import Body, BudgetBody, Name, as_budget, build_response
from delta_agents.server.web.evaluations import run_evaluation
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(tags=["replays"])


class ReplayBody(Body):
    model: Name | None = None
    """Replaces the model of every agent."""
    instructions: str | dict[str, str] | None = None
    """Replaces the instructions of the task's agent, or of each named agent."""
    from_turn: Annotated[int, Field(ge=1, strict=True)] = 1
    """The turns before this one get their recorded replies."""
    stubs: dict[str, Any] | None = None
    """By action, the result of a call that has no recorded one."""
    results: dict[str, Any] | None = None
    """Like `stubs`, but they also replace recorded results."""
    budget: BudgetBody | None = None
    offline: bool = False
    """Every turn gets its recorded reply, so no model is called."""

    def to_options(self) -> ReplayOptions:
        return ReplayOptions(
            model=self.model,
            instructions=self.instructions,
            from_turn=self.from_turn,
            stubs=self.stubs,
            results=self.results,
            budget=as_budget(self.budget),
            offline=self.offline,
        )


class EvaluationBody(ReplayBody):
    task_ids: Annotated[list[Name], Field(min_length=1, max_length=1000)]
    ceiling: BudgetBody | None = None
    """For all replays together. By default, 200,000 tokens."""
    compare: bool = False
    """Also run the tasks without `model` and `instructions`, as the baseline."""


class ExportedTest(Body):
    source: str
    """A pytest module."""


@routes(
    "POST", "/v1/tasks/{task_id}/replay", "manage",
    every_key=True, name="replay_task", response_model=ReplayResult,
)  # fmt: skip
async def replay_task(
    caller: CurrentCaller, task_id: str, body: ReplayBody | None = None
) -> Response:
    """Run an ended task on this server's code, with no action, and report the differences."""
    return build_response(await caller.delta.replay(task_id, **(body or ReplayBody()).to_options()))


@routes(
    "GET", "/v1/tasks/{task_id}/recording", "manage",
    every_key=True, name="get_recording", response_model=Recording,
)  # fmt: skip
async def get_recording(caller: CurrentCaller, task_id: str) -> Response:
    """What another process needs to replay the task, including its deps."""
    return build_response(await caller.delta.get_recording(task_id))


@routes(
    "GET", "/v1/tasks/{task_id}/pytest", "manage",
    every_key=True, name="export_pytest", response_model=ExportedTest,
)  # fmt: skip
async def export_pytest(caller: CurrentCaller, task_id: str, app: str = "app:app") -> Response:
    """A regression test that replays the task offline on the engine `app`."""
    return build_response({"source": render_pytest(await caller.delta.get_recording(task_id), app)})


@routes("POST", "/v1/evaluations", "manage", every_key=True, name="evaluate_tasks")
async def evaluate_tasks(caller: CurrentCaller, body: EvaluationBody) -> Response:
    """Replay tasks under one ceiling, and check their statuses and calls. It needs `evals`."""
    options, ceiling = body.to_options(), as_budget(body.ceiling)
    return build_response(
        await run_evaluation(caller.delta, body.task_ids, options, ceiling, compare=body.compare)
    )
