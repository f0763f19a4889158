"""The keyword index of the tools whose definitions are not sent with each request."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property

from delta_agents.definitions.action import CallTarget
lazy from delta_agents.search_terms import iter_search_terms

_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z0-9])(?=[A-Z])")
_NAME_WORD = re.compile("[a-z]{2,}")
_NAME_WEIGHT = 3
_TOPIC_COUNT = 60
_QUERY_LENGTH = 1000
_BM25_K1 = 1.2
_BM25_B = 0.75


class ToolIndex:
    """Ranks `targets` with BM25 over their names, descriptions and parameter names."""

    def __init__(self, targets: Sequence[CallTarget]) -> None:
        self.targets = {target.name: target for target in targets}

    def list_topics(self) -> list[str]:
        """Return the most frequent words of the names, which tell a model what it can find."""
        words = Counter(_NAME_WORD.findall(_split_camel_case(" ".join(self.targets)).lower()))
        return sorted(word for word, _ in words.most_common(_TOPIC_COUNT))

    def search_tools(self, query: str, limit: int) -> list[CallTarget]:
        """Return up to `limit` matches, best first. A query of exact names returns only those."""
        words = dict.fromkeys(query[:_QUERY_LENGTH].replace(",", " ").split())
        if words and words.keys() <= self.targets.keys():
            return [self.targets[name] for name in words]
        scores: defaultdict[str, float] = defaultdict(float)
        for term in sorted(set(iter_search_terms(_split_camel_case(" ".join(words))))):
            weights = self._postings.get(term, {})
            idf = math.log((len(self.targets) + 1) / (len(weights) + 0.5))
            for name, weight in weights.items():
                scores[name] += idf * weight
        ranked = sorted(scores, key=lambda name: (-scores[name], name))
        return [self.targets[name] for name in ranked[:limit]]

    @cached_property
    def _postings(self) -> dict[str, dict[str, float]]:
        """The term-frequency weight of each term in each tool."""
        documents = {name: _count_terms(target) for name, target in self.targets.items()}
        mean_length = sum(terms.total() for terms in documents.values()) / len(documents) or 1
        postings: dict[str, dict[str, float]] = {}
        for name, terms in documents.items():
            saturation = _BM25_K1 * (1 - _BM25_B + _BM25_B * terms.total() / mean_length)
            for term, count in terms.items():
                postings.setdefault(term, {})[name] = count / (count + saturation)
        return postings


def _count_terms(target: CallTarget) -> Counter[str]:
    parameter_names = target.spec.parameters.get("properties") or ()
    text = " ".join([*[target.name] * _NAME_WEIGHT, target.description, *parameter_names])
    return Counter(iter_search_terms(_split_camel_case(text)))


def _split_camel_case(text: str) -> str:
    return _CAMEL_CASE_BOUNDARY.sub(" ", text)
