"""Server-sent events."""

import asyncio
import socket
from contextlib import AsyncExitStack

from server.shop import ADMIN, create_shop, get_problem, iter_frames, serving
from support.running import wait_until

from delta_agents import Budget
from delta_agents.server import tokens
from delta_agents.server.web import streams
from delta_agents.store.tasks import journal


async def until_ended(events, task_id):
    """The frames up to the one that completes a task."""
    found = []
    async for frame in events:
        found.append(frame)
        if frame[1] == "completed" and frame[2]["task_id"] == task_id:
            return found
    raise AssertionError(f"the stream ended after {found}")


async def test_a_reader_resumes_after_any_event_and_misses_and_repeats_none(site):
    task_id = (await site.send("delegate Hello", "triage")).task_id
    path = f"/v1/tasks/{task_id}/events"
    whole = [frame async for frame in iter_frames(await site.admin.get(path))]
    assert [int(each[0]) for each in whole] == [e.id async for e in site.delta.events(task_id)]
    for place, (last, _, _) in enumerate(whole, 1):
        rest = await site.admin.get(f"{path}?after=0", headers={"Last-Event-ID": last})
        assert [frame async for frame in iter_frames(rest)] == whole[place:]
    assert rest.status_code == 204  # Which stops an EventSource from reconnecting.
    assert get_problem(await site.admin.get(path, headers={"Last-Event-ID": "x"}))[0] == 422


async def test_a_reader_resumes_across_a_restart_and_another_engines_work(store):
    async with serving(store) as site:
        await site.send("Before")
        async with site.admin.stream("GET", "/v1/events?live_only=true") as response:
            opening = await anext(response.aiter_text())
    async with create_shop(store) as other:
        missed = await other.send("Meanwhile", agent="billing")
    headers = {"Last-Event-ID": opening.removeprefix("id: ").strip()}
    async with (
        serving(store) as site,
        site.admin.stream("GET", "/v1/events?live_only=true", headers=headers) as response,
    ):
        live = await site.send("After")
        seen = await until_ended(iter_frames(response), live.task_id)
    assert [data["task_id"] for _, _, data in seen] == [missed.task_id] * 4 + [live.task_id] * 4


async def test_a_bound_tokens_stream_has_only_its_keys_live_events(site):
    viewer = await site.as_role("viewer", key="mine")
    async with viewer.stream("GET", "/v1/events") as response:
        await site.send("Theirs", key="theirs")
        await site.send("Nobody's")
        mine = await site.send("Mine", key="mine")
        seen = await until_ended(iter_frames(response), mine.task_id)
    assert {data["key"] for _, _, data in seen} == {"mine"}


async def test_a_goal_streams_its_text_and_then_its_result(site):
    goal = "One\r\rid: 9\u2028event: result data: {}"
    response = await site.admin.post("/v1/stream", json={"goal": goal, "agent": "triage"})
    found = [(kind, data) async for _, kind, data in iter_frames(response)]
    assert "".join(data["text"] for kind, data in found if kind == "text") == goal
    assert [data["output"] for kind, data in found if kind == "result"] == [goal]
    assert found[-1][0] == "result"
    refused = await site.admin.post("/v1/stream", json={"goal": "Hello", "agent": "nobody"})
    assert get_problem(refused) == (404, "not_found")


async def test_a_queued_goals_stream_is_kept_alive_until_its_turn(site, monkeypatch):
    monkeypatch.setattr(streams, "_HEARTBEAT_SECONDS", 0.01)
    await site.holding()
    body = {"goal": "Hello", "agent": "billing"}
    async with site.admin.stream("POST", "/v1/stream", json=body) as response:
        site.world.released.set()
        *_, (_, kind, result) = [frame async for frame in iter_frames(response)]
    assert (kind, result["output"]) == ("result", "Hello")


async def test_revoking_a_token_ends_its_stream(site, monkeypatch):
    monkeypatch.setattr(streams, "_RECHECK_SECONDS", 0)
    viewer = await site.as_role("viewer", "leaver")
    async with viewer.stream("GET", "/v1/events") as response:
        events = iter_frames(response)
        await until_ended(events, (await site.send("Before")).task_id)
        await tokens.revoke(site.delta, "leaver")
        await site.send("After")
        assert [frame async for frame in events] == []


async def test_stopping_the_server_ends_streams_and_answers_long_polls(site):
    goal = {"goal": "hold", "agent": "billing"}
    poll = asyncio.create_task(site.admin.post("/v1/tasks?wait_ms=600000", json=goal))
    await wait_until(site.delta.tasks)
    async with site.admin.stream("GET", "/v1/events") as response:
        await site.stop()
        assert b"event: created" in await response.aread()
    assert ((await poll).status_code, poll.result().json()["status"]) == (202, "running")


async def test_open_streams_share_one_reading_of_the_journal(site, monkeypatch):
    reads = []
    for name in ("read_rows_between", "read_rows_by_id", "read_ids_within"):
        real = getattr(journal, name)
        monkeypatch.setattr(journal, name, lambda *a, f=real, **k: reads.append(1) or f(*a, **k))
    async with AsyncExitStack() as stack:
        readers = [
            iter_frames(await stack.enter_async_context(site.admin.stream("GET", "/v1/events")))
            for _ in range(40)
        ]
        for _ in range(2):  # The first round lets every reader catch up.
            reads.clear()
            task_id = (await site.send("Hello")).task_id
            for reader in readers:
                assert len(await until_ended(reader, task_id)) == 4
    assert 1 <= len(reads) <= 4


async def test_a_reader_that_takes_nothing_holds_nobody_up_and_loses_nothing(site):
    host, port = site.address.removeprefix("http://").split(":")
    loop, stuck = asyncio.get_running_loop(), socket.socket()
    stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    stuck.setblocking(False)
    with stuck:
        await loop.sock_connect(stuck, (host, int(port)))
        head = f"GET /v1/events HTTP/1.0\r\nHost: {host}\r\nAuthorization: Bearer {ADMIN}\r\n\r\n"
        await loop.sock_sendall(stuck, head.encode())
        for _ in range(12):  # More than the sockets' buffers and the engine's own take.
            await site.send("x" * 900_000, budget=Budget(tokens=1))
        async with site.admin.stream("GET", "/v1/events?live_only=true") as response:
            last = await site.send("Hello")
            assert len(await until_ended(iter_frames(response), last.task_id)) == 4
        received = bytearray()
        while b"event: completed" not in received[-70_000:]:
            received += (chunk := await loop.sock_recv(stuck, 65_536))
            assert chunk
    assert received.count(b"\nevent: ") == await site.delta.last_event_id()
