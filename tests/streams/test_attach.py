"""Attaching to a stream and resuming it, in one process and across several."""

import asyncio
import json
import sqlite3
import sys
from contextlib import aclosing, closing

import pytest
from server.shop import ADMIN, client, get_problem, hosting, iter_frames
from support.running import start_python_process, wait_until
from support.stream_app import REPORT, TEXT, WORDS, create_engine, open_gates, start_worker

from delta_agents import (
    Agent,
    Delta,
    Event,
    Guardrail,
    InvalidArgumentError,
    NotFoundError,
    PartialOutput,
    Result,
    SyncDelta,
    TextDelta,
)
from delta_agents.models import Reply
from delta_agents.server import create_app
from delta_agents.testing import ScriptedModel, call


async def read_until(stream, item_type):
    items = []
    while not (items and isinstance(items[-1], item_type)):
        items.append(await anext(stream))
    return items


def join_text(items):
    return "".join(item.text for item in items if isinstance(item, TextDelta))


def list_events(items):
    return [item for item in items if isinstance(item, Event)]


async def count_rows(delta):
    sql = "SELECT (SELECT count(*) FROM stream_readers), (SELECT count(*) FROM stream_replies)"
    return tuple(await delta._runtime.driver.run_query(lambda tx: tx.fetch_one(sql)))


async def test_text_is_live_across_processes_and_resumes_after_a_kill(store, tmp_path):
    with start_worker(store, tmp_path) as worker:
        async with Delta(store=store) as delta:
            async with aclosing(delta.stream("Write", agent="writer")) as stream:
                items = await read_until(stream, TextDelta)
            assert (join_text(items), await count_rows(delta)) == (WORDS[0], (0, 0))
            open_gates(tmp_path, 1)
            task_id = items[0].task_id
            async with aclosing(delta.attach_stream(task_id, after=items[-1].cursor)) as stream:
                items += await read_until(stream, TextDelta)
                assert join_text(items) == "".join(WORDS[:2])
                worker.kill()
                worker.wait()
                with start_worker(store, tmp_path):
                    retried = await read_until(stream, TextDelta)
                    assert "model_error" in [event.kind for event in list_events(retried)]
                    open_gates(tmp_path)
                    retried += [item async for item in stream]
            assert join_text(retried) == retried[-1].output == TEXT
            assert list_events(items + retried) == [e async for e in delta.events(task_id)]
            assert await count_rows(delta) == (0, 0)


async def test_attach_gets_live_text_of_a_goal_that_was_not_streamed(store, tmp_path):
    async with create_engine(store, tmp_path) as worker, Delta(store=store) as delta:
        blocked = await worker.send("Refund", agent="cashier")
        assert [item async for item in delta.attach_stream(blocked)][-1] == blocked
        async with aclosing(delta.attach_stream(blocked, until_ended=True)) as stream:
            await read_until(stream, Event)
            await wait_until(lambda: worker._runtime.worker.live_replies._remote_readers)
            await worker.approve(blocked.pending_approvals[0].id)
            items = await read_until(stream, TextDelta)
            assert join_text(items) == WORDS[0]
            open_gates(tmp_path)
            assert join_text(items + [item async for item in stream]) == TEXT


async def test_nothing_is_streamed_or_stored_when_nobody_is_attached():
    model = ScriptedModel(["Hello there."])
    async with Delta([Agent("writer")], model, ":memory:") as delta:
        await delta.send("Write")
        assert (model.requests[0].on_text, await count_rows(delta)) == (None, (0, 0))


async def test_a_stream_resumes_exactly_from_every_item_with_concurrent_subtasks():
    arrived = asyncio.Barrier(2)

    class InterleavingModel(ScriptedModel):
        async def request(self, request):
            if request.agent == "lead":
                return await super().request(request)
            for word in WORDS:
                await arrived.wait()
                request.on_text(word)
                await asyncio.sleep(0.01)
            return Reply(TEXT)

    calls = [call("delegate", agent=name, goal="Write") for name in ("left", "right")]
    model = InterleavingModel([calls, "All done now."], max_output_tokens=200)
    agents = [Agent(name, team="writers") for name in ("lead", "left", "right")]
    async with Delta(agents, model, ":memory:") as delta:
        *items, result = [item async for item in delta.stream("Go", agent="lead")]
        assert max(item.cursor.count("-") for item in items) == 2
        for index, item in enumerate(items, 1):
            resumed = items[:index] + [
                i async for i in delta.attach_stream(result, after=item.cursor)
            ]
            assert list_events(resumed) == list_events(items)
            for agent, expected in (("lead", "All done now."), ("left", TEXT), ("right", TEXT)):
                assert join_text(i for i in resumed[:-1] if i.agent == agent) == expected


async def test_a_typed_answer_streams_as_partial_values_across_engines(store, tmp_path):
    async with create_engine(store, tmp_path) as worker, Delta(store=store) as delta:
        [reporter] = [agent for agent in worker.agents if agent.name == "reporter"]
        open_gates(tmp_path, 1)
        async with aclosing(delta.stream("Report", agent=reporter)) as stream:
            partial = (await read_until(stream, PartialOutput))[-1]
            assert REPORT.title.startswith(partial.data["title"]) and partial.value is None
            open_gates(tmp_path)
            *rest, result = [item async for item in stream]
        assert [i.value for i in rest if isinstance(i, PartialOutput)][-1] == result.output


@pytest.mark.parametrize("reply", ['["a b", "c d"]', call("final_answer", result=["a b", "c d"])])
async def test_partial_values_of_a_list_grow_from_text_or_from_the_call(reply):
    agent = Agent("lister", output_type=list[str])
    async with Delta([agent], ScriptedModel([reply]), ":memory:") as delta:
        partials = [i async for i in delta.stream("List") if isinstance(i, PartialOutput)]
    assert [i.value for i in partials] == [i.data for i in partials]
    assert [i.value for i in (partials[0], *partials[-2:])] == [["a"], ["a b", "c"], ["a b", "c d"]]


async def test_partial_values_have_passed_the_output_guardrail():
    redact = Guardrail(on_output=lambda ctx, text: text.replace("4111 1111", "[card]"))
    agent = Agent("lister", output_type=list[str], guardrails=[redact])
    model = ScriptedModel([call("final_answer", result=["card 4111 1111 ok"])])
    async with Delta([agent], model, ":memory:") as delta:
        items = [item async for item in delta.stream("List")]
    assert [i.value for i in items if isinstance(i, PartialOutput)] == [["card [card] ok"]]
    assert "4111" not in repr([i.data for i in items if isinstance(i, Event | PartialOutput)])


@pytest.mark.parametrize(("agent", "expected"), [("guarded", "1"), ("hooked", "Redacted.")])
async def test_text_that_a_callback_may_replace_never_reaches_the_store(tmp_path, agent, expected):
    store = tmp_path / "delta.db"
    async with create_engine(store, tmp_path) as worker, Delta(store=store) as delta:
        reading = asyncio.create_task(read_until(delta.stream("Write", agent=agent), Result))
        await wait_until(lambda: worker._runtime.worker.live_replies._remote_readers)
        await asyncio.sleep(0.1)
        assert await count_rows(delta) == (1, 0)
        open_gates(tmp_path)
        assert join_text(await reading).split()[0] == expected


async def test_the_rows_of_a_killed_reader_are_deleted_when_it_expires(tmp_path):
    store = tmp_path / "delta.db"
    source = """
        import sys
        from delta_agents import SyncDelta, TextDelta
        for item in SyncDelta(store=sys.argv[1]).stream("Write", agent="writer"):
            if isinstance(item, TextDelta):
                print(item.text, flush=True)
    """
    async with create_engine(store, tmp_path) as worker:
        with start_python_process(source, store) as child:
            assert await asyncio.to_thread(child.stdout.readline) == f"{WORDS[0]}\n"
        assert await count_rows(worker) == (1, 1)
        with closing(sqlite3.connect(store)) as connection, connection:
            connection.execute("UPDATE stream_readers SET expires_at = 0")

        async def is_empty():
            return await count_rows(worker) == (0, 0)

        await wait_until(is_empty)


async def test_attach_rejects_an_unknown_task_and_a_malformed_cursor():
    async with Delta([Agent("writer")], ScriptedModel(["Hello"]), ":memory:") as delta:
        with pytest.raises(NotFoundError):
            await anext(delta.attach_stream("task_" + "0" * 20))
        with pytest.raises(InvalidArgumentError, match="not a stream cursor"):
            delta.attach_stream(await delta.send("Write"), after="5-x")


def test_a_sync_stream_resumes_from_a_cursor():
    with SyncDelta([Agent("writer")], ScriptedModel([TEXT]), ":memory:") as delta:
        first = next(item for item in delta.stream("Write") if isinstance(item, TextDelta))
        assert (
            first.text + join_text(delta.attach_stream(first.task_id, after=first.cursor)) == TEXT
        )


async def read_text_frame(response):
    async with aclosing(iter_frames(response)) as frames:
        async for frame_id, kind, data in frames:
            if kind == "text":
                return frame_id, data


async def test_http_resumes_from_last_event_id(store, tmp_path):
    goal, headers = {"goal": "Write", "agent": "writer"}, {"Idempotency-Key": "first"}
    async with (
        create_engine(store, tmp_path),
        hosting(create_app(Delta(store=store), token=ADMIN)) as address,
        client(address, ADMIN) as http,
    ):
        async with http.stream("POST", "/v1/stream", json=goal, headers=headers) as response:
            cursor, first = await read_text_frame(response)
        open_gates(tmp_path, 1)
        resume = {"Last-Event-ID": cursor}
        refused = await http.post("/v1/stream", json=goal, headers=resume)
        assert get_problem(refused) == (422, "invalid_argument")
        async with http.stream("POST", "/v1/stream", json=goal, headers=headers | resume) as again:
            cursor, second = await read_text_frame(again)
        open_gates(tmp_path)
        path = f"/v1/tasks/{first['task_id']}/stream"
        async with http.stream("GET", path, headers={"Last-Event-ID": cursor}) as response:
            frames = [frame async for frame in iter_frames(response)]
        rest = "".join(data["text"] for _, kind, data in frames if kind == "text")
        assert [first["text"], second["text"], rest] == [*WORDS[:2], "".join(WORDS[2:])]
        assert (await http.get(path, headers={"Last-Event-ID": frames[-1][0]})).status_code == 204
        assert get_problem(await http.get(path, params={"after": "x"}))[0] == 422


async def run_command(*arguments):
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "delta_agents", *map(str, arguments), stdout=asyncio.subprocess.PIPE
    )
    return child


async def test_the_attach_command_prints_live_text_and_resumes(tmp_path):
    store = tmp_path / "delta.db"
    async with create_engine(store, tmp_path) as worker:
        async with aclosing(worker.stream("Write", agent="writer")) as stream:
            task_id = (await anext(stream)).task_id
        child = await run_command("attach", task_id, "--json", "--store", store)
        while (item := json.loads(await child.stdout.readline()))["type"] != "text":
            pass
        child.kill()
        await child.wait()
        open_gates(tmp_path, 1)
        child = await run_command("attach", task_id, "--after", item["cursor"], "--store", store)
        assert (item["text"], await child.stdout.readexactly(4)) == (WORDS[0], b" two")
        open_gates(tmp_path)
        assert (await child.stdout.read()).decode().endswith(" thr😀e four.\n")
        assert await child.wait() == 0
