"""Requests just under each limit are taken, and those over it are refused unread."""

import asyncio
import base64
import json
from pathlib import Path

import pytest
from server.shop import ADMIN, get_problem

from delta_agents.server.access import auth
from delta_agents.server.web import routing

JSON = {"Content-Type": "application/json"}
TOO_LARGE = (413, "limit")
BODIES = {
    "/v1/messages": ({"payload": "Hello", "to": "billing"}, 4_000_000),
    "/v1/tasks": ({"goal": "Hello", "agent": "billing"}, 32_000_000),
}


def build_nested(levels):
    return "[" * levels + "1" + "]" * levels


def test_the_manual_states_these_limits():
    table = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    assert f"{routing.BODY_BYTES:,} bytes, or {routing.GOAL_BODY_BYTES:,} for a goal" in table
    assert f"sign-in | {auth.SESSION_SECONDS // 3600} hours" in table


@pytest.mark.parametrize("path", BODIES)
async def test_four_megabytes_are_taken_and_one_byte_more_is_not(site, path):
    body = json.dumps(BODIES[path][0]).ljust(4_000_000)
    assert (await site.admin.post(path, content=body, headers=JSON)).is_success
    more = body + " " * (1 if path == "/v1/messages" else 100)  # A goal's letters may be base64.
    assert get_problem(await site.admin.post(path, content=more, headers=JSON)) == TOO_LARGE


async def test_a_goal_can_carry_the_largest_attachment(site):
    async def send(size):
        file = {"data": base64.b64encode(b"x" * size).decode()}
        return await site.admin.post(
            "/v1/tasks", json=BODIES["/v1/tasks"][0] | {"attachments": [file]}
        )

    assert (await send(20_000_000)).is_success
    assert get_problem(await send(20_000_001)) == TOO_LARGE


@pytest.mark.parametrize(
    ("path", "most"), [*((p, most) for p, (_, most) in BODIES.items()), ("/login", 4096)]
)
async def test_a_body_declared_too_large_is_refused_before_it_is_sent(site, path, most):
    host, port = site.address.removeprefix("http://").split(":")
    kind = "application/x-www-form-urlencoded" if path == "/login" else "application/json"
    for size in (most + 1, 10**18):
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(
            f"POST {path} HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {ADMIN}\r\n"
            f"Content-Type: {kind}\r\nContent-Length: {size}\r\n\r\n".encode()
        )
        assert (await reader.readline()).split()[1] == b"413"
        writer.close()


async def test_a_body_of_undeclared_size_is_refused_before_it_ends(site):
    host, port = site.address.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(
        f"POST /v1/messages HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {ADMIN}\r\n"
        f"Transfer-Encoding: chunked\r\n\r\n{10**9:x}\r\n".encode()
        + b"x" * 4_000_001
    )
    assert (await reader.readline()).split()[1] == b"413"
    writer.close()


async def test_json_may_nest_as_deep_as_the_engine_allows_and_no_deeper(site):
    async def send(levels):
        body = f'{{"to": "billing", "payload": {build_nested(levels)}}}'
        return await site.admin.post("/v1/messages", content=body, headers=JSON)

    assert (await send(100)).json()["payload"] == json.loads(build_nested(100))
    for page in ("/v1/agents/billing/inbox", "/mail?agent=billing"):
        assert (await site.admin.get(page)).status_code == 200
    for levels in (101, 250, 1_000_000):
        assert get_problem(await send(levels)) == TOO_LARGE
    form = {"goal": "Hello", "agent": "billing", "deps": build_nested(10_000)}
    assert (await site.admin.post("/send", data=form)).status_code == 413


async def test_a_goal_may_be_as_long_as_the_engine_allows_however_it_is_escaped(site):
    def send(goal):
        body = json.dumps({"goal": goal, "agent": "billing"})
        return site.admin.post("/v1/tasks", content=body, headers=JSON)

    assert (await send("é" * 500_000)).is_success
    assert get_problem(await send("é" * 500_000 + "!")) == TOO_LARGE


async def test_a_page_a_wait_and_a_list_of_names_are_bounded(site):
    done = await site.send("Hello")
    for path, most in (
        ("/v1/tasks?limit=", 1000),
        (f"/v1/tasks/{done.task_id}/result?wait_ms=", 600_000),
    ):
        assert (await site.admin.get(f"{path}{most}")).status_code == 200
        assert get_problem(await site.admin.get(f"{path}{most + 1}")) == (422, "invalid_argument")
    for count, status in (1000, 200), (1001, 422):
        body = {"goal": "Hello", "agent": "billing", "allow": ["note"] * count}
        assert (await site.admin.post("/v1/tasks?wait_ms=600000", json=body)).status_code == status
