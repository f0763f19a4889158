"""Built-in tools run inside the transaction that admits them, so each call happens exactly once."""

from collections.abc import Callable
from dataclasses import dataclass

from delta_agents.definitions.action import CallTarget
from delta_agents.definitions.schemas.signature import Signature
from delta_agents.errors import DeltaError
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.registry.builtins import ToolConditions
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import replace_surrogates


@dataclass(frozen=True, kw_only=True)
class BuiltinTool:
    """A tool that the engine itself offers to models. `runtime.builtins.catalog` lists them."""

    name: str
    description: str | Callable[[ToolConditions], str]
    signature: Signature | Callable[[ToolConditions], Signature]
    handler: Callable[[StepContext, Call, Arguments], entries.CallResult | None]
    """Returns the call's outcome, or None if it has journaled the call's next state itself.

    A `DeltaError` refuses the call, and its message is returned to the model.
    """
    is_offered: Callable[[ToolConditions], bool]
    is_callable_when_hidden: bool = False
    """Whether a call reaches `handler` even if the tool is not offered."""
    is_parallel: bool = False
    """Whether its calls may overlap with adjacent read-only calls of the same reply."""

    def build_target(self, conditions: ToolConditions) -> BuiltinTarget:
        signature = self.signature(conditions) if callable(self.signature) else self.signature
        description = (
            self.description(conditions) if callable(self.description) else self.description
        )
        return BuiltinTarget(
            name=self.name, description=description, signature=signature, definition=self
        )


@dataclass(eq=False, kw_only=True)
class BuiltinTarget(CallTarget):
    """A built-in tool with the signature that it has in one task."""

    definition: BuiltinTool


def execute_builtin(
    step: StepContext, call: Call, target: BuiltinTarget, arguments: Arguments
) -> None:
    try:
        outcome = target.definition.handler(step, call, arguments)
        if outcome is None:
            return
    except DeltaError as error:
        text = replace_surrogates(f"Refused: {error}")
        step.append_entry(
            entries.CallRefused(call_index=call.n, action=call.name, check="refused", text=text)
        )
    else:
        step.append_entry(entries.CallFinished(call_index=call.n, action=call.name, result=outcome))
