"""The console's pages for replaying a task, downloading it as a test, and evaluating tasks."""

from typing import Annotated, Any

from fastapi import Form, Request, Response
from pydantic import Field

from delta_agents.engine.replay.options import ReplayOptions
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.cost import Budget
from delta_agents.replay import render_pytest
from delta_agents.server.console.actions import BudgetForm
from delta_agents.server.console.page_queries import ROWS_PER_PAGE, CurrentSearch
from delta_agents.server.console.rendering import render_page, render_template
from delta_agents.server.web.evaluations import run_evaluation
from delta_agents.server.web.routing import CurrentCaller, Routes, parse_json

routes = Routes(include_in_schema=False)


class ReplayForm(BudgetForm):
    model: str = ""
    instructions: str = ""
    from_turn: int = 1
    stubs: str = ""
    results: str = ""
    offline: bool = False

    def to_options(self) -> ReplayOptions:
        return ReplayOptions(
            model=self.model.strip() or None,
            instructions=self.instructions.replace("\r\n", "\n").strip() or None,
            from_turn=self.from_turn,
            stubs=_parse_stubs(self.stubs, "the results for new calls"),
            results=_parse_stubs(self.results, "the replaced results"),
            offline=self.offline,
        )

    def to_optional_budget(self) -> Budget | None:
        return self.to_budget() if self.tokens or self.seconds or self.money else None


class EvaluationForm(ReplayForm):
    """The budget fields are the ceiling."""

    task_ids: list[str] = Field(default_factory=list, max_length=ROWS_PER_PAGE)


@routes("GET", "/tasks/{task_id}/replay", "manage", every_key=True)
async def render_replay_page(request: Request, caller: CurrentCaller, task_id: str) -> Response:
    return await render_page(request, "replay.html", task=await caller.delta.inspect(task_id))


@routes("POST", "/tasks/{task_id}/replay", "manage", every_key=True)
async def replay_task(
    request: Request, caller: CurrentCaller, task_id: str, form: Annotated[ReplayForm, Form()]
) -> Response:
    options = form.to_options()
    options["budget"] = form.to_optional_budget()
    result = await caller.delta.replay(task_id, **options)
    return render_template(request, "replay_result.html", result=result)


@routes("GET", "/tasks/{task_id}/test.py", "manage", every_key=True)
async def download_test(caller: CurrentCaller, task_id: str) -> Response:
    recording = await caller.delta.get_recording(task_id)
    headers = {"Content-Disposition": f'attachment; filename="test_{recording.task_id[:13]}.py"'}
    return Response(render_pytest(recording), headers=headers, media_type="text/plain")


@routes("GET", "/evaluation", "manage", every_key=True)
async def render_evaluation_page(
    request: Request, caller: CurrentCaller, search: CurrentSearch
) -> Response:
    tasks = await search.list_tasks(caller)
    ended_tasks = [task for task in tasks if task.status.ended]
    return await render_page(
        request, "evaluation.html", tasks=ended_tasks, has_more=bool(tasks.next)
    )


@routes("POST", "/evaluation", "manage", every_key=True)
async def evaluate_tasks(
    request: Request, caller: CurrentCaller, form: Annotated[EvaluationForm, Form()]
) -> Response:
    options = form.to_options()
    compare = bool(options["model"] or options["instructions"])
    summary = await run_evaluation(
        caller.delta, form.task_ids, options, form.to_optional_budget(), compare=compare
    )
    return render_template(request, "evaluation_result.html", **summary)


def _parse_stubs(text: str, subject: str) -> dict[str, Any]:
    stubs = parse_json(text.encode(), subject) if text.strip() else {}
    if not isinstance(stubs, dict):
        raise InvalidArgumentError(f'{subject} must be an object, such as {{"refund": "Done."}}')
    return stubs
