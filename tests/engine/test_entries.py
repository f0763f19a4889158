"""The codec of journal entries, and its compatibility with stored journals."""

import json
import sqlite3
from contextlib import closing

import pytest

from delta_agents.governance.amount import Amount
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.entries.codec import Entry, Record, define_record, stored_as
from delta_agents.runtime.journal.reader import build_event
from delta_agents.text import dump_json
from proving import stored
from proving.simulator.run import simulate_seed


def assert_round_trip(rows):
    for kind, text in rows:
        entry = entries.decode_entry(kind, json.loads(text))
        assert (entry.kind, json.loads(dump_json(entry.to_stored()))) == (kind, json.loads(text))


def test_format_1_journals_round_trip(tmp_path):
    path = tmp_path / "store.db"
    path.write_bytes(stored.read_fixture("sqlite", 1))
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute("SELECT kind, data FROM journal").fetchall()
    assert len({kind for kind, _ in rows}) >= 10
    assert_round_trip(rows)


@pytest.mark.parametrize("seed", range(5))
def test_simulated_journals_round_trip(seed):
    assert_round_trip(row[-2:] for row in simulate_seed(seed).journal)


def test_defaults_are_omitted_and_fields_use_their_stored_keys():
    entry = entries.CallStarted(call_index=0, action="pay", non_idempotent=True, hold=Amount(5))
    assert entry.to_stored() == {"call": 0, "action": "pay", "once": True, "hold": {"tokens": 5}}


def test_an_explicit_null_differs_from_a_missing_key():
    late = {"call": 0, "happened": False, "correction": {}}
    assert_round_trip(("call_resolved", json.dumps(each)) for each in (late, late | {"by": None}))


def test_unknown_kinds_and_keys_are_ignored():
    assert type(entries.decode_entry("future_kind", {"x": 1})).__name__ == "UnknownEntry"
    assert entries.decode_entry("phase_started", {"phase": "draft", "x": 1}).phase == "draft"


def test_events_omit_private_fields():
    public = {"model": "m", "bound": 1, "cap": 2}
    text = json.dumps(public | {"pages": {"msg_1": "text"}, "previous_turn": 3})
    assert (
        build_event((1, "task_1", 2, "task_1", "a", "", "model_call", 0, text, None)).data == public
    )


def test_a_field_without_a_key_is_rejected():
    with pytest.raises(TypeError, match="has no JSON key"):

        @define_record
        class Invalid(Record):
            count: int


def test_a_duplicate_key_is_rejected():
    with pytest.raises(TypeError, match="two fields under one key"):

        @define_record
        class Invalid(entries.CallEntry):
            name: str = stored_as("action")


def test_a_duplicate_kind_is_rejected():
    with pytest.raises(TypeError, match="reuses the entry kind"):

        @define_record
        class Invalid(Entry):
            kind = "created"
