"""Files that go with a goal: text, Word and Excel files, images and PDFs."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from delta_agents.definitions.files.size import check_size
from delta_agents.errors import InvalidArgumentError
from delta_agents.text import replace_surrogates, truncate_text
lazy from delta_agents.definitions.files.office import read_office_text
lazy from delta_agents.definitions.files.plain_text import check_encoding, decode_text

TEXT = "text/plain"
# The bytes decide the kind, not the name: a provider refuses an image with the wrong type.
_SIGNATURES = {
    re.compile(rb"\x89PNG\r\n\x1a\n"): "image/png",
    re.compile(rb"\xff\xd8\xff"): "image/jpeg",
    re.compile(rb"GIF8[79]a"): "image/gif",
    re.compile(rb"RIFF....WEBP", re.DOTALL): "image/webp",
    re.compile(rb"%PDF-"): "application/pdf",
}
_ZIP_SIGNATURE = b"PK\x03\x04"
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"


@dataclass(frozen=True, slots=True)
class Attachment:
    """Bytes with a name. `send(attachments=)` also takes paths and bare bytes.

    Args:
        data: The content of a text, Word or Excel file, an image or a PDF.
        name: What the model and error messages call it.
        encoding: The encoding of a text file, such as `"cp1252"`. By default it is detected, and
            `send` raises if it is ambiguous. Other kinds of file ignore it.
        trusted: Whether its text may supply `trusted_arguments`.

    Raises:
        InvalidArgumentError: `data` is not bytes, or `encoding` is not a character encoding.
    """

    data: bytes = field(repr=False)
    name: str = "attachment"
    encoding: str | None = None
    trusted: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not isinstance(self.name, str):
            raise InvalidArgumentError(
                "Attachment takes bytes and a name; pass a path as it is, and text as text.encode()"
            )
        if self.encoding is not None:
            check_encoding(self.encoding)


type AttachmentSource = Attachment | bytes | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class LoadedAttachment:
    name: str
    media_type: str
    data: bytes = field(repr=False)


def detect_media_type(data: bytes) -> str | None:
    """Return the media type of an image or PDF, or None for any other content."""
    return next((kind for signature, kind in _SIGNATURES.items() if signature.match(data)), None)


def load_attachment(source: AttachmentSource, position: int, max_bytes: int) -> LoadedAttachment:
    if isinstance(source, bytes | bytearray):
        source = Attachment(bytes(source), f"attachment-{position}")
    elif not isinstance(source, Attachment):
        source = read_attachment(source, max_bytes)
    name, data = truncate_text(replace_surrogates(source.name), 200), source.data
    if not data:
        raise InvalidArgumentError(f"attachment {name!r} is empty; check how it was saved")
    check_size(name, len(data), max_bytes)
    if media_type := detect_media_type(data):
        return LoadedAttachment(name, media_type, data)
    text = _extract_text(source, name, max_bytes).encode()
    check_size(name, len(text), max_bytes, "as text")
    return LoadedAttachment(name, TEXT, text)


def _extract_text(source: Attachment, name: str, max_bytes: int) -> str:
    if source.data.startswith(_OLE_SIGNATURE):
        raise InvalidArgumentError(
            f"attachment {name!r} is an Office file in the 97-2003 format or with a password; "
            "save it as .docx or .xlsx, without a password"
        )
    if not source.data.startswith(_ZIP_SIGNATURE):
        return decode_text(source.data, name, source.encoding)
    text = read_office_text(source.data, name, max_bytes)
    if not text.strip():
        raise InvalidArgumentError(
            f"attachment {name!r} has no text; if it has only images, save it as a PDF"
        )
    return text


def read_attachment(
    source: str | os.PathLike[str], max_bytes: int, encoding: str | None = None
) -> Attachment:
    """Read the file at `source`, up to one byte over `max_bytes`.

    Raises:
        InvalidArgumentError: The file cannot be read, or `encoding` is unknown.
    """
    try:
        path = Path(source).expanduser()
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError, TypeError) as error:
        reason = getattr(error, "strerror", None) or "not a path"
        raise InvalidArgumentError(
            f"attachment {truncate_text(str(source), 200)!r} "
            f"cannot be read ({reason}); pass the path of a "
            "file, or bytes"
        ) from None
    return Attachment(data, path.name, encoding)
