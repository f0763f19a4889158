"""Records drawn for people, in the forms that commands and the demo share."""

import json
from collections.abc import Callable, Sequence

from rich.console import Group
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from delta_agents import Approval, Message, RosterEntry, Spend, Unresolved
from delta_agents.cli.rendering.formats import (
    format_age,
    format_money_list,
    format_short_id,
    format_status,
    format_timestamp,
)
from delta_agents.cli.rendering.output import escape_unprintable, format_one_line, format_value
from delta_agents.cli.rendering.tables import ResponsiveTable, render_preview

_PANEL_WIDTH = 80


def render_decision_panel(decision: Approval | Unresolved) -> Panel:
    """Arguments are never cut: a person decides on exactly what is shown."""
    arguments = Table.grid(padding=(0, 2))
    arguments.add_column(style="dim", overflow="fold")
    arguments.add_column(style="bold", overflow="fold")
    for name, value in decision.arguments.items():
        written = json.dumps(value, ensure_ascii=False)
        arguments.add_row(Text(format_one_line(name)), Text(escape_unprintable(written)))
    is_approval = isinstance(decision, Approval)
    subtitle_parts = [f"task {format_short_id(decision.task_id)}", format_age(decision.created_at)]
    subtitle_parts += [f"key {decision.key}"] if decision.key else []
    body = Group(
        Text.assemble(
            format_one_line(
                f"{decision.agent} {'asks to run' if is_approval else 'may or may not have run'} "
            ),
            (format_one_line(decision.action), "bold"),
        ),
        arguments,
        Text(format_one_line(decision.why), "dim"),
        *(
            [Text(f"Idempotency key: {decision.idempotency_key}", "dim")]
            if isinstance(decision, Unresolved)
            else []
        ),
        Text(format_one_line(" · ".join(subtitle_parts)), "dim"),
    )
    title = Text(
        f"{'Approval' if is_approval else 'Unknown outcome'} {format_short_id(decision.id)}", "bold"
    )
    return Panel(body, title=title, title_align="left", border_style="yellow", width=_PANEL_WIDTH)


def render_decision_panels(questions: Sequence[Approval | Unresolved]) -> Group:
    return Group(*map(render_decision_panel, questions))


def render_roster_table(entries: Sequence[RosterEntry]) -> ResponsiveTable:
    return ResponsiveTable(
        entries,
        {
            "Agent": lambda entry: entry.agent,
            "Team": lambda entry: entry.team,
            "Status": lambda entry: format_status(entry.status),
            ">Subtasks": lambda entry: str(entry.active_subtasks),
            ">Queued": lambda entry: str(entry.queued),
            "Load": lambda entry: Text("overloaded", "yellow") if entry.overloaded else None,
            "Phase": lambda entry: entry.phase,
            "Waits for": lambda entry: entry.code if entry.status == "waiting" else None,
            "Until": lambda entry: (
                format_timestamp(until) if (until := entry.waiting_until) else None
            ),
            "*Goal": lambda entry: entry.goal and render_preview(entry.goal),
        },
        optional_columns=["Team", "Subtasks"],
    )


def _render_receipt(message: Message) -> Text:
    if message.unsent_at:
        return Text("unsent", "dim")
    if message.read_at:
        return Text(f"read {format_age(message.read_at)}", "green")
    if message.start_at:
        return Text(f"starts {format_timestamp(message.start_at)}", "yellow")
    return Text("queued" if message.kind == "goal" else "unread", "yellow")


def render_mail_table(messages: Sequence[Message]) -> ResponsiveTable:
    return ResponsiveTable(
        messages,
        {
            "Id": lambda message: format_short_id(message.id),
            "From": lambda message: message.sender or Text("outside", "dim"),
            "To": lambda message: message.recipient,
            "Receipt": _render_receipt,
            "*Message": lambda message: format_one_line(format_value(message.payload), 500),
        },
    )


def render_spend_table(by: str, lines: Sequence[Spend]) -> ResponsiveTable:
    columns: dict[str, Callable[[Spend], str | Text]] = {
        f"*{by.capitalize()}": lambda row: row.name or Text("(none)", "dim"),
        ">Tokens": lambda row: f"{row.tokens:,}",
        ">Model calls": lambda row: f"{row.model_calls:,}",
        ">Money": lambda row: format_money_list(row.money),
    }
    if any(line.unconfirmed_tokens for line in lines):
        columns[">Unconfirmed tokens"] = lambda row: f"{row.unconfirmed_tokens:,}"
    if any(line.unconfirmed_money for line in lines):
        columns[">Unconfirmed money"] = lambda row: format_money_list(row.unconfirmed_money)
    if any(line.unpriced_tokens for line in lines):
        columns[">Unpriced tokens"] = lambda row: f"{row.unpriced_tokens:,}"
    return ResponsiveTable(lines, columns)
