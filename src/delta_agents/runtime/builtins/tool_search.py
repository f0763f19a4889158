"""The `search_tools` and `call_tool` tools, which replace the definitions of many actions.

Definitions arrive as results, so the tool list and the cached prefix never change.
"""

from typing import Any, NoReturn, cast

from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.builtins.signatures import TEXT, CompactSignature
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.journal.wrapped_calls import CALL_TOOL_NAME
from delta_agents.runtime.registry.builtins import ToolConditions
from delta_agents.runtime.registry.tool_index import ToolIndex
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import dump_json

_RESULT_COUNT = 5


def _describe_search(conditions: ToolConditions) -> str:
    index = cast(ToolIndex, conditions.tool_index)
    return (
        f"You have {len(index.targets)} more tools. Get their definitions by keywords or by exact "
        f"names, then run them with call_tool. Topics: {', '.join(index.list_topics())}."
    )


def _search_tools(step: StepContext, _: Call, arguments: Arguments) -> entries.CallResult:
    index = cast(ToolIndex, step.tools.conditions.tool_index)
    definitions = [
        {"name": match.name, "description": match.description, "parameters": match.spec.parameters}
        for match in index.search_tools(arguments["query"], _RESULT_COUNT)
    ]
    text = dump_json(definitions) if definitions else "No tools match. Try other keywords."
    return entries.CallResult(text=text)


def _refuse_malformed_call(*_: Any) -> NoReturn:
    """Only malformed calls reach this handler: a valid one is unwrapped to the tool it names."""
    raise InvalidArgumentError(
        "call_tool takes the name of another tool, and that tool's arguments as a JSON object."
    )


SEARCH_TOOLS = BuiltinTool(
    name="search_tools",
    description=_describe_search,
    signature=CompactSignature("search_tools", {"query": TEXT}, query=(str, ...)),
    handler=_search_tools,
    is_offered=lambda task: task.tool_index is not None,
    is_parallel=True,
)
CALL_TOOL = BuiltinTool(
    name=CALL_TOOL_NAME,
    description="Run a tool that search_tools returned.",
    signature=CompactSignature(
        CALL_TOOL_NAME,
        {"name": TEXT, "arguments": {"type": "object", "additionalProperties": True}},
        name=(str, ...),
        arguments=(Any, ...),
    ),
    handler=_refuse_malformed_call,
    is_offered=lambda task: task.tool_index is not None,
)
