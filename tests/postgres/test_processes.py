"""The guarantees hold between separate processes, on both stores."""

import json

from support.running import wait_until
from support.workers import build_reply, encode_plan, make_team, read_line

from delta_agents import Account, Budget, Money
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel

PLENTY = Budget(tokens=500_000)
CLIENT = """
    import asyncio, json, pathlib, sys
    from delta_agents import *
    from support.running import wait_until
    from support.workers import encode_plan

    async def main(store, gate, expression, name):
        async with Delta([], store=store) as delta:
            print("ready", flush=True)
            await wait_until(pathlib.Path(gate).exists)
            calls = eval(expression, {**globals(), "delta": delta, "name": name})
            found = await asyncio.gather(*calls, return_exceptions=True)
            print(json.dumps([
                f"{type(x).__name__}: {x}" if isinstance(x, Exception)
                else [x.status, x.code, x.message_id or x.task_id] if isinstance(x, Result)
                else x.state
                for x in found
            ]))

    asyncio.run(main(*sys.argv[1:]))
"""


async def from_two_processes(workers, calls):
    """What each process got from making the calls at the same moment as the other."""
    clients = [
        workers.spawn_process(CLIENT, workers.directory / "go", calls, name) for name in "ab"
    ]
    for client in clients:
        assert await read_line(client) == "ready"
    workers.open_gate("go")
    return [json.loads(await read_line(client)) for client in clients]


async def test_an_account_keeps_its_ceiling_across_processes_and_a_kill(engine, workers, store):
    victim, _ = await workers.start_workers({}, {})
    ceiling = Money("0.02", "USD")
    async with engine(accounts=[Account("daily", Budget(money=ceiling), None)]) as delta:
        first, second = await from_two_processes(
            workers,
            "[delta.submit(encode_plan(clerk=[['look', {'until': 'end'}]]), agent='clerk',"
            " key=f'{name}{n}', account='daily', budget=Budget(money=Money('0.30', 'USD')))"
            " for n in range(40)]",
        )

        async def has_spent():
            return (await delta.get_account("daily")).spent.tokens

        await wait_until(has_spent)
        victim.kill()
        workers.open_gate("end")
        results = [await delta.wait(task_id) for _, _, task_id in first + second]
        assert {"budget_exhausted"} <= {each.code for each in results} <= {None, "budget_exhausted"}
        tokens = sum(each.spent.tokens for each in results)
        money = sum(each.spent.money.value for each in results)
        [account] = await delta.accounts()
        assert account.spent.money.value == money > 0
        assert account.remaining.money.value == ceiling.value - money > 0
        for by, names in {"agent": ["clerk"], "model": ["scripted"], "account": ["daily"]}.items():
            assert [line.name for line in await delta.spend(by)] == names
        for by in ("agent", "model", "key", "account", "day"):
            lines = await delta.spend(by)
            assert sum(line.tokens for line in lines) == tokens
            assert sum(line.money[0].value for line in lines) == money
    assert await check_store(store) == []


async def test_of_two_processes_that_decide_an_approval_one_counts(engine, workers):
    await workers.start_workers()
    async with engine() as delta:
        goals = [encode_plan(clerk=[["refund", {"order": str(n)}]]) for n in range(9)]
        blocked = [await delta.send(goal, agent="clerk", key=goal) for goal in goals]
        await delta.abort(blocked[-1])
        ids = [each.pending_approvals[0].id for each in blocked]
        first, second = await from_two_processes(
            workers, f"[delta.approve(each, by=name) for each in {ids}]"
        )
        assert "void" in first.pop() and "void" in second.pop()
        for loser, winner in map(sorted, zip(first, second, strict=True)):
            assert winner == "approved"
            assert loser.startswith("ConflictError") and "already decided by" in loser
        for each in blocked[:-1]:
            assert (await delta.wait(each)).output == "refunded"
    assert sorted(order for order, _ in workers.get_logged_calls("refund")) == list("01234567")


async def test_an_action_that_outlasts_the_lease_and_blocks_the_loop_runs_once(engine, workers):
    await workers.start_workers({}, {})
    async with engine() as delta:
        task = await delta.submit(encode_plan(clerk=[["hog", {"until": "end"}]]), agent="clerk")
        await workers.wait_for_calls("hog")
        assert (await delta.wait(task, timeout_ms=2500)).status == "running"
        workers.open_gate("end")
        assert (await delta.wait(task)).output == "done"
        assert "recovered" not in [event.kind async for event in delta.events(task.task_id)]
    assert len(workers.get_logged_calls("hog")) == 1


async def test_a_hundred_submits_from_two_processes_make_one_task_and_a_queue(engine, workers):
    async with engine(make_team(workers.directory), ScriptedModel([]), work=False) as delta:
        first, second = await from_two_processes(
            workers,
            "[delta.submit(encode_plan(clerk=[['pay', {'order': f'{name}{n}'}]]), agent='clerk')"
            " for n in range(50)]",
        )
        [task] = await delta.tasks()
        queued = await delta.inbox("clerk")
        assert len(queued) == 99
        assert {each[2] for each in first + second} == {task.id, *(each.id for each in queued)}

        await workers.start_workers({}, {})
        assert (await delta.wait(queued[-1].id)).status == "completed"
    goals = [task.goal, *(each.payload for each in queued)]
    orders = [json.loads(goal)["clerk"][0][1]["order"] for goal in goals]
    assert [order for order, _ in workers.get_logged_calls("pay")] == orders


async def test_aborting_a_root_stops_a_grandchild_in_another_process(engine, workers, store):
    [runner] = await workers.start_workers({"agents": ["runner"]})
    goal = encode_plan(
        boss=[["delegate", {"agent": "clerk"}]],
        clerk=[["delegate", {"agent": "runner"}]],
        runner=[["pay", {"order": "first", "until": "never"}], ["pay", {"order": "second"}]],
    )
    async with engine(
        make_team(workers.directory, ["boss", "clerk"]), ScriptedModel(build_reply)
    ) as delta:
        root = await delta.submit(goal, agent="boss", budget=PLENTY)
        await workers.wait_for_calls("pay")
        await delta.abort(root)
        assert await workers.wait_for_calls("cancelled") == [("first", runner.pid)]
        assert [task.status for task in await delta.tasks()] == ["aborted"] * 3
        assert (await delta.send(encode_plan(), agent="runner")).output == "done"
    assert workers.get_logged_calls("pay") == [("first", runner.pid)]
    assert await check_store(store) == []


async def test_a_task_that_kills_each_worker_fails_and_its_queue_goes_on(engine, workers):
    async with engine(make_team(workers.directory), ScriptedModel([]), work=False) as delta:
        poison = await delta.submit(encode_plan(clerk=[["crash", {}]]), agent="clerk")
        behind = await delta.submit(encode_plan(clerk=[["pay", {"order": "A"}]]), agent="clerk")
        for _ in range(5):
            workers.launch_worker()
        assert (await delta.wait(behind)).output == "paid"
        assert (await delta.wait(poison)).code == "crash_loop"
    assert len({pid for _, pid in workers.get_logged_calls("crash")}) == 4


async def test_a_task_goes_to_the_worker_that_has_its_agent(engine, workers):
    boss, clerk = await workers.start_workers({"agents": ["boss"]}, {"agents": ["clerk"]})
    async with engine() as client:
        assert (await client.health()).served_agents == ("boss", "clerk")
        for name in ("boss", "clerk") * 3:
            await client.send(encode_plan(**{name: [["pay", {"order": name}]]}), agent=name)
        assert (await client.health()).running_here == 0
    assert workers.get_logged_calls("pay") == [("boss", boss.pid), ("clerk", clerk.pid)] * 3


async def test_workers_with_a_limit_share_a_backlog(engine, workers):
    children = await workers.start_workers({"concurrency": 3}, {"concurrency": 3})
    goal = encode_plan(clerk=[["look", {"until": "end"}]])
    async with engine() as client:
        sent = [await client.submit(goal, agent="clerk", key=str(n)) for n in range(12)]
        await wait_until(lambda: len(workers.get_logged_calls("look")) >= 6)
        pids = sorted(pid for _, pid in workers.get_logged_calls("look"))
        assert pids == sorted([child.pid for child in children] * 3)
        workers.open_gate("end")
        assert [(await client.wait(each)).output for each in sent] == ["seen"] * 12
