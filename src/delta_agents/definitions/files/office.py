"""Read Word and Excel files, which are ZIP archives of XML, within a limit on their size."""

import io
import zipfile
from collections.abc import Iterator

from delta_agents.definitions.files.size import check_size
from delta_agents.errors import DeltaError, InvalidArgumentError, build_missing_extra_error
from delta_agents.text import count_bytes
lazy from delta_agents.definitions.files.excel import iterate_workbook_text
lazy from delta_agents.definitions.files.word import iterate_document_text


def read_office_text(data: bytes, name: str, max_bytes: int) -> str:
    """Extract the text of a .docx or .xlsx file.

    Raises:
        InvalidArgumentError: `data` is damaged, or is another kind of archive.
        LimitError: Its decompressed size, or the size of its text, is over `max_bytes`.
        ConfigurationError: The `office` extra is not installed.
    """
    try:
        text, size_bytes = io.StringIO(), 0
        # A small archive can repeat one long string in many cells, so the text has a limit too.
        for fragment in _iterate_text(data, name, max_bytes):
            size_bytes += count_bytes(fragment)
            check_size(name, size_bytes, max_bytes, "as text")
            text.write(fragment)
        return text.getvalue().strip("\n")
    except ImportError:
        raise build_missing_extra_error(
            f"the Word or Excel attachment {name!r}", "office"
        ) from None
    except DeltaError:
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"attachment {name!r} cannot be read as a Word or Excel file ({type(error).__name__}); "
            "open it and save it again as .docx or .xlsx"
        ) from None


def _iterate_text(data: bytes, name: str, max_bytes: int) -> Iterator[str]:
    archive = zipfile.ZipFile(io.BytesIO(data))
    is_workbook = "xl/workbook.xml" in archive.namelist()
    if not is_workbook and not any(path.startswith("word/document") for path in archive.namelist()):
        raise InvalidArgumentError(
            f"attachment {name!r} is a ZIP archive but not a .docx or .xlsx file; save it as one "
            "of those or as a PDF, or attach the files in it"
        )
    size_bytes = sum(member.file_size for member in archive.infolist())
    check_size(name, size_bytes, max_bytes, "after decompression")
    file = _decompress_archive(archive)
    return iterate_workbook_text(file) if is_workbook else iterate_document_text(file)


def _decompress_archive(archive: zipfile.ZipFile) -> io.BytesIO:
    """Copy `archive` without compression, so that no parser gets more than the declared sizes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for member in {member.filename: member for member in archive.infolist()}.values():
            # zipfile limits its output for these two methods only, and Office uses no other.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile
            with archive.open(member) as source:
                content = source.read(member.file_size)
            # XML entities expand too. Only an embedded image, which is never parsed, may have any.
            has_entities = b"<!ENTITY" in content.replace(b"\0", b"")
            copy.writestr(member.filename, b"" if has_entities else content)
    return file
