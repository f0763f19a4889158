"""A replay of each feature that gives a task its input or has a side effect."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import BaseModel

from delta_agents import (
    ActionError,
    Agent,
    Attachment,
    Budget,
    Context,
    Cost,
    Delta,
    Money,
    Phase,
    Price,
    Step,
    Workflow,
    action,
    evals,
    tool,
)
from delta_agents.mcp import MCPServer
from delta_agents.models import ModelError
from delta_agents.replay import Recording
from delta_agents.testing import ScriptedModel, call

SHOP_SERVER = Path(__file__).parents[1] / "ecosystem" / "shop_server.py"
MONEY_BUDGET = Budget(money=Money("1", "USD"))


class Customer(BaseModel):
    name: str = "anonymous"


def log_call(ctx, name):
    with ctx.resources.open("a") as call_log:
        print(name, file=call_log)


@action
def release(ctx: Context, result: str) -> None:
    """Release a reservation."""
    log_call(ctx, "release")


@action(compensate=release, estimated_cost=Cost(money=Money("0.25", "USD")))
def reserve(ctx: Context) -> str:
    """Reserve an item."""
    log_call(ctx, "reserve")
    return "R-1"


@action
def ship(ctx: Context, reservation: str) -> str:
    """Ship a reservation."""
    log_call(ctx, "ship")
    if reservation != "R-1":
        raise ActionError("No such reservation.")
    return "Shipped."


@action(approval=True)
def refund(ctx: Context) -> str:
    """Refund an order."""
    log_call(ctx, "refund")
    return "Refunded."


@tool
def get_invoice(ctx: Context, word_count: int = 0) -> object:
    """Get an invoice, as text or as a file."""
    log_call(ctx, "get_invoice")
    return "total " * word_count or {"file": Attachment(b"Total: 30", "invoice.txt")}


def create_workflow(name, get_reservation):
    shipment = Step(ship, lambda run: {"reservation": get_reservation(run)})
    return Workflow(name, [Phase("order", [reserve, shipment])])


def build_instructions(ctx: Context[Customer]):
    return f"Serve {ctx.deps.name}."


def create_agent(*servers):
    return Agent(
        "clerk",
        build_instructions,
        actions=[reserve, ship, refund, *servers],
        tools=[get_invoice],
        workflows=[
            create_workflow("valid", lambda run: run["reserve"]),
            create_workflow("invalid", lambda run: "R-0"),
        ],
        memory=True,
        history=True,
    )


def choose_reply(request):
    """Calls the tool that the goal names, and answers with the start of the result."""
    if (last := request.messages[-1]).role == "tool":
        return last.text[:60]
    goal = next(m.text for m in reversed(request.messages) if "Call " in m.text)
    name, _, arguments = goal.rpartition("Call ")[2].splitlines()[0].partition(" ")
    return call(name, **json.loads(arguments or "{}"))


def create_model(script=choose_reply):
    price = Price(input=3, output=15)
    return ScriptedModel(script, price=price, max_output_tokens=200, context_window=6000)


async def send_goal(delta, goal=None, **options):
    return await delta.send(goal, **{"key": "customer", "deps": Customer()} | options)


async def run_mcp_tool(delta):
    return await send_goal(delta, 'Call echo {"text": "Hello"}')


async def run_workflow(delta):
    return await send_goal(delta, workflow="valid")


async def run_compensation(delta):
    return await send_goal(delta, workflow="invalid")


async def run_with_attachments(delta):
    terms = Attachment(b"Pay within 30 days.", "terms.md")
    await send_goal(delta, "Call get_invoice", attachments=[Attachment(b"Earlier", "old.md")])
    return await send_goal(delta, "Call get_invoice", attachments=[terms])


async def run_with_deps(delta):
    return await send_goal(delta, "Call reserve", deps=Customer(name="Ann"))


async def run_recall(delta):
    await send_goal(delta, 'Call remember {"text": "Prefers window seats"}')
    return await send_goal(delta, 'Call recall {"query": "seats"}')


async def run_remember(delta):
    return await send_goal(delta, 'Call remember {"text": "Prefers window seats"}')


async def run_rejection(delta):
    blocked = await send_goal(delta, "Call refund")
    await delta.reject(blocked.pending_approvals[0].id, reason="Too late.")
    return await delta.wait(blocked)


async def run_retry(delta):
    failed = await send_goal(delta, "Call reserve\nFail once")
    assert failed.status == "failed"
    # This budget covers the last request, but not the call of the first attempt.
    return await delta.wait(await delta.retry(failed, budget=Budget(money=Money("0.1", "USD"))))


async def run_compaction(delta):
    for _ in range(9):
        task = await send_goal(delta, 'Call get_invoice {"word_count": 500}')
    assert (await delta.get_recording(task)).compaction
    return task


async def run_with_money_budget(delta):
    return await send_goal(delta, "Call reserve", budget=MONEY_BUDGET)


def dump_store(path):
    """Omits `endpoints`, which an idle engine writes on a timer."""
    with closing(sqlite3.connect(path)) as connection:
        return {row for row in connection.iterdump() if 'INTO "endpoints"' not in row}


def summarize_requests(requests):
    return [
        [request.instructions, repr(request.tools), *((m.role, m.text) for m in request.messages)]
        for request in requests
    ]


@pytest.mark.parametrize(
    ("run_task", "expected_calls"),
    [
        (run_mcp_tool, {"echo": "succeeded"}),
        (run_workflow, {"reserve": "succeeded", "ship": "succeeded"}),
        (run_compensation, {"reserve": "succeeded", "ship": "failed", "release": "succeeded"}),
        (run_with_attachments, {"get_invoice": "succeeded"}),
        (run_with_deps, {"reserve": "succeeded"}),
        (run_recall, {"recall": "succeeded"}),
        (run_remember, {"remember": "succeeded"}),
        (run_rejection, {"refund": "refused"}),
        (run_retry, {"reserve": "succeeded"}),
        (run_compaction, {"get_invoice": "succeeded"}),
        (run_with_money_budget, {"reserve": "succeeded"}),
    ],
)
async def test_unchanged_agent_replays_with_no_difference_action_or_write(
    run_task, expected_calls, tmp_path
):
    call_log, store = tmp_path / "calls", tmp_path / "delta.db"
    call_log.touch()
    errors = [ModelError("invalid request", fault="permanent", billed=False)]

    def fail_once(request):
        if errors and "Fail once" in request.messages[0].text and len(request.messages) > 1:
            raise errors.pop()
        return choose_reply(request)

    model, servers = create_model(fail_once), []
    if run_task is run_mcp_tool:
        servers = [MCPServer([sys.executable, SHOP_SERVER], cwd=tmp_path, approval=False)]
    async with Delta([create_agent(*servers)], model, store, resources=call_log) as delta:
        task = await run_task(delta)
        recorded_requests = summarize_requests(model.requests)
        calls_before, store_before = call_log.read_text(), dump_store(store)
        recording = Recording.model_validate_json(
            (await delta.get_recording(task)).model_dump_json()
        )
        online, offline = await delta.replay(task), await delta.replay(recording, offline=True)
        assert call_log.read_text() == calls_before
        changed_rows = dump_store(store) ^ store_before
    assert not [row for row in changed_rows if "(replay)'" not in row]  # Only its spend is stored.
    for result in (online, offline):
        assert result.differences == ()
        assert {c.replayed.action: c.replayed.outcome for c in result.calls} == expected_calls
        assert result.spent.money == result.recorded.spent.money
    assert offline.billed.tokens == 0
    replayed_requests = summarize_requests(model.requests)[len(recorded_requests) :]
    if recorded_requests:
        assert replayed_requests[-1] == recorded_requests[-1]


async def test_evaluation_bills_no_more_than_its_money_ceiling(tmp_path):
    call_log = tmp_path / "calls"
    async with Delta([create_agent()], create_model(), ":memory:", resources=call_log) as delta:
        task = await send_goal(delta, "Call get_invoice", budget=MONEY_BUDGET)
        dataset = await evals.build_dataset(delta, [task])
        ceiling = Budget(money=Money(task.spent.money.value * 4, "USD"))
        evaluation = await evals.evaluate_dataset(delta, dataset, repeat=6, ceiling=ceiling)
    assert 0 < evaluation.billed.money.value <= ceiling.money.value
    assert evaluation.failures and all("ceiling" in f[0] for f in evaluation.failures.values())
    assert call_log.read_text() == "get_invoice\n"
