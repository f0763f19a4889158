"""Decode text files in the encodings that Windows and Excel write."""

import codecs
import io
import re

lazy import chardet

from delta_agents.errors import InvalidArgumentError
from delta_agents.text import replace_surrogates, truncate_text

_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# The "ANSI" code pages of Windows, then those of Excel's "CSV (MS-DOS)" and "CSV (Macintosh)".
_CODE_PAGES = (
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
    *("cp850", "cp866", "mac-roman"),
)
# English has too few non-ASCII bytes for chardet to rank code pages by. This matches a byte that is
# out of place in English Windows-1252 text. Without one, Windows-1252 is the only candidate.
_NOT_ENGLISH_CP1252 = re.compile(
    # Neither a common symbol nor a letter that Windows-1250 and Windows-1254 share.
    rb"[^\0-\x7f\x80\x85\x91-\x97\x99\xa0\xa3\xa9\xae\xb0\xbd"
    rb"\xe1\xe2\xe4\xe7\xe9\xeb\xed\xee\xf3\xf4\xf6\xfa\xfc]"
    # A symbol in a letter's position, as when Windows-1250 spells a name with 0xA3.
    rb"|[\x80\xa3\xa9\xae](?!(?:k|m|bn)\b)[a-z\xc0-\xff]|[a-z][\x91\x93\x94\x99\xa3][a-z]"
    # A letter outside a Latin word, or a Shift JIS character that ends a field.
    rb"|(?<![a-z])[\xc0-\xff](?![a-z])|[\x91\x93][@-~](?:[,;\t\r\n]|\Z)",
    re.IGNORECASE,
)
_CP1252_LETTER = re.compile(rb"[\xc0-\xff]")
# Any other code page is accepted only for this much data, and with this lead over the next.
_MIN_SIZE_BYTES = 40
_MIN_CONFIDENCE_RATIO = 1.15
_MIN_CONFIDENCE_DIFFERENCE = 0.01
# Python codecs that are not character encodings. Decoding with punycode takes quadratic time.
_ESCAPE_CODECS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined"}
_REMEDY = "save it as UTF-8, or name its encoding, as in encoding='cp1252' or --encoding cp1252"


def check_encoding(encoding: str) -> None:
    """Raise `InvalidArgumentError` unless `encoding` names a character encoding."""
    try:
        if codecs.lookup(encoding).name not in _ESCAPE_CODECS:
            "".encode(encoding)  # Raises for a codec such as base64.
            return
    except LookupError, TypeError, ValueError:
        pass
    raise InvalidArgumentError(
        f"encoding {truncate_text(repr(encoding), 60)} is not "
        "a character encoding; use a name such as "
        "'utf-8', 'utf-16' or 'cp1252'"
    )


def decode_text(data: bytes, name: str, encoding: str | None, *, is_attachment: bool = True) -> str:
    """Decode `data`, without its byte order mark and with `\\n` for every line ending.

    Raises:
        InvalidArgumentError: `data` is not text in `encoding`, or `encoding` is None and `data`
            has more than one likely reading.
    """
    if not data:
        return ""
    subject = f"attachment {name!r}" if is_attachment else repr(name)
    codec = encoding or _detect_encoding(data, subject)
    try:
        text = io.TextIOWrapper(io.BytesIO(data), codec).read()
        if "\0" not in text:
            return replace_surrogates(text.removeprefix("\ufeff"))
    except UnicodeError:
        pass
    detail = " (it has a NUL character or an invalid byte)"
    if is_attachment:
        detail = ", an image (PNG, JPEG, GIF or WebP), a PDF, or a .docx or .xlsx file"
    raise InvalidArgumentError(
        f"{subject} is not {encoding or 'readable'} text{detail}; if it is text, {_REMEDY}"
    )


def _detect_encoding(data: bytes, subject: str) -> str:
    is_english = not data.isascii() and not _NOT_ENGLISH_CP1252.search(data)
    best_match, *others = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data),
        compat_names=False,
        include_encodings=_UNICODE_ENCODINGS + (("cp1252",) if is_english else _CODE_PAGES),
        no_match_encoding=None,
    )
    # chardet gives no encoding for UTF-8 with many control characters, such as a coloured log.
    encoding = best_match["encoding"] or "utf-8"
    # An ASCII file may declare a code page, as HTML does, and reads the same in all of them.
    if encoding not in _CODE_PAGES or data.isascii():
        return encoding
    if is_english and (len(data) >= _MIN_SIZE_BYTES or not _CP1252_LETTER.search(data)):
        return encoding
    text = data.decode(encoding, "replace")
    threshold = min(
        best_match["confidence"] / _MIN_CONFIDENCE_RATIO,
        best_match["confidence"] - _MIN_CONFIDENCE_DIFFERENCE,
    )
    alternatives = (
        other["encoding"]
        for other in others
        if other["confidence"] > threshold
        and other["encoding"]
        and data.decode(other["encoding"], "replace") != text
    )
    if len(data) < _MIN_SIZE_BYTES or threshold < 0 or any(alternatives) or _is_mostly_utf8(data):
        raise InvalidArgumentError(
            f"{subject} is not UTF-8, and its encoding is ambiguous; {_REMEDY}"
        )
    return encoding


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether `data` may be UTF-8 with a few invalid bytes, which a code page would garble."""
    text = data.decode(errors="replace")
    non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
    return non_ascii_count >= 2 * text.count("\ufffd")
