"""Users' code holds up neither the store nor the exit of the process."""

import asyncio
import threading

from support.running import start_python_process

from delta_agents import Agent, Delta, Phase, Step, Workflow, action
from delta_agents.testing import ScriptedModel


def test_the_process_exits_while_a_def_action_hangs(tmp_path):
    script = """
        import sys, threading
        from delta_agents import Agent, SyncDelta, action
        from delta_agents.testing import ScriptedModel, call
        started = threading.Event()

        @action
        def fetch_page() -> str:
            '''Never returns.'''
            started.set()
            threading.Event().wait()

        model = ScriptedModel([call("fetch_page")])
        delta = SyncDelta([Agent("clerk", actions=[fetch_page])], model, sys.argv[1], drain_ms=1)
        delta.submit("Go")
        started.wait()
    """
    with start_python_process(script, tmp_path / "delta.db") as child:
        assert child.wait() == 0

    async def list_unresolved_actions():
        async with Delta([], store=tmp_path / "delta.db") as delta:
            return [each.action for each in await delta.unresolved()]

    assert asyncio.run(list_unresolved_actions()) == ["fetch_page"]


async def test_on_error_runs_on_the_event_loop_for_an_error_in_a_transaction(engine):
    reports, error = [], KeyError("tea")

    @action
    def brew(kind: str) -> str:
        """Brew a drink."""
        return kind

    def choose_arguments(run):  # A workflow's functions run inside the transaction.
        raise error

    def record_error(reported):
        reports.append((reported, threading.current_thread()))

    workflow = Workflow("order", [Phase("brew", [Step(brew, choose_arguments)])])
    agent = Agent("clerk", actions=[brew], workflows=[workflow])
    async with engine(agent, ScriptedModel([]), on_error=record_error) as delta:
        result = await delta.send(workflow="order")
    assert result.status == "failed"
    assert reports == [(error, threading.current_thread())]
