"""The same few operations through each interface, all in this process.

Start-up is left to `cli_start` and `import`, since it would hide how the work itself grows.
"""

import asyncio
import io
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from delta_agents import Account, Delta, SyncDelta, TextDelta, cli
from delta_agents.store.maintenance.copying import copy_store
from job import assert_equal

type EngineFactory = Callable[..., Any]
"""Returns an unopened engine of the class `kind`."""

app: Delta | None = None
"""The engine that `delta-agents run` loads."""


class AsyncInterface:
    def __init__(self, delta: Any) -> None:
        self.delta = delta

    @classmethod
    @asynccontextmanager
    async def open(cls, make_engine: EngineFactory) -> AsyncGenerator[Self]:
        async with make_engine() as delta:
            yield cls(delta)

    async def call_method(self, method: str, *arguments: Any, **options: Any) -> Any:
        return await getattr(self.delta, method)(*arguments, **options)

    async def send_goal(self, goal: str, **options: Any) -> Any:
        """The output of a task that completes."""
        return (await self.call_method("send", goal, **options)).raise_for_status().output

    async def stream_goal(self, goal: str, **options: Any) -> str:
        items = self.delta.stream(goal, **options)
        return "".join([item.text async for item in items if isinstance(item, TextDelta)])

    async def list_resource(self, resource: str, *agent: str, **options: Any) -> list[Any]:
        return await self.call_method(resource, *agent, **options)

    async def send_message(self, text: str, to: str, key: str) -> None:
        await self.call_method("message", text, to=to, key=key)

    async def approve_call(self, approval_id: str) -> None:
        await self.call_method("approve", approval_id)

    async def count_executions(self, task_id: str) -> int:
        return len((await self.call_method("inspect", task_id)).executions)

    async def count_events(self, task_id: str) -> int:
        return len([event async for event in self.delta.events(task_id, follow=False)])

    async def prune_store(self) -> None:
        await self.call_method("prune", timedelta(0))

    async def copy_store(self, source: str, target: str) -> None:
        await copy_store(source, target)

    async def run_workflow(self, workflow: str, key: str) -> Any:
        """The output of a workflow, after all its waits."""
        result = await self.call_method("submit", workflow=workflow, key=key)
        return (await self.call_method("wait", result, until_ended=True)).raise_for_status().output

    async def send_signal(self, task_id: str, name: str, payload: Any) -> None:
        await self.call_method("send_signal", task_id, name, payload)

    async def list_schedules(self, key: str, limit: int) -> list[Any]:
        return await self.call_method("list_schedules", key=key, limit=limit)

    async def remove_schedule(self, name: str, key: str) -> None:
        await self.call_method("remove_schedule", name, key=key)

    async def set_history(self, agent: str, messages: list[dict[str, str]], key: str) -> None:
        await self.call_method("set_history", agent, messages, key=key)

    async def get_history_texts(self, agent: str, key: str) -> list[str]:
        return [message.text for message in await self.call_method("get_history", agent, key=key)]

    async def count_request_messages(self, task_id: str, turn: int) -> int:
        return len((await self.call_method("get_request", task_id, turn)).messages)

    async def replay_task(self, task_id: str) -> list[str]:
        """How each call compares with the recorded one."""
        return [each.change for each in (await self.call_method("replay", task_id)).calls]

    async def create_account(self, account: Account) -> None:
        await self.call_method("create_account", account)

    async def export_key(self, key: str) -> dict[str, Any]:
        return await self.call_method("export_key", key)

    async def erase_key(self, key: str) -> None:
        await self.call_method("erase", key=key)

    async def run_batch(self, goals: list[str]) -> list[Any]:
        """The outputs, in the order of `goals`."""
        batch = await self.delta.submit_batch(goals)
        return [result.output async for result in batch.results()]


class SyncInterface(AsyncInterface):
    @classmethod
    @asynccontextmanager
    async def open(cls, make_engine: EngineFactory) -> AsyncGenerator[Self]:
        with make_engine(kind=SyncDelta) as delta:
            yield cls(delta)

    async def call_method(self, method: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self.delta, method)(*arguments, **options)

    async def stream_goal(self, goal: str, **options: Any) -> str:
        items = self.delta.stream(goal, **options)
        return "".join(item.text for item in items if isinstance(item, TextDelta))

    async def count_events(self, task_id: str) -> int:
        return len(list(self.delta.events(task_id, follow=False)))

    async def run_batch(self, goals: list[str]) -> list[Any]:
        return [result.output for result in self.delta.submit_batch(goals).results()]


class CliInterface:
    """Each command opens and closes an engine of its own, as it does in a shell."""

    def __init__(self, store: str) -> None:
        self._store = store

    @classmethod
    @asynccontextmanager
    async def open(cls, make_engine: EngineFactory) -> AsyncGenerator[Self]:
        global app
        app = make_engine()
        yield cls(make_engine(kind=lambda _agents, _model, store, **_: store))

    async def run_command(self, *words: object, has_json_flag: bool = True, **options: Any) -> str:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        arguments = [*map(str, words), *flags, *(["--json"] if has_json_flag else [])]
        stdout, stderr = io.StringIO(), io.StringIO()

        def run_cli() -> None:
            try:
                with redirect_stdout(stdout), redirect_stderr(stderr):
                    cli.main(arguments)
            except SystemExit as error:
                assert_equal(error.code and (error.code, stderr.getvalue(), stdout.getvalue()), 0)

        await asyncio.to_thread(run_cli)
        return stdout.getvalue()

    async def _run_store_command(self, *words: object, **options: object) -> Any:
        return json.loads(await self.run_command(*words, **options, store=self._store))

    async def send_goal(self, goal: str, attachments: tuple[Path, ...] = (), **options: Any) -> Any:
        if "input" in options:
            options["input"] = json.dumps(options["input"])
        files = [f"--attach={path}" for path in attachments]
        return json.loads(
            await self.run_command("run", f"{__name__}:app", goal, *files, **options)
        )["output"]

    async def list_resource(self, resource: str, *agent: str, **options: Any) -> list[Any]:
        response = await self._run_store_command(resource, *agent, **options)
        return response["items"] if isinstance(response, dict) else response

    async def send_message(self, text: str, to: str, key: str) -> None:
        await self._run_store_command("message", to, text, key=key)

    async def approve_call(self, approval_id: str) -> None:
        await self._run_store_command("approve", approval_id)

    async def count_executions(self, task_id: str) -> int:
        return len((await self._run_store_command("inspect", task_id))["executions"])

    async def count_events(self, task_id: str) -> int:
        return len((await self.run_command("events", task_id, store=self._store)).splitlines())

    async def prune_store(self) -> None:
        await self._run_store_command("store", "prune", "--yes", older_than="0s")

    async def copy_store(self, source: str, target: str) -> None:
        await self.run_command("store", "copy", source, target)

    async def run_workflow(self, workflow: str, key: str) -> Any:
        stdout = await self.run_command(
            "run", f"{__name__}:app", "--wait", workflow=workflow, key=key
        )
        return json.loads(stdout)["output"]

    async def send_signal(self, task_id: str, name: str, payload: Any) -> None:
        await self._run_store_command("signal", task_id, name, json.dumps(payload))

    async def list_schedules(self, key: str, limit: int) -> list[Any]:
        return await self.list_resource("schedules", "list", key=key, limit=limit)

    async def remove_schedule(self, name: str, key: str) -> None:
        await self._run_store_command("schedules", "remove", name, key=key)

    async def set_history(self, agent: str, messages: list[dict[str, str]], key: str) -> None:
        with TemporaryDirectory() as directory:
            (path := Path(directory, "history.json")).write_text(json.dumps(messages))
            await self._run_store_command("history", "set", agent, path, key=key)

    async def get_history_texts(self, agent: str, key: str) -> list[str]:
        history = await self._run_store_command("history", "get", agent, key=key)
        return [message["content"] for message in history["messages"]]

    async def count_request_messages(self, task_id: str, turn: int) -> int:
        return len((await self._run_store_command("request", task_id, turn=turn))["messages"])

    async def create_account(self, account: Account) -> None:
        terms = {"tokens": account.budget.tokens, "parent": account.parent}
        await self._run_store_command("account", "create", account.name, **terms)

    async def export_key(self, key: str) -> dict[str, Any]:
        return await self._run_store_command("export", key=key, has_json_flag=False)

    async def erase_key(self, key: str) -> None:
        await self._run_store_command("erase", "--yes", key=key)

    async def run_batch(self, goals: list[str]) -> list[Any]:
        with TemporaryDirectory() as directory:
            (path := Path(directory, "goals.jsonl")).write_text("\n".join(map(json.dumps, goals)))
            stdout = await self.run_command("batch", f"{__name__}:app", path, has_json_flag=False)
        return [json.loads(line)["output"] for line in stdout.splitlines()]

    async def replay_task(self, task_id: str) -> list[str]:
        replayed = json.loads(await self.run_command("replay", f"{__name__}:app", task_id))
        return [each["change"] for each in replayed["calls"]]
