"""Exit codes, which scripts rely on."""

from enum import IntEnum

from delta_agents import ConflictError, DeltaError, NotFoundError, Status, StoreError


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    """The task failed or was aborted, or a check found a problem."""
    USAGE = 2
    NOT_FOUND = 3
    CONFLICT = 4
    STORE = 5
    UNFINISHED = 6
    """The task is blocked, or had not ended when the wait did."""
    INTERRUPTED = 130


def get_error_exit_code(error: DeltaError) -> ExitCode:
    match error:
        case NotFoundError():
            return ExitCode.NOT_FOUND
        case ConflictError():
            return ExitCode.CONFLICT
        case StoreError():
            return ExitCode.STORE
    return ExitCode.USAGE


def get_result_exit_code(status: Status) -> ExitCode:
    if status is Status.COMPLETED:
        return ExitCode.OK
    return ExitCode.FAILED if status.ended else ExitCode.UNFINISHED
