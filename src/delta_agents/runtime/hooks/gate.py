"""Defers the planner while callbacks run, and journals their decisions."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from delta_agents.definitions.action import CallTarget
from delta_agents.governance.status import Status
from delta_agents.runtime.hooks import action_calls, tasks
from delta_agents.runtime.hooks.caller import AgentCallbacks, CallbackFailure, Caller
from delta_agents.runtime.hooks.incoming_text import guard_stored_mail
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.result_attachments import store_result_attachments
from delta_agents.runtime.prompts.notice_builder import MESSAGES_PER_TURN
from delta_agents.runtime.transaction.commands import RunCallback
from delta_agents.runtime.transaction.step import StepContext, StepGate, TaskEnded, build_failure
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.store.teams import mail

_MAX_VALIDATION_RETRIES = 3


class HookGate(StepGate):
    def __init__(self, callbacks: AgentCallbacks) -> None:
        self._callbacks = callbacks

    def defer_planning(self, step: StepContext) -> bool:
        return self._defer_for_preparation(step) or self._defer_for_mail(step)

    def _defer_for_preparation(self, step: StepContext) -> bool:
        projection, callbacks = step.projection, self._callbacks
        has_started = (
            projection.calls or projection.workflow_state or hasattr(projection, "request")
        )
        if projection.is_prepared or has_started:
            return False
        must_guard = callbacks.must_guard_goal(projection.task_spec)
        if not (must_guard or callbacks["before_task"]):
            return False
        prepare = partial(tasks.prepare_task, tuple(projection.goal_files))
        if entry := self._get_decision(step, ("prepare task",), prepare):
            step.append_entry(entry)
        return True

    def _defer_for_mail(self, step: StepContext) -> bool:
        """Pass the mail that the next turn may read through `on_goal`, unless its sender did."""
        task, projection, marker = step.task, step.projection, self._callbacks.mail_marker
        if not (task.has_mail and self._callbacks["on_goal"]):
            return False
        is_busy = projection.unfinished or projection.open_subtasks or task.ledger.has_pending_work
        if is_busy or task.slot or projection.workflow_state or "workflow" in projection.task_spec:
            return False  # No turn is next.
        tx = step.unit_of_work.tx
        for message in mail.list_unread(tx, task.key, task.agent, mail.MAIL, MESSAGES_PER_TURN):
            if message.task_spec != marker:
                guard = partial(guard_stored_mail, message.payload)
                if (payload := self._get_decision(step, ("guard mail", message.id), guard)) is None:
                    return True
                mail.replace_payload(tx, message, payload, marker)
        return False

    def must_prepare_call(self, call: Call, target: CallTarget) -> bool:
        if call.is_prepared or call.admitted or call.name == "final_answer":
            return False
        return bool(target.approval_callback or self._callbacks["before_call"])

    def prepare_call(self, step: StepContext, call: Call, target: CallTarget) -> None:
        pending = action_calls.PendingCall(call.n, target, call.arguments, step.tools)
        key = ("prepare call", call.n, call.arguments)
        if entry := self._get_decision(step, key, partial(action_calls.prepare_call, pending)):
            if isinstance(entry, entries.CallFinished):
                store_result_attachments(step.unit_of_work.tx, step.task, entry.result)
            step.append_entry(entry)

    def review_completion(self, step: StepContext, completion: TaskEnded) -> TaskEnded | None:
        projection, callbacks, outcome = step.projection, self._callbacks, completion.outcome
        must_guard = outcome.workflow and callbacks["on_output"]
        if not (must_guard or callbacks["after_task"] or step.agent.agent.output_validators):
            return completion
        key = ("review output", projection.steps, projection.validation_failures)
        decision = self._get_decision(step, key, partial(tasks.review_output, outcome))
        if isinstance(decision, entries.TaskOutcome):
            return TaskEnded(Status.COMPLETED, decision)
        if decision:
            step.append_entry(decision)
            if projection.validation_failures > _MAX_VALIDATION_RETRIES:
                count, last = projection.validation_failures, decision.text.rpartition("\n")[0]
                return build_failure(
                    "output_invalid", f"The output validators rejected {count} answers. {last}"
                )
        return None

    def _get_decision[T](
        self, step: StepContext, key: tuple[Any, ...], decide: Callable[[Caller], Awaitable[T]]
    ) -> T | None:
        """Return the value of `decide`, or None after scheduling it."""

        async def run_decision(runner: RunnerHandle, command: RunCallback) -> T | None:
            caller = self._callbacks.create_caller(runner)
            try:
                return await decide(caller)
            except CallbackFailure as failure:
                command.failure = failure.failure
            except Exception as error:  # A validator of the output or argument type can raise.
                command.failure = caller.describe_exception("a callback's value", error).failure
            return None

        finished = step.get_callback(key, run_decision)
        if finished and finished.failure:
            raise build_failure(*finished.failure)
        return finished.value if finished else None
