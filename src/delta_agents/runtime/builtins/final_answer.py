"""The `final_answer` tool, for agents with an `output_type`."""

from typing import cast

from delta_agents.definitions.output import TypedValue
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.transaction.step import StepContext


def _accept_final_answer(step: StepContext, call: Call, _: Arguments) -> entries.CallResult:
    output = cast(TypedValue, step.agent.agent.output)
    return entries.CallResult(text="Noted.", answer=output.unwrap_json(call.arguments))


FINAL_ANSWER = BuiltinTool(
    name="final_answer",
    description="Give your final answer.",
    signature=lambda task: cast(TypedValue, task.agent.output),
    handler=_accept_final_answer,
    is_offered=lambda task: task.agent.output is not None,
)
