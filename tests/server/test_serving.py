"""Running the server by itself, and inside somebody's app."""

import re
import socket

import pytest
from server.shop import (
    ADMIN,
    build_auth_header,
    client,
    create_shop,
    get_problem,
    hosting,
    mounted,
    serving,
)

from delta_agents import ConfigurationError
from delta_agents.server import create_app, serve

GOAL = {"goal": "Hello", "agent": "triage"}


async def test_with_no_token_set_one_is_made_and_printed_in_a_link(capsys):
    async with serving(token=None) as site:
        link = re.search(
            r"Sign in: (http://127\.0\.0\.1:\d+)/#token=(\S+)", capsys.readouterr().out
        )
        assert link[1] == site.address
        assert get_problem(await site.admin.get("/v1/whoami")) == (401, "unauthorized")
        me = await site.admin.get("/v1/whoami", headers=build_auth_header(link[2]))
        assert me.json()["role"] == "admin"


async def test_the_admins_token_comes_from_the_environment_and_is_not_printed(monkeypatch, capsys):
    monkeypatch.setenv("DELTA_TOKEN", "from-outside")
    async with serving(token=None) as site:
        assert (
            await site.admin.get("/v1/tokens", headers=build_auth_header("from-outside"))
        ).is_success
    assert capsys.readouterr().out == f"Serving on {site.address}\n"


async def test_a_server_that_cannot_work_says_why():
    async with create_shop() as delta:
        with (
            socket.create_server(("127.0.0.1", 0)) as taken,
            pytest.raises(ConfigurationError, match="choose another host or port"),
        ):
            await serve(delta, port=taken.getsockname()[1])
        with pytest.raises(ConfigurationError, match="printable ASCII"):
            await serve(delta, port=0, token="two words")


async def test_an_app_run_by_itself_opens_its_engine_and_without_a_token_admits_nobody():
    delta = create_shop()
    async with hosting(create_app(delta)) as address, client(address) as anybody:
        assert (await anybody.get("/healthz")).json() == {"ok": True}
        for header in ("Bearer", "Bearer None", "Basic YTpi"):
            refused = await anybody.get("/v1/tasks", headers={"Authorization": header})
            assert get_problem(refused) == (401, "unauthorized")
        assert (await anybody.post("/login", data={"token": ""})).status_code == 401
    assert not delta.is_open


async def test_a_mounted_app_guards_and_links_only_what_is_under_its_prefix():
    async with (
        mounted("/ops/agents") as (address, _),
        client(address) as anybody,
        client(address, ADMIN) as admin,
    ):
        hello = await anybody.get("/hello")
        assert hello.json() == "from the host" and "content-security-policy" not in hello.headers
        assert get_problem(await anybody.get("/ops/agents/v1/tasks")) == (401, "unauthorized")
        sent = await admin.post("/ops/agents/v1/tasks", json=GOAL, headers={"Host": "app.example"})
        done = await admin.get(sent.headers["location"], params={"wait_ms": 600_000})
        assert done.json()["output"] == "Hello"
        described = (await admin.get("/ops/agents/openapi.json")).json()
        assert described["servers"] == [{"url": "/ops/agents"}]

        signed_in = await anybody.post("/ops/agents/login", data={"token": ADMIN})
        assert "Path=/ops/agents;" in signed_in.headers["set-cookie"]
        task = f"/tasks/{done.json()['task_id']}"
        for path in ("/", task, "/roster", "/mail", "/spend", "/send", "/tokens"):
            page = (await anybody.get(f"/ops/agents{path}")).raise_for_status().text
            links = re.findall(r'(?:href|src|action|hx-get|hx-post)="(/[^"]*)', page)
            assert links and all(link.startswith("/ops/agents/") for link in links)
        rebound = await anybody.get("/ops/agents/", headers={"Host": "app.example"})
        assert rebound.status_code == 400 and "allowed_hosts" in rebound.text
