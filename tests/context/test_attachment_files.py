"""Attachments as Windows, Word and Excel save them."""

import io
import random
import re
import subprocess
import sys
import zipfile
from datetime import date, datetime, time

import docx
import openpyxl
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from support.mixed_text import PROSE, make_mixed_text

from delta_agents import Agent, Attachment, Budget, Delta, InvalidArgumentError, LimitError
from delta_agents.definitions.files.plain_text import decode_text
from delta_agents.testing import ScriptedModel

GERMAN_CSV = (
    "Name;Straße;Betrag\nJürgen Müller;Königsallee 4;12,50 €\nKäthe Groß;Mühlweg 7;3,00 €\n"
)
SHEET_PATH, DOCUMENT_PATH = "xl/worksheets/sheet1.xml", "word/document.xml"


async def send_file(data, encoding=None, **settings):
    """The text that the model gets for an attachment."""
    model = ScriptedModel(["ok"])
    async with Delta([Agent("reader")], model, ":memory:", **settings) as delta:
        attachment = Attachment(data, "upload", encoding=encoding)
        await delta.send("Read", attachments=[attachment], budget=Budget(tokens=10**7))
    return model.requests[0].messages[0].text.partition('Attachment "upload":\n')[2]


def save_file(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def make_workbook(*rows, number_format=None):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    if number_format:
        workbook.active["A1"].number_format = number_format
    return save_file(workbook)


def make_document(*paragraph_contents):
    document = docx.Document()
    for content in paragraph_contents:
        paragraph = parse_xml(f"<w:p {nsdecls('w', 'r')}>{content}</w:p>")
        document.element.body.sectPr.addprevious(paragraph)
    return save_file(document)


def make_archive(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for path, content in members.items():
            archive.writestr(path, content)
    return file.getvalue()


def read_archive(data):
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {path: archive.read(path) for path in archive.namelist()}


def edit_archive(data, path, pattern, replacement):
    members = read_archive(data)
    members[path], count = re.subn(pattern, replacement, members[path], count=1)
    assert count == 1
    return make_archive(members)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((GERMAN_CSV, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        ("\ufeff" + GERMAN_CSV, "utf-16-be"),
        ("é", "utf-8"),
        ("é", "utf-16"),
        (GERMAN_CSV, "cp1252"),
        (PROSE["en"] + " It’s “final” – really.", "cp1252"),  # noqa: RUF001
        *((PROSE[language], "cp1252") for language in ("de", "fr", "es", "fi")),
        (PROSE["pl"], "cp1250"),
        (PROSE["ru"], "cp1251"),
        (PROSE["el"], "cp1253"),
        (PROSE["tr"], "cp1254"),
        (PROSE["ar"], "cp1256"),
        (PROSE["ja"], "cp932"),
        (PROSE["zh"], "gbk"),
        (PROSE["ko"], "cp949"),
        (PROSE["de"], "cp850"),
        (PROSE["fr"], "mac-roman"),
    ],
    ids=lambda value: ascii(value[:12]),
)
@pytest.mark.parametrize("line_ending", ["\r\n", "\r"], ids=["crlf", "cr"])
async def test_text_matches_its_utf8_equivalent(text, encoding, line_ending):
    data = text.replace("\n", line_ending).encode(encoding)
    assert await send_file(data) == text.removeprefix("\ufeff")


@pytest.mark.parametrize(
    "phrase",
    [
        *("£3.50", "€5", "5 €", "Price (£)", "Sales £m", "20°C", "Acme™ ©2027", "wait…", "• one"),
        *("It’s", "‘yes’", "“Yes”", "“A”", "2019–2020", "a – b", "this—that"),  # noqa: RUF001
    ],
    ids=ascii,
)
async def test_english_cp1252_matches_its_utf8_equivalent_at_any_length(phrase):
    for text in (phrase, f"{PROSE['en']} {phrase}", "id,note\n" + f"1,{phrase}\n" * 50):
        assert await send_file(text.encode("cp1252")) == text


async def test_english_cp1252_keeps_accented_names():
    text = "name,fee\n" + "John Smith,£4\n" * 30 + "José García,£5\nJörg Müller,£6\nZoë,£7\n"
    assert await send_file(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mfailed\x1b[0m\x07\n",
        '<meta charset="windows-1252"> café',
        '<?xml version="1.0" encoding="utf-16"?><a>café</a>',
        '<?xml version="1.0" encoding="utf-16"?><a>cafe</a>',
        "# coding: cp1251\nname = 'x'",
        "ID3 tags, 1+AGE-2 and ~{braces~}",
        "a" * 300_000 + "é",
        "\n".join(make_mixed_text(random.Random(seed)) for seed in range(20)).replace("\r", ""),
    ],
    ids=["ansi", "html", "xml", "ascii_xml", "python", "signatures", "late_non_ascii", "mixed"],
)
async def test_valid_utf8_is_read_as_utf8_whatever_it_resembles(text):
    assert await send_file(text.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café", "cp1252"),
        ("Łukasz,4", "cp1250"),
        ("1,田\n", "cp932"),
        ("Łódź", "cp1250"),
        ("Иван", "cp1251"),
        ("张伟", "gbk"),
        (PROSE["en"] + " Łódź", "cp1250"),
        (PROSE["en"] + " Иван", "cp1251"),
        (PROSE["en"] + " Łukasz", "cp1250"),
        (PROSE["en"] + " Dvořák", "cp1250"),
        (PROSE["en"] + " café", "cp850"),
        (PROSE["en"] + " Köln", "mac-roman"),
    ],
    ids=lambda value: ascii(value[-12:]),
)
async def test_ambiguous_text_is_refused_until_its_encoding_is_given(text, encoding):
    with pytest.raises(InvalidArgumentError, match=r"'upload'.*ambiguous.*UTF-8.*encoding="):
        await send_file(text.encode(encoding))
    assert await send_file(text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (GERMAN_CSV.encode("cp1252"), "utf-8"),
        (GERMAN_CSV.encode("utf-16-le"), "cp1252"),
        (GERMAN_CSV.encode("utf-16")[:-1], None),
        (GERMAN_CSV.encode()[:-2], None),
        (PROSE["pl"].encode() + b" caf\xe9 ", None),
        (random.Random(1).randbytes(2000), None),
    ],
    ids=["wrong_utf8", "wrong_code_page", "truncated_utf16", "truncated_utf8", "damaged", "binary"],
)
async def test_undecodable_data_is_refused(data, encoding):
    with pytest.raises(InvalidArgumentError, match=r"'upload'.*encoding="):
        await send_file(data, encoding)


@pytest.mark.parametrize("encoding", ["utf-9", "", "base64", "punycode", "a\0", 1252])
def test_attachment_raises_when_encoding_is_not_a_character_encoding(encoding):
    with pytest.raises(InvalidArgumentError, match="not a character encoding"):
        Attachment(b"text", encoding=encoding)


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        ("Zoë", None, "Zoë"),
        ('a, "b"\nc', None, '"a, ""b""\nc"'),
        (0, None, "0"),
        (1234.5, "#,##0", "1234.5"),
        (0.1 + 0.2, None, "0.3"),
        (123456789012345, None, "123456789012345"),
        (0.075, "0.0%", "7.5%"),
        (7.5, '0.0"%"', "7.5"),
        (501, "00000", "00501"),
        (False, None, "FALSE"),
        (date(2026, 2, 1), "dd/mm/yyyy", "2026-02-01"),
        (datetime(2026, 2, 1, 9, 30), None, "2026-02-01 09:30:00"),
        (time(9, 30), None, "09:30:00"),
        ("#DIV/0!", None, "#DIV/0!"),
        ("=1+2", None, "=1+2"),
    ],
)
async def test_excel_cell_keeps_its_value(value, number_format, expected):
    data = make_workbook([value], number_format=number_format)
    assert await send_file(data) == f'Sheet "Sheet":\n{expected}'


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected"),
    [
        (rb"<v\s*/>|<v></v>", b"<v>3</v>", "a,3\nb"),
        (rb'r="B1"', b'r="B1" t="str"', "a\nb"),
        (rb'ref="A1:B2"', b'ref="A1"', "a,=1+2\nb"),
    ],
    ids=["saved_result", "saved_empty_result", "wrong_dimension"],
)
async def test_excel_sheet_is_read_as_other_programs_write_it(pattern, replacement, expected):
    data = edit_archive(make_workbook(["a", "=1+2"], ["b"]), SHEET_PATH, pattern, replacement)
    assert await send_file(data) == f'Sheet "Sheet":\n{expected}'


async def test_excel_sheets_keep_their_names_and_cell_positions():
    workbook = openpyxl.Workbook()
    orders, rates = workbook.create_sheet("Orders"), workbook.create_sheet("Rates")
    orders["A1"], orders["B3"], orders["D3"], rates["A1"] = "Title", "id", "total", 1.5
    orders["Z900"].number_format = "0.00"
    rates.sheet_state = "hidden"
    expected = 'Sheet "Orders":\nTitle\n\n,id,,total\n\nSheet "Rates" (hidden):\n1.5'
    assert await send_file(save_file(workbook)) == expected


async def test_word_document_keeps_its_order_and_the_columns_of_merged_cells():
    document = docx.Document()
    document.add_heading("Terms", 2)
    document.add_paragraph("Zoë pays\tin 30 days.", "List Bullet")
    table = document.add_table(3, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Item"
    table.cell(1, 0).merge(table.cell(2, 0)).text = "Tea"
    for position, text in {(0, 2): "Price", (1, 2): "3", (2, 1): "green", (2, 2): "4"}.items():
        table.cell(*position).text = text
    document.add_paragraph("Signed")
    assert (await send_file(save_file(document))).splitlines() == [
        "## Terms",
        "- Zoë pays\tin 30 days.",
        "| Item | | Price |",
        "| Tea |  | 3 |",
        "| | green | 4 |",
        "Signed",
    ]


def make_run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def make_field(instruction, content):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end")
    )
    return f"{begin}<w:r><w:instrText>{instruction}</w:instrText></w:r>{separate}{content}{end}"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"<w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:ins>{make_run(60)}</w:ins>", "60"),
        (f"<w:sdt><w:sdtContent>{make_run('Filled in')}</w:sdtContent></w:sdt>", "Filled in"),
        (make_run(30, "<w:strike/>") + make_run(60), "~~30~~60"),
        (make_run(10) + make_run(6, '<w:vertAlign w:val="superscript"/>'), "10^6^"),
        (make_run("a") + "<w:r><w:br/></w:r>" + make_run("b"), "a\nb"),
        (
            make_field('HYPERLINK "https://example.com/terms"', make_run("terms")),
            "[terms](https://example.com/terms)",
        ),
    ],
    ids=["tracked_change", "content_control", "strikethrough", "superscript", "break", "link"],
)
async def test_word_paragraph_keeps_its_meaning(content, expected):
    assert await send_file(make_document(content)) == expected


async def test_word_footnote_follows_the_text():
    members = read_archive(make_document(make_run("Net") + '<w:footnoteReference w:id="2"/>'))
    members["word/footnotes.xml"] = (
        f'<w:footnotes {nsdecls("w")}><w:footnote w:id="2"><w:p>{make_run("Before tax")}</w:p>'
        "</w:footnote></w:footnotes>"
    )
    assert await send_file(make_archive(members)) == "Net[^footnote2]\n[^footnote2]: Before tax"


@pytest.mark.parametrize(
    ("make_data", "stage"),
    [
        (lambda: make_document(make_run("a" * 1_000_000)), "after decompression"),
        (lambda: make_workbook(*[[0] * 100] * 500), "after decompression"),
        (lambda: make_workbook(*[{"XFD": 1}] * 70), "as text"),
        (lambda: make_document(make_field(f'HYPERLINK "{"a" * 9999}"', make_run(1) * 200)), "text"),
        (lambda: ("仓" * 400_000).encode("utf-16"), "as text"),
    ],
    ids=["word", "excel", "sparse_excel", "repeated_link", "utf16"],
)
async def test_small_file_is_refused_when_it_expands_past_the_limit(make_data, stage):
    data = make_data()
    assert len(data) < 1_000_000
    with pytest.raises(LimitError, match=f"'upload' is over 1,000,000 bytes.* {stage}"):
        await send_file(data, max_attachment_bytes=1_000_000)


def make_document_with_entity():
    declaration = b'<!DOCTYPE d [<!ENTITY e "expanded">]><w:document'
    data = edit_archive(make_document(make_run("HERE")), DOCUMENT_PATH, b"<w:document", declaration)
    return edit_archive(data, DOCUMENT_PATH, b"HERE", b"&e;")


@pytest.mark.parametrize(
    ("make_data", "expected"),
    [
        (lambda: make_workbook([1])[:-200], "cannot be read as a Word or Excel file"),
        (lambda: edit_archive(make_workbook([1]), SHEET_PATH, b"</row>", b""), "cannot be read"),
        (lambda: edit_archive(make_workbook([1]), SHEET_PATH, b'r="1"', b'r="9999999999"'), "read"),
        (lambda: make_archive(read_archive(make_workbook([1])), zipfile.ZIP_BZIP2), "cannot be"),
        (make_document_with_entity, "cannot be read"),
        (lambda: make_archive({"ppt/presentation.xml": "<p/>"}), "not a .docx or .xlsx"),
        (lambda: bytes.fromhex("D0CF11E0A1B11AE1") + bytes(504), "97-2003.*password"),
        (make_workbook, "has no text"),
        (lambda: make_document("", ""), "has no text"),
    ],
    ids=["truncated", "xml", "row", "bzip2", "entity", "pptx", "xls", "empty_xlsx", "empty_docx"],
)
async def test_unreadable_office_file_is_refused_with_the_cause(make_data, expected):
    with pytest.raises(InvalidArgumentError, match=f"'upload'.*{expected}"):
        await send_file(make_data())


def test_office_file_names_the_extra_when_it_is_missing():
    program = """
import sys
sys.modules["openpyxl"] = sys.modules["mammoth"] = None
from delta_agents import Agent, SyncDelta
from delta_agents.definitions.files.plain_text import decode_text
from delta_agents.testing import ScriptedModel
with SyncDelta([Agent("reader")], ScriptedModel(["ok"]), ":memory:") as delta:
    print(delta.send("Read", attachments=[b"text"]).output)
    delta.send("Read", attachments=[sys.stdin.buffer.read()])
"""
    process = subprocess.run(
        [sys.executable, "-c", program], input=make_workbook([1]), capture_output=True, check=False
    )
    assert process.stdout.strip() == b"ok"
    assert b"delta-agents[office]" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("encoding", [None, "utf-16", "cp1252"])
def test_decode_text_returns_empty_string_for_empty_data(encoding):
    assert decode_text(b"", "empty.txt", encoding) == ""
