"""An image in a result is stored once and reaches the model as an image."""

import io
import json
from datetime import timedelta

import pytest
from PIL import Image
from pydantic import BaseModel
from support.provider import Provider
from support.single_agent import make_clerk, make_per_task_model, make_refund_action, read_journal

from delta_agents import Attachment, Budget, Delta, InvalidArgumentError, Phase, Workflow, tool
from delta_agents.testing import ScriptedModel, call

IMAGE = Image.new("RGB", (2, 2), "red")
PNG = IMAGE._repr_png_()
CHART = Attachment(PNG, "chart.png")


class Report(BaseModel):
    chart: Attachment
    title: str = "sales"


class TextOnlyModel(ScriptedModel):
    def media_tokens(self, media):
        raise InvalidArgumentError("this model takes only text")


def build_tool(value):
    return tool(lambda: value, name="render")


def get_result_message(model):
    return next(each for each in model.requests[-1].messages if each.role == "tool")


@pytest.mark.parametrize(
    "value",
    [CHART, PNG, io.BytesIO(PNG), IMAGE, {"charts": [CHART, CHART]}, Report(chart=CHART)],
    ids=["attachment", "bytes", "buffer", "pillow", "repeated", "model field"],
)
async def test_an_image_anywhere_in_a_result_is_sent_as_media(value):
    model = ScriptedModel([call("render"), "Done"])
    async with Delta(make_clerk(build_tool(value)), model, ":memory:") as delta:
        await delta.send("Go")
    message = get_result_message(model)
    assert [(each.media_type, each.data) for each in message.media] == [("image/png", PNG)]
    assert "[Attachment 1: " in message.text and len(message.text) < 100


@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic", "bridge"])
async def test_an_image_is_held_at_its_bound_on_each_wire_format(wire):
    with Provider([call("render"), "Done"]) as provider:
        model = provider.create_model(wire, image_tokens=3000)
        async with Delta(make_clerk(build_tool(CHART)), model, ":memory:") as delta:
            result = await delta.send("Go")
            events = await read_journal(delta, result.task_id)
    bounds = [event.data["bound"] for event in events if event.kind == "model_call"]
    assert result.output == "Done" and bounds[0] < 3000 < bounds[1]
    assert [each.data for message in provider.requests[-1].messages for each in message.media] == [
        PNG
    ]


async def test_an_image_survives_a_restart_is_stored_once_and_is_pruned(engine):
    agents = make_clerk(build_tool(CHART), make_refund_action(approval=True)[0])
    model = make_per_task_model([call("render"), call("render"), call("refund", amount=1)], "Done")
    async with engine(agents, model) as delta:
        blocked = await delta.send("Go")
    async with engine(agents, model) as delta:
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "Done"
        assert get_result_message(model).media[0].data == PNG
        events = await read_journal(delta, blocked.task_id)
        assert "iVBOR" not in json.dumps([event.data for event in events])
        assert (await delta.prune(older_than=timedelta(0))).attachments == 1


async def test_an_image_stays_in_history_until_a_model_cannot_read_it(engine):
    agents = make_clerk(build_tool(CHART), history=5)
    async with engine(agents, ScriptedModel([call("render"), "Done"])) as delta:
        await delta.send("Go", key="ana")
    for model, media_count in ((ScriptedModel(["Red"]), 1), (TextOnlyModel(["Red"]), 0)):
        async with engine(agents, model) as delta:
            assert (await delta.send("Which colour?", key="ana")).output == "Red"
        message = get_result_message(model)
        assert len(message.media) == media_count
        assert ("cannot read it" in message.text) == (media_count == 0)


async def test_a_pending_result_is_sent_without_its_image_after_a_change_of_model(engine):
    agents = make_clerk(build_tool(CHART), make_refund_action(approval=True)[0])
    async with engine(
        agents, make_per_task_model([call("render"), call("refund", amount=1)])
    ) as delta:
        blocked = await delta.send("Go")
    model = TextOnlyModel(["Done"])
    async with engine(agents, model) as delta:
        await delta.approve(blocked.pending_approvals[0].id)
        assert (await delta.wait(blocked)).output == "Done"
    assert "chart.png is not shown" in get_result_message(model).text


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (CHART, "not shown: this model takes only text"),
        (Attachment(PNG * 100, "large.png"), "over 1,000 bytes"),
        (Attachment(b"", "empty.png"), "is empty"),
        (Attachment(b"sku,count", "stock.csv"), '"sku,count"'),
    ],
)
async def test_a_file_that_cannot_be_sent_as_media_becomes_text(file, expected):
    model = TextOnlyModel([call("render"), "Done"])
    agents = make_clerk(build_tool({"total": 7, "file": file}))
    async with Delta(agents, model, ":memory:", max_attachment_bytes=1000) as delta:
        assert (await delta.send("Go")).output == "Done"
    message = get_result_message(model)
    assert expected in message.text and '"total":7' in message.text and not message.media


async def test_a_workflow_passes_the_image_in_its_output_to_the_model():
    render = build_tool(CHART)
    agents = make_clerk(render, workflows=[Workflow("report", [Phase("draw", [render])])])
    model = ScriptedModel([call("report"), "Done"])
    async with Delta(agents, model, ":memory:") as delta:
        await delta.send("Go")
    assert get_result_message(model).media[0].data == PNG


async def test_different_images_with_equal_text_count_as_progress():
    frames = (Attachment(PNG + bytes([index]), "screen.png") for index in range(8))
    model = ScriptedModel([*[call("render")] * 8, "Done"])
    async with Delta(
        make_clerk(tool(lambda: next(frames), name="render")), model, ":memory:"
    ) as delta:
        assert (await delta.send("Go", budget=Budget(tokens=100_000))).output == "Done"
