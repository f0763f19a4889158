"""Recording which parts of a result or a goal may be trusted, and splitting them accordingly."""

from collections.abc import Sequence
from typing import Any

from delta_agents.definitions.trust import ROOT
from delta_agents.errors import InvalidArgumentError
from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.commands import InvokeAction
from delta_agents.text import load_exact_json
lazy from delta_agents.governance.provenance import flatten_json
lazy from delta_agents.governance.value_matching import SEPARATOR

_WHOLLY_TRUSTED = entries.ResultTrust()


def label_result(command: InvokeAction, result: entries.CallResult) -> entries.ResultTrust | None:
    """None if no part of the result may be trusted."""
    action, marks = command.action, command.action.field_marks
    if result.is_error:
        return None
    has_untrusted_parts = action.untrusted or marks.untrusted_names or result.untrusted_names
    if not (has_untrusted_parts or command.relayed_texts or result.attachment_texts):
        return _WHOLLY_TRUSTED
    names = marks.untrusted_names | result.untrusted_names
    relayed = [*command.relayed_texts, *result.attachment_texts]
    paths = sorted(marks.trusted_paths) if action.untrusted else []
    if (
        ROOT in names
        or (action.untrusted and not paths)
        or ((names or paths) and not result.is_json)
    ):
        return None
    return entries.ResultTrust(only_paths=paths, except_names=sorted(names), relayed_texts=relayed)


def extract_text(text: str) -> str:
    """The text, or its values if it is JSON."""
    try:
        return flatten_json(load_exact_json(text)) if text[:1] in '[{"' else text
    except ValueError:
        return text


def extract_trusted_text(result: entries.CallResult, trust: entries.ResultTrust) -> str:
    if not (trust.only_paths or trust.except_names):
        return extract_text(result.text)

    def select_parts(data: Any, path: str, is_trusted: bool) -> Any:
        is_trusted = is_trusted or path.removeprefix(".") in trust.only_paths
        if isinstance(data, list):
            return [select_parts(item, path, is_trusted) for item in data]
        if not isinstance(data, dict):
            return data if is_trusted else None
        return [
            [key if is_trusted else None, select_parts(item, f"{path}.{key}", is_trusted)]
            for key, item in data.items()
            if key not in trust.except_names and (is_trusted or "." not in key)
        ]

    return flatten_json(select_parts(load_exact_json(result.text), ROOT, not trust.only_paths))


def locate_untrusted_parts(goal: str, untrusted: object) -> bool | list[list[int]]:
    """The spans of `goal` that the caller marked. True, for all of it, if a part is not in it."""
    if isinstance(untrusted, bool):
        return untrusted
    if not isinstance(untrusted, list | tuple) or not all(isinstance(p, str) for p in untrusted):
        raise InvalidArgumentError("untrusted must be True, or a list of parts of the goal")
    spans = []
    for part in filter(None, untrusted):
        if (start := goal.find(part)) < 0:
            return True
        while start >= 0:
            spans.append([start, start + len(part)])
            start = goal.find(part, start + len(part))
    return sorted(spans)


def remove_spans(goal: str, spans: Sequence[Sequence[int]]) -> str:
    parts, position = [], 0
    for start, end in spans:
        parts.append(goal[position:start])
        position = max(position, end)
    return SEPARATOR.join([*parts, goal[position:]])
