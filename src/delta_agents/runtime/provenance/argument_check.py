"""Checks that every declared argument of a call comes from a trusted source."""

from collections.abc import Iterator
from decimal import Decimal

from delta_agents.definitions.action import Action
from delta_agents.definitions.schemas.signature import as_json
from delta_agents.definitions.trust import iter_argument_values, list_schema_constants
from delta_agents.definitions.workflows.workflow import Step
from delta_agents.governance.gateway import Arguments
from delta_agents.runtime.journal.call_state import Call
from delta_agents.runtime.transaction.step import StepContext
from delta_agents.text import dump_json, load_exact_json, truncate_text
lazy from delta_agents.governance.provenance import (
    Source,
    SourceIndex,
    Trust,
    flatten_json,
    quote_passage,
)
lazy from delta_agents.governance.value_matching import Value, iter_links, normalize_text
lazy from delta_agents.runtime.provenance.lookup import SourceLookup

_MAX_REPORTED_VALUES = 5
_MAX_VALUE_LENGTH = 2000
"""A longer value is not looked up, and so needs approval."""


def explain_untrusted_arguments(
    step: StepContext, call: Call, action: Action, arguments: Arguments
) -> str | None:
    """Describe for an approver the values that have no trusted source. None if there are none."""
    lookup, constants = (
        SourceLookup(step.unit_of_work, step.task),
        _index_constants(step, call, action),
    )
    sentences: list[str] = []
    checked: set[Value] = {""}
    for label, value in _iter_checked_values(action, call, arguments):
        if value in checked:
            continue
        checked.add(value)
        if _is_comparable(value) and (constants.is_trusted(value) or lookup.is_trusted(value)):
            continue
        if len(sentences) == _MAX_REPORTED_VALUES:
            sentences.append("There are more such values.")
            break
        sentence = (
            f"{label} is {dump_json(truncate_text(str(value), 200))}, which no trusted source has."
        )
        if _is_comparable(value) and (origin := lookup.find_origin(value)):
            sentence += f" It is in {origin.label}: {dump_json(quote_passage(origin, value))}."
        sentences.append(sentence)
    return " ".join(sentences) or None


def _iter_checked_values(
    action: Action, call: Call, arguments: Arguments
) -> Iterator[tuple[str, Value]]:
    given = load_exact_json(call.arguments)  # An omitted argument has the author's default.
    for path in (*action.trusted_arguments, *action.trusted_links):
        name, *rest = path.split(".")
        for label, value in (
            iter_argument_values(arguments.get(name), rest, name) if name in given else ()
        ):
            if path in action.trusted_arguments:
                yield label, normalize_text(value) if isinstance(value, str) else value
            elif isinstance(value, str):
                yield from ((f"a link in {label}", link) for link in iter_links(value))


def _is_comparable(value: Value) -> bool:
    if isinstance(value, Decimal):
        return abs(value.adjusted()) < 100
    return len(value) <= _MAX_VALUE_LENGTH


def _index_constants(step: StepContext, call: Call, action: Action) -> SourceIndex:
    """Values from the user's code: the action's schema, a step's arguments and the instructions."""
    constants = list_schema_constants(action.spec.parameters)
    workflow_state = step.projection.workflow_state
    if (
        workflow_state
        and workflow_state.call is call
        and (workflow := step.agent.workflows.get(workflow_state.name))
    ):
        definition = workflow.steps.get(workflow_state.step)
        if isinstance(definition, Step) and not callable(definition.arguments):
            constants.append(as_json(definition.arguments))
    index = SourceIndex()
    index.add_source(Source("the code", flatten_json(constants), Trust.CALLER))
    return index
