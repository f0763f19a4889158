"""Removal of the reasoning that a host without a reasoning parser leaves before the answer."""

from collections.abc import Callable

_CLOSING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
}


def strip_reasoning(answer: str, is_json: bool = False) -> str:
    """Return `answer` without a leading reasoning block. An unclosed block leaves nothing."""
    text = answer.lstrip()
    if closing_tag := _find_closing_tag(text):
        return text.partition(closing_tag)[2].lstrip()
    # Some chat templates put the opening tag in the prompt.
    if is_json and not text.startswith(("{", "[", '"', "`")):
        return answer.partition("</think>")[2] or answer
    return answer


def _find_closing_tag(text: str) -> str | None:
    return next((end for start, end in _CLOSING_TAGS.items() if text.startswith(start)), None)


class ReasoningFilter:
    """Passes one reply's streamed text to `on_text`, except what `strip_reasoning` removes."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._buffer = ""
        self._closing_tag: str | None = None
        # Unbound, since a bound method would be a cycle that keeps the reply's task in memory.
        self._add_in_state: Callable[[ReasoningFilter, str], None] | None
        self._add_in_state = ReasoningFilter._add_before_block

    def add_text(self, text: str) -> None:
        if self._add_in_state:
            self._add_in_state(self, text)
        else:
            self._on_text(text)

    def flush_buffer(self) -> None:
        """Pass on a reply that ended while it could still be the start of an opening tag."""
        if self._buffer and not self._closing_tag:
            self._on_text(self._buffer)

    def _add_before_block(self, text: str) -> None:
        self._buffer += text
        start = self._buffer.lstrip()
        if any(tag.startswith(start) and tag != start for tag in _CLOSING_TAGS):
            return
        self._closing_tag = _find_closing_tag(start)
        self._add_in_state = ReasoningFilter._add_inside_block if self._closing_tag else None
        text, self._buffer = self._buffer, ""
        self.add_text(text)

    def _add_inside_block(self, text: str) -> None:
        assert self._closing_tag
        reasoning, tag, answer = (self._buffer + text).partition(self._closing_tag)
        self._buffer = reasoning[-len(self._closing_tag) :]  # The tag may span two chunks.
        if tag:
            self._add_in_state = ReasoningFilter._add_after_block
            self._add_after_block(answer)

    def _add_after_block(self, text: str) -> None:
        if text := text.lstrip():
            self._add_in_state = None
            self._on_text(text)
