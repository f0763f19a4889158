"""Workflow steps that wait for a time or a signal, with no coroutine and a stopped clock."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Literal

import pydantic

from delta_agents import limits
from delta_agents.definitions.action import check_name
from delta_agents.definitions.output import TypedValue
from delta_agents.definitions.rules import require_rules
from delta_agents.definitions.schemas.callables import check_callback
from delta_agents.errors import ConfigurationError, InvalidArgumentError

type Duration = int | float | timedelta


def convert_duration(value: object, parameter: str) -> int:
    """Return `value`, a `timedelta` or a number of milliseconds, in whole milliseconds."""
    number = value / timedelta(milliseconds=1) if isinstance(value, timedelta) else value
    if isinstance(number, int | float) and number is not True and 0 <= number <= limits.WAIT_MS:
        return round(number)
    raise InvalidArgumentError(
        f"{parameter} must be a timedelta or a number of milliseconds, from 0 to 100 years"
    )


def convert_time(value: object, parameter: str) -> int:
    """Return `value`, an aware `datetime`, in epoch milliseconds, rounded up."""
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise InvalidArgumentError(
            f"{parameter} must be a datetime with a time zone, such as "
            "datetime(2030, 1, 31, 9, tzinfo=UTC)"
        )
    if value.year > limits.WAIT_UNTIL_YEAR:
        raise InvalidArgumentError(f"{parameter} must be in {limits.WAIT_UNTIL_YEAR} or earlier")
    return -(-round(value.timestamp() * 1_000_000) // 1000)


class Sleep:
    """A step that waits for a duration, or until a time. Its result is None.

    Args:
        duration_ms: Milliseconds or a `timedelta`, or a function of the `Run` that returns one.
        until: A `datetime` with a time zone, or a function of the `Run` that returns one.
        name: The step's name. By default, it is derived from the phase's.

    Raises:
        ConfigurationError: Not exactly one of `duration_ms` and `until` is given, or it is invalid.
    """

    action = "Sleep"

    def __init__(
        self,
        duration_ms: Duration | Callable[[Any], Duration] | None = None,
        *,
        until: datetime | Callable[[Any], datetime] | None = None,
        name: str = "",
    ) -> None:
        if (duration_ms is None) == (until is None):
            raise ConfigurationError("Sleep needs exactly one of duration_ms and until")
        self.name = name
        self._parameter = "duration_ms" if until is None else "until"
        self._value = duration_ms if until is None else until
        if callable(self._value):
            check_callback(f"the {self._parameter} of a Sleep", self._value, "run")
        else:
            _check_constant(lambda: self.build_arguments(None))

    def build_arguments(self, run: Any) -> dict[str, Any]:
        """Raises `InvalidArgumentError` if the user's function returns an invalid value."""
        value = self._value(run) if callable(self._value) else self._value
        convert = convert_time if self._parameter == "until" else convert_duration
        return {self._parameter: convert(value, f"the {self._parameter} of a Sleep")}


class WaitForSignal:
    """A step that waits for `Delta.send_signal`. Its result is the signal's payload.

    Args:
        name: The signal's name.
        timeout_ms: The maximum wait, in milliseconds or as a `timedelta`. None has no limit.
        type: The payload's type: anything that pydantic validates.
        on_timeout: `"fail"` fails the step, so the phase's `on_failure` applies. `"continue"`
            gives it the result None, which a `Branch` can test.
        step_name: What `run[...]` knows the result by. By default, `name`.

    Raises:
        ConfigurationError: An argument is invalid.
    """

    action = "WaitForSignal"

    def __init__(
        self,
        name: str,
        timeout_ms: Duration | None = None,
        *,
        type: Any = Any,
        on_timeout: Literal["fail", "continue"] = "fail",
        step_name: str | None = None,
    ) -> None:
        check_name(name, "a signal")
        require_rules(
            f"WaitForSignal({name!r})",
            {"on_timeout must be 'fail' or 'continue'": on_timeout in ("fail", "continue")},
        )
        self.signal_name = name
        self.name = step_name or name
        self.on_timeout = on_timeout
        self.timeout_ms = _check_constant(
            lambda: None if timeout_ms is None else convert_duration(timeout_ms, "timeout_ms")
        )
        self.payload = TypedValue(
            type, f"the type of signal {name!r}", "payload", keeps_untyped_numbers=True
        )
        self.payload_schema = pydantic.TypeAdapter(type).json_schema()

    def build_arguments(self, run: Any) -> dict[str, Any]:
        return {"name": self.signal_name, "timeout_ms": self.timeout_ms}

    def validate_payload(self, payload_json: str) -> None:
        """Raises `InvalidArgumentError` unless `payload_json` is of the declared type."""
        self.payload.load_value(payload_json, f"payload for signal {self.signal_name!r}")


WaitStep = Sleep | WaitForSignal


def _check_constant[T](convert: Callable[[], T]) -> T:
    try:
        return convert()
    except InvalidArgumentError as error:
        raise ConfigurationError(str(error)) from None
