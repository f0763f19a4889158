"""The switch behind `testing.forbid_real_models`."""

from contextlib import AbstractContextManager, ExitStack

from delta_agents.errors import ConfigurationError

_active_blocks: list[object] = []


def forbid_real_models() -> AbstractContextManager[object]:
    """Make every model that would reach a provider fail before it sends anything.

    It takes effect immediately, for the whole process.

    Returns:
        A context manager that allows real models again when its block exits.
    """
    _active_blocks.append(object())
    restore_stack = ExitStack()
    restore_stack.callback(_active_blocks.pop)
    return restore_stack


def check_allowed(model_name: str) -> None:
    if _active_blocks:
        raise ConfigurationError(
            f"model {model_name!r} would reach a real provider, which forbid_real_models() has "
            "ruled out; give this test a ScriptedModel"
        )
