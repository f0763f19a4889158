"""An index of where values came from, which answers in a time that does not grow with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, auto
from typing import Any

from delta_agents.governance.value_matching import (
    SEPARATOR,
    Value,
    contains_whole,
    is_derived,
    list_skeletons,
    list_terms,
    list_value_terms,
    normalize_text,
    reduce_to_skeleton,
)

_PASSAGE_MARGIN = 80
_BYTES_PER_TERM = 150


class Trust(Enum):
    CALLER = auto()
    """A goal, an answer, `deps`, instructions or an approver's edit."""
    RESULT = auto()
    """Of the user's own code. It vouches for no value that the model may have given that code."""
    NONE = auto()


@dataclass(frozen=True, slots=True)
class Source:
    label: str
    """Names it to an approver."""
    text: str
    trust: Trust
    inputs: str = ""
    """What the model or untrusted text put into it, and which it therefore does not vouch for."""
    author_task_id: str | None = None
    """For mail: the task that wrote it, whose own sources may vouch for what it says."""


class SourceIndex:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._sources: list[Source] = []
        self._normalized: list[str] = []
        self._seen: set[Source] = set()
        self._postings: dict[tuple[bool, Value], list[int]] = {}
        """By whether the source is trusted, and by term."""
        self._written_at: dict[str, int] = {}
        """By skeleton: how many sources there were when an action was first given it."""

    def add_source(self, source: Source) -> None:
        if not source.text or source in self._seen:
            return
        self._seen.add(source)
        normalized, is_trusted = normalize_text(source.text), source.trust is not Trust.NONE
        terms = list_terms(normalized)
        for term in terms:
            self._postings.setdefault((is_trusted, term), []).append(len(self._sources))
        self._sources.append(source)
        self._normalized.append(normalized)
        self.size_bytes += 2 * len(normalized) + len(source.inputs) + _BYTES_PER_TERM * len(terms)

    def record_write(self, arguments: str) -> None:
        """An action may store its arguments, so no later result can vouch for them."""
        for skeleton in list_skeletons(arguments):
            self._written_at.setdefault(skeleton, len(self._sources))
        self.size_bytes += len(arguments)

    def is_trusted(self, value: Value) -> bool:
        """`value` is normalized."""
        written_at = self._find_first_write(value)
        return any(
            (source.trust is Trust.CALLER or index < written_at)
            and not (source.inputs and is_derived(value, source.inputs))
            for index, source in self._iter_matches(value, True)
        )

    def iter_untrusted(self, value: Value) -> Iterator[Source]:
        """The untrusted sources that contain `value`, oldest first."""
        return (source for _, source in self._iter_matches(value, False))

    def _iter_matches(self, value: Value, is_trusted: bool) -> Iterator[tuple[int, Source]]:
        postings = [self._postings.get((is_trusted, term), []) for term in list_value_terms(value)]
        for index in min(postings, key=len, default=()):
            if contains_whole(self._normalized[index], value):
                yield index, self._sources[index]

    def _find_first_write(self, value: Value) -> int:
        never = len(self._sources)
        whole = self._written_at.get(reduce_to_skeleton(value), never)
        parts = (
            self._written_at.get(reduce_to_skeleton(t), never) for t in list_value_terms(value)
        )
        return min(whole, max(parts, default=never))


def flatten_json(data: Any) -> str:
    """The keys, strings and numbers of JSON data, as one text in which each stands alone."""
    return SEPARATOR.join(_iter_leaves(data))


def quote_passage(source: Source, value: Value) -> str:
    """The text around `value` in `source`."""
    text = normalize_text(source.text)
    needle = f"{value.normalize():f}" if isinstance(value, Decimal) else value
    start = max(text.find(needle), 0)
    first, last = max(start - _PASSAGE_MARGIN, 0), start + len(needle[:200]) + _PASSAGE_MARGIN
    passage = " ".join(text[first:last].replace(SEPARATOR, " ").split())
    return f"{'…' * (first > 0)}{passage}{'…' * (last < len(text))}"


def _iter_leaves(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _iter_leaves(item)
    elif isinstance(data, str):
        yield data
    elif data is not None and not isinstance(data, bool):
        number = Decimal(repr(data) if type(data) is float else str(data))
        if number.is_finite() and abs(number.adjusted()) < 100:
            yield f"{number:f}"
