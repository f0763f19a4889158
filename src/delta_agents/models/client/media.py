"""Images and PDFs: their encoding, and upper bounds on their tokens."""

import base64
import io
from importlib.util import find_spec

lazy from pypdf import PdfReader

from delta_agents.errors import InvalidArgumentError, build_missing_extra_error
from delta_agents.models.bounds import PER_MESSAGE, compute_text_bound
from delta_agents.models.messages import Media
from delta_agents.text import replace_surrogates

PDF = "application/pdf"
IMAGE_TYPES = ("image/gif", "image/jpeg", "image/png", "image/webp")
MAX_PDF_PAGES = 100
_PDF_CACHE_SIZE = 4096

_measured_pdfs: dict[tuple[int, int], tuple[int, int]] = {}


def as_base64(media: Media) -> str:
    return base64.b64encode(media.data).decode()


def build_data_url(media: Media) -> str:
    return f"data:{media.media_type};base64,{as_base64(media)}"


def compute_pdf_bound(media: Media, page_image_tokens: int) -> int:
    """Hosts show the model each page twice: as a picture, and as its text."""
    # Reading a PDF is slow, and the engine asks again on later turns. The key keeps no file alive.
    key = (len(media.data), hash(media.data))
    if (size := _measured_pdfs.get(key)) is None:
        if len(_measured_pdfs) >= _PDF_CACHE_SIZE:
            _measured_pdfs.clear()
        size = _measured_pdfs[key] = _measure_pdf(media)
    pages, text = size
    return (
        pages * (page_image_tokens + PER_MESSAGE)
        + text
        + compute_text_bound(replace_surrogates(media.name))
    )


def _measure_pdf(media: Media) -> tuple[int, int]:
    """Its number of pages, and a bound on the tokens of its text."""
    if find_spec("pypdf") is None:
        raise build_missing_extra_error(f"the PDF attachment {media.name!r}", "pdf")
    try:
        pages = PdfReader(io.BytesIO(media.data)).pages
        count = len(pages)
        texts = [page.extract_text() for page in pages] if count <= MAX_PDF_PAGES else []
    except Exception as error:
        raise InvalidArgumentError(
            f"the attachment {media.name!r} can't be read as a PDF ({type(error).__name__}); "
            "if it is encrypted, send a copy that is not"
        ) from None
    if not texts:
        raise InvalidArgumentError(
            f"the attachment {media.name!r} has {count} pages; send 1 to {MAX_PDF_PAGES}"
        )
    return count, sum(compute_text_bound(replace_surrogates(text)) for text in texts)
