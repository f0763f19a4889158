"""Attachments: text, images and PDFs that go with a goal."""

import io
import struct
import zlib

import pypdf
import pytest
from support.provider import Provider
from support.team import (
    LARGE_BUDGET,
    echo_results,
    get_agent_requests,
    get_goal,
    get_prompt_text,
    make_delegate_call,
    make_pay_action,
    make_team,
    make_team_model,
)

from delta_agents import (
    Agent,
    Attachment,
    Budget,
    Context,
    Delegate,
    Delta,
    DeltaError,
    InvalidArgumentError,
    LimitError,
    Phase,
    Workflow,
    action,
)
from delta_agents.models import Model
from delta_agents.testing import ScriptedModel, call


def build_png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, (header, b"IDAT" + zlib.compress(b"\0\0"), b"IEND"))
    )


def build_pdf():
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    writer.add_blank_page(200, 200)
    writer.write(file)
    return file.getvalue()


SCAN, NOTES = Attachment(build_png(), "scan.png"), Attachment(b"the total is 42", "notes.txt")


@pytest.fixture
async def delta(engine):
    async with engine(
        make_team("a"), make_team_model(a=[get_prompt_text]), max_attachment_bytes=100_000
    ) as delta:
        yield delta


async def test_text_arrives_from_paths_and_bytes_and_fills_the_content_axis(delta, tmp_path):
    path = tmp_path / "résumé.txt"
    path.write_text("première", encoding="utf-8-sig")
    result = await delta.send("Read", attachments=[path, str(path), b"bare", NOTES])
    assert result.output.count('"résumé.txt":\npremière') == 2
    assert "bare" in result.output and "the total is 42" in result.output
    assert (result.spent.content.count, result.spent.content.bytes) == (4, 9 + 9 + 4 + 15)


@pytest.mark.parametrize(
    ("wire", "host"), [("chat", "openai"), ("responses", "openai"), ("anthropic", "anthropic")]
)
async def test_images_and_pdfs_reach_the_provider_within_their_hold(engine, wire, host):
    with Provider(["ok"]) as provider:
        async with engine(make_team("a"), provider.create_model(wire, host=host)) as delta:
            result = await delta.send(
                "Read", attachments=[build_png(), build_pdf()], budget=LARGE_BUDGET
            )
            [turn] = (await delta.inspect(result.task_id)).turns
    assert len(provider.requests[0].messages[0].media) == 2
    assert provider.bill.input_tokens <= turn.held.tokens - turn.max_output_tokens


async def test_the_bytes_decide_the_kind_not_the_name(engine):
    model = make_team_model(a=["ok"])
    async with engine(make_team("a"), model) as delta:
        await delta.send("Read", attachments=[Attachment(build_png(), "photo.jpg")])
    [media] = model.requests[0].messages[0].media
    assert (media.media_type, media.data) == ("image/png", build_png())


@pytest.mark.parametrize("file", [b"word " * 10_000, build_png()], ids=["text", "image"])
async def test_an_attachment_that_the_budget_cannot_cover_costs_nothing(delta, file):
    assert (await delta.send("Read", budget=Budget(tokens=600))).status == "completed"
    result = await delta.send("Read", attachments=[file], budget=Budget(tokens=600))
    assert (result.code, result.spent.tokens) == ("budget_exhausted", 0)


async def test_a_file_is_read_when_it_is_sent_and_survives_a_queue_and_a_restart(engine, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("as sent")
    async with engine(make_team("a"), work=False) as delta:
        await delta.submit("first")
        queued = await delta.submit("second", attachments=[path])
    path.unlink()
    async with engine(make_team("a"), make_team_model(a=[get_prompt_text])) as delta:
        assert "as sent" in (await delta.wait(queued)).output


async def test_an_attachment_is_stored_once_however_many_tasks_and_turns_use_it(tmp_path):
    big = Attachment(build_png() + bytes(2_000_000), "big.png")
    model = make_team_model(
        a=[make_delegate_call("b", attachments=["big.png"]), echo_results],
        b=[call("pay", amount=1), echo_results],
    )
    agents = make_team("a", "b", actions=[make_pay_action()[0]])
    async with Delta(agents, model, tmp_path / "delta.db") as delta:
        for _ in range(5):
            assert (await delta.send("go", agent="a", attachments=[big])).output == "paid 1"
    assert 2_000_000 < sum(file.stat().st_size for file in tmp_path.glob("delta.db*")) < 3_000_000


async def test_a_subtask_gets_only_the_attachments_that_it_is_passed(engine):
    asks = [
        make_delegate_call("b", attachments=names) for names in (["scan.png"], None, ["scan.pgn"])
    ]
    model = make_team_model(a=[asks, echo_results], b=["ok"])
    async with engine(make_team("a", "b"), model) as delta:
        result = await delta.send("go", agent="a", attachments=[SCAN, NOTES], budget=LARGE_BUDGET)
    first, second = get_agent_requests(model, "b")
    assert "scan.png" in get_prompt_text(model.requests[0]), (
        "the model needs the name to pass it on"
    )
    assert [media.data for media in first.messages[0].media] == [SCAN.data]
    assert (
        "42" not in get_prompt_text(first) + get_prompt_text(second)
        and not second.messages[0].media
    )
    assert "did you mean 'scan.png'" in result.output


async def test_a_workflow_passes_its_attachments_to_a_subtask(engine):
    workflow = Workflow("w", [Phase("p", [Delegate("b", "Read", attachments=True)])])
    async with engine(
        [Agent("a", workflows=[workflow]), Agent("b")], make_team_model(b=[get_goal])
    ) as delta:
        result = await delta.send(agent="a", workflow="w", attachments=[NOTES])
    assert "the total is 42" in result.output


async def test_an_action_passes_an_attachment_to_a_subtask(engine):
    @action(idempotent=True)
    async def ask(ctx: Context) -> str:
        return (await ctx.delegate("Read", agent="b", attachments=["notes.txt"])).output

    model = make_team_model(a=[call("ask"), echo_results], b=[get_goal])
    async with engine([Agent("a", actions=[ask]), Agent("b")], model) as delta:
        result = await delta.send("go", agent="a", attachments=[NOTES])
    assert "the total is 42" in result.output


async def test_subtasks_take_turns_when_half_the_budget_would_not_cover_their_attachment(engine):
    asks = [make_delegate_call(name, attachments=["attachment-1"]) for name in "bc"]
    async with engine(
        make_team(*"abc"), make_team_model(a=[asks, echo_results], b=["b"], c=["c"])
    ) as delta:
        result = await delta.send(
            "go", agent="a", attachments=[b"word " * 2000], budget=Budget(tokens=24_000)
        )
    assert result.output == "b | c"


async def test_a_missing_or_oversized_or_unreadable_attachment_is_refused_by_name(delta, tmp_path):
    (tmp_path / "big.txt").write_bytes(b"x" * 100_001)
    for source, kind, name in (
        (tmp_path / "gone.pdf", InvalidArgumentError, "gone.pdf"),
        (tmp_path, InvalidArgumentError, "directory"),
        (tmp_path / "big.txt", LimitError, "big.txt.*100,000"),
        (Attachment(b"PK\3\4\0\0", "sheet.xlsx"), InvalidArgumentError, "sheet.xlsx"),
        (Attachment("café".encode("latin-1"), "old.txt"), InvalidArgumentError, "old.txt.*UTF-8"),
        (Attachment(b"", "export.csv"), InvalidArgumentError, "export.csv.*empty"),
        (42, InvalidArgumentError, "42"),
    ):
        with pytest.raises(kind, match=name):
            await delta.send("Read", attachments=[NOTES, source])
    with pytest.raises(InvalidArgumentError, match="list"):
        await delta.send("Read", attachments="notes.txt")
    with pytest.raises(LimitError, match="100"):
        await delta.send("Read", attachments=[NOTES] * 101)
    with pytest.raises(DeltaError, match="bytes"):
        await delta.send("Read", attachments=[Attachment("notes.txt")])
    assert await delta.tasks() == []


class TextOnly(ScriptedModel):
    media_tokens = Model.media_tokens


async def test_a_kind_that_the_model_cannot_take_is_refused_by_name(engine):
    agents = [Agent("a"), Agent("b", model=TextOnly([]))]
    async with engine(
        agents, make_team_model(a=[make_delegate_call("b", attachments=["scan.png"]), echo_results])
    ) as delta:
        with pytest.raises(DeltaError, match=r"scan\.png"):
            await delta.send("Read", agent="b", attachments=[SCAN])
        assert "scan.png" in (await delta.send("go", agent="a", attachments=[SCAN])).output
