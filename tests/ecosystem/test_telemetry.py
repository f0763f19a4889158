import asyncio
import hashlib
import json
import logging
import subprocess
import sys
from collections import Counter
from itertools import chain

import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, sampling
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from support.running import start_python_process

from delta_agents import (
    ActionError,
    Agent,
    Budget,
    Cost,
    Delta,
    Guardrail,
    Money,
    Price,
    SyncDelta,
    action,
)
from delta_agents.models import Reply, Usage
from delta_agents.models.base import ModelError
from delta_agents.runtime.worker.executor import BASE_PIPELINE
from delta_agents.testing import ScriptedModel, call


@action
def lookup(order: str) -> str:
    with trace.get_tracer("shop").start_as_current_span("SELECT"):
        return "private result"


def create_team():
    return [Agent("triage", "private instructions"), Agent("billing", actions=[lookup])]


def choose_reply(request):
    if len(request.messages) > 2:
        return "private answer"
    if request.agent == "triage":
        return call("delegate", agent="billing", goal="private subgoal")
    return call("lookup", order="private argument")


def list_span_edges(spans):
    names = {span.context.span_id: span.name for span in spans}
    return Counter((span.parent and names[span.parent.span_id], span.name) for span in spans)


TREE = {
    ("invoke_agent triage", "chat scripted"): 2,
    ("invoke_agent triage", "invoke_agent billing"): 1,
    ("invoke_agent billing", "chat scripted"): 2,
    ("invoke_agent billing", "execute_tool lookup"): 1,
    ("execute_tool lookup", "SELECT"): 1,
}


async def test_a_tree_is_one_trace_under_the_callers_span(engine, spans):
    async with engine(create_team(), ScriptedModel(choose_reply)) as delta:
        with trace.get_tracer("shop").start_as_current_span("POST"):
            await delta.send("private goal", agent="triage")
    assert list_span_edges(spans()) == {
        (None, "POST"): 1,
        ("POST", "invoke_agent triage"): 1,
        **TREE,
    }
    assert len({span.context.trace_id for span in spans()}) == 1


def test_the_callers_span_reaches_through_sync_delta(spans):
    with (
        SyncDelta(create_team(), ScriptedModel(choose_reply), ":memory:") as delta,
        trace.get_tracer("shop").start_as_current_span("POST"),
    ):
        delta.send("Go", agent="triage")
    assert list_span_edges(spans())["POST", "invoke_agent triage"] == 1


async def test_without_a_callers_span_each_tree_has_a_trace_of_its_own(engine, spans):
    with trace.get_tracer("shop").start_as_current_span("startup"):
        delta = await engine(create_team(), ScriptedModel(choose_reply)).open()
    await asyncio.gather(*(delta.send("Go", agent="triage", key=key) for key in "ab"))
    await delta.close()
    assert list_span_edges(spans())[None, "invoke_agent triage"] == 2
    assert sorted(Counter(span.context.trace_id for span in spans()).values()) == [1, 8, 8]


async def test_a_queued_goal_stays_in_the_trace_of_its_own_caller(engine, spans):
    go = asyncio.Event()

    async def answer(request):
        await go.wait()
        return "Done"

    async with engine([Agent("one")], ScriptedModel(answer)) as delta:
        for caller in ("first", "second"):
            with trace.get_tracer("shop").start_as_current_span(caller):
                last = await delta.submit(caller)
        go.set()
        await delta.wait(last)
    assert last.status == "queued"
    assert list_span_edges(spans())["second", "invoke_agent one"] == 1


async def test_spans_carry_usage_and_no_content_by_default(engine, spans):
    async with engine(create_team(), ScriptedModel(choose_reply)) as delta:
        result = await delta.send("private goal", agent="triage", key="customer-7")
    chats = [span.attributes for span in spans() if span.name == "chat scripted"]
    used = sum(c["gen_ai.usage.input_tokens"] + c["gen_ai.usage.output_tokens"] for c in chats)
    (root,) = (span for span in spans() if span.parent is None)
    assert used == root.attributes["delta_agents.spent.tokens"] == result.spent.tokens
    assert root.attributes["gen_ai.conversation.id"] == "customer-7"
    assert root.start_time <= min(span.start_time for span in spans())
    assert {c["gen_ai.response.finish_reasons"] for c in chats} == {("stop",), ("tool_call",)}
    assert "private" not in "".join(span.to_json() for span in spans())


async def test_every_gen_ai_name_is_in_the_conventions(engine, spans, measured):
    async with engine(create_team(), ScriptedModel(choose_reply), trace_content=True) as delta:
        await delta.send("Go", agent="triage", key="customer-7")
    points = measured()
    carriers = [*spans(), *chain(*points.values())]
    names = {*points, *(name for each in carriers for name in each.attributes)}
    # Version 0.1.0 of the GenAI conventions added these, and the package does not have them.
    added = ["gen_ai.token.modality", "gen_ai.execute_tool.duration"] + [
        f"gen_ai.client.inference.{name}"
        for name in (
            "duration",
            "usage.input_tokens",
            "usage.output_tokens",
            "operation.input_tokens",
            "operation.output_tokens",
        )
    ]
    known = [*vars(gen_ai_attributes).values(), *added]
    assert {name.partition(".")[0] for name in names} == {"gen_ai", "delta_agents"}
    assert [name for name in names if name.startswith("gen_ai") and name not in known] == []


async def test_content_is_traced_on_request(engine, spans):
    async with engine(create_team(), ScriptedModel(choose_reply), trace_content=True) as delta:
        await delta.send("private goal", agent="triage")
    last = {span.name: span.attributes for span in spans()}
    tool, chat = last["execute_tool lookup"], last["chat scripted"]
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"order": "private argument"}
    assert tool["gen_ai.tool.call.result"] == "private result"
    assert "private instructions" in chat["gen_ai.system_instructions"]
    kinds = [each["parts"][0]["type"] for each in json.loads(chat["gen_ai.input.messages"])]
    assert kinds[-2:] == ["tool_call", "tool_call_response"]
    assert "private answer" in last["invoke_agent triage"]["gen_ai.output.messages"]


async def test_traced_content_has_passed_the_guardrails(engine, spans):
    def redact(ctx, text):
        return text.replace("private", "[removed]")

    agent = Agent(
        "a",
        actions=[lookup],
        guardrails=[Guardrail(on_goal=redact, on_result=redact, on_output=redact)],
    )
    model = ScriptedModel([call("lookup", order="1"), "private answer"])
    async with engine([agent], model, trace_content=True) as delta:
        await delta.send("private goal")
    content = repr([dict(span.attributes) for span in spans()])
    assert all(f"[removed] {word}" in content for word in ("goal", "result", "answer"))
    assert "private" not in content


async def test_failures_are_named_without_their_text(engine, spans):
    @action
    def broken() -> str:
        raise ActionError("private")

    @action(idempotent=True, timeout_ms=10)
    async def slow() -> str:
        await asyncio.Event().wait()

    replies = [call("broken"), call("slow"), call("absent")]
    model = ScriptedModel([*replies, ModelError("private", fault="permanent")])
    async with engine([Agent("one", actions=[broken, slow])], model) as delta:
        result = await delta.send("Go")
    failed = {s.name: s.attributes["error.type"] for s in spans() if not s.status.is_ok}
    assert failed == {
        "execute_tool broken": "tool_error",
        "execute_tool slow": "timeout",
        "chat scripted": "permanent",
        "invoke_agent one": result.code,
    }
    assert list_span_edges(spans())["invoke_agent one", "call_refused"] == 1
    assert "private" not in "".join(span.to_json() for span in spans())


FIRST_WORKER = """
    import asyncio, sys
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export
    from delta_agents import Agent, Delta, action
    from delta_agents.testing import ScriptedModel, call

    def ids(span):
        return f"{span.context.trace_id} {span.parent.span_id} {span.name}\\n"

    provider = TracerProvider()
    exporter = export.ConsoleSpanExporter(formatter=ids)
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)

    @action(approval=True)
    def pay() -> str: ...

    async def main():
        model = ScriptedModel([call("pay")])
        async with Delta([Agent("one", actions=[pay])], model, sys.argv[1]) as delta:
            await delta.send("Pay")
            await asyncio.Event().wait()

    asyncio.run(main())
"""


async def test_a_trace_continues_in_another_process_after_a_kill(engine, store, spans):
    @action(approval=True)
    def pay() -> str:
        return "Paid"

    earlier = []
    with start_python_process(FIRST_WORKER, store) as worker:
        while not earlier or earlier[-1][2] != "approval_requested":
            earlier.append(worker.stdout.readline().split())
    async with engine([Agent("one", actions=[pay])], ScriptedModel(["Done"])) as delta:
        (approval,) = await delta.approvals()
        await delta.approve(approval.id)
        await delta.wait(approval.task_id)
    (task,) = (span.context for span in spans() if span.name == "invoke_agent one")
    assert [(int(each[0]), int(each[1]), each[2]) for each in earlier] == [
        (task.trace_id, task.span_id, name) for name in ("chat", "approval_requested")
    ]
    below = {name for parent, name in list_span_edges(spans()) if parent == "invoke_agent one"}
    assert below == {"approval_decided", "execute_tool pay", "chat scripted"}


async def test_a_sampler_keeps_or_drops_whole_trees(engine, tracing):
    spans = tracing(sampler=sampling.ParentBasedTraceIdRatio(0.5))
    async with engine(create_team(), ScriptedModel(choose_reply)) as delta:
        await asyncio.gather(*(delta.send("Go", agent="triage", key=f"k{n}") for n in range(40)))
    sizes = Counter(span.context.trace_id for span in spans())
    assert set(sizes.values()) == {8}
    assert len(sizes) < 40


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_broken_processor_does_not_harm_the_task(engine, spans, hook):
    broken = type("Broken", (SpanProcessor,), {hook: lambda *_, **__: 1 / 0})
    trace.get_tracer_provider().add_span_processor(broken())
    pay = action(lambda: "Paid", name="pay")
    async with engine([Agent("one", actions=[pay])], ScriptedModel([call("pay"), "Done"])) as delta:
        result = await delta.send("Go")
        (execution,) = (await delta.inspect(result.task_id)).executions
    assert (result.output, execution.result) == ("Done", "Paid")


@pytest.fixture
def measured(monkeypatch):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", provider)

    def points():
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}

    return points


async def test_cache_and_reasoning_tokens_reach_spans_and_counters(engine, spans, measured):
    reply = Reply("Done", usage=Usage(100, 50, 30, 20, reasoning_tokens=40))
    async with engine(create_team(), ScriptedModel([reply])) as delta:
        await delta.send("Go", agent="triage")
    [chat] = [span.attributes for span in spans() if span.name == "chat scripted"]
    expected_counts = {
        "cache_read.input_tokens": 30,
        "cache_write.input_tokens": 20,
        "reasoning.output_tokens": 40,
    }
    for name, count in expected_counts.items():
        assert chat[f"gen_ai.usage.{name}"] == count
        assert measured()[f"gen_ai.client.inference.usage.{name}"][0].value == count


@pytest.mark.parametrize("key", ["ann@example.com", "whatsapp:+15550100123"])
async def test_a_key_that_is_an_address_reaches_spans_as_its_digest(spans, key):
    async with Delta(create_team(), ScriptedModel(["Done"]), ":memory:") as delta:
        await delta.send("Go", agent="triage", key=key)
    ids = {span.attributes["gen_ai.conversation.id"] for span in spans()}
    assert ids == {hashlib.sha256(key.encode()).hexdigest()}


async def test_metrics_add_up_to_what_was_spent(engine, measured):
    model = ScriptedModel(choose_reply, price=Price(input=2, output=8))
    async with engine(create_team(), model) as delta:
        result = await delta.send("Go", agent="triage")
        await delta.send("Go", agent="triage", budget=Budget(tokens=1))
    points = measured()
    prefix, totals = "gen_ai.client.inference", ("input_tokens", "output_tokens")
    counted = sum(each.value for name in totals for each in points[f"{prefix}.usage.{name}"])
    sampled = sum(each.sum for name in totals for each in points[f"{prefix}.operation.{name}"])
    assert counted == sampled == result.spent.tokens
    assert sum(each.count for each in points[f"{prefix}.duration"]) == 4
    assert sum(each.count for each in points["gen_ai.execute_tool.duration"]) == 1
    money = sum(each.value for each in points["delta_agents.money"])
    assert money == pytest.approx(float(result.spent.money.value))
    ends = [each.attributes.get("error.type", "") for each in points["delta_agents.tasks"]]
    assert sorted(ends) == ["", "", "budget_exhausted"]


async def test_a_charge_that_is_taken_back_leaves_the_money_metric(engine, measured):
    losses = [asyncio.CancelledError()]

    @action(estimated_cost=Cost(money=Money(4, "USD")))
    async def pay() -> str:
        if losses:
            raise losses.pop()
        return "Paid"

    model = ScriptedModel([call("pay"), "Done"], price=Price(input=0, output=0))
    async with engine([Agent("one", actions=[pay])], model) as delta:
        lost = await delta.send("Go")
        await delta.resolve(lost.unresolved[0].id, happened=False)
        assert (await delta.wait(lost)).spent.money == Money(4, "USD")
    assert [each.value for each in measured()["delta_agents.money"]] == [4]


async def test_with_no_provider_nothing_observes_the_engine(engine):
    async with engine(create_team(), ScriptedModel(choose_reply)) as delta:
        assert set(delta._runtime.pipelines.values()) == {BASE_PIPELINE}


def test_an_engine_does_not_import_opentelemetry():
    source = (
        "import sys, delta_agents; delta_agents.SyncDelta(store=':memory:').open();"
        "assert 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", source], check=True)


async def test_the_log_has_an_exceptions_type_and_origin_but_not_its_text(engine, caplog):
    @action
    def pay() -> str:
        raise ValueError("private")

    seen, model = [], ScriptedModel([call("pay"), "Sorry"])
    async with engine([Agent("one", actions=[pay])], model, on_error=seen.append) as delta:
        await delta.send("Go")
    ((logger, level, text),) = caplog.record_tuples
    assert (logger, level) == ("delta_agents", logging.WARNING)
    assert "action pay raised ValueError" in text and "private" not in text
    assert [str(error) for error in seen] == ["private"]
