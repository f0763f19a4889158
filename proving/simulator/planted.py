"""Real bugs to plant in the engine, one at a time, to show that the checks can fail."""

import inspect
import pkgutil
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from proving.simulator.run import simulate_seed


class StaleBugError(Exception):
    """The engine's source has changed where a bug was to be planted."""


class Edit(NamedTuple):
    function: str
    """Its dotted name within the package."""
    old: str
    new: str

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the function's code, so that every module that imported it is affected."""
        remedy = "update the bug in proving/simulator/planted.py"
        try:
            function = pkgutil.resolve_name(f"delta_agents.{self.function}")
        except AttributeError:
            raise StaleBugError(f"{self.function} is gone; {remedy}") from None
        sound, source = function.__code__, textwrap.dedent(inspect.getsource(function))
        if (times := source.count(self.old)) != 1:
            raise StaleBugError(f"{self.function} has {self.old!r} {times} times; {remedy}")
        made: dict[str, Callable[..., object]] = {}
        exec(source.replace(self.old, self.new), function.__globals__, made)  # noqa: S102
        function.__code__ = made[function.__name__].__code__
        try:
            yield
        finally:
            function.__code__ = sound


class Bug:
    def __init__(self, breaks: str, *edits: Edit) -> None:
        """`breaks` is how the violation that it causes starts."""
        self.breaks = breaks
        self._edits = edits

    @contextmanager
    def planted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for edit in self._edits:
                stack.enter_context(edit.applied())
            yield

    def find_violation(self, seeds: Iterable[int]) -> tuple[int, str] | None:
        """The first seed that shows it, and the violation."""
        with self.planted():
            for seed in seeds:
                for violation in simulate_seed(seed).violations:
                    if violation.startswith(self.breaks):
                        return seed, violation
        return None


BUGS = {
    "echoed-argument-is-trusted": Bug(
        "provenance",
        Edit("governance.provenance.SourceIndex.is_trusted", "source.inputs and", "False and"),
    ),
    "history-omits-failed-turns": Bug(
        "history",
        Edit(
            "store.history.conversations.list_ordinals", "ended_at + 0 >= 0", "status = 'completed'"
        ),
    ),
    "ended-turn-leaves-calls-unanswered": Bug(
        "engine",
        Edit("runtime.history.turn_closing.close_turn", "map(_log_result, projection.turn)", "[]"),
    ),
    "missing-ownership-check": Bug(
        "engine",
        Edit(
            "runtime.worker.runner.TaskRunner.owns_task",
            "return ",
            "return task.owner is not None or ",
        ),
    ),
    "double-refund": Bug(
        "audit account",
        Edit(
            "runtime.transaction.account_session.AccountSession._post_spend",
            "ZERO.minus(held)",
            "ZERO.minus(held).minus(held)",
        ),
    ),
    "parent-account-is-not-charged": Bug(
        "account",
        Edit(
            "runtime.transaction.account_session.AccountSession.post_chain_hold",
            "map(self.get_period, chain)",
            "map(self.get_period, chain[:1])",
        ),
    ),
    "account-ceiling-is-ignored": Bug(
        "account",
        Edit(
            "runtime.billing.funds._request_funds",
            "decide_request(ledger, requests[-1], queue)",
            "Verdict.GRANT",
        ),
    ),
    "threshold-fires-repeatedly": Bug(
        "threshold",
        Edit(
            "runtime.transaction.account_session.AccountSession._record_thresholds",
            "notified_percent=increase",
            "",
        ),
    ),
    "fund-request-outlives-its-task": Bug(
        "audit account",
        Edit(
            "runtime.transaction.account_session.AccountSession.release_unused_funds",
            "self.dequeue_task(task)",
            "pass",
        ),
    ),
    "lost-request-is-free": Bug(
        "bill",
        Edit(
            "runtime.lifecycle.settlement.record_lost_model_call",
            "cost = (held if billed else ZERO)",
            "cost = (ZERO)",
        ),
    ),
    "steps-are-not-undone": Bug(
        "audit compensation",
        Edit(
            "runtime.lifecycle.compensation.has_steps_to_undo",
            "if workflow_state is None:",
            "if True:",
        ),
    ),
    "steps-are-undone-oldest-first": Bug(
        "audit compensation",
        Edit(
            "runtime.journal.call_state.WorkflowState.find_call_to_undo",
            "reversed(self.history)",
            "self.history",
        ),
    ),
    "unknown-step-does-not-block-compensation": Bug(
        "audit compensation",
        Edit(
            "runtime.planner.compensation.advance_compensation",
            "workflow_state.call.may_have_happened",
            "False",
        ),
    ),
    "retry-skips-undone-step": Bug(
        "audit compensation",
        Edit(
            "runtime.journal.call_state.WorkflowState.find_undone_index",
            "if not self.has_undone_steps:",
            "if True:",
        ),
    ),
    "subtask-is-free": Bug(
        "bill",
        Edit(
            "runtime.lifecycle.finalize.finish_subtask",
            "format_subtask_hold(ref), spent)",
            "format_subtask_hold(ref), ZERO)",
        ),
    ),
    "spend-is-forgotten": Bug(
        "budget",
        Edit(
            "governance.ledger.Ledger.get_committed",
            "return ",
            "return self.get_held() if True else ",
        ),
    ),
    "lost-call-runs-again": Bug(
        "once",
        Edit(
            "runtime.journal.handlers.calls.apply_call_lost",
            "CallStatus.UNKNOWN",
            "CallStatus.NEW",
        ),
    ),
    "exception-means-no-effect": Bug(
        "once",
        Edit("runtime.calls.admission.settle_call", "if command.is_uncertain:", "if False:"),
    ),
    "wrapped-timeout-is-plain": Bug(
        "once",
        Edit("runtime.worker.uncertainty.is_outcome_uncertain", " or any(", " or False and any("),
    ),
    "unresolved-call-may-repeat": Bug(
        "audit repeat",
        Edit(
            "runtime.lifecycle.repeat_guards.check_unresolved",
            "if unknown_id := ",
            "if unknown_id := False and ",
        ),
    ),
    "resolution-is-not-sent": Bug(
        "once",
        Edit(
            "runtime.lifecycle.resolution_notices.select_notices",
            "if _is_unseen(selected_notice, task)",
            "if False",
        ),
    ),
    "identical-calls-all-run": Bug(
        "audit repeat",
        Edit("runtime.lifecycle.repeat_guards.check_duplicate", "and not was_refused", "and False"),
    ),
    "running-call-may-be-denied": Bug(
        "once",
        Edit("runtime.operations.operator_actions.resolve_call", "not happened\n", "False\n"),
    ),
    "rolled-back-state-is-kept": Bug(
        "engine",
        Edit(
            "runtime.worker.runner.TaskRunner._step_in_transaction",
            "if self._needs_reload:",
            "if False:",
        ),
    ),
    "subtask-gains-scope": Bug(
        "scope",
        Edit(
            "runtime.calls.delegation._build_task_spec",
            "scope=(",
            "scope=unit_of_work.directory.get_full_scope() or (",
        ),
    ),
    "toolset-filter-is-ignored": Bug(
        "audit scope",
        Edit(
            "runtime.registry.agents.ResolvedAgent.resolve_task_tools",
            " if name not in removed",
            "",
        ),
    ),
    "default-scope-crosses-teams": Bug(
        "scope",
        Edit(
            "runtime.registry.directory.Directory._get_team_scope",
            "profile.team == root.team",
            "True",
        ),
    ),
    "approval-is-skipped": Bug(
        "approval",
        Edit("runtime.calls.admission._admit_call", "approved = call.admitted", "approved = True"),
    ),
    "any-prerequisite-will-do": Bug(
        "prerequisite",
        Edit(
            "runtime.calls.check_context.StepCheckContext.iter_successful_calls",
            "action = self.step",
            "yield {}; action = self.step",
        ),
    ),
    "pause-is-ignored": Bug(
        "audit status",
        Edit("runtime.planner.advance.advance_task", "task.status is not Status.PAUSED", "True"),
    ),
    "roster-crosses-keys": Bug(
        "key",
        Edit(
            "store.teams.roster.read_loads_by_agent",
            "{ACTIVE_IN_KEY}",
            "(key = ? OR 1) AND ended_at IS NULL",
        ),
    ),
    "queued-goal-is-left": Bug(
        "goal",
        Edit(
            "runtime.lifecycle.terminate.end_task", "start_next_goal(unit_of_work, agent)", "pass"
        ),
    ),
    "idempotency-key-is-forgotten": Bug(
        "goal",
        Edit("store.tasks.lookup.record_request", "tx.execute(", "("),
    ),
    "refused-mail-stays-read": Bug(
        "mail",
        Edit(
            "runtime.lifecycle.settlement.record_lost_model_call",
            "() if billed else",
            "() if True else",
        ),
    ),
    "mail-is-not-stamped": Bug(
        "mail",
        Edit(
            "runtime.planner.turns._request_model",
            "notice_builder.mark_messages_read(step, notice)",
            "pass",
        ),
    ),
    "signal-is-consumed-again": Bug(
        "signal",
        Edit("runtime.planner.wait_steps._consume_signal", "signal_rows.mark_consumed", ""),
    ),
    "repeated-signal-is-stored": Bug(
        "signal",
        Edit("runtime.lifecycle.signals.store_signal", "idempotency_key or None", "None"),
    ),
    "signal-does-not-end-wait": Bug(
        "audit wait",
        Edit("runtime.lifecycle.signals.store_signal", "task.tree == tree", "False"),
    ),
    "due-time-is-not-indexed": Bug(
        "stuck",
        Edit("store.tasks.wait_rows.is_indexed", " or wait.due_at is not None", ""),
    ),
    "sleep-ends-early": Bug(
        "timer",
        Edit("runtime.planner.wait_steps._continue_wait", "due_at > step", "due_at - 250 > step"),
    ),
    "scheduled-goal-starts-early": Bug(
        "timer",
        Edit("runtime.operations.scheduled_goals.schedule_goal", "due_at=", "due_at=-500 + "),
    ),
    "answer-reaches-later-question": Bug(
        "answer",
        Edit(
            "runtime.lifecycle.questions.find_question",
            "question_id in (None, question.id)",
            "True",
        ),
    ),
    "handoff-is-not-stored": Bug(
        "audit handoff",
        Edit("store.tasks.task_rows.save_assignment", "(task.agent,", "(task.conversation,"),
    ),
    "state-change-is-not-stored": Bug(
        "state",
        Edit(
            "runtime.lifecycle.conversation_state.commit_state",
            "current | copy.changes",
            "copy.changes | current",
        ),
    ),
    "deferred-call-keeps-its-hold": Bug(
        "audit holds",
        Edit("runtime.lifecycle.finalize.close_task", "holds.pop(", "holds.get("),
    ),
    "erasure-leaves-the-rows-of-a-key": Bug(
        "erasure",
        Edit("runtime.operations.erasure.erase_next_rows", "erasure.delete_key(tx, key)", "pass"),
    ),
    "erasure-takes-a-shared-key": Bug(
        "erasure",
        Edit("store.maintenance.customer_rows.is_key_exclusive", "all(", "any("),
    ),
    "batch-ignores-its-concurrency": Bug(
        "batch",
        Edit("store.tasks.batch_rows.list_startable", "[:limit]", ""),
        Edit(
            "runtime.operations.batch_items.start_item",
            "batch.running >= batch.concurrency",
            "False",
        ),
    ),
    "batch-count-is-not-decremented": Bug(
        "audit batch",
        Edit("store.tasks.batch_rows.set_item_state", "(item.state, -1)", "(item.state, 0)"),
    ),
    "occurrence-is-started-by-each-engine": Bug(
        "schedule",
        Edit(
            "runtime.sweep.wait_timer._end_stored_wait",
            "if not wait_rows.is_current(",
            "if not row.target_id.startswith('schedule') and not wait_rows.is_current(",
        ),
    ),
    "interrupted-hook-hold-is-dropped": Bug(
        "hook",
        Edit(
            "runtime.lifecycle.settlement.interrupt_calls",
            "settle_hook_request(unit_of_work, task, name, None)",
            "del task.ledger.holds[name]",
        ),
    ),
    "recovered-task-is-not-woken": Bug(
        "stuck",
        Edit(
            "runtime.lifecycle.terminate.recover_tasks", "unit_of_work.schedule_task(task)", "pass"
        ),
    ),
}
