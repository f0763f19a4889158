"""What an action returns reaches the model as JSON, whatever its type."""

import collections
import enum
import ipaddress
import itertools
import json
import math
import sqlite3
import types
import uuid
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field, field_serializer
from support.single_agent import get_last_results, make_clerk

from delta_agents import ActionError, Delta, Phase, Workflow, action, limits, tool
from delta_agents.testing import ScriptedModel, call


class Status(enum.Enum):
    PAID = "paid"


@dataclass
class Line:
    price: Any


class Reading(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    value: Any = Field(serialization_alias="Value")
    card: str = "4242"
    token: SecretStr = SecretStr("hunter2")
    internal: int = Field(default=1, exclude=True)

    @field_serializer("card", when_used="json")
    def mask_card(self, card):
        return "masked"


class FailingReading(Reading):
    @computed_field
    def total(self) -> int:
        raise ValueError("hunter2")


@dataclass
class Receipt:
    id: int
    sent_at: date = field(init=False)


class RecordId:
    def __str__(self):
        return "66aa01"


class Client:
    def __init__(self):
        self.api_key = "hunter2"


class Unprintable:
    def __str__(self):
        raise RuntimeError("hunter2")


def build_cycle():
    items = [1]
    items.append(items)
    return items


def fetch_row(sql):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute(sql).fetchone()


MASKED = {"card": "masked", "token": "**********"}
FRAME = pd.DataFrame({"sku": ["a", "b"], "count": [1, 2]})
VALUES = {
    "set": ({3, 1, 2}, [1, 2, 3]),
    "path": (PurePosixPath("/a/b"), "/a/b"),
    "uuid": (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    "address": (ipaddress.ip_network("10.0.0.0/8"), "10.0.0.0/8"),
    "enum": (Status.PAID, "paid"),
    "dataclass": (Line(Decimal("1.10")), {"price": "1.10"}),
    "times": (
        [date(2027, 1, 2), datetime(2027, 1, 2, tzinfo=UTC), timedelta(seconds=5)],
        ["2027-01-02", "2027-01-02T00:00:00Z", "PT5S"],
    ),
    "user string": (collections.UserString("ab"), "ab"),
    "fraction": (Fraction(1, 3), "1/3"),
    "namespace": (types.SimpleNamespace(a=1, _b=2), {"a": 1}),
    "named tuple": (collections.namedtuple("Row", "id name")(1, "a"), {"id": 1, "name": "a"}),
    "views": ([{"a": 1}.values(), range(2), collections.deque([1])], [[1], [0, 1], [1]]),
    "generator": ((number for number in range(3)), [0, 1, 2]),
    "failing generator": (
        (1 // number for number in (1, 0)),
        [1, "<generator raised ZeroDivisionError>"],
    ),
    "keys": ({1: 1, Status.PAID: 2, ("a", 1): 3}, {"1": 1, "paid": 2, "a,1": 3}),
    "colliding keys": ({1: "a", "1": "b"}, [["1", "a"], ["1", "b"]]),
    "row": (fetch_row("SELECT 1 AS id, 'a' AS name"), {"id": 1, "name": "a"}),
    "row of a join": (fetch_row("SELECT 1 AS id, 2 AS id"), [["id", 1], ["id", 2]]),
    "not finite": ([math.nan, math.inf, -math.inf, None], ["NaN", "Infinity", "-Infinity", None]),
    "big integers": ([2**64 + 1, -(10**40) - 1], [2**64 + 1, -(10**40) - 1]),
    "huge integer": (10**5000, "1" + "0" * 5000),
    "model": (Reading(value=date(2027, 1, 2)), {"Value": "2027-01-02", **MASKED}),
    "model with NaN": (Reading(value=[math.nan]), {"Value": ["NaN"], **MASKED}),
    "model with an unknown type": (Reading(value=np.int64(7)), {"Value": 7, **MASKED}),
    "model with a failing field": (
        FailingReading(value=math.inf),
        {"Value": "Infinity", **MASKED, "total": "<FailingReading raised ValueError>"},
    ),
    "dataclass with an unassigned field": (Receipt(7), {"id": 7}),
    "secret": (SecretStr("hunter2"), "**********"),
    "object with __str__": (RecordId(), "66aa01"),
    "object without __str__": (Client(), "<Client>"),
    "object whose __str__ raises": (Unprintable(), "<Unprintable raised RuntimeError>"),
    "cycle": (build_cycle(), [1, "<circular reference>"]),
    "numpy scalars": ([np.int64(7), np.bool_(True), np.float32("nan")], [7, True, "NaN"]),
    "numpy array": (np.array([[1.5, np.inf]]), [[1.5, "Infinity"]]),
    "numpy dates": (np.datetime64("2027-01-02", "ns"), "2027-01-02T00:00:00.000000000"),
    "pandas scalars": (
        [pd.NA, pd.NaT, pd.Timestamp(2027, 1, 2)],
        [None, None, "2027-01-02T00:00:00"],
    ),
    "frame": (FRAME, [{"sku": "a", "count": 1}, {"sku": "b", "count": 2}]),
    "grouped frame": (
        FRAME.groupby("sku").sum(),
        [{"sku": "a", "count": 1}, {"sku": "b", "count": 2}],
    ),
    "series": (FRAME["count"], [1, 2]),
    "labelled series": (FRAME.set_index("sku")["count"], {"a": 1, "b": 2}),
    "date column": (pd.Series(pd.to_datetime(["2027-01-02", None])), ["2027-01-02T00:00:00", None]),
}


async def get_result(function):
    model = ScriptedModel([call("work"), "Done"])
    async with Delta(make_clerk(tool(function, name="work")), model, ":memory:") as delta:
        state = await delta.inspect((await delta.send("Go")).task_id)
    return get_last_results(model)[0], state.executions[0].status


@pytest.mark.parametrize("kind", VALUES)
async def test_a_nested_value_arrives_as_json_with_the_rest_of_the_result(kind):
    value, expected = VALUES[kind]
    model = ScriptedModel([call("work"), "Done"], context_window=10**6)
    work = action(lambda: {"id": 7, "value": value}, name="work")
    async with Delta(make_clerk(work), model, ":memory:") as delta:
        await delta.send("Go")
    assert json.loads(get_last_results(model)[0]) == {"id": 7, "value": expected}


async def test_a_cursor_is_read_in_the_thread_that_opened_it():
    connections = []

    def query():
        connections.append(sqlite3.connect(":memory:"))
        return connections.pop().execute("SELECT 1 UNION SELECT 2")

    assert await get_result(query) == ("[[1],[2]]", "succeeded")


async def test_a_generator_function_returns_its_items_or_its_error():
    def count():
        yield from (1, 2)

    async def count_async():
        yield 1
        yield 2

    def fail():
        yield 1
        raise ActionError("no stock")

    assert await get_result(count) == await get_result(count_async) == ("[1,2]", "succeeded")
    assert await get_result(fail) == ("Error: no stock", "failed")


async def test_an_infinite_iterator_stops_at_the_item_limit(monkeypatch):
    async def count_async():
        for number in itertools.count():
            yield number

    monkeypatch.setattr(limits, "RESULT_ITEMS", 3)
    for function in (lambda: itertools.count(), count_async):
        text, status = await get_result(function)
        assert text.startswith("[0,1,2]\n[Iteration stopped") and status == "succeeded"


async def test_infinity_and_a_big_integer_reach_a_workflow_and_its_caller(engine):
    @tool
    def get_limit() -> tuple[float, int]:
        return math.inf, 2**70 + 1

    flow = Workflow(
        "flow",
        [Phase("read", [get_limit])],
        output=lambda run: [run["get_limit"][0] == math.inf, *run["get_limit"]],
    )
    async with engine(make_clerk(get_limit, workflows=[flow])) as delta:
        assert (await delta.send(workflow="flow")).output == [True, "Infinity", 2**70 + 1]


async def test_a_workflow_output_is_converted_like_a_result():
    noop = tool(lambda: None, name="noop")
    output = {"id": RecordId(), "reading": Reading(value=math.nan)}
    flow = Workflow("flow", [Phase("read", [noop])], output=lambda run: output)
    async with Delta(make_clerk(noop, workflows=[flow]), store=":memory:") as delta:
        result = await delta.send(workflow="flow")
    assert result.output == {"id": "66aa01", "reading": {"Value": "NaN", **MASKED}}
