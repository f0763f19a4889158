"""The `Context` that a running action gets."""

import asyncio
import concurrent.futures
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from delta_agents import errors
from delta_agents.definitions.agent import get_agent_name
from delta_agents.definitions.context import Context, NamedAgent
from delta_agents.errors import (
    BudgetError,
    ConfigurationError,
    ConflictError,
    InvalidArgumentError,
    NotFoundError,
)
from delta_agents.governance.amount import ZERO, Amount
from delta_agents.governance.cost import Budget, Cost
from delta_agents.governance.ledger import Shortfall
from delta_agents.governance.status import Status
from delta_agents.records import Memory, Message, Result
from delta_agents.runtime.billing.funds import resize_hold, retry_while_held
from delta_agents.runtime.calls.check_context import build_tool_ledger
from delta_agents.runtime.calls.delegation import DelegationRequest
from delta_agents.runtime.calls.pipeline import TextRefusedError
from delta_agents.runtime.journal import deps, entries
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.lifecycle import memory
from delta_agents.runtime.lifecycle.settlement import format_call_hold
from delta_agents.runtime.operations import messaging
from delta_agents.runtime.queries import paging, views
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.runtime.transaction.state_copy import StateCopy
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import encode_payload
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail, memories
from delta_agents.text import compute_digest, dump_json

T = TypeVar("T")


class ActionContext(Context[Any]):
    def __init__(self, run: RunnerHandle, command: InvokeAction) -> None:
        self.task_id, self.agent, self.key = run.task.id, run.task.agent, run.task.key or None
        self.resources = run.worker.get_resources(run.task.id)
        self.idempotency_key = command.idempotency_key
        self._runner, self._command = run, command
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._uses: Counter[str] = Counter()
        self._delegated: set[str] = set()

    @cached_property
    def deps(self) -> Any:
        task_spec = self._runner.task_spec
        if "deps" not in task_spec:
            return None
        annotated = getattr(self._command.action.signature, "deps_type", None)
        return deps.decode_deps(task_spec["deps"], task_spec["deps_type"], annotated)

    @property
    def state(self) -> Any:
        return self._load_state().value

    @state.setter
    def state(self, value: Any) -> None:
        self._load_state().value = value

    def _load_state(self) -> StateCopy:
        if (copy := self._command.state) is None:
            raise ConfigurationError(f"ctx.state needs Agent({self.agent!r}, state_type=...)")
        if copy.initial is None:
            copy.load_value()
            self._command.relayed_texts.append(dump_json(copy.stored))
        return copy

    def report(self, cost: Cost) -> None:
        self._command.reported = (self._command.reported or ZERO).plus(_to_amount(cost))

    def reserve(self, cost: Cost) -> Any:
        more, name = _to_amount(cost), format_call_hold(self._command.call)

        def hold_more(unit_of_work: UnitOfWork, task: Task) -> None:
            self._command.unaffordable = True
            _raise_on_shortfall(task.ledger.find_shortfall(more), "the reservation")
            if (tool := self._command.action).budget:
                own = build_tool_ledger(
                    task, load_projection(unit_of_work, task), tool.name, tool.budget
                )
                _raise_on_shortfall(own.find_shortfall(more), f"tool {tool.name}")
            resize_hold(unit_of_work, task, name, more)
            self._command.unaffordable = False
            hold = task.ledger.holds.pop(name)
            task.ledger.add_hold(name, replace(hold, amount=hold.amount.plus(more)))
            unit_of_work.append_entry(
                task, entries.BudgetReserved(call_index=self._command.call, hold=more)
            )

        def note_it() -> None:
            self._command.held = self._command.held.plus(more)
            self._command.reserved = self._command.reserved.plus(more)

        return self._write_for_call(hold_more, note_it)

    def delegate(
        self,
        goal: str,
        *,
        agent: NamedAgent | str,
        budget: Budget | None = None,
        allow: Sequence[str] | None = None,
        attachments: Sequence[str] = (),
    ) -> Any:
        self._require_writable("delegate")
        agent = cast(str, get_agent_name(agent))
        if not self._command.action.idempotent:
            raise ConfigurationError(
                f"only an idempotent action may delegate, since it runs again after a restart; "
                f"declare {self._command.action.name!r} with @action(idempotent=True)"
            )
        if not isinstance(goal, str) or not isinstance(budget, Budget | None):
            raise InvalidArgumentError("delegate takes the goal as text, and budget=Budget(...)")
        ref = f"ctx_{self._derive_stable_id(agent, goal)}"
        self._delegated.add(ref)
        request = DelegationRequest(
            self._command.call, agent, goal, budget or Budget(), allow, attachments, self._delegated
        )
        return self._run_on_loop(self._guard_and_run_subtask(ref, request))

    def send_message(self, payload: Any, *, to: NamedAgent | str) -> Any:
        to = cast(str, get_agent_name(to))
        self._require_writable("send mail")
        limit = self._runner.worker.services.settings.max_payload_bytes
        text = encode_payload(payload, "the payload", limit)
        message_id = f"msg_{self._derive_stable_id(to, text)}"

        return self._run_on_loop(self._guard_and_send_mail(message_id, text, to))

    def unsend_message(self, message_id: str) -> Any:
        self._require_writable("unsend mail")
        return self._write_for_call(
            lambda unit_of_work, task: messaging.unsend_message(
                unit_of_work, message_id, task.agent
            )
        )

    def remember(self, text: str) -> Any:
        self._require_writable("remember")
        memory_id = f"memory_{self._derive_stable_id(str(text))}"

        def store_memory(unit_of_work: UnitOfWork, task: Task) -> Memory:
            earlier = memories.find_memory(unit_of_work.tx, task.key, task.agent, memory_id)
            return earlier or _raise_on_shortfall(
                memory.store_memory(unit_of_work, task, memory_id, text), "it"
            )

        return self._use_memory(store_memory)

    def recall(self, query: str, *, limit: int = 5) -> Any:
        paging.check_limit(limit)
        return self._use_memory(
            lambda unit_of_work, task: self._relay_memories(
                memory.recall_memories(unit_of_work, task, query, limit), "recall"
            )
        )

    def memories(self, *, limit: int = 100) -> Any:
        paging.check_limit(limit)
        return self._use_memory(
            lambda unit_of_work, task: self._relay_memories(
                memory.list_newest_memories(unit_of_work, task, limit), "the list"
            )
        )

    def forget(self, memory_id: str) -> Any:
        self._require_writable("forget")

        def delete_memory(unit_of_work: UnitOfWork, task: Task) -> None:
            if not memory_id.isprintable() or not memories.find_memory(
                unit_of_work.tx, task.key, task.agent, memory_id
            ):
                raise NotFoundError(f"no memory of {task.agent!r} has the id {memory_id!r}")
            memories.remove_memory(unit_of_work.tx, memory_id)

        return self._write_for_call(delete_memory)

    async def _guard_and_send_mail(self, message_id: str, payload: str, to: str) -> Message:
        def send_in_transaction(unit_of_work: UnitOfWork, task: Task) -> Message:
            if earlier := mail.find_message(unit_of_work.tx, message_id):
                return earlier.to_message()
            marker = guard.mail_marker if guard else None
            return messaging.send_mail(
                unit_of_work, message_id, payload, task.agent, to, task.id, marker
            )

        if guard := self._runner.worker.find_goal_guard(to):
            try:
                text = await guard.guard_from_task(
                    self._runner, messaging.decode_mail_text(payload)
                )
            except TextRefusedError as error:
                raise InvalidArgumentError(f"the message was not sent. {error.reason}") from None
            payload = messaging.encode_mail_text(payload, text)
        message: Message = await self._write_for_call(send_in_transaction)
        return message

    async def _guard_and_run_subtask(self, ref: str, request: DelegationRequest) -> Result:
        if guard := self._runner.worker.find_goal_guard(request.agent):
            try:
                goal = await guard.guard_from_task(self._runner, request.goal)
                request = replace(request, goal=goal, is_guarded=True)
            except TextRefusedError as error:
                refusal = entries.TaskOutcome(code=error.code, reason=error.reason)
                request = replace(request, refusal=refusal)
        return await self._run_subtask(ref, request)

    async def _run_subtask(self, ref: str, request: DelegationRequest) -> Result:
        if self._command.abandoned or self._command.outcome is not None:
            raise asyncio.CancelledError
        subtask = await self._runner.run_subtask(ref, request)
        entry = cast(entries.SubtaskFinished, subtask.end_entry)
        if entry.status != "completed" and subtask.call_index != request.call:
            # A different call starts a new subtask. Repeat guards cover the failed one's actions.
            self._delegated.add(again := f"ctx_{compute_digest(ref)}")
            return await self._run_subtask(again, request)
        if entry.error_class:
            raise getattr(errors, entry.error_class)(entry.outcome.reason)
        texts = (entry.outcome.output, entry.outcome.partial_output, entry.outcome.reason)
        self._command.relayed_texts += [
            *filter(None, texts),
            *(e[1] for e in entry.outcome.effects),
        ]
        spent = entry.cost.as_cost(entry.duration_ms or 0)
        member = self._runner.worker.services.agents.get(request.agent)
        return views.read_ended_result(
            subtask.task_id or self.task_id, Status(entry.status), entry.outcome, spent, member
        )

    def _relay_memories(self, found: list[Memory] | Shortfall, subject: str) -> list[Memory]:
        notes = _raise_on_shortfall(found, subject)
        self._command.relayed_texts += [memory.text for memory in notes]
        return notes

    def _derive_stable_id(self, *subject: str) -> str:
        """Stable across reruns of the call, so that the first run's effects are not repeated."""
        name = compute_digest(subject)
        self._uses[name] += 1
        return compute_digest(self.idempotency_key, name, self._uses[name])

    def _use_memory(self, work: Callable[[UnitOfWork, Task], T]) -> Any:
        """Memory is charged on use, so the memory part of the call's hold is released first."""
        command, name = self._command, format_call_hold(self._command.call)

        def run_memory_operation(unit_of_work: UnitOfWork, task: Task) -> T:
            hold = task.ledger.holds[name]
            if hold.amount.memory:
                task.ledger.holds[name] = replace(hold, amount=replace(hold.amount, memory=0))
                unit_of_work.append_entry(
                    task, entries.MemoryReleased(call_index=command.call, memory=hold.amount.memory)
                )
            return work(unit_of_work, task)

        def note_it() -> None:
            command.held = replace(command.held, memory=0)

        return self._write_for_call(run_memory_operation, note_it)

    def _require_writable(self, verb: str) -> None:
        if self._command.action.read_only:
            raise ConfigurationError(f"a tool only reads, so it cannot {verb}; make it an @action")

    def _write_for_call(
        self, work: Callable[[UnitOfWork, Task], T], then: Callable[[], None] | None = None
    ) -> Any:
        run, command = self._runner, self._command

        def while_running(unit_of_work: UnitOfWork) -> T:
            task = unit_of_work.get_task(self.task_id)
            if (
                command.abandoned
                or not run.owns_task(task)
                or format_call_hold(command.call) not in task.ledger.holds
            ):
                raise ConflictError("this call is over, so its context can no longer be used")
            if then:
                unit_of_work.after_commit(then)
            return work(unit_of_work, task)

        write = partial(run.worker.transactions.run_transaction, run.task.key, while_running)
        return self._run_on_loop(retry_while_held(write))

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> Any:
        if threading.get_ident() == self._loop_thread:
            return coroutine
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None


def _to_amount(cost: Cost) -> Amount:
    if not isinstance(cost, Cost):
        raise InvalidArgumentError(f"expected a Cost(...), not {type(cost).__name__}")
    return Amount.from_cost(cost)


def _raise_on_shortfall[T](outcome: T | Shortfall, subject: str) -> T:
    if isinstance(outcome, Shortfall):
        raise BudgetError(outcome.format_refusal(subject))
    return outcome
