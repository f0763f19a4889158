"""Keys: one instance of the team per customer, with its own deps and history."""

import asyncio
import sqlite3
import threading
from decimal import Decimal

import pydantic
import pytest
from support.team import (
    LARGE_BUDGET,
    Gate,
    echo_results,
    get_agent_requests,
    get_goal,
    get_prompt_text,
    get_roster_entry,
    make_delegate_call,
    make_team,
    make_team_model,
)

from delta_agents import Agent, Context, InvalidArgumentError, NotFoundError, action
from delta_agents.testing import call


class Customer(pydantic.BaseModel):
    id: str
    credit: Decimal


async def test_each_key_has_its_own_task_queue_roster_and_mail(engine):
    gate = Gate()
    async with engine(make_team("a", "b"), make_team_model(a=[gate], b=[get_prompt_text])) as delta:
        started = [await delta.submit(f"{k}'s secret", agent="a", key=k) for k in ("ann", "bob")]
        assert [each.status for each in started] == ["running"] * 2
        await delta.message("ann's mail", sender="a", to="b", key="ann")
        for key in ("bob", "ANN", None):
            assert "ann" not in (await delta.send("go", agent="b", key=key)).output
            assert await delta.inbox("b", key=key) == await delta.outbox("a", key=key) == []
        assert (await get_roster_entry(delta, "a")).status == "idle"
        assert (await get_roster_entry(delta, "a", "bob")).goal == "bob's secret"
        assert "ann's mail" in (await delta.send("go", agent="b", key="ann")).output
        with pytest.raises(NotFoundError):
            await delta.message("hi", to="b", key="bob", task_id=started[0].task_id)
        gate.open_gate()


async def test_a_model_cannot_unsend_its_agents_mail_of_another_key(engine):
    model = make_team_model(
        a=[lambda _: call("unsend_message", message_id=message.id), echo_results]
    )
    async with engine(make_team("a", "b"), model) as delta:
        message = await delta.message("hi", sender="a", to="b", key="ann")
        assert "no message" in (await delta.send("go", agent="a", key="bob")).output
        assert await delta.inbox("b", key="ann") == [message]


async def test_subtasks_inherit_the_key_and_idempotency_keys_stay_within_it(engine):
    async with engine(
        make_team("a", "b"), make_team_model(a=[make_delegate_call("b"), echo_results], b=["ok"])
    ) as delta:
        for key in ("ann", "bob"):
            await delta.send("go", agent="a", key=key, idempotency_key="same")
            assert [task.agent for task in await delta.tasks(key=key)] == ["b", "a"]


@pytest.mark.parametrize("key", ["", " ", 7, "a\0b", "k" * 257], ids=lambda key: ascii(key)[:8])
async def test_a_key_that_is_empty_or_not_a_name_raises_everywhere(engine, key):
    async with engine(make_team("a"), make_team_model()) as delta:
        for attempt in (
            lambda: delta.send("go", key=key),
            lambda: delta.message("hi", to="a", key=key),
            lambda: delta.inbox("a", key=key),
            lambda: delta.roster(key=key),
            lambda: delta.memories("a", key=key),
            lambda: delta.tasks(key=key),
        ):
            with pytest.raises(InvalidArgumentError, match="key"):
                await attempt()


@pytest.mark.parametrize(
    "deps",
    [{"id": "cus_77", "n": [1]}, Customer(id="cus_77", credit="1.10")],
    ids=["json", "model"],
)
async def test_deps_reach_a_subtask_after_a_restart_and_never_a_model(engine, deps):
    got = []

    @action(approval=True)
    async def whoami(ctx: Context) -> str:
        got.append((ctx.deps, ctx.key, ctx.resources))
        return "ok"

    agents = [Agent("a"), Agent("b", actions=[whoami])]
    model = make_team_model(
        a=[make_delegate_call("b"), echo_results], b=[call("whoami"), echo_results]
    )
    async with engine(agents, model, resources="old pool") as delta:
        blocked = await delta.send("go", agent="a", key="k", deps=deps)
    async with engine(agents, model, resources=(pool := threading.Lock())) as delta:
        await delta.approve(blocked.pending_approvals[0].id)
        await delta.wait(blocked)
        assert "old pool" not in repr([event async for event in delta.events(follow=False)])
    assert got == [(deps, "k", pool)]
    assert "cus_77" not in repr(model.requests)


async def test_neither_a_model_nor_an_action_can_change_deps(engine):
    @action
    async def spoil(ctx: Context) -> str:
        was, ctx.deps["id"] = ctx.deps["id"], "spoilt"
        return was

    model = make_team_model(
        a=[
            call("spoil"),
            make_delegate_call("b", deps={"id": "forged"}),
            make_delegate_call("b"),
            echo_results,
        ],
        b=[call("spoil"), echo_results],
    )
    async with engine(make_team("a", "b", actions=[spoil]), model) as delta:
        await delta.send("go", agent="a", deps={"id": "real"}, budget=LARGE_BUDGET)
    assert set(map(echo_results, get_agent_requests(model, "b"))) == {"", "real"}


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr


@pytest.mark.parametrize(
    "deps",
    [Login(token="s3cret"), {"token": pydantic.SecretStr("s3cret")}, {"db": sqlite3.connect}],
    ids=["secret in a model", "secret in a dict", "live object"],
)
async def test_deps_that_would_not_survive_the_store_are_refused(engine, deps):
    async with engine(make_team("a"), make_team_model(a=["ok"])) as delta:
        with pytest.raises(InvalidArgumentError, match="deps"):
            await delta.send("go", deps=deps)


def echo_last_message(request):
    return f"re {request.messages[-1].text}"


async def test_history_is_the_keys_latest_goals_and_answers(engine):
    model = make_team_model(a=[echo_last_message])
    async with engine(make_team("a", history=2), model) as delta:
        await delta.send("bob's", key="bob")
        sent = [await delta.submit(goal, key="ann") for goal in "1234"]
        await delta.wait(sent[-1])
        assert get_prompt_text(model.requests[-1]).splitlines() == ["2", "re 2", "3", "re 3", "4"]
        for goal in ("no key", "still none"):
            await delta.send(goal)
            assert get_prompt_text(model.requests[-1]) == goal


async def test_history_leaves_out_other_agents_tasks(engine):
    model = make_team_model(a=[echo_last_message], b=[echo_last_message])
    async with engine([Agent("a", history=5, team="x"), Agent("b", team="y")], model) as delta:
        await delta.send("for b", agent="b", key="k")
        await delta.send("go", agent="a", key="k")
    assert get_prompt_text(model.requests[-1]) == "go"


async def test_subtasks_neither_get_history_nor_add_to_it(engine):
    model = make_team_model(a=[make_delegate_call("b", "internal"), echo_results], b=["ok"])
    async with engine([Agent("a"), Agent("b", history=5)], model) as delta:
        for agent in "bab":
            await delta.send(f"for {agent}", agent=agent, key="k")
    _, subtask, last = get_agent_requests(model, "b")
    assert get_goal(subtask) == "internal"
    assert "internal" not in get_prompt_text(last)


async def test_blocking_actions_of_many_keys_overlap(engine):
    everyone = threading.Barrier(100, timeout=60)

    @action
    def block() -> int:
        return everyone.wait()

    async with engine(
        make_team("a", actions=[block]), make_team_model(a=[call("block"), echo_results])
    ) as delta:
        done = await asyncio.gather(*(delta.send("go", key=f"k{n}") for n in range(100)))
    assert sorted(int(each.output) for each in done) == list(range(100))
