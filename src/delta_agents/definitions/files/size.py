"""The limit on an attachment's size, which applies at each stage of reading it."""

from delta_agents.errors import LimitError


def check_size(name: str, size_bytes: int, max_bytes: int, stage: str = "") -> None:
    """Raise `LimitError` if `size_bytes` is over `max_bytes`. `stage` says what was measured."""
    if size_bytes > max_bytes:
        raise LimitError(
            f"attachment {name!r} is over {max_bytes:,} bytes{stage and ' ' + stage}; send less of "
            "it, or raise Delta(max_attachment_bytes=)"
        )
