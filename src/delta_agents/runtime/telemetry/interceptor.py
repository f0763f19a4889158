"""OpenTelemetry spans and metrics, in the GenAI semantic conventions.

A task outlives any process, so none can hold its span open. Instead the span's id is derived from
the task's id: every worker can name it as a parent, and the one that ends the task emits it.
"""

import copy
import logging
import time
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import NonRecordingSpan, SpanContext, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from delta_agents.governance.amount import ZERO, Amount
from delta_agents.models.messages import Usage
from delta_agents.records import Result
from delta_agents.runtime.calls.pipeline import GoalHandler, Handler, Interceptors, Submission
from delta_agents.runtime.journal import entries
from delta_agents.runtime.telemetry.span_attributes import (
    Attributes,
    build_call_attributes,
    build_content_attributes,
    build_goal_attributes,
    build_model_attributes,
    build_task_attributes,
    get_failure,
    get_operation,
    get_token_counts,
)
from delta_agents.runtime.transaction.commands import InvokeAction, RequestModel
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.store.tasks.task import Task
from delta_agents.text import compute_digest, dump_json, load_json, truncate_text

log = logging.getLogger("delta_agents")
_W3C = TraceContextTextMapPropagator()
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]
_CHARGE_KINDS = {
    "model_reply",
    "hook_model_settled",
    "model_error",
    "call_finished",
    "call_lost",
    "cost_corrected",
}
_SPAN_EVENT_KINDS = {
    "approval_requested": ("action",),
    "approval_decided": ("action", "state"),
    "call_refused": ("action", "check"),
    "call_lost": ("action",),
    "recovered": (),
}
"""Entries that get a zero-duration span, with these fields."""


def create_telemetry(content: bool) -> Telemetry | None:
    """None unless the program has set a provider. Until then, the API returns proxies."""
    traced = not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )
    metered = not type(metrics.get_meter_provider()).__module__.startswith(metrics.__name__)
    return Telemetry(content) if traced or metered else None


@dataclass(frozen=True, slots=True)
class _TaskIdGenerator:
    """An id generator for the SDK that gives one task's ids."""

    root_id: str
    task_id: str

    def generate_trace_id(self) -> int:
        return int((compute_digest(self.root_id, 1) + compute_digest(self.root_id, 2))[:32], 16)

    def generate_span_id(self) -> int:
        return int(compute_digest(self.task_id)[:16], 16)

    def is_trace_id_random(self) -> bool:
        return False


class Telemetry:
    def __init__(self, content: bool) -> None:
        self._content = content
        self._tracer: Any = trace.get_tracer("delta_agents")
        self._sets_ids = hasattr(self._tracer, "id_generator") and hasattr(self._tracer, "sampler")
        self._inside = lru_cache(maxsize=4096)(self._build_task_context)
        meter = metrics.get_meter("delta_agents")
        self._token_counters = {
            name: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for name in get_token_counts(Usage(1, 1, 1, 1, reasoning_tokens=1))
        }
        self._token_histograms = {
            name: meter.create_histogram(
                f"gen_ai.client.inference.operation.{name}",
                "{token}",
                explicit_bucket_boundaries_advisory=_TOKENS,
            )
            for name in ("input_tokens", "output_tokens")
        }
        self._inference_duration, self._tool_duration = (
            meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_SECONDS)
            for name in ("gen_ai.client.inference.duration", "gen_ai.execute_tool.duration")
        )
        self._tasks = meter.create_counter("delta_agents.tasks", "{task}", "Tasks that ended")
        self._events = meter.create_counter("delta_agents.events", "{event}", "Gateway events")
        self._money = meter.create_up_down_counter("delta_agents.money", "", "Money charged")

    @property
    def interceptors(self) -> Interceptors[RunnerHandle]:
        return Interceptors(self._intercept_goal, self._intercept_command, self._intercept_command)

    def _intercept_goal(self, proceed: GoalHandler, submission: Submission) -> Awaitable[Result]:
        carrier: dict[str, str] = {}
        _W3C.inject(carrier)
        submission.trace = dump_json(carrier) if carrier else None
        return proceed(submission)

    async def _intercept_command[C: RequestModel | InvokeAction](
        self, proceed: Handler[RunnerHandle, C], runner: RunnerHandle, command: C
    ) -> None:
        with self._trace_command(runner.task, command):
            await proceed(runner, command)

    def record_commit(self, unit_of_work: UnitOfWork) -> None:
        for task, _, entry in unit_of_work.recorded:
            if (
                entry.kind in _CHARGE_KINDS
                or entry.kind in _SPAN_EVENT_KINDS
                or isinstance(entry, entries.EndEntry)
            ):
                with _suppress_telemetry_errors():
                    self._record_entry(task, entry)

    @contextmanager
    def _trace_command(self, task: Task, command: RequestModel | InvokeAction) -> Iterator[None]:
        stack, span, started = ExitStack(), None, time.perf_counter()
        name, kind, labels = get_operation(task, command)
        with _suppress_telemetry_errors():
            span = self._tracer.start_span(
                name, self._get_task_context(task), kind, labels | build_task_attributes(task)
            )
            stack.enter_context(trace.use_span(span, end_on_exit=True))
        try:
            yield
        finally:
            with _suppress_telemetry_errors(), stack:
                self._finish_span(span or trace.INVALID_SPAN, command, labels, started)

    def _finish_span(
        self,
        span: trace.Span,
        command: RequestModel | InvokeAction,
        labels: Attributes,
        started: float,
    ) -> None:
        if failure := get_failure(command):
            labels = labels | {"error.type": failure}
            _mark_failed(span, failure)
        duration = (
            self._inference_duration if isinstance(command, RequestModel) else self._tool_duration
        )
        duration.record(time.perf_counter() - started, labels)
        if isinstance(command, RequestModel) and command.reply and (usage := command.reply.usage):
            self._record_usage(usage, labels)
        if span.is_recording():
            attributes = (
                build_model_attributes(command)
                if isinstance(command, RequestModel)
                else build_call_attributes(command)
            )
            span.set_attributes(attributes)
            if self._content:
                span.set_attributes(build_content_attributes(command))

    def _record_usage(self, usage: Usage, labels: Attributes) -> None:
        for name, count in get_token_counts(usage).items():
            if count > 0:
                self._token_counters[name].add(count, labels | {"gen_ai.token.modality": "unknown"})
            if histogram := self._token_histograms.get(name):
                histogram.record(count, labels)

    def _record_entry(self, task: Task, entry: entries.Entry) -> None:
        agent, kind = {"gen_ai.agent.name": task.agent}, entry.kind
        if kind in _CHARGE_KINDS:
            for currency, value in _get_charged_amount(task, entry).money.items():
                self._money.add(float(value), agent | {"delta_agents.currency": currency})
        if kind in _SPAN_EVENT_KINDS:
            # A refused call's name is arbitrary model output, so it cannot label a metric.
            self._events.add(1, agent | {"delta_agents.event": kind})
            data = entry.to_stored()  # Attribute names are the public keys of the event.
            fields = {
                f"delta_agents.{name}": truncate_text(data[name], 64)
                for name in _SPAN_EVENT_KINDS[kind]
            }
            self._tracer.start_span(
                kind, self._get_task_context(task), attributes=build_task_attributes(task) | fields
            ).end()
        if isinstance(entry, entries.EndEntry):
            self._end_task(task, entry.outcome)

    def _end_task(self, task: Task, outcome: entries.TaskOutcome) -> None:
        labels = {"gen_ai.agent.name": task.agent, "delta_agents.status": task.status.value}
        labels |= {"error.type": task.code} if task.code else {}
        self._tasks.add(1, labels)
        spent = task.ledger.spent
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.provider.name": "delta_agents",
            "delta_agents.budget.tokens": task.ledger.budget.tokens or 0,
            "delta_agents.spent.tokens": spent.tokens,
            "delta_agents.spent.duration_ms": task.duration_ms,
            **{f"delta_agents.spent.{code}": float(value) for code, value in spent.money.items()},
            **labels,
            **build_task_attributes(task),
        }
        if self._content:
            attributes |= build_goal_attributes(task, outcome)
        tracer = self._tracer
        if self._sets_ids:
            tracer = copy.copy(tracer)
            tracer.id_generator = _TaskIdGenerator(task.root_id, task.id)
        parent_context = (
            self._get_task_context(task, task.parent_id)
            if task.parent_id
            else _extract_caller_context(task.trace)
        )
        span = tracer.start_span(
            f"invoke_agent {task.agent}",
            parent_context,
            attributes=attributes,
            start_time=task.created_at * 1_000_000,
        )
        if task.code:
            _mark_failed(span, task.code)
        span.end()

    def _get_task_context(self, task: Task, task_id: str | None = None) -> Context:
        return self._inside(task.trace, task.root_id, task_id or task.id)

    def _build_task_context(self, stored: str | None, root_id: str, task_id: str) -> Context:
        """The context in which a task's span is the current one."""
        caller_context, ids = _extract_caller_context(stored), _TaskIdGenerator(root_id, task_id)
        if not self._sets_ids:
            return caller_context
        caller = trace.get_current_span(caller_context).get_span_context()
        trace_id = caller.trace_id or ids.generate_trace_id()
        # The standard samplers decide by the trace id and the caller, so all workers agree.
        verdict = self._tracer.sampler.should_sample(caller_context, trace_id, "invoke_agent")
        flags = TraceFlags(TraceFlags.SAMPLED if verdict.decision.is_sampled() else 0)
        span_context = SpanContext(
            trace_id, ids.generate_span_id(), False, flags, caller.trace_state
        )
        return trace.set_span_in_context(NonRecordingSpan(span_context), caller_context)


@contextmanager
def _suppress_telemetry_errors() -> Iterator[None]:
    """A broken exporter or processor must not fail a call, or lose its outcome."""
    try:
        yield
    except Exception as error:
        log.warning("OpenTelemetry raised %s", type(error).__name__)


def _get_charged_amount(task: Task, entry: entries.Entry) -> Amount:
    if not isinstance(entry, entries.CostCorrected):
        return getattr(entry, "cost", None) or ZERO
    # A correction is repeated in the journals of the task's ancestors.
    return entry.difference if entry.task_id == task.id else ZERO


def _extract_caller_context(stored: str | None) -> Context:
    return _W3C.extract(load_json(stored) if stored else {}, Context())


def _mark_failed(span: trace.Span, failure: str) -> None:
    span.set_attribute("error.type", failure)
    span.set_status(StatusCode.ERROR, failure)
