"""docs/events.md lists the kinds and fields of the journal's entry classes."""

import json
import re
from dataclasses import fields
from pathlib import Path

from delta_agents import Event
from delta_agents.runtime.journal.entries import ENTRY_CLASSES
from delta_agents.runtime.journal.task_spec import TaskSpec
from proving.simulator.run import simulate_seed

PAGE = (Path(__file__).parents[1] / "docs" / "events.md").read_text()
COMMON_SECTION, _, KIND_SECTIONS = PAGE.partition("\n## Tasks\n")
OMITTED_FIELDS = set(re.findall(r"`(\w+)`", COMMON_SECTION.partition("Events omit")[2]))
FIELD_CELLS = dict(re.findall(r"^\| `(\w+)` \|.+\|(.+)\|$", KIND_SECTIONS, re.MULTILINE))


def iter_stored_keys(record_class):
    """Yield each JSON key of `record_class`, with the dataclass field that declares it."""
    for field in fields(record_class):
        if field_format := field.metadata["format"]:
            if field_format.key:
                yield field_format.key, field
            elif field_format.codec:
                yield from iter_stored_keys(field_format.codec)
            else:
                yield from ((key, field) for key in TaskSpec.__annotations__)


def test_every_kind_is_documented():
    assert FIELD_CELLS.keys() == ENTRY_CLASSES.keys()


def test_documented_fields_equal_the_public_fields():
    # Kinds share declarations that not all of them use: `failed` never has an `output`. So each
    # declaration must be documented for at least one kind.
    declared, documented = set(), set()
    for kind, entry_class in ENTRY_CLASSES.items():
        fields_by_key = dict(iter_stored_keys(entry_class))
        public_keys = fields_by_key.keys() - set(entry_class.private_keys)
        documented_keys = set(re.findall(r"`(\w+)\??`", FIELD_CELLS[kind]))
        assert documented_keys <= public_keys, kind
        declared |= {(key, fields_by_key[key]) for key in public_keys}
        documented |= {(key, fields_by_key[key]) for key in documented_keys}
    assert [key for key, _ in declared - documented] == []


def test_omitted_fields_equal_the_private_fields():
    private_keys = {key for each in ENTRY_CLASSES.values() for key in each.private_keys}
    assert private_keys == OMITTED_FIELDS


def test_recorded_entries_have_the_required_fields_and_no_undocumented_ones():
    recorded = {
        (kind, frozenset(json.loads(data)))
        for seed in range(15)
        for *_, kind, data in simulate_seed(seed).journal
    }
    undocumented, missing = set(), set()
    for kind, names in recorded:
        required = set(re.findall(r"`(\w+)`", FIELD_CELLS[kind]))
        optional = set(re.findall(r"`(\w+)\?`", FIELD_CELLS[kind]))
        undocumented |= {(kind, name) for name in names - required - optional - OMITTED_FIELDS}
        missing |= {(kind, name) for name in required - names}
    assert (undocumented, missing) == (set(), set())
    assert len({kind for kind, _ in recorded}) >= 20


def test_every_attribute_of_event_is_documented():
    table = "".join(re.findall(r"^\|[^|]+\|", COMMON_SECTION, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", table)) == {field.name for field in fields(Event)}
