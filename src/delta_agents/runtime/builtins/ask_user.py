"""The `ask_user` tool. Its call stays open until `Delta.answer` journals the result."""

from delta_agents import limits
from delta_agents.errors import InvalidArgumentError
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.builtins.signatures import TEXT, CompactSignature
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.lifecycle import questions
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import replace_surrogates


def _ask_user(step: StepContext, call: Call, arguments: Arguments) -> None:
    text = replace_surrogates(arguments["question"].strip())
    if not 0 < len(text) <= limits.QUESTION_LENGTH:
        raise InvalidArgumentError(f"question must have 1 to {limits.QUESTION_LENGTH} characters.")
    questions.ask_question(step.unit_of_work, step.task, call.n, text)


ASK_USER = BuiltinTool(
    name=questions.TOOL_NAME,
    description="Ask the user a question that only they can answer, and get the answer.",
    signature=CompactSignature(questions.TOOL_NAME, {"question": TEXT}, question=(str, ...)),
    handler=_ask_user,
    is_offered=lambda task: task.agent.ask_user,
)
