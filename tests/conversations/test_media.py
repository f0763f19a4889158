"""Images in a conversation: reading a removed one back, and one that a model does not take."""

import re
from datetime import timedelta

import pytest
from PIL import Image
from support.conversations import LARGE, create_desk, join_texts
from support.single_agent import sqlite_only

from delta_agents import Agent, Attachment, InvalidArgumentError, tool
from delta_agents.audit import check_store
from delta_agents.models import Media, Message, ModelError
from delta_agents.testing import ScriptedModel, call

PNG = Image.new("RGB", (2, 2), "red")._repr_png_()


class TextOnlyModel(ScriptedModel):
    def media_tokens(self, media):
        raise InvalidArgumentError("this model takes only text")


def create_image(index):
    return Attachment(PNG + bytes([index]), f"photo{index}.png")


@tool
async def take_photo(index: int) -> Attachment:
    """Take a photo."""
    return create_image(index)


def find_refs(text):
    return re.findall(r'ref="([^"]+-[^"]+)"', text)


def list_image_bytes(message):
    return [each.data for each in message.media]


@pytest.mark.parametrize("source", ["goal", "result", "import"])
async def test_removed_image_is_read_back_and_survives_restart(engine, store, source):
    def build_reply(request):
        last = request.messages[-1].text
        if last == "Read":
            return call("read_result", ref=find_refs(join_texts(request))[0])
        return call("take_photo", index=int(last)) if last.isdigit() else "ok"

    agents = [Agent("desk", tools=[take_photo], history=True)]
    model = ScriptedModel(build_reply, context_window=3500, max_output_tokens=300)
    async with engine(agents, model) as delta:
        if source == "import":
            media = [Media("photo0.png", "image/png", PNG + b"\0")]
            await delta.set_history("desk", [Message("user", "Look", media=media)], key="k")
        for index in range(7):
            goal, files = (str(index), []) if source == "result" else ("See", [create_image(index)])
            await delta.send(goal, key="k", attachments=files, budget=LARGE)
        await delta.send("Read", key="k", budget=LARGE)
    assert list_image_bytes(model.requests[-1].messages[-1]) == [PNG + b"\0"]
    async with engine(agents, model) as delta:
        assert list_image_bytes((await delta.get_history(key="k"))[-2]) == [PNG + b"\0"]
        assert await check_store(store) == []
        assert (await delta.prune(older_than=timedelta(0))).attachments == 7


@sqlite_only
async def test_transcript_of_removed_turns_has_ref_of_their_images(engine):
    def build_reply(request):
        last = request.messages[-1]
        if last.text == "Read":
            return call("read_result", ref="history")
        if last.call and not last.media:
            return call("read_result", ref=find_refs(last.text)[0])
        return "ok" if last.call else "plain words " * 90

    model = ScriptedModel(build_reply, context_window=3500, max_output_tokens=300)
    async with engine(create_desk(), model) as delta:
        await delta.send("See", key="k", attachments=[create_image(0)], budget=LARGE)
        for _ in range(14):
            await delta.send("More", key="k", budget=LARGE)
        await delta.send("Read", key="k", budget=LARGE)
    assert list_image_bytes(model.requests[-1].messages[-1]) == [PNG + b"\0"]


@sqlite_only
async def test_page_has_images_that_fit_and_find_selects_another(engine):
    def build_reply(request):
        last, refs = request.messages[-1], find_refs(join_texts(request))
        if last.text == "Read":
            return call("read_result", ref=refs[0])
        if '"photo19.png"]. find=' in last.text:
            return call("read_result", ref=refs[0], find="photo19.png")
        return "ok"

    model = ScriptedModel(build_reply, context_window=8000, max_output_tokens=300)
    async with engine(create_desk(), model) as delta:
        images = list(map(create_image, range(20)))
        await delta.send("See", key="k", attachments=images, budget=LARGE)
        result = await delta.send("Read", key="k", budget=LARGE)
    assert result.output == "ok"
    assert 1 < len(model.requests[-2].messages[-1].media) < 20
    assert list_image_bytes(model.requests[-1].messages[-1]) == [PNG + bytes([19])]


@sqlite_only
async def test_earlier_goal_with_image_does_not_stop_text_only_model(engine):
    async with engine(create_desk(), ScriptedModel(["ok"])) as delta:
        await delta.send("See", key="k", attachments=[create_image(0)])
    model = TextOnlyModel(["ok"])
    async with engine(create_desk(), model) as delta:
        assert (await delta.send("Hi", key="k")).output == "ok"
    assert "photo0.png is not shown" in model.requests[0].messages[0].text


async def test_image_that_provider_rejects_does_not_fail_later_turns(engine):
    def build_reply(request):
        if any(message.media for message in request.messages):
            raise ModelError("could not process the image", fault="permanent", billed=False)
        return "ok"

    model = ScriptedModel(build_reply)
    async with engine(create_desk(), model) as delta:
        failed = await delta.send("See", key="k", attachments=[create_image(0)])
        assert (failed.code, (await delta.send("Hi", key="k")).output) == ("model_error", "ok")
    async with engine(create_desk(), model) as delta:
        assert (await delta.send("Hi", key="k")).output == "ok"
        assert (await delta.get_history(key="k"))[0].media
