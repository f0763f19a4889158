"""`worker`, `serve` and `mcp`, each as a process of its own."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx2
import pytest
from support.postgres import find_free_port
from support.workers import encode_plan

HEALTH = r"(http://127\.0\.0\.1:\d+/healthz)\n"
PAYING = encode_plan(boss=[["pay", {"order": "A1", "until": "go"}], ["look", {}]])


def fetch_url(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.get(url, headers=headers, trust_env=False, timeout=90)


def test_an_approval_from_the_command_line_continues_a_task_in_another_process(
    cli, terminal, diary, store
):
    at = ["--store", store]
    worker = terminal("worker", "crew:app", *at)
    worker.expect("Working for boss, clerk, runner")
    goal = encode_plan(boss=[["delegate", {"agent": "clerk"}]], clerk=[["refund", {"order": "A1"}]])
    task = cli("run", "crew", goal, "--detach", *at).out.strip()
    [approval] = cli("wait", task, "--json", *at, code=6).json["pending_approvals"]

    assert cli("approve", approval["id"][9:17], "--set", "order=A2", *at).err == ""
    assert "refunded" in cli("wait", task, *at).out
    assert diary.get_logged_calls("refund") == [("A2", worker.process.pid)]
    worker.process.terminate()
    assert worker.finish() == 0
    cli("health", *at, code=1)


def test_sigterm_lets_a_call_in_flight_settle_and_hands_the_rest_back(cli, terminal, diary, until):
    worker = terminal("worker", "crew", "--concurrency=1", "--health-port=0", "--drain=2m")
    health = worker.expect(HEALTH)[1]
    worker.expect("Working")
    goals = [["run", "crew", PAYING, f"--key={key}", "--idempotency-key=once"] for key in "ab"]
    cli(*goals[0], "--detach")
    until(lambda: diary.get_logged_calls("pay"))
    cli(*goals[1], "--detach")
    assert (fetch_url(health).status_code, fetch_url(f"{health}x").status_code) == (200, 404)
    cli("health", "--agent=boss")

    worker.process.terminate()
    worker.expect("Draining")
    assert (fetch_url(health).status_code, fetch_url(health).json()) == (
        503,
        {"status": "draining"},
    )
    diary.open_gate("go")
    assert worker.finish() == 0
    assert (len(diary.get_logged_calls("pay")), diary.get_logged_calls("look")) == (1, [])

    assert [cli(*goal).out for goal in goals] == ["paid | seen\n"] * 2
    assert len(diary.get_logged_calls("pay")) == 2


def test_a_stalled_worker_fails_its_health_check_and_a_second_signal_ends_it(
    cli, terminal, diary, until
):
    worker = terminal("worker", "crew", "--health-port=0", "--drain=1h")
    health = worker.expect(HEALTH)[1]
    worker.expect("Working")
    cli("run", "crew", encode_plan(boss=[["hog", {"until": "never"}]]), "--detach")
    until(lambda: diary.get_logged_calls("hog"))
    assert fetch_url(health).json() == {"status": "unhealthy"}
    until(lambda: worker.process.terminate() or worker.process.poll())
    assert worker.finish() == -signal.SIGTERM


@pytest.mark.parametrize(
    "words",
    [
        "worker crew --health-port",
        "serve crew --port",
        "mcp crew --port",
        "demo --console --port",
    ],
)
def test_a_port_that_is_taken_is_named(cli, monkeypatch, words):
    monkeypatch.setenv("DELTA_MCP_TOKEN", "t" * 16)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli(*words.split(), taken.getsockname()[1], code=2).err


def test_serve_takes_the_tokens_that_the_command_line_makes_and_drains(cli, terminal, diary, until):
    server = terminal("serve", "crew", "--port=0", "--tokens=15k")
    address, admin = server.expect(r"Sign in: (http://127\.0\.0\.1:\d+)/#token=(\w+)\n").groups()
    tasks = f"{address}/v1/tasks"
    assert (fetch_url(tasks).status_code, fetch_url(tasks, admin).status_code) == (401, 200)

    secret = cli("tokens", "create", "shop", "--role=sender", "--key=k1").out.strip()

    def send(tokens):
        body = {"goal": PAYING, "agent": "boss", "budget": {"tokens": tokens}}
        headers = {"Authorization": f"Bearer {secret}"}
        return httpx2.post(tasks, json=body, headers=headers, trust_env=False, timeout=90)

    assert send(16_000).status_code == 403
    assert send(15_000).is_success
    until(lambda: diary.get_logged_calls("pay"))
    assert "Revoked shop" in cli("tokens", "revoke", "shop").out
    assert fetch_url(tasks, secret).status_code == 401

    server.process.terminate()
    server.expect("Draining")
    diary.open_gate("go")
    assert server.finish() == 0
    [task] = cli("tasks", "--key=k1", "--json").json["items"]
    assert cli("inspect", task["id"], "--json").json["executions"][0]["result"] == "paid"


def test_a_tokens_secret_is_shown_once_and_its_limits_are_kept(cli, live):
    limits = ["--tokens=5k", "--allow=clerk.look", '--deps={"shop": 1}', "--open-dep=locale"]
    made = cli("tokens", "create", "shop", "--role=sender", *limits, "--json").json
    [listed] = cli("tokens", "list", "--json").json["items"]
    assert listed == made["token"] and listed["max_budget"]["tokens"] == 5000
    assert [listed[n] for n in ("allow", "deps", "open_deps")] == [
        ["clerk.look"],
        {"shop": 1},
        ["locale"],
    ]
    cli("tokens", "create", "shop", code=4)
    assert "'sender'" in cli("tokens", "create", "eve", "--tokens=5k", code=2).err
    cli("tokens", "revoke", "shp", code=3)
    cli("tokens", "revoke", "shop")
    shown = cli("tokens", "list").out
    assert "revoked" in shown and made["secret"] not in shown


def test_mcp_offers_the_team_on_stdio_and_drains_when_its_client_leaves(cli, diary, until):
    command = [sys.executable, "-m", "delta_agents", "mcp", "crew", "--agent=boss", "--key=k1"]
    with ExitStack() as stack:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        server = stack.enter_context(
            subprocess.Popen([*command, "--tokens=7k"], text=True, **pipes)
        )
        stack.callback(server.kill)

        def ask(method, **params):
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"]

        client = {"name": "test", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        sent = ask("tools/call", name="send", arguments={"goal": PAYING, "wait_seconds": 0})
        until(lambda: diary.get_logged_calls("pay"))
        server.stdin.close()
        assert "Draining" in server.stderr.readline()
        diary.open_gate("go")
        assert server.wait() == 0
    task = cli("inspect", sent["structuredContent"]["id"], "--json").json
    assert (task["key"], task["budget"]["tokens"]) == ("k1", 7000)
    assert task["executions"][0]["result"] == "paid"


def test_mcp_over_http_needs_a_token(cli, terminal, monkeypatch, until):
    port = find_free_port()
    assert "$DELTA_MCP_TOKEN" in cli("mcp", "crew", "--port", port, code=2).err
    monkeypatch.setenv("DELTA_MCP_TOKEN", "t" * 16)
    server = terminal("mcp", "crew", "--port", port)

    def status():
        try:
            return fetch_url(f"http://127.0.0.1:{port}/mcp").status_code
        except httpx2.ConnectError:
            assert server.process.poll() is None

    assert until(status) == 401
    server.process.terminate()
    assert server.finish() == 0
