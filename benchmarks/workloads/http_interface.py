"""The operations of `interfaces.py` over HTTP on loopback."""

import asyncio
import base64
import json
import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self

import aiohttp

from delta_agents import Account
from job import assert_equal
from workloads.interfaces import EngineFactory
lazy from delta_agents.server import serve

TOKEN = secrets.token_urlsafe(32)
_POLL_SECONDS = 0.01


class HttpInterface:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session = session

    @classmethod
    @asynccontextmanager
    async def connect(cls, address: str) -> AsyncGenerator[Self]:
        async with aiohttp.ClientSession(
            address,
            headers={"Authorization": f"Bearer {TOKEN}"},
            connector=aiohttp.TCPConnector(limit=0),
        ) as session:
            yield cls(session)

    @classmethod
    @asynccontextmanager
    async def open(cls, make_engine: EngineFactory) -> AsyncGenerator[Self]:
        """Serves an engine on this event loop."""
        address = asyncio.get_running_loop().create_future()
        async with make_engine() as delta, asyncio.TaskGroup() as group:
            server = group.create_task(
                serve(delta, port=0, token=TOKEN, on_ready=address.set_result)
            )
            async with cls.connect(await address) as interface:
                await interface.send_request("GET", "/v1/roster")
                yield interface
            server.cancel()

    async def send_request(self, method: str, path: str, **options: Any) -> bytes:
        async with self.session.request(method, path, allow_redirects=False, **options) as response:
            body = await response.read()
            assert_equal(response.status < 300 or (path, response.status, body), True)
            return body

    async def _request_json(self, method: str, path: str, **options: Any) -> Any:
        return json.loads(await self.send_request(method, f"/v1/{path}", **options))

    async def send_goal(self, goal: str, attachments: tuple[Path, ...] = (), **options: Any) -> Any:
        if attachments:
            options["attachments"] = [
                {"name": path.name, "data": base64.b64encode(path.read_bytes()).decode()}
                for path in attachments
            ]
        result = await self._request_json(
            "POST", "tasks?wait_ms=60000", json={"goal": goal, **options}
        )
        assert_equal(result["status"], "completed")
        return result["output"]

    async def list_resource(self, resource: str, *agent: str, **options: Any) -> list[Any]:
        path = f"agents/{agent[0]}/{resource}" if agent else resource
        response = await self._request_json("GET", path, params=options)
        return response["items"] if isinstance(response, dict) else response

    async def send_message(self, text: str, to: str, key: str) -> None:
        await self._request_json("POST", "messages", json={"payload": text, "to": to, "key": key})

    async def approve_call(self, approval_id: str) -> None:
        await self._request_json("POST", f"approvals/{approval_id}/approve", json={})

    async def count_executions(self, task_id: str) -> int:
        return len((await self._request_json("GET", f"tasks/{task_id}"))["executions"])

    async def count_events(self, task_id: str) -> int:
        return (await self.send_request("GET", f"/v1/tasks/{task_id}/events")).count(b"data: ")

    async def stream_goal(self, goal: str, **options: Any) -> str:
        body = await self.send_request("POST", "/v1/stream", json={"goal": goal, **options})
        pieces = re.findall(rb"^event: text\ndata: (.*)$", body, re.MULTILINE)
        return "".join(json.loads(piece)["text"] for piece in pieces)

    async def _poll_until_ended(self, path: str) -> Any:
        """No route blocks until the end of a batch, or of a task that waits for a timer."""
        while (state := await self._request_json("GET", path))["status"] in ("running", "waiting"):
            await asyncio.sleep(_POLL_SECONDS)
        assert_equal(state["status"], "completed")
        return state

    async def run_workflow(self, workflow: str, key: str) -> Any:
        result = await self._request_json("POST", "tasks", json={"workflow": workflow, "key": key})
        return (await self._poll_until_ended(f"tasks/{result['task_id']}/result"))["output"]

    async def send_signal(self, task_id: str, name: str, payload: Any) -> None:
        body = {"name": name, "payload": payload}
        await self._request_json("POST", f"tasks/{task_id}/signals", json=body)

    async def list_schedules(self, key: str, limit: int) -> list[Any]:
        return await self.list_resource("schedules", key=key, limit=limit)

    async def remove_schedule(self, name: str, key: str) -> None:
        await self._request_json("DELETE", f"schedules/{name}", params={"key": key})

    async def set_history(self, agent: str, messages: list[dict[str, str]], key: str) -> None:
        await self.send_request(
            "PUT", f"/v1/agents/{agent}/history", params={"key": key}, json={"messages": messages}
        )

    async def get_history_texts(self, agent: str, key: str) -> list[str]:
        history = await self._request_json("GET", f"agents/{agent}/history", params={"key": key})
        return [message["content"] for message in history["messages"]]

    async def count_request_messages(self, task_id: str, turn: int) -> int:
        request = await self._request_json("GET", f"tasks/{task_id}/requests/{turn}")
        return len(request["messages"])

    async def create_account(self, account: Account) -> None:
        terms = {"budget": {"tokens": account.budget.tokens}, "parent": account.parent}
        await self._request_json("POST", "accounts", json={"name": account.name, **terms})

    async def export_key(self, key: str) -> dict[str, Any]:
        return await self._request_json("POST", "export", json={"key": key})

    async def erase_key(self, key: str) -> None:
        await self._request_json("POST", "erase", json={"key": key})

    async def run_batch(self, goals: list[str]) -> list[Any]:
        batch = await self._request_json("POST", "batches", json={"items": goals})
        await self._poll_until_ended(path := f"batches/{batch['id']}")
        results = await self.list_resource(f"{path}/results", limit=len(goals))
        return [result["output"] for result in results]

    async def run_ag_ui(self, agent: str, key: str, messages: list[dict[str, str]]) -> str:
        """The streamed text of one run."""
        run_input = {
            "threadId": key, "runId": secrets.token_hex(8), "messages": messages,
            "state": {}, "tools": [], "context": [], "forwardedProps": {},
        }  # fmt: skip
        body = await self.send_request("POST", f"/v1/agents/{agent}/ag-ui", json=run_input)
        events = [json.loads(data) for data in re.findall(rb"^data: (.*)$", body, re.MULTILINE)]
        assert_equal(events[-1]["type"], "RUN_FINISHED")
        return "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT")

    async def replay_task(self, task_id: str) -> list[str]:
        replayed = await self._request_json("POST", f"tasks/{task_id}/replay", json={})
        return [each["change"] for each in replayed["calls"]]
