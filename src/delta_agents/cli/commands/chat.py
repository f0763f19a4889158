"""`chat`: hold a conversation with an agent, one turn for each line of input."""

import asyncio
import secrets
import shlex
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from threading import Thread
from typing import Annotated, TextIO

from pydantic_core import to_jsonable_python
from rich.console import Console

from delta_agents import (
    Agent,
    ConflictError,
    Delta,
    LimitError,
    NotFoundError,
    Question,
    Result,
    Status,
)
from delta_agents.cli import options
from delta_agents.cli.amounts import parse_budget
from delta_agents.cli.approval_prompt import can_prompt, prompt_for_approval
from delta_agents.cli.apps import load_app
from delta_agents.cli.commands.history import print_transcript
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import parse_json, text_option
from delta_agents.cli.outcomes import print_outcome, suggest_next_commands
from delta_agents.cli.rendering.chat_printer import TurnPrinter
from delta_agents.cli.rendering.formats import format_money_spent, format_short_id
from delta_agents.cli.rendering.output import (
    create_console,
    escape_unprintable,
    format_one_line,
    format_value,
    print_error,
    print_notice,
)
from delta_agents.cli.rendering.views import render_decision_panels
from delta_agents.cli.shutdown import run_unless_stopped, set_event_on_signal
from delta_agents.cli.stores import format_store_option, is_shared
from delta_agents.engine.submission import GoalOptions
from delta_agents.errors import format_unknown_name

_RECAP_TURNS = 3


async def run_chat(
    app: options.App,
    agent: Annotated[
        str | None, text_option("--agent", "NAME", "Who answers. By default, the first agent.")
    ] = None,
    key: Annotated[
        str | None,
        text_option("--key", "KEY", "The conversation to resume. By default, a new one."),
    ] = None,
    tokens: options.Tokens = None,
    time: options.Time = None,
    money: options.MoneyLimit = None,
    account: options.Account = None,
    allow: options.Allow = None,
    deps: options.Deps = None,
    store: options.AppStore = None,
) -> ExitCode:
    """Talk to an agent, and decide its approvals in place. The budget is for each turn."""
    budget = parse_budget(tokens, time, money, None, None)
    dependencies = None if deps is None else parse_json(deps, "--deps")
    engine = load_app(app, store=store)
    agents = {definition.name: definition for definition in engine.agents}
    name = next(iter(agents), "") if agent is None else agent
    if name not in agents:
        raise NotFoundError(format_unknown_name("agent", name, agents))
    key = f"chat-{secrets.token_hex(4)}" if key is None else key
    goal_options = GoalOptions(
        budget=budget, allow=allow or None, deps=dependencies, account=account
    )
    stdout, stop = sys.stdout, asyncio.Event()
    # What actions print must not mix with the answers.
    with redirect_stdout(sys.stderr), set_event_on_signal(stop):
        async with engine as delta:
            console = create_console(stderr=True, pipe_width=100)
            session = _ChatSession(delta, agents[name], key, goal_options, stdout, console)
            code = await run_unless_stopped(session.run_session(), stop)
            if await is_shared(delta):
                command = shlex.join(["chat", app, f"--agent={name}", f"--key={key}"])
                print_notice(
                    f"\nTo resume: delta-agents {command}{await format_store_option(delta)}"
                )
    return ExitCode.INTERRUPTED if code is None else code


@dataclass(frozen=True, slots=True)
class _ChatSession:
    delta: Delta
    agent: Agent
    key: str
    goal_options: GoalOptions
    stdout: TextIO
    screen: Console

    async def run_session(self) -> ExitCode:
        """Run turns until EOF or a blocked turn, and return the last turn's exit code."""
        await self._print_introduction()
        code = ExitCode.OK
        active_agent = await self.delta.get_active_agent(self.agent.name, key=self.key)
        for task in await self.delta.tasks(agent=active_agent, key=self.key, roots_only=True):
            if not (task.status.ended or task.is_deferred_call):
                print_notice(format_one_line(f"Continuing the unfinished turn: {task.goal}", 200))
                code = await self._run_turn(task.id, None)
        while code is not ExitCode.UNFINISHED and (line := await self._read_message()) is not None:
            if line == "/exit":
                break
            if line == "/clear":
                await self.delta.clear_history(self.agent.name, key=self.key)
                await self.delta.clear_state(key=self.key)
                print_notice("Cleared the conversation.")
            elif line == "/approvals":
                await self._decide_approvals()
            elif line:
                try:
                    code = await self._run_turn(None, line)
                except LimitError as error:
                    print_error(str(error))
                    code = ExitCode.USAGE
        return code

    async def _print_introduction(self) -> None:
        name = self.agent.name
        recent_messages = await self.delta.get_history(name, key=self.key, turns=_RECAP_TURNS)
        print_notice(f"Chat with {name}. Ctrl-C aborts a turn, /clear starts afresh, Ctrl-D exits.")
        if not self.agent.history:
            print_notice(
                f"{name} has no history, so it sees each message alone. "
                f"For a conversation, define it as Agent({name!r}, history=True).",
                "yellow",
            )
        elif recent_messages:
            print_transcript(self.screen, [m for m in recent_messages if m.text and not m.call])

    async def _decide_approvals(self) -> None:
        """Prompt for each call that a turn deferred, and let it finish before the next turn."""
        pending = await self.delta.approvals(key=self.key)
        if not pending:
            print_notice("No call awaits approval.")
        elif not can_prompt(self.screen):
            self.screen.print(render_decision_panels(pending))
        else:
            for approval in pending:
                if not await prompt_for_approval(self.delta, approval, self.screen):
                    return
                result = await self.delta.wait(approval.task_id)
                print_notice(f"  {approval.action}: {result.status}")

    async def _read_message(self) -> str | None:
        """Read the next message, or return None at EOF."""
        if sys.stdin.isatty():
            self.screen.print("\n> ", style="bold cyan", end="")
        line = await _read_stdin_line()
        return line.decode(sys.stdin.encoding, "replace").strip() if line else None

    async def _run_turn(self, task_id: str | None, message: str | None) -> ExitCode:
        """Send `message`, or follow the turn `task_id` that an earlier process started."""
        printer = TurnPrinter(self.stdout, self.screen, streams_text=not self.agent.output)
        options = self.goal_options | GoalOptions(
            agent=self.agent.name, key=self.key, idempotency_key=f"chat-{secrets.token_hex()}"
        )

        async def follow_turn() -> Result:
            items = (
                self.delta.attach_stream(task_id)
                if task_id
                else self.delta.stream(message or "", **options)
            )
            while not (result := await printer.print_stream(items)).status.ended:
                items = self.delta.attach_stream(result, after=printer.cursor)
                printer.end_line()
                if result.questions:
                    if await self._answer_question(result.questions[0]):
                        continue
                    break
                pending = await self.delta.approvals(task_id=result.task_id)
                if not (pending and can_prompt(self.screen)):
                    self.screen.print(render_decision_panels([*pending, *result.unresolved]))
                    break
                if not await prompt_for_approval(self.delta, pending[0], self.screen):
                    break
            return result

        with _catch_interrupt() as interrupted:
            result = await run_unless_stopped(follow_turn(), interrupted)
        if result is None:
            # Submitting again gives the turn's id, however early the interrupt came.
            target = task_id or await self.delta.submit(
                message or "", **options | {"interactive": True}
            )
            result = await self.delta.abort(target, reason="Interrupted by the user.")
        return await self._print_outcome(result, printer)

    async def _answer_question(self, question: Question) -> bool:
        """The next line is the answer. Returns False if the input ends first."""
        print(escape_unprintable(question.text), file=self.stdout, flush=True)
        while (line := await self._read_message()) == "":
            pass
        if line is None or line == "/exit":
            return False
        try:
            await self.delta.answer(question, line)
        except (ConflictError, LimitError) as error:
            print_error(str(error))
        return True

    async def _print_outcome(self, result: Result, printer: TurnPrinter) -> ExitCode:
        code = ExitCode.OK
        if result.status is Status.COMPLETED:
            printer.print_answer(format_value(to_jsonable_python(result.output), indent=2))
        else:
            printer.end_line()
            steps = [] if result.status.ended else await suggest_next_commands(self.delta, result)
            code = print_outcome(replace(result, partial_output=None), steps, as_json=False)
        if result.status.ended:
            self.screen.print(render_decision_panels(result.unresolved), end="")
            for approval in result.pending_approvals:
                print_notice(f"  {approval.action} awaits approval; /approvals decides it.")
        usage = [format_money_spent(result.spent), f"{result.spent.tokens:,} tokens"]
        print_notice(
            "  " + " · ".join(filter(None, [*usage, f"task {format_short_id(result.task_id)}"]))
        )
        return code


@contextmanager
def _catch_interrupt() -> Iterator[asyncio.Event]:
    """The first SIGINT sets the event. A later one goes to the handler that was there before."""
    loop, interrupted = asyncio.get_running_loop(), asyncio.Event()

    def handle_signal(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        loop.call_soon_threadsafe(interrupted.set)

    previous = signal.signal(signal.SIGINT, handle_signal)
    try:
        yield interrupted
    finally:
        if signal.getsignal(signal.SIGINT) is handle_signal:
            signal.signal(signal.SIGINT, previous)


async def _read_stdin_line() -> bytes:
    """Unbuffered and in a daemon thread, so that a pending read never delays the exit."""
    future: Future[bytes] = Future()
    future.set_running_or_notify_cancel()

    def read_line() -> None:
        try:
            with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
                future.set_result(stdin.readline())
        except OSError:  # The terminal was closed.
            future.set_result(b"")

    Thread(target=read_line, daemon=True).start()
    return await asyncio.wrap_future(future)
