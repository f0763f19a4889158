"""A user's function that takes a `TaskContext` first, and may be sync or async."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from delta_agents.definitions.schemas.annotations import find_context_type, get_deps_type
from delta_agents.definitions.schemas.callables import check_callback, inspect_callable
from delta_agents.definitions.task_context import HookContext, TaskContext


class Callback:
    """Checks the signature of `function` once, when it is declared.

    Args:
        name: Identifies it in errors and logs, such as `"the on_goal guardrail"`.
        function: What the user passed.
        parameter_names: The positional arguments that follow `ctx`.
        takes_context: False if `function` has no `ctx` parameter.
        allows_generator: Whether `function` may `yield`. The caller then drives the generator.

    Raises:
        ConfigurationError: `function` cannot be called with those arguments.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *parameter_names: str,
        takes_context: bool = True,
        allows_generator: bool = False,
    ) -> None:
        context = ("ctx",) if takes_context else ()
        check_callback(
            name,
            function,
            *context,
            *parameter_names,
            allows_async=True,
            allows_generator=allows_generator,
        )
        self.name, self.function, self.takes_context = name, function, takes_context
        self.is_async = False
        with suppress(ValueError):  # Some built-in functions publish no signature.
            self.is_async = inspect_callable(function).is_async

    @cached_property
    def deps_type(self) -> Any:
        """The `Deps` in the annotation of `ctx`, or None if there is none at run time."""
        with suppress(Exception):
            info = inspect_callable(self.function)
            parameter = next(iter(info.signature.parameters.values()))
            annotation = info.evaluate_annotation(parameter.annotation)
            return get_deps_type(find_context_type(annotation, (TaskContext, HookContext)))
        return None
