"""The guardrails on mail, on goals that actions delegate, and on imported history."""

import asyncio
from collections.abc import Sequence

from delta_agents.governance.ledger import decode_budget
from delta_agents.runtime.calls.pipeline import TextRefusedError
from delta_agents.runtime.hooks.caller import AgentCallbacks, CallbackFailure, Caller
from delta_agents.runtime.hooks.funding import SubmissionFunds, TaskFunds
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.operations.messaging import decode_mail_text, encode_mail_text
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import dump_json

WITHHELD_MAIL = "[A guardrail withheld this message.]"


class IncomingTextGuard:
    """Implements `TextGuard`."""

    def __init__(self, callbacks: AgentCallbacks) -> None:
        self._callbacks, self.mail_marker = callbacks, callbacks.mail_marker

    async def guard_from_task(self, runner: RunnerHandle, text: str) -> str:
        task, spec = runner.task, runner.task_spec.copy()
        spec["agent"] = self._callbacks.agent.agent.name
        caller = Caller(self._callbacks, task.id, task.key, spec, TaskFunds(runner))
        try:
            return await caller.guard_text("on_goal", text)
        except CallbackFailure as failure:
            raise TextRefusedError(*failure.failure) from None

    async def guard_from_caller(
        self, key: str, spec: TaskSpec, texts: Sequence[tuple[str, str]]
    ) -> list[str]:
        funds = SubmissionFunds(self._callbacks.worker, key, spec)
        caller = Caller(self._callbacks, None, key, spec, funds)
        duration_ms = decode_budget(spec["budget"]).duration_ms
        try:
            async with asyncio.timeout(duration_ms and duration_ms / 1000):
                return [await caller.guard_text(point, text) for point, text in texts]
        except CallbackFailure as failure:
            raise TextRefusedError(*failure.failure) from None
        except TimeoutError:
            reason = f"The guardrails did not finish in the duration_ms of {duration_ms:,}."
            raise TextRefusedError("guardrail_tripped", reason) from None


async def guard_stored_mail(payload: str, caller: Caller) -> str:
    """Return the payload that the recipient's model may read.

    A refusal does not fail the recipient's task, since the text is a teammate's.
    """
    try:
        text = await caller.guard_text("on_goal", decode_mail_text(payload))
    except CallbackFailure as failure:
        if failure.code == "budget_exhausted":
            raise
        return dump_json(f"{WITHHELD_MAIL} {failure.reason}")
    return encode_mail_text(payload, text)
