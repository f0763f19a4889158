"""The two tables of hosts in docs/models.md say what the profiles do."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from delta_agents.models.hosts import HOSTS, UNKNOWN_HOST, Host

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
API_NAMES = {"chat": "Chat Completions", "responses": "Responses", "anthropic": "Messages"}
ADDRESS_FIELDS = {"name", "wire", "url", "url_variable", "url_suffix", "domains", "key_variables"}
# `fixed_prices` decides whether a price list applies.
UNLISTED_FIELDS = {"catalog"}


def join_names(names):
    return " and ".join(f"`{name}`" for name in names)


DESCRIPTIONS = {
    "fixed_prices": lambda _: "listed prices apply",
    "max_output_tokens": "a default cap of {:,}".format,
    "chat_cap_field": "the Chat cap is `{}`".format,
    "cap_needs_chat": lambda _: "its other APIs are refused, as their cap may leave out reasoning",
    "lists_context_length": lambda _: "the context window is read from the server",
    "strict_tools": lambda _: "strict schemas",
    "counter": lambda _: "a token counter",
    "image_tokens": "an image is held at {:,} tokens".format,
    "reads_pdfs": lambda _: "reads PDFs",
    "standard_tier": "the service tier is set to `{}`".format,
    "chat_reasoning_fields": lambda names: (
        f"reasoning goes back in {join_names(names)}" if names else "no reasoning goes back"
    ),
    "chat_accepts_any_role_order": lambda _: "any order of roles",
    "rejects_invalid_calls": lambda _: "holds leave room to correct a rejected call",
    "chat_cache_control_models": "`{}` models get `cache_control`".format,
    "foreign_turn": lambda added: f"a turn without reasoning gets an empty {join_names(added)}",
    "foreign_call": lambda added: f"an unsigned call gets a placeholder {join_names(added)}",
}


def read_table(heading):
    """Return the cells of the first table after `heading`, by the name in its first column."""
    table = re.search(r"(^\|.*\n)+", MANUAL.partition(f"{heading}\n")[2], re.MULTILINE)[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    cells_by_name = {re.match(r"`([\w-]+)", name)[1]: cells for name, *cells in rows}
    assert len(cells_by_name) == len(rows)
    return cells_by_name


def describe_deviations(host):
    return "; ".join(
        describe(getattr(host, name))
        for name, describe in DESCRIPTIONS.items()
        if getattr(host, name) != getattr(UNKNOWN_HOST, name)
    )


def test_every_profile_field_has_a_description():
    assert {field.name for field in fields(Host)} == {
        *DESCRIPTIONS,
        *ADDRESS_FIELDS,
        *UNLISTED_FIELDS,
    }


def test_the_manual_lists_exactly_the_deviations_of_each_profile():
    expected = {name: [describe_deviations(host)] for name, host in HOSTS.items()}
    assert read_table("## How hosts differ") == expected


@pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
def test_the_manual_gives_each_hosts_api_and_environment_variables(host):
    api, keys, address = read_table("# Models")[host.name]
    assert api == API_NAMES[host.wire]
    assert tuple(re.findall(r"`([A-Z_]+)`", keys)) == host.key_variables
    assert re.findall(r"`([A-Z_]+)`", address) == ([host.url_variable] if host.url_variable else [])
