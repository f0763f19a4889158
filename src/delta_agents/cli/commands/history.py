"""`history`: commands that read, replace and clear a conversation."""

from collections.abc import Iterable
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from delta_agents.cli import options
from delta_agents.cli.commands.team import AgentName
from delta_agents.cli.history_file import read_messages
from delta_agents.cli.options import text_option
from delta_agents.cli.rendering.formats import format_count
from delta_agents.cli.rendering.output import (
    create_console,
    escape_unprintable,
    format_one_line,
    print_json,
    print_notice,
    print_record,
)
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_id
from delta_agents.models import Message
from delta_agents.runtime.history.history_format import encode_message, encode_request

ConversationKey = Annotated[str, text_option("--key", "KEY", "Whose conversation.")]


async def get_history(
    agent: AgentName,
    key: ConversationKey,
    turns: Annotated[
        int | None, Option("--turns", metavar="N", min=1, help="Only the last N turns.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Print a conversation's ended turns. With --json, in the form that `history set` reads."""
    async with open_client(store) as delta:
        messages = await delta.get_history(agent, key=key, turns=turns)
    if as_json:
        print_json({"messages": list(map(encode_message, messages))})
    elif messages:
        print_transcript(create_console(), messages)
    else:
        print_notice("The conversation is empty.")


async def set_history(
    agent: AgentName,
    path: Annotated[
        str, Argument(metavar="FILE", help="Chat Completions messages as JSON or JSONL, or -.")
    ],
    key: ConversationKey,
    encoding: Annotated[
        str | None, text_option("--encoding", "NAME", "Of the file. By default, detected.")
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Replace a conversation with the messages in a file. No call in it runs."""
    messages = read_messages(path, encoding)
    async with open_client(store) as delta:
        await delta.set_history(agent, messages, key=key)
        count = len(await delta.get_history(agent, key=key))
    print_record({"message_count": count}, as_json, f"Imported {format_count(count, 'message')}.")


async def clear_history(
    agent: AgentName,
    key: ConversationKey,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Clear a conversation. Its tasks stay in the store until they are pruned."""
    async with open_client(store) as delta:
        await delta.clear_history(agent, key=key)
    print_record({"message_count": 0}, as_json, "Cleared the conversation.")


async def print_request(
    task: options.Task,
    turn: Annotated[int, Option("--turn", metavar="N", min=1, help="Which request.")] = 1,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Print the instructions, tools and messages that the model was sent."""
    async with open_client(store) as delta:
        request = await delta.get_request(await resolve_task_id(delta, task), turn)
    if as_json:
        print_json(encode_request(request))
        return
    tools = [format_one_line(f"{tool.name}: {tool.description}") for tool in request.tools]
    preamble = {"system": escape_unprintable(request.instructions), "tools": "\n".join(tools)}
    print_transcript(create_console(), request.messages, preamble.items())


def print_transcript(
    console: Console, messages: Iterable[Message], preamble: Iterable[tuple[str, str]] = ()
) -> None:
    """Roles have their own column, so that no text can pass for another message."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in preamble:
        table.add_row(label, Text(text, "dim"))
    for message in messages:
        lines = [escape_unprintable(message.text)] if message.text else []
        lines += [format_one_line(f"[{media.name}]") for media in message.media]
        lines += [format_one_line(f"{call.name}({call.arguments})") for call in message.calls]
        style = "red" if message.is_error else "dim" if message.call else ""
        table.add_row(message.role, Text("\n".join(lines), style))
    console.print(table)


COMMANDS = {"get": get_history, "set": set_history, "clear": clear_history}
