"""One AG-UI run: start or resume a turn, and follow it until it ends or needs a person."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from ag_ui import core
from pydantic_core import to_jsonable_python

from delta_agents.definitions.attachment import Attachment
from delta_agents.engine.submission import GoalOptions
from delta_agents.governance.status import Status
from delta_agents.records import Event, PartialOutput, Result, TextDelta
from delta_agents.server import storage
from delta_agents.server.access.caller import Caller
from delta_agents.server.ag_ui import interrupts
from delta_agents.server.ag_ui.messages import convert_turn, find_goal
from delta_agents.server.ag_ui.translator import TurnTranslator
from delta_agents.text import compute_digest

_SNAPSHOT_TURNS = 100


type Items = AsyncGenerator[TextDelta | PartialOutput | Event | Result]


class Turn(NamedTuple):
    task_id: str
    past_events: list[Event]
    """Those from before this run, which go into the snapshot."""
    items: Items
    """The stream that follows `past_events`."""


@dataclass(frozen=True, slots=True)
class Run:
    """Of `run_input`, only the ids, the last message and the resume entries are read."""

    caller: Caller
    agent: str
    run_input: core.RunAgentInput

    @property
    def key(self) -> str:
        return self.run_input.thread_id

    async def iter_events(self) -> AsyncGenerator[core.BaseEvent]:
        """A refused run raises before the first event, so that it gets an HTTP status."""
        turn = await self._apply_input()
        async with aclosing(turn.items) if turn else nullcontext():
            translator, result = await self._restore_messages(turn), None
            state_event = await self._read_state()
            yield core.RunStartedEvent(
                thread_id=self.key,
                run_id=self.run_input.run_id,
                protocol_version=core.PROTOCOL_VERSION,
            )
            yield translator.build_snapshot()
            yield state_event
            while turn and not result:
                if isinstance(item := await anext(turn.items), Result):
                    result = item
                    continue
                for event in await self._translate_item(translator, item):
                    yield event
                if isinstance(item, Event) and item.kind == "state_changed":
                    yield await self._read_state()
        for event in await self._add_missing_results(translator):
            yield event
        if deferred := await self._list_deferred_approvals(translator.task_id):
            yield core.CustomEvent(name="deferred_approvals", value=deferred)
        for event in self._finish_run(translator, result):
            yield event

    async def _apply_input(self) -> Turn | None:
        """Apply the resume entries and send the new message. Return the turn to follow, if any."""
        caller, delta = self.caller, self.caller.delta
        await caller.require_own_key(self.key)
        caller.resolve_key(self.key)
        if goal := find_goal(self.run_input.messages):
            caller.require_permission("send")
        task_id = await storage.find_active_turn(delta, self.agent, self.key)
        is_followed = task_id and not goal
        events = [e async for e in delta.events(task_id, follow=False)] if is_followed else []
        if self.run_input.resume:
            await interrupts.apply_resume_entries(caller, self.key, task_id, self.run_input.resume)
        if goal:
            return await self._send_goal(*goal)
        if task_id is None:
            return None
        return Turn(task_id, events, delta.attach_stream(task_id, after=events[-1].id))

    async def _send_goal(self, text: str, attachments: list[Attachment]) -> Turn:
        options = GoalOptions(
            agent=self.agent,
            key=self.key,
            attachments=attachments,
            if_busy="reject",
            idempotency_key=f"ag-ui:{compute_digest(self.run_input.run_id)}",
        )
        items = self.caller.delta.stream(text, **await self.caller.restrict_goal(options))
        # A goal that cannot queue has a task, so its stream starts with the `created` event.
        created = await anext(items)
        assert isinstance(created, Event)
        return Turn(created.task_id, [created], items)

    async def _restore_messages(self, turn: Turn | None) -> TurnTranslator:
        task_id = turn.task_id if turn else None
        stored_turns = await storage.read_turns(
            self.caller.delta, self.agent, self.key, _SNAPSHOT_TURNS, task_id
        )
        history = [message for other_turn in stored_turns for message in convert_turn(*other_turn)]
        translator = TurnTranslator(task_id or "", history)
        for event in turn.past_events if turn else ():
            await self._translate_item(translator, event)
        return translator

    async def _translate_item(
        self, translator: TurnTranslator, item: TextDelta | PartialOutput | Event
    ) -> list[core.BaseEvent]:
        is_next_request = (
            isinstance(item, Event)
            and item.kind == "model_call"
            and item.task_id == translator.task_id
        )
        results = await self._add_missing_results(translator) if is_next_request else []
        return [*results, *translator.translate_item(item)]

    async def _add_missing_results(self, translator: TurnTranslator) -> list[core.BaseEvent]:
        if not translator.open_calls:
            return []
        state = await self.caller.delta.inspect(translator.task_id)
        return list(translator.add_results(state.executions))

    async def _read_state(self) -> core.StateSnapshotEvent:
        state = await self.caller.delta.get_state(self.agent, key=self.key)
        return core.StateSnapshotEvent(snapshot=to_jsonable_python(state, by_alias=False))

    async def _list_deferred_approvals(self, task_id: str) -> list[core.Interrupt]:
        return [
            interrupts.build_approval_interrupt(approval, None)
            for approval in await self.caller.delta.approvals(key=self.key)
            if approval.root_id != task_id
        ]

    def _finish_run(
        self, translator: TurnTranslator, result: Result | None
    ) -> Iterator[core.BaseEvent]:
        yield from translator.end_text()
        finished = core.RunFinishedEvent(
            thread_id=self.key,
            run_id=self.run_input.run_id,
            outcome=core.RunFinishedSuccessOutcome(),
        )
        match result:
            case Result(status=Status.FAILED):
                yield core.RunErrorEvent(message=result.reason or "It failed.", code=result.code)
                return
            case Result(status=Status.ABORTED):
                finished.outcome = core.RunFinishedCancelledOutcome()
            case Result(status=Status.COMPLETED):
                finished.result = to_jsonable_python(result.output)
                if isinstance(result.output, str):
                    yield from translator.add_answer(result.output)
            case Result():
                finished.outcome = core.RunFinishedInterruptOutcome(
                    interrupts=interrupts.list_interrupts(result, translator.approval_call_ids)
                )
        yield finished
