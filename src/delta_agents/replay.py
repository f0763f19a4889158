"""The types of `Delta.replay`, and regression tests that replay a recording offline."""

import asyncio
import keyword
import pprint
from collections.abc import Mapping
from typing import Any

from delta_agents.engine import Delta
from delta_agents.engine.replay.recording import Recording
from delta_agents.engine.replay.results import CallComparison, CallSummary, ReplayResult
from delta_agents.errors import InvalidArgumentError
from delta_agents.models.guard import forbid_real_models
from delta_agents.sync import SyncDelta

__all__ = [
    "CallComparison",
    "CallSummary",
    "Recording",
    "ReplayResult",
    "assert_replay_matches",
    "render_pytest",
]

_TEST_TEMPLATE = '''"""Replays a recorded task offline: no model is called, and no action runs."""

from delta_agents.replay import assert_replay_matches

from {module} import {variable}

RECORDING = {recording}


def test_replay_matches_{name}():
    assert_replay_matches({variable}, RECORDING)
'''


def assert_replay_matches(
    app: Delta | SyncDelta, recording: Recording | Mapping[str, Any]
) -> ReplayResult:
    """Replay a recording offline, and check that today's code behaves as it did.

    Args:
        app: The application's engine. It is not opened, so its store is not used.
        recording: A `Recording`, or its JSON data.

    Returns:
        The result of the replay.

    Raises:
        AssertionError: The status, a call or the answer differs.
    """
    __tracebackhide__ = True
    engine = app.replace_with_async() if isinstance(app, SyncDelta) else app
    with forbid_real_models():
        result = asyncio.run(engine.replay(Recording.model_validate(recording), offline=True))
    if result.differences:
        lines = [f"the replay of {result.task_id} differs:", *result.differences]
        raise AssertionError(
            "\n  ".join(line if line.isprintable() else repr(line) for line in lines)
        )
    return result


def render_pytest(recording: Recording, app: str = "app:app") -> str:
    """Write the source of a test that passes `recording` to `assert_replay_matches`.

    Args:
        recording: The task. Its texts appear only as string literals.
        app: The engine that the test imports, as `module:variable`.

    Returns:
        A Python module.

    Raises:
        InvalidArgumentError: `app` is not of that form.
    """
    module, _, variable = app.partition(":")
    module, variable = module.removesuffix(".py"), variable or "app"
    names = [*module.split("."), variable]
    if not all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        raise InvalidArgumentError(f"app must be module:variable, such as app:app, not {app!r}")
    data = recording.model_dump(mode="json", exclude_defaults=True)
    return _TEST_TEMPLATE.format(
        module=module,
        variable=variable,
        recording=pprint.pformat(data, width=100, sort_dicts=False, indent=4, expand=True),
        name="".join(
            c for c in recording.task_id[:13] if c.isascii() and (c.isalnum() or c == "_")
        ),
    )
