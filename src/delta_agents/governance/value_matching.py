"""Whether a value appears whole in a text, allowing only differences that keep its meaning."""

import html
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

type Value = str | Decimal

SEPARATOR = "\0"
"""Joins texts so that no value can match across two of them."""

_DELIMITERS = r"""\s\0"`<>()\[\]{}|;,:=*“”„«»‘’'!?$€£¥₦₹，。；：、"""  # noqa: RUF001
# Punctuation belongs to a token wherever dropping it could turn one value into another.
_TOKEN = re.compile(
    rf"""[a-zA-Z][a-zA-Z0-9+.-]{{0,30}}://[^\s\0"`<>()\[\]{{}}|]*[^{_DELIMITERS}.]"""
    rf"""|(?:[^{_DELIMITERS}.]|\.(?=[^{_DELIMITERS}.])|(?<=\d)[,:](?=\d)|(?<=\w)['’](?!s\b)(?=\w))+"""  # noqa: RUF001
)
_GROUPED_NUMBER = re.compile(
    r"\b[A-Z]{2}\d{2}(?: [A-Z0-9]{4}){2,7}(?: [A-Z0-9]{1,3})?\b"  # IBAN
    r"|\b\d{4}(?: \d{4}){2,}(?: \d{1,3})?\b"  # Card
    r"|\+\d{1,4}(?: \d{1,8}){1,6}\b"  # Phone
)
_EMAIL_DOMAIN = re.compile(r"(?<=\w)@[A-Za-z0-9.-]+")
_BARE_ORIGIN = re.compile(r"(://[\w.-]+(?::\d+)?)/(?=[.,;:!?]*(?:[\s\0\"<>)\]]|\Z))")
_SPACES = re.compile(r" {2,}")
_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*)(?:\.\d+)?", re.ASCII)
_AMBIGUOUS_NUMBER = re.compile(r"(?<![$£\d,.])(\d{1,3},\d{3})(?![,.]?\d)")
_LINK = re.compile(r"://|^//|\w@\w|\.[^\W\d_]{2}|\d\.\d+\.\d+\.\d|^[A-Z]{2}\d{2}[A-Z0-9]{10}")
_FILE_NAME = re.compile(r"[\w-]+\.(?:pdf|txt|csv|docx?|xlsx?|pptx?|png|jpe?g|gif|json|html?|js)")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_MIN_FRAGMENT_LENGTH = 6


def normalize_text(text: str) -> str:
    """Remove the spaces of grouped numbers, the case of mail domains and a bare origin's slash."""
    text = _GROUPED_NUMBER.sub(_join_groups, _SPACES.sub(" ", text.replace("\xa0", " ")))
    if "@" in text:
        text = _EMAIL_DOMAIN.sub(lambda match: match[0].lower(), text)
    return _BARE_ORIGIN.sub(r"\1", text) if "://" in text else text


def list_terms(normalized: str) -> set[Value]:
    """The tokens of a text, and the value of each that is an unambiguous number."""
    tokens = set(_TOKEN.findall(normalized))
    ambiguous = set(_AMBIGUOUS_NUMBER.findall(normalized)) if "," in normalized else set()
    numbers = (token for token in tokens if token not in ambiguous and _NUMBER.fullmatch(token))
    return {*tokens, *(Decimal(number.replace(",", "")) for number in numbers)}


def list_value_terms(value: Value) -> list[Value]:
    """The terms that a text must have to contain `value`, which is normalized."""
    return [value] if isinstance(value, Decimal) else _TOKEN.findall(value)


def contains_whole(normalized: str, value: Value) -> bool:
    """Whether a text that has all the terms of `value` has them together, and as it spells them."""
    tokens = [] if isinstance(value, Decimal) else list(_TOKEN.finditer(value))
    if isinstance(value, Decimal) or (len(tokens) == 1 and tokens[0][0] == value):
        return True
    spans = {match.span() for match in _TOKEN.finditer(normalized)}
    start = -1
    while tokens and (start := normalized.find(value, start + 1)) >= 0:
        if all((start + token.start(), start + token.end()) in spans for token in tokens):
            return True
    return False


def reduce_to_skeleton(value: Value) -> str:
    """What is left of a value however a tool changes its case, spaces or punctuation."""
    if isinstance(value, Decimal):
        value = f"{value:f}".rstrip("0") if value % 1 else f"{value.to_integral_value():f}"
    return _NOT_ALPHANUMERIC.sub("", unicodedata.normalize("NFKC", value).casefold())


def list_skeletons(text: str) -> set[str]:
    """Of each term of `text`, and of each of the texts that it joins."""
    parts = [*list_terms(normalize_text(text)), *text.split(SEPARATOR)]
    return set(filter(None, map(reduce_to_skeleton, parts)))


def is_derived(value: Value, text: str) -> bool:
    """Whether code could have made `value` by reformatting, cutting or joining parts of `text`."""
    skeleton, pieces = reduce_to_skeleton(value), list_skeletons(text)
    if len(skeleton) >= _MIN_FRAGMENT_LENGTH and skeleton in reduce_to_skeleton(text):
        return True
    ends = {0}
    for end in range(1, len(skeleton) + 1) if pieces else ():
        if any(skeleton[start:end] in pieces for start in ends):
            ends.add(end)
    return len(skeleton) in ends


def iter_links(text: str) -> Iterator[str]:
    """Each URL, host name, mail address and IBAN in free text, as a browser would read it."""
    readable = unicodedata.normalize("NFKC", html.unescape(text)).replace("。", ".")
    visible = "".join(char for char in readable if unicodedata.category(char) != "Cf")
    for token in _TOKEN.findall(normalize_text(visible)):
        if _LINK.search(token) and not _FILE_NAME.fullmatch(token):
            yield token


def _join_groups(match: re.Match[str]) -> str:
    groups = match[0].split()
    # A word or an amount after an IBAN looks like one more group. The check digits tell.
    for count in range(len(groups), 2, -1) if groups[0][0].isalpha() else ():
        iban = "".join(groups[:count])
        if int("".join(str(int(char, 36)) for char in iban[4:] + iban[:4])) % 97 == 1:
            return " ".join([iban, *groups[count:]])
    return "".join(groups)
