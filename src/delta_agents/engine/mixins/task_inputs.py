"""Input for tasks that wait: signals, and answers to a model's questions."""

from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from typing import Any

from delta_agents.engine.addressing import get_goal_pipeline
from delta_agents.engine.base import EngineBase
from delta_agents.engine.ids import accept_short_id, get_id_kind, get_target_id
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import ConflictError, InvalidArgumentError
from delta_agents.governance.ledger import encode_budget
from delta_agents.records import Question, Result
from delta_agents.runtime.billing.hook_costs import charge_submission_requests
from delta_agents.runtime.calls.pipeline import GoalHandler, Submission
from delta_agents.runtime.journal import reader
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.terminate import fail_task
from delta_agents.runtime.queries import views
from delta_agents.runtime.registry.directory import Directory, Profile
from delta_agents.runtime.registry.signal_types import validate_signal
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import check_size, encode_payload, validate_name
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import registry
from delta_agents.text import replace_surrogates
lazy from delta_agents.runtime.lifecycle import questions, signals


class TaskInputsMixin(EngineBase):
    @accept_short_id("task_id", "goal")
    async def send_signal(
        self,
        task_id: Result | str,
        name: str,
        payload: Any = None,
        *,
        idempotency_key: str | None = None,
    ) -> Result:
        """Store a signal for a `WaitForSignal` step. The engine needs no agents for this.

        A signal is kept until one step consumes it, in the task, a descendant or a retry.

        Args:
            task_id: A `Result`, a task id or a goal id.
            name: The signal's name.
            payload: JSON data or a pydantic model, of the step's `type`.
            idempotency_key: Sending it again with the same task and `name` has no effect.

        Returns:
            The goal's state once the signal is stored. Pass it to `wait`.

        Raises:
            NotFoundError: The task does not exist, or none of its workflows waits for `name`.
            InvalidArgumentError: `payload` is not of the step's type.
            ConflictError: The task has ended, or `idempotency_key` was used with another payload.
            LimitError: `payload` is too large, or too many signals are unconsumed.
        """
        runtime, target_id = self._runtime, get_target_id(task_id)
        name, key = validate_name(name, "name"), validate_name(idempotency_key, "idempotency_key")
        text = encode_payload(payload, "the payload", runtime.settings.max_payload_bytes)

        def read_recipient(session: TaskSession) -> tuple[signals.Recipient, list[Profile]]:
            recorded = map(Profile.from_stored, registry.read_profiles(session.tx))
            directory = Directory([*recorded, *runtime.profiles])
            recipient = signals.find_recipient(session, target_id)
            return recipient, directory.find_reachable(recipient.agent)

        def store_signal(unit_of_work: UnitOfWork) -> Result:
            recipient = signals.find_recipient(unit_of_work, target_id)
            signals.store_signal(unit_of_work, recipient, name, text, key)
            unit_of_work.prepare_commit()
            return views.read_result(unit_of_work, recipient.id, runtime.output_agents)

        recipient, profiles = await runtime.run_query(read_recipient)
        validate_signal(profiles, runtime.agents, recipient.workflow, name, text)
        return await self._write_by_id(get_id_kind(target_id), target_id, store_signal)

    @accept_short_id("target", "goal")
    async def answer(
        self, target: Result | Question | str, text: str, *, question_id: str | None = None
    ) -> Result:
        """Answer a question that a model asked with `ask_user`, which continues its task.

        Args:
            target: A `Question`, or the `Result` or id of the task that asked or of an ancestor.
            text: The answer. It passes the `on_goal` guardrails of the agent that asked.
            question_id: Answer only this question. By default, that of a `Question` or `Result`,
                so that an answer that is sent twice cannot reach a later question.

        Returns:
            The state of `target`'s task once the answer is stored. Pass it to `wait`.

        Raises:
            NotFoundError: The task does not exist.
            InvalidArgumentError: `text` is empty or not a string.
            ConflictError: The question is not open, or several are and none was selected.
            LimitError: `text` exceeds `max_payload_bytes`.
        """
        if not isinstance(text, str) or not text.strip():
            raise InvalidArgumentError("the answer must be text that is not empty")
        runtime = self._runtime
        check_size(text, "the answer", runtime.settings.max_payload_bytes)
        if isinstance(target, Question):
            question_id = question_id or target.id
            target = target.task_id
        elif isinstance(target, Result) and len(target.questions) == 1:
            question_id = question_id or target.questions[0].id
        target_id = get_target_id(target)

        def find_question(session: TaskSession, selected_id: str | None) -> tuple[Question, Task]:
            # A queued goal reports the questions of the task ahead of it.
            task_id = views.read_result(session, target_id, runtime.output_agents).task_id
            if (task := session.find_task(task_id)) is None:
                raise ConflictError(f"goal {target_id} has not started, so it has no question")
            found = questions.find_question(session, task, selected_id)
            return found, session.get_task(found.task_id)

        def store_answer(spec: TaskSpec, unit_of_work: UnitOfWork) -> Result:
            _, task = find_question(unit_of_work, question.id)
            charge_submission_requests(unit_of_work, task, spec.get("guardrail_requests", ()))
            if "refusal" in spec:
                fail_task(unit_of_work, task, *spec["refusal"])
            else:
                questions.answer_question(unit_of_work, question, spec["goal"])
            unit_of_work.prepare_commit()
            return views.read_result(unit_of_work, target_id, runtime.output_agents)

        def store_submission(submission: Submission) -> Awaitable[Result]:
            assert submission.task_spec
            return runtime.run_transaction(key, partial(store_answer, submission.task_spec))

        key = await self._find_key(get_id_kind(target_id), target_id)
        question, asker = await runtime.run_query(
            lambda session: find_question(session, question_id)
        )
        return await _submit_task_input(runtime, asker, replace_surrogates(text), store_submission)


async def _submit_task_input(runtime: Runtime, task: Task, text: str, store: GoalHandler) -> Result:
    """Run the goal chain of `task` on `text`, with the budget that the task has left.

    `store` gets the guarded text as the `goal` of its submission.
    """
    if not {task.agent, task.conversation_agent} <= runtime.directory.profiles.keys():
        await runtime.sweeper.refresh_directory()
    pipeline = get_goal_pipeline(runtime, task.agent, task.conversation_agent)
    stored = await runtime.run_query(lambda session: reader.read_task_spec(session.tx, task))
    budget = replace(task.ledger.get_available(), duration_ms=task.ledger.budget.duration_ms)
    spec = TaskSpec(agent=task.agent, goal=text, budget=encode_budget(budget), scope={})
    if "deps" in stored:
        spec["deps"], spec["deps_type"] = stored["deps"], stored["deps_type"]
    if task.account:
        spec["account"] = task.account
    return await pipeline.submit_goal(Submission(task.key, spec, store))
