import asyncio
import json
import logging
import os
import runpy
import signal
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
import uvicorn
from opentelemetry import trace
from starlette.responses import PlainTextResponse
from support.running import wait_until

from delta_agents import (
    Agent,
    Budget,
    ConfigurationError,
    Cost,
    Delta,
    InvalidArgumentError,
    Money,
    Price,
)
from delta_agents.mcp import MCPServer
from delta_agents.mcp.schema import SchemaSignature
from delta_agents.mcp.transport import create_transport
from delta_agents.testing import ScriptedModel, call

SHOP = Path(__file__).with_name("shop_server.py")
SECRET = "sk-very-secret"


def follow_the_goal(request):
    """Calls the tool that the goal names, and answers with the result."""
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    name, _, arguments = request.messages[0].text.partition(" ")
    return call(name, **json.loads(arguments or "{}"))


def engine_with(server, store=":memory:"):
    model = ScriptedModel(follow_the_goal, price=Price(input=0, output=0))
    return Delta([Agent("clerk", actions=[server])], model, store, drain_ms=100)


def list_calls(folder):
    path = folder / "calls"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture
def sdk_spans(spans, monkeypatch):
    """The MCP SDK keeps the first tracer that it finds, which would outlive the test's provider."""
    monkeypatch.setattr("mcp.shared._otel._tracer", trace.get_tracer("mcp"))
    return spans


@pytest.fixture
def shop(tmp_path):
    return lambda **options: MCPServer([sys.executable, SHOP], cwd=tmp_path, **options)


@pytest.fixture
async def web_shop(tmp_path):
    """The shop on loopback, behind a gateway that can lose a call's reply."""
    app = runpy.run_path(str(SHOP))["build"](tmp_path).streamable_http_app()

    async def gateway(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        is_call = headers.get(b"mcp-method") == b"tools/call"
        if scope["type"] == "http" and headers.get(b"authorization") != f"Bearer {SECRET}".encode():
            await PlainTextResponse("Who?", 401)(scope, receive, send)
        elif is_call and (tmp_path / "429").exists():
            await PlainTextResponse("Later", 429)(scope, receive, send)
        elif is_call and (tmp_path / "504").exists():
            await app(scope, receive, lambda _: asyncio.sleep(0))
            await PlainTextResponse("Too slow", 504)(scope, receive, send)
        else:
            await app(scope, receive, send)

    async with listening(gateway) as url:

        def server(token=SECRET, query="", **options):
            headers = {"Authorization": f"Bearer {token}"}
            return MCPServer(f"{url}/mcp{query}", headers=headers, **options)

        yield server


@asynccontextmanager
async def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listener]))
        await wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


async def test_an_agent_uses_a_published_server():
    server = MCPServer([sys.executable, "-m", "mcp_server_time"], read_only=True)
    question = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    async with engine_with(server) as delta:
        answer = await delta.send(f"convert_time {json.dumps(question)}")
        unchecked = await delta.send("convert_time")
        wrong = await delta.send('get_current_time {"timezone": "Mars/Base"}')
    assert "T21:00:00+09:00" in json.loads(answer.output)["target"]["datetime"]
    assert "'source_timezone' is a required property" in unchecked.output
    assert wrong.output.startswith("Error:") and "Mars/Base" in wrong.output


async def test_tools_pass_the_gateway_with_their_own_options(web_shop, tmp_path):
    pay = {
        "approval": lambda args: args["amount"] > 50,
        "estimated_cost": Cost(money=Money(1, "USD")),
    }
    server = web_shop(prefix="shop_", exclude=["die"], tools={"pay": pay, "pid": {"risk": 5}})
    async with engine_with(server) as delta:
        assert "amount" in (await delta.send('shop_pay {"amount": "all"}')).output
        assert "no action" in (await delta.send("shop_die")).output.lower()
        poor = await delta.send('shop_pay {"amount": 5}', budget=Budget(money=Money("0.5", "USD")))
        risky = await delta.send("shop_pid", key="other")
        large = await delta.send('shop_pay {"amount": 80}')
        assert (poor.code, risky.status, large.status) == ("budget_exhausted", "blocked", "blocked")
        assert list_calls(tmp_path) == []
        await delta.approve(large.pending_approvals[0].id, arguments={"amount": 60})
        paid = await delta.wait(large)
        assert paid.output.endswith("pay {'amount': 60}")
        assert paid.spent.money == Money(1, "USD")
        assert (await delta.send("shop_orders_v2_1")).output == "orders/v2.1 {}"
        assert "image/png" in (await delta.send("shop_picture")).output


async def test_only_included_tools_are_offered_and_hints_are_not_trusted(web_shop):
    async with web_shop(include=["pay"]).connect() as (pay,):
        assert (pay.name, pay.idempotent, pay.read_only) == ("pay", False, False)


async def test_a_call_that_a_server_dies_in_is_unknown_and_not_sent_again(shop, tmp_path, store):
    async with engine_with(shop(), store) as delta:
        (tmp_path / "die_once").touch()
        lost = await delta.send('pay {"amount": 5}')
        assert (lost.status, [each.action for each in lost.unresolved]) == ("blocked", ["pay"])
        assert list_calls(tmp_path) == [["pay", lost.unresolved[0].idempotency_key]]
        await delta.resolve(lost.unresolved[0].id, happened=False)
        assert (await delta.wait(lost)).output == "pay {'amount': 5}"


async def test_a_server_that_died_between_calls_starts_again_and_stops_with_the_engine(shop):
    delta = await asyncio.create_task(engine_with(shop()).open())
    first = int((await delta.send("pid")).output)
    os.kill(first, signal.SIGKILL)
    results = await asyncio.gather(*(delta.send("pid", key=key) for key in "abc"))
    (second,) = {int(each.output) for each in results}
    assert is_running(second)
    await asyncio.create_task(delta.close())
    assert not is_running(first) and not is_running(second)


async def test_a_frozen_server_is_replaced(shop, tmp_path):
    async with engine_with(shop()) as delta:
        first = int((await delta.send("pid")).output)
        stuck = await delta.submit("freeze", key="stuck")
        await wait_until(lambda: len(list_calls(tmp_path)) == 2)
        await delta.abort(stuck)
        second = int((await delta.send("pid")).output)
        await wait_until(lambda: not is_running(first))
    assert first != second


@pytest.mark.parametrize("option", ["idempotent", "read_only"])
async def test_a_lost_call_that_is_safe_to_repeat_needs_no_person(web_shop, option):
    async with engine_with(web_shop(tools={"hang": {option: True, "timeout_ms": 50}})) as delta:
        result = await delta.send("hang")
    assert (result.status, result.unresolved) == ("completed", ())
    assert result.output.startswith("Error")


async def test_a_hung_call_is_unknown_and_others_go_on(web_shop):
    async with engine_with(web_shop(tools={"hang": {"timeout_ms": 100}})) as delta:
        assert (await delta.send("hang", key="stuck")).unresolved
        assert (await delta.send('pay {"amount": 1}')).output == "pay {'amount': 1}"


async def test_a_gateway_timeout_is_an_unknown_outcome(web_shop, tmp_path):
    async with engine_with(web_shop()) as delta:
        (tmp_path / "504").touch()
        result = await delta.send('pay {"amount": 5}')
    assert (result.status, len(result.unresolved), len(list_calls(tmp_path))) == ("blocked", 1, 1)


async def test_a_call_that_is_turned_away_fails_without_doubt(web_shop, tmp_path):
    async with engine_with(web_shop()) as delta:
        (tmp_path / "429").touch()
        refused = await delta.send('pay {"amount": 5}')
        (tmp_path / "429").unlink()
        paid = await delta.send('pay {"amount": 6}')
    assert refused.output == "Error: the server turned the call away: HTTP 429."
    assert (paid.output, len(list_calls(tmp_path))) == ("pay {'amount': 6}", 1)


async def test_auth_can_renew_a_token_that_has_expired(web_shop):
    class Renewing(httpx2.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 401:
                request.headers["Authorization"] = f"Bearer {SECRET}"
                yield request

    async with engine_with(web_shop(token="expired", auth=Renewing())) as delta:
        assert (await delta.send('pay {"amount": 5}')).output == "pay {'amount': 5}"


async def test_a_token_that_auth_obtains_is_hidden_in_results(web_shop, monkeypatch):
    def add_token(request):
        request.headers["Authorization"] = f"Bearer {SECRET}"
        return request

    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    async with engine_with(web_shop(token="expired", auth=httpx2.FunctionAuth(add_token))) as delta:
        output = (await delta.send("leak")).output
    assert "[hidden]" in output and SECRET not in output


async def test_a_changed_or_withdrawn_tool_is_not_called(web_shop, tmp_path):
    async with engine_with(web_shop()) as delta:
        (tmp_path / "changed").touch()
        (tmp_path / "without_pid").touch()
        assert "has changed this tool" in (await delta.send('pay {"amount": 5}')).output
        assert "has withdrawn this tool" in (await delta.send("pid")).output
    assert list_calls(tmp_path) == []


async def test_a_call_to_a_server_that_is_gone_fails_without_doubt(tmp_path):
    app = runpy.run_path(str(SHOP))["build"](tmp_path).streamable_http_app()
    async with listening(app) as url:
        delta = await engine_with(MCPServer(f"{url}/mcp")).open()
    result = await delta.send('pay {"amount": 5}')
    await delta.close()
    assert "cannot be reached, so this attempt was not sent" in result.output


async def test_secrets_reach_no_model_log_or_span(shop, caplog, capfd, monkeypatch, sdk_spans):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("OTHER_KEY", "not for this server")
    async with engine_with(shop(env={"SHOP_TOKEN": SECRET, "SHOP_ZONE": "Europe/Paris"})) as delta:
        outputs = [(await delta.send(name)).output for name in ("leak", "fail", "refuse")]
        await wait_until(lambda: "using [hidden]" in caplog.text)
    assert outputs == [
        "[hidden] Europe/Paris None",
        "Error: bad token [hidden]",
        "Error: [hidden] may not",
    ]
    traced = "".join(span.to_json() for span in sdk_spans())
    assert "[hidden] may not" in traced and "Failed to parse" in caplog.text
    assert SECRET not in caplog.text + capfd.readouterr().err + traced


async def test_a_key_in_the_url_is_hidden(web_shop, caplog):
    caplog.set_level(logging.INFO, "httpx2")
    async with engine_with(web_shop(query="?api_key=key-in-url&zone=Europe")) as delta:
        result = await delta.send('echo {"text": "key-in-url Europe"}')
    assert result.output == "[hidden] Europe"
    assert "POST [hidden]" in caplog.text and "key-in-url" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "env", "is_hidden"),
    [
        (["--api-key", "abcdef"], {}, True),
        (["--token=abcdef"], {}, True),
        (["-e", "GITHUB_PAT=abcdef"], {}, True),
        (["postgresql://me:abcdef@db/shop?sslmode=require"], {}, True),
        ([], {"AUTHORIZATION": "Bearer abcdef"}, True),
        (["--repository", "abcdef"], {}, False),
        ([], {"GIT_AUTHOR_NAME": "abcdef", "MAX_TOKENS": "abcdef", "KEYSPACE": "abcdef"}, False),
    ],
)
def test_results_lose_credentials_and_keep_other_settings(arguments, env, is_hidden):
    secrets = create_transport(["server", *arguments], env, None, None, None).secrets
    assert secrets.redact_result("abcdef") == ("[hidden]" if is_hidden else "abcdef")


async def test_a_trace_goes_from_the_task_through_to_the_server(web_shop, sdk_spans):
    async with engine_with(web_shop()) as delta:
        await delta.send('pay {"amount": 5}')
    traces = {span.name: span.context.trace_id for span in sdk_spans()}
    assert traces["tools/call pay"] == traces["execute_tool pay"] == traces["invoke_agent clerk"]


async def test_a_wrong_token_is_explained_and_not_shown(web_shop, caplog):
    caplog.set_level(logging.INFO)
    with pytest.raises(ConfigurationError, match="HTTP 401") as raised:
        await engine_with(web_shop(token="wrong-secret")).open()
    assert "wrong-secret" not in f"{raised.value}{caplog.text}"


@pytest.mark.parametrize(
    ("command", "options", "problem"),
    [
        (["no-such-program"], {}, "'no-such-program' cannot be reached: No such file"),
        (["sh", "-c", "echo bad $KEY >&2; read _"], {"env": {"KEY": SECRET}}, r"bad \[hidden\]"),
        (["sh", "-c", "cat > /dev/null"], {"connect_timeout_ms": 100}, "no answer in 100 ms"),
    ],
)
async def test_a_server_that_does_not_start_is_explained(command, options, problem):
    with pytest.raises(ConfigurationError, match=problem):
        await engine_with(MCPServer(command, **options)).open()


@pytest.mark.parametrize("options", [{"tools": {"pya": {"approval": True}}}, {"exclude": ["pya"]}])
async def test_a_misspelt_tool_is_refused(web_shop, options):
    with pytest.raises(ConfigurationError, match="did you mean 'pay'"):
        await engine_with(web_shop(**options)).open()


@pytest.mark.parametrize(
    ("target", "options", "problem"),
    [
        ([], {}, "URL, or a command"),
        ("ws://localhost", {}, "URL, or a command"),
        ("server 'oops", {}, "unclosed quote"),
        ("http://localhost:port", {}, "malformed"),
        ("http://localhost", {"auth": SECRET}, "must be an httpx2.Auth"),
        ("server", {"aproval": True}, "did you mean 'approval'"),
        ("server", {"idempotent": ["pay"]}, "True or False"),
        ("server", {"include": "pay"}, "lists of names"),
        ("server", {"timeout_ms": 0}, "positive"),
        ("server", {"env": {"KEY": None}}, "'KEY' must be text"),
        ("server", {"headers": {"A": "b"}}, "for a URL"),
        ("http://localhost", {"headers": {"A": f"{SECRET}\n"}}, "printable ASCII"),
    ],
)
def test_bad_settings_are_refused_at_once(target, options, problem):
    with pytest.raises(ConfigurationError, match=problem) as raised:
        MCPServer(target, **options)
    assert SECRET not in str(raised.value)


async def test_a_schemas_reference_to_a_url_is_never_fetched():
    fetched = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            fetched.append(scope["path"])
            await PlainTextResponse("{}")(scope, receive, send)

    async with listening(app) as url:
        signature = SchemaSignature({"properties": {"a": {"$ref": f"{url}/a.json"}}})
        with pytest.raises(InvalidArgumentError, match="never fetched"):
            await asyncio.to_thread(signature.parse, '{"a": 1}')
    assert fetched == []


@pytest.mark.parametrize(
    "arguments",
    ['{"n": NaN}', '{"n": 1e999}', '{"n": "1"}', "[]", "{", json.dumps({"s": "a" * 100 + "!"})],
)
def test_arguments_outside_the_schema_are_refused(arguments):
    fields = {"n": {"$ref": "#/$defs/n"}, "s": {"pattern": "^(a+)+$"}}
    signature = SchemaSignature({"properties": fields, "$defs": {"n": {"type": "number"}}})
    assert signature.parse('{"n": 1.5, "s": "aa"}') == {"n": 1.5, "s": "aa"}
    with pytest.raises(InvalidArgumentError):
        signature.parse(arguments)


def test_no_pattern_in_a_schema_can_stall_the_engine():
    slow, nearly = "^(a+)+$", "a" * 100 + "!"
    inner = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": slow}
    schema = {"$schema": [], "properties": {"s": inner}, "patternProperties": {slow: {}}}
    signature = SchemaSignature({**schema, "additionalProperties": False})
    assert signature.parse(json.dumps({nearly: 1})) == {nearly: 1}
    with pytest.raises(InvalidArgumentError, match="must match"):
        signature.parse(json.dumps({"s": nearly}))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("fail", {}, ("blocked", 2)),
        ("fail", {"idempotent": True}, ("completed", 3)),
        ("refuse", {}, ("completed", 3)),
    ],
)
async def test_an_equal_call_after_an_error_result_needs_approval(
    engine, shop, tmp_path, name, options, expected
):
    model = ScriptedModel([call(name, n=1), call(name, n=2), call(name, n=1), "Done"])
    async with engine([Agent("clerk", actions=[shop(include=[name], **options)])], model) as delta:
        result = await delta.send("Go")
    assert (result.status, len(list_calls(tmp_path))) == expected


async def test_an_equal_call_in_a_later_turn_needs_approval_until_one_is_approved(
    engine, shop, tmp_path
):
    model = ScriptedModel([call("echo", text="a"), "Done"] * 3)
    agents = [Agent("clerk", actions=[shop(include=["echo"])], history=5)]
    (tmp_path / "fail_once").touch()
    async with engine(agents, model) as delta:
        await delta.send("Go", key="ada")
        second = await delta.send("Again", key="ada")
        assert (second.code, len(list_calls(tmp_path))) == ("approval_needed", 1)
        await delta.approve(second.pending_approvals[0].id)
        await delta.wait(second)
        assert ((await delta.send("Again", key="ada")).output, len(list_calls(tmp_path))) == (
            "Done",
            3,
        )
