"""`Schedule`: when a recurring goal starts."""

from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

lazy import cronsim

from delta_agents.definitions.rules import require_rules
from delta_agents.errors import ConfigurationError

_MAX_CRON_LENGTH = 1000


@dataclass(frozen=True, slots=True)
class Schedule:
    """The times at which `Delta.set_schedule` starts a goal.

    Args:
        cron: Five fields, as in Debian's cron: minute, hour, day, month and weekday.
        timezone: The IANA time zone in which `cron` is read.
        if_missed: For occurrences that no engine started within a minute. `"run_once"` starts
            one goal for all of them, and `"skip"` starts none.
        if_overlapping: For an occurrence whose previous goal has not ended. `"skip"` starts
            none, and `"queue"` queues a goal behind it.

    Raises:
        ConfigurationError: An argument is invalid, or `cron` has no occurrence.
    """

    cron: str
    timezone: str = "UTC"
    _: KW_ONLY
    if_missed: Literal["run_once", "skip"] = "run_once"
    if_overlapping: Literal["skip", "queue"] = "skip"

    def __post_init__(self) -> None:
        is_cron = isinstance(self.cron, str) and len(self.cron) <= _MAX_CRON_LENGTH
        require_rules(
            "Schedule",
            {
                # cronsim's sixth field, seconds, turns off its daylight-saving rules.
                "cron must have five fields, such as '30 9 * * MON-FRI'": (
                    is_cron and len(self.cron.split()) == 5
                ),
                "if_missed must be 'run_once' or 'skip'": self.if_missed in ("run_once", "skip"),
                "if_overlapping must be 'skip' or 'queue'": (
                    self.if_overlapping in ("skip", "queue")
                ),
            },
        )
        try:
            zone = ZoneInfo(self.timezone)
        except ZoneInfoNotFoundError, OSError, TypeError, ValueError:
            raise ConfigurationError(
                f"Schedule: timezone {self.timezone!r} is not an IANA name, such as 'Europe/Paris'"
            ) from None
        try:
            next(cronsim.CronSim(self.cron, datetime.now(zone)))
        except (cronsim.CronSimError, StopIteration) as error:
            problem = str(error) or "it never occurs"
            raise ConfigurationError(
                f"Schedule: cron {self.cron!r} is invalid: {problem}"
            ) from None

    def compute_next_time(self, after: datetime) -> datetime:
        """Find the first occurrence that is later than a time.

        Args:
            after: A datetime with a time zone.

        Returns:
            The occurrence, in UTC.
        """
        local_times = cronsim.CronSim(self.cron, after.astimezone(ZoneInfo(self.timezone)))
        # Within a repeated hour, cronsim starts with that hour's first pass, which is over.
        return next(
            local_time.astimezone(UTC)
            for local_time in local_times
            if local_time.timestamp() > after.timestamp()
        )
