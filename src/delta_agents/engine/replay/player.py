"""Answers the calls and model requests of a replay from its recording and its stubs."""

import asyncio
import base64
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from delta_agents.definitions.action import Action
from delta_agents.engine.replay.options import ReplayOptions
from delta_agents.engine.replay.recording import RecordedCall, RecordedReply, Recording
from delta_agents.engine.replay.run_log import format_call_id
from delta_agents.errors import ActionError, InvalidArgumentError
from delta_agents.governance.amount import Amount
from delta_agents.models.messages import Media, Reply, ToolCall, Usage
from delta_agents.runtime.calls.pipeline import Handler
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.results import ResultEncoder
from delta_agents.runtime.transaction.commands import Command, InvokeAction, RequestModel
from delta_agents.runtime.worker.worker_context import RunnerHandle
from delta_agents.text import canonicalize_json, replace_surrogates, truncate_text

NO_STUB: Any = object()


class Player:
    def __init__(self, recording: Recording, options: ReplayOptions) -> None:
        self.recording, self._options = recording, options
        self.divergence: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.stub_error: Exception | None = None
        self.matches: dict[str, RecordedCall] = {}
        """The recorded call that each replayed call corresponds to, by the latter's id."""
        self.reused_requests: set[tuple[str, int]] = set()
        """The task id and journal position of each request that got a recorded reply."""
        self.reply_counts: Counter[str] = Counter()
        self._unmatched = list(recording.calls)
        self._replies: dict[str, list[RecordedReply]] = defaultdict(list)
        from_turn = options.get("from_turn", 1)
        for reply in recording.replies:
            if options.get("offline") or (from_turn > 1 and reply.turn < from_turn):
                self._replies[reply.agent].append(reply)

    def set_divergence(self, reason: str) -> None:
        if not self.divergence.done():
            self.divergence.set_result(reason)

    def match_call(
        self, call_id: str, agent: str, is_match: Callable[[RecordedCall], bool]
    ) -> RecordedCall | None:
        """Pair a call with the first unused recorded call that `is_match` accepts."""
        if call_id not in self.matches:
            for index, recorded in enumerate(self._unmatched):
                if recorded.agent == agent and is_match(recorded):
                    self.matches[call_id] = self._unmatched.pop(index)
                    break
        recorded_call = self.matches.get(call_id)
        return recorded_call if recorded_call and is_match(recorded_call) else None

    def find_stub(self, agent: str, name: str, has_recorded_result: bool) -> Any:
        """The entry of `results`, or that of `stubs` if nothing is recorded, or `NO_STUB`."""
        fallbacks = None if has_recorded_result else self._options.get("stubs")
        for stubs in filter(None, (self._options.get("results"), fallbacks)):
            for key in (f"{agent}.{name}", name):
                if key in stubs:
                    return stubs[key]
        return NO_STUB

    async def run_stub(
        self, stub: Any, arguments: Mapping[str, Any], encoder: ResultEncoder
    ) -> entries.CallResult:
        try:
            if isinstance(stub, ActionError):
                raise stub
            if inspect.iscoroutinefunction(stub):
                stub = stub(**arguments)
            elif callable(stub):
                stub = await asyncio.to_thread(stub, **arguments)
            return await encoder.finish_encoding(stub)
        except Exception as error:
            if not isinstance(error, ActionError):
                self.stub_error = error
                self.set_divergence("A stub raised.")
            return entries.CallResult(text=replace_surrogates(f"Error: {error}"), is_error=True)

    def load_result(self, recorded: RecordedCall) -> entries.CallResult:
        result, files = entries.CallResult.from_stored(recorded.result or {}), self.recording.files
        attachments = [
            replace(
                file, media=Media(file.name, file.media_type, base64.b64decode(files[file.digest]))
            )
            for file in result.attachments
        ]
        names = frozenset(recorded.untrusted_names)
        return replace(result, attachments=attachments, untrusted_names=names)

    async def intercept_request(
        self,
        proceed: Handler[RunnerHandle, RequestModel],
        runner: RunnerHandle,
        command: RequestModel,
    ) -> None:
        agent, is_offline = runner.task.agent, self._options.get("offline")
        if self.divergence.done():
            command.is_skipped = True
            self.reused_requests.add((runner.task.id, command.seq))
            await _wait_for_abort(command)
        replies, index = self._replies[agent], self.reply_counts[agent]
        if not is_offline and (command.purpose or index >= len(replies)):
            await proceed(runner, command)
            self.reply_counts[agent] += bool(command.reply and not command.purpose)
            return
        self.reused_requests.add((runner.task.id, command.seq))
        if command.purpose:  # The recorded replies do not depend on a summary.
            command.reply, command.is_skipped = Reply(), True
            return
        if index >= len(replies):
            self.set_divergence(f"The recording has no reply {index + 1} of agent {agent!r}.")
            await _wait_for_abort(command)
        reply = replies[index]
        self.reply_counts[agent] += 1
        calls = [ToolCall(name, arguments, call_id) for call_id, name, arguments in reply.calls]
        usage = Usage(reply.usage[0], reply.usage[1]) if reply.usage else None
        command.reply = Reply(reply.text, calls, usage, reply.stop, reply.echo, reply.invalid)
        # The recorded usage is of another request, so it must not bound a billed one.
        command.is_changed = not is_offline

    async def intercept_call(
        self,
        proceed: Handler[RunnerHandle, InvokeAction],
        runner: RunnerHandle,
        command: InvokeAction,
    ) -> None:
        """Outermost: a recorded result has passed `after_call` hooks, and a stub's has not."""
        if command.timer:
            command.timer.cancel()
        task, action, arguments = runner.task, command.action, command.arguments_json

        def is_match(call: RecordedCall) -> bool:
            return (
                call.has_started
                and call.result is not None
                and call.action in action.names
                and are_arguments_equal(action, call.final_arguments or call.arguments, arguments)
            )

        recorded = self.match_call(format_call_id(task.id, command.call), task.agent, is_match)
        if recorded is None and action.read_only:  # Reading again is no new side effect.
            calls = reversed(self.recording.calls)
            recorded = next((c for c in calls if c.agent == task.agent and is_match(c)), None)
        if self.find_stub(task.agent, action.name, recorded is not None) is not NO_STUB:
            await proceed(runner, command)
        elif recorded:
            self._apply_recorded_call(recorded, command)
        else:
            self.set_divergence(
                f"{task.agent} called {action.name}({truncate_text(arguments, 500)}), which has no "
                f"recorded result. Nothing ran. Supply a stub for {action.name!r} to continue."
            )
            await _wait_for_abort(command)

    async def invoke_stub(self, runner: RunnerHandle, command: InvokeAction) -> None:
        """The innermost handler. It replaces the only code that calls an action's function."""
        services, agent = runner.worker.services, runner.task.agent
        encoder = ResultEncoder(
            services.settings.max_attachment_bytes, services.agents[agent].models
        )
        stub = self.find_stub(agent, command.action.name, False)
        command.outcome = await self.run_stub(stub, command.arguments, encoder)
        command.raised_action_error = command.outcome.is_error

    def _apply_recorded_call(self, recorded: RecordedCall, command: InvokeAction) -> None:
        result = command.outcome = self.load_result(recorded)
        command.reported = Amount.from_stored(recorded.cost)
        command.relayed_texts = list(recorded.relayed_texts)
        command.is_inconclusive = result.is_error and recorded.is_inconclusive
        command.raised_action_error = result.is_error and not recorded.is_inconclusive
        if command.state:
            command.state.changes = recorded.state_changes


def are_arguments_equal(action: Action | None, first: str, second: str) -> bool:
    """Equal as JSON, or as the values that today's signature parses them to."""
    if canonicalize_json(first) == canonicalize_json(second):
        return True
    try:
        return action is not None and bool(action.parse(first) == action.parse(second))
    except InvalidArgumentError:
        return False


async def _wait_for_abort(command: Command) -> None:
    """Returning would let the task continue after the divergence."""
    if command.timer:
        command.timer.cancel()
    await asyncio.Event().wait()
