"""A transaction may wait for its key's lock, and no task is charged for that."""

import asyncio
from datetime import timedelta

import psycopg
from support.single_agent import Latch
from support.team import make_delegate_call, make_team_model

from delta_agents import Agent, Delta
from delta_agents.store.postgres.address import Address
from delta_agents.testing import call


async def test_a_subtask_is_charged_no_more_time_than_it_lived(postgres_store):
    latch, lock = Latch(), Address(postgres_store).compute_lock_id("key", "k")
    agents = [Agent("lead"), Agent("clerk", actions=[latch.make_action()])]
    model = make_team_model(lead=[make_delegate_call("clerk")], clerk=[call("slow")])
    async with Delta(agents, model, postgres_store) as delta, Delta(store=postgres_store) as other:
        with psycopg.connect(postgres_store.partition("?")[0]) as holder:
            holder.execute("SELECT pg_advisory_xact_lock(%s)", [lock])
            submitting = asyncio.create_task(delta.submit("Go", agent="lead", key="k"))
            await asyncio.sleep(0.6)
        sent = await submitting
        await latch.reached.wait()
        await other.abort(sent)
        [child] = (await other.inspect(sent.task_id)).children
    charged = timedelta(milliseconds=child.spent.duration_ms)
    assert charged <= child.ended_at - child.created_at + timedelta(milliseconds=300)
