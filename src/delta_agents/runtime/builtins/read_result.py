"""The `read_result` tool."""

from delta_agents.runtime.builtins.signatures import (
    TEXT,
    CompactSignature,
    Count,
)
from delta_agents.runtime.calls.builtin_calls import BuiltinTool
from delta_agents.runtime.calls.result_paging import read_result

READ_RESULT = BuiltinTool(
    name="read_result",
    description="Read text that was cut or removed.",
    signature=CompactSignature(
        "read_result",
        {"ref": TEXT, "offset": {"type": "integer"}, "find": TEXT},
        ref=(str | int, ...),
        offset=(Count | None, 0),
        find=(str | None, None),
    ),
    handler=read_result,
    # Offered from the first request, because a later change would invalidate the prompt cache.
    is_offered=lambda task: task.has_other_tools or task.may_have_long_input,
    is_callable_when_hidden=True,
)
