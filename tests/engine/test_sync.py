"""`SyncDelta` is the same engine for code that does not await."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.running import start_python_process, wait_until
from support.single_agent import make_clerk, make_per_task_model, make_refund_action

from delta_agents import Delta, DeltaError, NotFoundError, SyncDelta, TextDelta
from delta_agents.testing import call


@pytest.mark.parametrize("name", [name for name in dir(Delta) if not name.startswith("_")])
def test_sync_delta_offers_each_public_method_of_delta(name):
    theirs, ours = getattr(Delta, name), getattr(SyncDelta, name)
    assert not inspect.iscoroutinefunction(ours)
    if callable(theirs):
        assert inspect.signature(ours).parameters == inspect.signature(theirs).parameters


def test_a_script_can_send_approve_follow_and_stream(store):
    refund, paid = make_refund_action(approval=True)
    with SyncDelta(
        make_clerk(refund), make_per_task_model(["On it", call("refund", amount=5)], "Done"), store
    ) as d:
        *items, result = d.stream("Refund")
        d.approve(d.approvals()[0].id)
        assert [event.kind for event in d.events(result.task_id)][-1] == "completed"
        assert (d.wait(result).output, paid) == ("Done", [5])
        with pytest.raises(NotFoundError):
            d.inspect("task_0")
    assert "".join(item.text for item in items if isinstance(item, TextDelta)) == "On it"
    with pytest.raises(DeltaError, match="closed"):
        d.tasks()


def test_threads_can_share_one_engine(store):
    with (
        SyncDelta(make_clerk(), make_per_task_model("Done"), store) as delta,
        ThreadPoolExecutor(8) as threads,
    ):
        sent = list(threads.map(lambda n: delta.send("Go", key=str(n % 3)), range(24)))
    assert len({result.task_id for result in sent if result.output == "Done"}) == 24


async def test_it_works_where_a_loop_is_already_running_as_in_a_notebook():
    with SyncDelta(make_clerk(), make_per_task_model("Done"), ":memory:") as delta:
        assert delta.send("Go").output == "Done"


def test_closing_releases_a_thread_that_waits_or_follows_events():
    with ThreadPoolExecutor(2) as threads:
        with SyncDelta(make_clerk(), make_per_task_model("Done"), ":memory:", work=False) as delta:
            waiter = threads.submit(delta.send, "Go")
            events = delta.events()
            next(events)
            follower = threads.submit(list, events)
        with pytest.raises(DeltaError, match="closed"):
            waiter.result(30)
        assert follower.result(30) == []


SCRIPT = """
    import sys, threading, time
    from support.single_agent import make_clerk, make_per_task_model
    from delta_agents import SyncDelta
    from delta_agents.testing import call

    started = threading.Event()

    def pay() -> str:
        started.set()
        time.sleep(0.2)
        return "paid"

    delta = SyncDelta(make_clerk(pay), make_per_task_model(call("pay"), "Done"), sys.argv[1])
    print(delta.submit("Go").task_id)
    started.wait()
"""


def test_a_script_that_never_closes_its_engine_still_settles_its_calls_at_exit(tmp_path):
    with start_python_process(SCRIPT, tmp_path / "delta.db") as child:
        task_id = child.stdout.read().strip()
        assert child.wait() == 0
    with SyncDelta(store=tmp_path / "delta.db") as delta:
        state = delta.inspect(task_id)
    assert (state.status, state.executions[0].result) == ("running", "paid")


async def test_an_engine_that_nothing_refers_to_stops_taking_tasks(tmp_path):
    store = tmp_path / "delta.db"
    delta = SyncDelta(make_clerk(), make_per_task_model("Old code"), store)
    assert delta.send("Go").output == "Old code"
    delta = SyncDelta([], store=store)
    await wait_until(lambda: not delta.health().served_agents)
    delta.close()
