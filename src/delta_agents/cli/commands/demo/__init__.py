"""`demo`: a support team, an approval and a runaway agent, with no key or network."""

from typing import Annotated

from rich.panel import Panel
from rich.text import Text
from typer import Option

from delta_agents import Budget, ConflictError, Delta, InvalidArgumentError, Money
from delta_agents.cli.commands.demo.script import build_scripted_model
from delta_agents.cli.commands.demo.team import AGENTS
from delta_agents.cli.commands.demo.terminal_demo import TerminalDemo
from delta_agents.cli.exit_codes import ExitCode
from delta_agents.cli.options import flag_option, text_option
from delta_agents.cli.rendering.output import create_console, format_one_line
from delta_agents.cli.stores import format_store_option, open_client
from delta_agents.models import Model, OpenAIChat, resolve_model
from delta_agents.models.hosts import HOSTS
from delta_agents.store.opening import create_driver
from delta_agents.store.sqlite.database_file import MEMORY
lazy from delta_agents.cli.commands.demo.console_demo import show_in_console

_WIDTH = 88
_MODEL_DELAY_SECONDS = 0.6
_PAUSE_SECONDS = 1.5


async def run_demo(
    model: Annotated[
        str | None, text_option("--model", "MODEL", "A real model, such as openai:gpt-6-luna.")
    ] = None,
    base_url: Annotated[
        str | None, text_option("--base-url", "URL", "Where the model is served.")
    ] = None,
    store: Annotated[
        str | None, text_option("--store", "STORE", "Keep the run in this new store.")
    ] = None,
    web: Annotated[bool, flag_option("--console", help="Show it in the web console.")] = False,
    port: Annotated[int, Option(metavar="PORT", min=0, max=65535, help="For --console.")] = 8000,
    fast: Annotated[bool, flag_option("--fast", help="Leave out the pauses.")] = False,
) -> ExitCode:
    """Watch a team refund an order, and a budget stop a runaway. Needs no key."""
    console = create_console(pipe_width=_WIDTH)
    console.width = min(console.width, _WIDTH)
    paced = not fast and (console.is_terminal or web)
    selected_model = _resolve_remote_model(model, base_url) or build_scripted_model(
        _MODEL_DELAY_SECONDS * paced
    )
    selected_model.check()
    await _require_unused_store(store)
    support, research = _choose_budgets(selected_model, scripted=model is None)
    engine = Delta(AGENTS, selected_model, MEMORY if store is None else store, drain_ms=1000)
    if web:
        console.print(_render_welcome(model))
        await show_in_console(engine, support, research, port, scripted=model is None)
        return ExitCode.OK
    async with engine as delta:
        console.print(_render_welcome(model), "")
        code = await TerminalDemo(
            delta, console, support, research, _PAUSE_SECONDS * paced
        ).run_scenarios()
        where = await format_store_option(delta)
    steps = {"init my-team": "start your own project", "demo --console": "see this in a browser"}
    if store not in (None, MEMORY):
        steps[f"tasks{where}"] = "look through this run"
    for command, purpose in steps.items() if code is ExitCode.OK else ():
        line = Text.assemble(
            (format_one_line(f"delta-agents {command:<16}"), "cyan"), (f" {purpose}", "dim")
        )
        console.print(line, soft_wrap=True)
    return code


def _choose_budgets(model: Model, scripted: bool) -> tuple[Budget, Budget]:
    """For a customer's goal and for the runaway. A real model is slower, and may have no price."""
    duration_ms, dollars = (60_000, "0.05") if scripted else (600_000, "0.25")
    money = None if model.pricing() is None else Money(dollars, "USD")
    support_tokens = None if money else 20_000
    return Budget(support_tokens, duration_ms, money=money), Budget(8_000, duration_ms, money=money)


def _resolve_remote_model(name: str | None, base_url: str | None) -> Model | None:
    if name is None:
        if base_url is not None:
            raise InvalidArgumentError("--base-url needs --model, the model's name at that host")
        return None
    if base_url is None:
        return resolve_model(name)
    if name.partition(":")[0].removesuffix("-chat") in HOSTS:
        return resolve_model(name, base_url=base_url)
    return OpenAIChat(name, base_url=base_url)


async def _require_unused_store(store: str | None) -> None:
    """In an app's store, the demo's agents would take the tasks of any that share a name."""
    if store not in (None, MEMORY) and await create_driver(store).store_exists():
        async with open_client(store) as delta:
            if await delta.roster() or await delta.tasks(limit=1):
                raise ConflictError("that store is in use; give the demo a new one with --store")


def _render_welcome(model: str | None) -> Panel:
    description = (
        "The model is scripted: its replies and prices are made up, and nothing leaves this "
        "machine. The engine, its budgets and its approvals are real. For a real model, add "
        "--model openai:gpt-6-luna."
        if model is None
        else f"The model is {format_one_line(model)}, and its "
        "host bills for it. The shop is made up."
    )
    title = Text("Delta Agents", "bold")
    return Panel(Text(description), title=title, title_align="left", border_style="cyan")
