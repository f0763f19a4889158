import io

import pytest
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject
from support.provider import Provider
from support.provider_client import Conversation

from delta_agents.errors import InvalidArgumentError
from delta_agents.models import Media, resolve_model

IMAGE = Media("scan.png", "image/png", b"\x89PNG\r\n\x1a\n" + bytes(range(256)))


def build_dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def build_pdf(pages, text=""):
    writer, file = PdfWriter(), io.BytesIO()
    font = build_dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for _ in range(pages):
        page, content = writer.add_blank_page(600, 800), ContentStream(None, None)
        page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F=font))
        content.set_data(f"BT /F 1 Tf ({text}) Tj ET".encode())
        page.replace_contents(content)
        page.compress_content_streams()
    writer.write(file)
    return Media("terms.pdf", "application/pdf", file.getvalue())


async def test_images_and_pdfs_arrive_intact(wire):
    media = [IMAGE, build_pdf(1)]
    with Provider(["ok"]) as provider:
        await Conversation(provider.create_model(wire), media=media).send_request()
    (message,) = provider.requests[0].messages
    assert message.text == "Where is A1?"
    assert [(m.media_type, m.data) for m in message.media] == [
        (m.media_type, m.data) for m in media
    ]


def test_an_image_is_bounded_by_its_hosts_maximum_or_the_one_stated():
    assert resolve_model("anthropic:claude-haiku-4-5").media_tokens(IMAGE) == 5000
    assert resolve_model("openai:gpt-4o-mini").media_tokens(IMAGE) >= 2833 + 8 * 5667
    assert resolve_model("ollama:llava", image_tokens=600).media_tokens(IMAGE) == 600


def test_a_pdf_is_bounded_by_its_pages_and_its_text_however_well_it_compresses():
    dense = build_pdf(3, "1," * 10_000)
    assert len(dense.data) < 5000
    assert 75_000 < resolve_model("openai:gpt-5-mini").media_tokens(dense) < 76_000


@pytest.mark.parametrize(
    ("spec", "media", "advice"),
    [
        ("ollama:llava", IMAGE, "'scan.png'.*pass image_tokens="),
        ("google:gemini-2.5-pro", build_pdf(1), "can't take the attachment 'terms.pdf'"),
        ("openai:gpt-5-mini", build_pdf(101), "'terms.pdf' has 101 pages"),
        ("openai:gpt-5-mini", Media("a.pdf", "application/pdf", b"%PDF-"), "'a.pdf' can't be read"),
        ("openai:gpt-5-mini", Media("a.tif", "image/tiff", b"II"), "can't take.*'a.tif'"),
    ],
)
def test_an_attachment_that_cannot_be_bounded_is_refused_by_name(spec, media, advice):
    with pytest.raises(InvalidArgumentError, match=advice):
        resolve_model(spec).media_tokens(media)
