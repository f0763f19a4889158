"""What reaches the model from a server built with the official SDK."""

import sys
from pathlib import Path

import pytest
from mcp.types import ElicitResult
from support.provider import Provider

from delta_agents import Agent, Delta
from delta_agents.mcp import MCPServer
from delta_agents.mcp.transport import create_transport
from delta_agents.testing import ScriptedModel, call

COMMAND = [sys.executable, Path(__file__).with_name("results_server.py")]


def call_named_tool(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call(request.messages[0].text)


async def call_tools(names, **options):
    agent = Agent("clerk", actions=[MCPServer(COMMAND, **options)])
    async with Delta([agent], ScriptedModel(call_named_tool), ":memory:", drain_ms=100) as delta:
        return {name: await delta.send(name, key=name) for name in names}


async def test_each_kind_of_result_reaches_the_model_once():
    expected = {
        "get_summary": 'Found 1 project.\n{"projects":["apollo"]}',
        "get_text": "apollo",
        "get_number": "7",
        "get_list": "apollo\ngemini",
        "get_empty_list": "[]",
        "get_object": '{"name":"apollo"}',
        "poll_twice": "done after 2",
    }
    names = [*expected, "ask_warehouse", "ask_forever", "poll_forever"]
    results = await call_tools(names, tools={"poll_forever": {"timeout_ms": 200}})
    assert {name: results[name].output for name in expected} == expected
    assert "elicitation" in results["ask_warehouse"].output.lower()
    assert "'Again?'" in results["ask_forever"].output
    assert results["poll_forever"].status == "blocked"


async def test_the_elicitation_callback_answers_the_servers_questions():
    async def answer_question(context, params):
        if params.message == "Crash?":
            raise RuntimeError("private detail")
        return ElicitResult(action="accept", content={"name": "north"})

    names = ["ask_warehouse", "ask_forever", "ask_crash"]
    results = await call_tools(names, elicitation_callback=answer_question)
    assert results["ask_warehouse"].output == "north"
    assert "more than 10 times" in results["ask_forever"].output
    assert "the callback failed" in results["ask_crash"].output


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (r"C:\tools\server.exe --root D:\ ", [r"C:\tools\server.exe", "--root", "D:\\"]),
        (r'"C:\Program Files\s.exe" "C:\my data\"', [r"C:\Program Files\s.exe", "C:\\my data\\"]),
        (r"python .\src\server.py", ["python", r".\src\server.py"]),
        (r"node \\share\mcp\index.js", ["node", r"\\share\mcp\index.js"]),
        (r"server my\ data 'a b' #1", ["server", "my data", "a b", "#1"]),
    ],
)
def test_a_command_string_keeps_the_backslashes_of_windows_paths(command, expected):
    parameters = create_transport(command, None, None, None, None)._parameters
    assert [parameters.command, *parameters.args] == expected


async def test_an_image_in_a_result_reaches_the_model_as_an_image():
    agent = Agent("clerk", actions=[MCPServer(COMMAND, include=["get_chart"])])
    with Provider([call("get_chart"), "Done"]) as provider:
        async with Delta([agent], provider.create_model(image_tokens=1000), ":memory:") as delta:
            assert (await delta.send("Go")).output == "Done"
    seen = provider.requests[-1]
    assert "Sales" in seen.results[0]
    assert "iVBOR" not in seen.results[0]
    assert [media.data for media in seen.messages[-1].media] == [b"\x89PNG\r\n\x1a\nchart"]
