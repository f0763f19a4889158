"""Hooks and a guardrail that send model requests of their own, and the checks of their holds."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from delta_agents import BudgetError, DeltaError, Guardrail, HookContext, Hooks, Refusal
from delta_agents.models.base import ModelError
from delta_agents.models.messages import Reply, Request, Usage
from delta_agents.store.driver import Tx
from proving.environment import Environment
from proving.provider import RandomModel
from proving.users import Goal

_ENDED = ("completed", "failed", "aborted")
_GUARDRAIL_TIMEOUT_SECONDS = 5
_MAX_OUTPUT_TOKENS = 20


class ClassifierModel(RandomModel):
    """Its prompt is the id of the task to bill, or empty for a goal that has no task yet."""

    def _choose_reply(self, request: Request) -> Reply:
        return Reply("ok")

    def _get_task_id(self, request: Request) -> str:
        return request.messages[0].text

    def _record_bill(self, request: Request, usage: Usage, overran: bool) -> None:
        if self._get_task_id(request):
            super()._record_bill(request, usage, overran)


class RandomCallbacks:
    """`goals` has the run's goals by tag."""

    def __init__(self, environment: Environment, goals: dict[str, Goal]) -> None:
        self._environment, self._goals = environment, goals
        self._model = ClassifierModel(environment, [], name="classifier")
        self.guardrail = Guardrail(on_goal=self._guard_goal)
        self.hooks = Hooks(
            before_task=self._run_hook,
            after_task=self._run_hook,
            before_model=self._change_request,
            after_model=self._run_hook,
            before_call=self._run_hook,
            after_call=self._run_hook,
        )

    async def _run_hook(self, ctx: HookContext, *_: object) -> None:
        if self._environment.roll_chance(0.2):
            try:
                await self._ask_model(ctx)
            except BudgetError:
                raise
            except DeltaError, ModelError:
                pass  # Such as a provider fault, a failed write, or a task that has ended.

    async def _change_request(self, ctx: HookContext, request):
        await self._run_hook(ctx)
        if self._environment.roll_chance(0.02):
            raise Refusal("planned")
        if self._environment.roll_chance(0.1):
            return request.replace(instructions=f"{request.instructions} Be brief.")
        return None

    async def _guard_goal(self, ctx: HookContext, text: str) -> str:
        """Never fails or times out, since the checker finds a task's goal by its text."""
        goal = self._goals.get(text.split()[0])
        if goal and goal.options["budget"].duration_ms > 2000 * _GUARDRAIL_TIMEOUT_SECONDS:
            with suppress(DeltaError, ModelError, TimeoutError):
                async with asyncio.timeout(_GUARDRAIL_TIMEOUT_SECONDS):
                    await self._ask_model(ctx)
        return text

    async def _ask_model(self, ctx: HookContext) -> None:
        prompt = ctx.task_id or ""
        await ctx.ask_model(prompt, model=self._model, max_output_tokens=_MAX_OUTPUT_TOKENS)


def check_hook_holds(tx: Tx) -> Iterator[str]:
    """Each hold is settled once, before its task ends. That of a submission, once it expires."""
    open_holds = Counter[tuple[str, str]]()
    for task_id, kind, text in tx.fetch_all(
        "SELECT t.id, j.kind, j.data FROM journal j JOIN tasks t ON t.n = j.task WHERE j.kind IN"
        " ('hook_model_call', 'hook_model_settled', 'completed', 'failed', 'aborted') ORDER BY j.id"
    ):
        if kind in _ENDED:
            for owner_id, hold_name in +open_holds:
                if owner_id == task_id:
                    yield f"hook: {task_id} ended before its hold {hold_name} was settled"
        elif hold_name := json.loads(text).get("ref"):
            open_holds[task_id, hold_name] += 1 if kind == "hook_model_call" else -1
            if open_holds[task_id, hold_name] < 0:
                yield f"hook: {task_id} settled {hold_name}, which was not held"
    for (hold_id,) in tx.fetch_all("SELECT id FROM submission_holds WHERE is_charged = 0"):
        yield f"hook: the hold {hold_id} of a submission was never settled"
