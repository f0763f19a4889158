"""Checking a signal's name and payload in the sender's process, with or without the agents."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

lazy import jsonschema

from delta_agents.errors import InvalidArgumentError, NotFoundError, format_unknown_name
from delta_agents.runtime.registry.agents import ResolvedAgent
from delta_agents.runtime.registry.directory import Profile
from delta_agents.text import load_json, truncate_text


def validate_signal(
    profiles: list[Profile],
    agents: Mapping[str, ResolvedAgent],
    workflow: str | None,
    name: str,
    payload: str,
) -> None:
    """Raise unless some `WaitForSignal` step that the task can reach accepts the signal.

    Args:
        profiles: The receiving agent, then every agent that its subtasks can have.
        agents: Those defined in this process, which are checked with their own types.
        workflow: The workflow that the task was sent with. The agent's others cannot run.
        name: The signal's name.
        payload: JSON.
    """
    steps: list[tuple[Any, ...]] = [
        (profile.name, *step)
        for profile in profiles
        for step in profile.signals
        if profile is not profiles[0] or workflow in (None, step[0])
    ]
    matches = [step for step in steps if step[3] == name]
    if not matches:
        raise NotFoundError(format_unknown_name("signal", name, {step[3] for step in steps}))
    if workflow:
        matches = [step for step in matches if step[0] == profiles[0].name] or matches
    errors = []
    for agent, workflow_name, step_name, _, schema in matches:
        try:
            if agent in agents:
                definition = agents[agent].workflows[workflow_name]
                definition.signal_steps[step_name].validate_payload(payload)
            else:
                _validate_with_schema(schema, name, payload)
        except InvalidArgumentError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _validate_with_schema(schema: dict[str, Any], name: str, payload: str) -> None:
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    # pydantic allows patterns that `re` cannot compile. The worker then checks the payload.
    with suppress(re.error):
        if error := jsonschema.exceptions.best_match(validator.iter_errors(load_json(payload))):
            location = ".".join(map(str, error.absolute_path)) or "value"
            raise InvalidArgumentError(
                truncate_text(
                    f"invalid payload for signal {name!r}. {location}: {error.message}", 600
                )
            )
