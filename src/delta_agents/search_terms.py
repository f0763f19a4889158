"""Splitting text in any script into the terms that keyword searches match."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

lazy import snowballstemmer

_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_INDIC = "\u0900-\u0963\u0966-\u0dff"
"""Their vowel signs are part of a word, though `\\w` leaves them out."""
_WORD = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[{_INDIC}])+)")
_WORD_LENGTH = 40


def iter_search_terms(text: str) -> Iterator[str]:
    """Yield the stems of the words of `text`, without case or accents."""
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    bare = "".join(char for char in decomposed if not unicodedata.combining(char))
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFC", bare)):
        if word:
            yield _stem_word(word[:_WORD_LENGTH])
        # Scripts that are written without spaces are indexed by character and by pair.
        for start in range(len(unspaced)):
            yield from {unspaced[start], unspaced[start : start + 2]}


@lru_cache(maxsize=20_000)
def _stem_word(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))
