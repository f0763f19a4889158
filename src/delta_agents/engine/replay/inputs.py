"""Gives a replay the input that came from outside: mail, decisions, answers, signals and time."""

from functools import partial

from delta_agents.engine.replay.player import NO_STUB, Player, are_arguments_equal
from delta_agents.engine.replay.recording import RecordedCall
from delta_agents.engine.replay.run_log import format_call_id
from delta_agents.engine.runtime import Runtime
from delta_agents.governance.waits import WaitReason, should_return
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.loader import load_projection
from delta_agents.runtime.journal.results import ResultEncoder
from delta_agents.runtime.lifecycle import questions
from delta_agents.runtime.operations import operator_actions
from delta_agents.runtime.transaction.step import StepContext, StepGate
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks import decision_rows
from delta_agents.store.tasks.decision_rows import DecisionRow
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail
from delta_agents.text import dump_json, load_exact_json

_INPUT_WAITS = (WaitReason.TIMER, WaitReason.SIGNAL, WaitReason.USER_INPUT)
_TIMER_RESULT = entries.CallResult(text="Done.", placeholder="none")


class MailGate(StepGate):
    """Delivers each recorded message before the request that read it."""

    def __init__(self, player: Player) -> None:
        self._player = player

    def defer_planning(self, step: StepContext) -> bool:
        task, tx = step.task, step.unit_of_work.tx
        for index, message in enumerate(self._player.recording.mail):
            message_id = f"msg_{index:020x}"
            if (
                message.recipient != task.agent
                or message.reply_count > self._player.reply_counts[task.agent]
                or mail.find_message(tx, message_id)
            ):
                continue
            row = mail.MessageRow(
                0, message_id, task.key, int(message.is_goal), message.sender, task.agent, None,
                step.unit_of_work.now, message.payload,
            )  # fmt: skip
            if message.is_goal:
                # A goal that is not merged in time must not spend a second budget.
                refusal = ["refused", "The replay has ended."]
                spec = {"agent": task.agent, "budget": task.budget, "scope": {}, "refusal": refusal}
                row = row._replace(task_spec=dump_json(spec))
                task.merging = [*(task.merging or ()), message_id]
            else:
                task.has_mail = True
            mail.add_message(tx, row)
        return False


class InputSupplier:
    def __init__(self, player: Player, runtime: Runtime) -> None:
        self._player, self._runtime, self._key = player, runtime, player.recording.key
        self._decision_counts: dict[str, int] = {}

    async def supply_inputs(self, root_id: str) -> None:
        """End one wait of the replay's tasks, or set the divergence if none can end."""

        def read_waits(session: TaskSession) -> tuple[Task, Task | None, DecisionRow | None]:
            tasks = session.get_active_tasks(self._key).values()
            waiting = (task for task in tasks if task.wait and task.wait.reason in _INPUT_WAITS)
            approvals = decision_rows.approvals.list_open(session.tx, None, 0, 1)
            return session.get_task(root_id), next(waiting, None), next(iter(approvals), None)

        root, waiting_task, approval = await self._runtime.run_query(read_waits)
        if approval:
            await self._decide_approval(approval)
        elif waiting_task:
            await self._end_wait(waiting_task)
        elif not root.status.ended and should_return(root.status, root.code):
            self._player.set_divergence(
                f"The replay is {root.status} as {root.code}: {root.reason}"
            )

    async def _read_call(self, task_id: str, call_index: int) -> Call:
        return await self._runtime.run_query(
            lambda session: load_projection(session, session.get_task(task_id)).calls[call_index]
        )

    async def _decide_approval(self, approval: DecisionRow) -> None:
        """With no recorded decision it is granted, and the call needs a result like any other."""
        call = await self._read_call(approval.task_id, approval.call)
        agent = self._runtime.agents[approval.agent]
        action = (agent.actions | agent.compensations).get(call.name)

        def is_match(recorded: RecordedCall) -> bool:
            candidates = (recorded.arguments, recorded.final_arguments or recorded.arguments)
            return recorded.action in (action.names if action else (call.name,)) and any(
                are_arguments_equal(action, arguments, call.arguments) for arguments in candidates
            )

        call_id = format_call_id(approval.task_id, call.n)
        recorded = self._player.match_call(call_id, approval.agent, is_match)
        index = self._decision_counts[call_id] = self._decision_counts.get(call_id, -1) + 1
        decision = next(iter(recorded.decisions[index:]), None) if recorded else None
        if decision and not decision.is_approved:
            decide = partial(operator_actions.reject_call, reason=decision.reason)
        else:
            edited = recorded and decision and recorded.final_arguments
            is_edited = edited and not are_arguments_equal(action, edited, call.arguments)
            edits = load_exact_json(edited) if edited and is_edited else {}
            decide = partial(operator_actions.approve_call, edits=edits)
        await self._runtime.run_transaction(
            self._key, partial(decide, approval_id=approval.id, by="replay")
        )

    async def _end_wait(self, task: Task) -> None:
        wait = task.wait
        assert wait is not None
        is_question = wait.reason is WaitReason.USER_INPUT
        call = await self._read_call(task.id, int(wait.subject or 0) if is_question else -1)
        result: entries.CallResult | None = _TIMER_RESULT
        if wait.reason is not WaitReason.TIMER:
            result = await self._find_input(task, call, None if is_question else wait.subject)

        def finish_call(unit_of_work: UnitOfWork) -> None:
            current = unit_of_work.get_task(task.id)
            if result and current.wait == wait and current.seq == task.seq:  # It may have expired.
                trust = None if result.is_error else entries.FROM_CALLER
                entry = entries.CallFinished(
                    call_index=call.n, action=call.name, result=result, trust=trust
                )
                unit_of_work.append_entry(current, entry)
                unit_of_work.end_wait(current, wait.reason)

        await self._runtime.run_transaction(self._key, finish_call)

    async def _find_input(
        self, task: Task, call: Call, signal: str | None
    ) -> entries.CallResult | None:
        """Answers are used in order, since a model rarely repeats a question word for word."""
        player, name = self._player, signal or questions.TOOL_NAME

        def is_match(recorded: RecordedCall) -> bool:
            is_finished = recorded.outcome in ("succeeded", "failed")
            return is_finished and (recorded.signal if signal else recorded.action) == name

        call_id = f"{format_call_id(task.id, call.n)}-input"
        recorded = player.match_call(call_id, task.agent, is_match)
        if (stub := player.find_stub(task.agent, name, recorded is not None)) is not NO_STUB:
            encoder = ResultEncoder(self._runtime.settings.max_attachment_bytes)
            arguments = {} if signal else load_exact_json(call.arguments)
            return await player.run_stub(stub, arguments, encoder)
        if recorded:
            return player.load_result(recorded)
        player.set_divergence(
            f"{task.agent} waits for {f'the signal {name!r}' if signal else 'an answer'}, which "
            f"the recording does not have. Supply a stub for {name!r} to continue."
        )
        return None
