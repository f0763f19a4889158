"""Delta Agents on a SQLite file, synced before every model call and every action."""

from contextlib import AbstractAsyncContextManager

from common import Chat, Run, RunWorkflow, Setup, Stream
from peers import delta_memory

TOKEN_LIMIT = delta_memory.TOKEN_LIMIT


def open_agent(setup: Setup) -> AbstractAsyncContextManager[Run]:
    return delta_memory.open_agent(setup, setup.sqlite_path)


def open_stream(setup: Setup) -> AbstractAsyncContextManager[Stream]:
    return delta_memory.open_stream(setup, setup.sqlite_path)


def open_chat(setup: Setup) -> AbstractAsyncContextManager[Chat]:
    return delta_memory.open_chat(setup, setup.sqlite_path)


def open_workflow(setup: Setup, steps: int) -> AbstractAsyncContextManager[RunWorkflow]:
    return delta_memory.open_workflow(setup, steps, setup.sqlite_path)
