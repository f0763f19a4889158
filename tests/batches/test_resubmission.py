"""Edited submissions, and the account that a batch's spend is reported under."""

import asyncio

import pytest

from delta_agents import Account, Agent, Budget, ConflictError, Guardrail, Refusal
from delta_agents.models import Reply, Usage
from delta_agents.testing import ScriptedModel

AGENTS = [Agent("clerk")]


def make_model():
    return ScriptedModel(lambda request: Reply("Done.", usage=Usage(10, 90)))


async def test_an_edited_list_with_no_name_is_rejected_or_extends_its_batch(engine):
    model = make_model()
    async with engine(AGENTS, model) as delta:
        first = await delta.submit_batch(["a", "b", "c"])
        name = (await first.wait()).name
        with pytest.raises(ConflictError, match=f"3 of these 4 items; pass name='{name}'"):
            await delta.submit_batch(["a", "new", "b", "c"])
        second = await delta.submit_batch(["a", "new", "b", "c"], if_overlapping="extend")
        await second.wait()
        assert (second.id, list(second.item_indexes)) == (first.id, [0, 3, 1, 2])
        assert model.request_count == 4


@pytest.mark.parametrize("if_overlapping", ["reject", "extend"])
async def test_one_item_of_any_earlier_batch_is_not_run_again(engine, if_overlapping):
    model = make_model()
    async with engine(AGENTS, model) as delta:
        first = await delta.submit_batch(["a", "b", "c"])
        for index in range(21):
            await delta.submit_batch([f"other {index}"])
        for progress in await delta.batches():
            await (await delta.get_batch(progress.id)).wait()
        for items, remedy in ((["a", "x", "y"], "pass name="), (["a", "b", "other 0"], "1 more")):
            with pytest.raises(ConflictError, match=f"{first.id} already has .*{remedy}"):
                await delta.submit_batch(items, if_overlapping=if_overlapping)
        assert (await delta.submit_batch(["a", "b"], if_overlapping="extend")).id == first.id
        assert model.request_count == 24
        for options in ({"name": "again"}, {"by": "another submitter"}):
            batch = await delta.submit_batch(["a", "x", "y"], **options)
            assert (await batch.wait()).completed == 3


async def test_concurrent_submissions_do_not_both_store_an_item(engine):
    async with engine(AGENTS, make_model()) as delta:
        submissions = (delta.submit_batch(["a", goal]) for goal in "bc")
        outcomes = await asyncio.gather(*submissions, return_exceptions=True)
        assert sorted(type(each).__name__ for each in outcomes) == ["Batch", "ConflictError"]
        assert sum(progress.total for progress in await delta.batches()) == 2


async def test_items_that_an_abort_kept_from_starting_can_be_submitted_again(engine):
    async with engine(AGENTS, make_model(), work=False) as delta:
        await (await delta.submit_batch(["a", "b"])).abort()
        assert (await (await delta.submit_batch(["b"])).get_progress()).queued == 1


@pytest.mark.parametrize("item_key", ["erased", None])
@pytest.mark.parametrize("is_withheld", [False, True])
@pytest.mark.parametrize(
    ("options", "added_items"),
    [({}, []), ({"name": "monday"}, ["c"]), ({"if_overlapping": "extend"}, ["c"])],
)
async def test_an_erased_item_does_not_return_in_a_later_submission(
    engine, options, added_items, is_withheld, item_key
):
    def check_goal(ctx, text):
        if is_withheld and text == "a":
            raise Refusal("the classifier is unavailable")
        return text

    items = [{"goal": "a", "key": item_key} if item_key else "a", "b"]
    agents = [Agent("clerk", guardrails=[Guardrail(on_goal=check_goal)])]
    async with engine(agents, make_model()) as delta:
        batch = await delta.submit_batch(items, **options)
        await batch.wait()
        key = (await batch.list_results())[0].key
        await delta.erase(key=key, vacuum=False)
        is_withheld = False
        await (await delta.submit_batch(items + added_items, **options)).wait()
        assert [result.goal for result in await batch.list_results()] == [None, "b", *added_items]
        assert (await delta.export_key(key))["tables"] == {}


async def test_an_item_that_a_guardrail_withheld_runs_once_a_later_submission_passes(engine):
    model, refused_goals = make_model(), {"a", "b"}

    def check_goal(ctx, text):
        if text in refused_goals:
            raise Refusal("the classifier is unavailable")
        return text

    async with engine([Agent("clerk", guardrails=[Guardrail(on_goal=check_goal)])], model) as delta:
        await (await delta.submit_batch(["a", "b", "c"])).wait()
        refused_goals.remove("a")
        for _ in range(2):
            batch = await delta.submit_batch(["a", "b", "c"], if_overlapping="extend")
            progress = await batch.wait()
            assert (progress.completed, progress.failed) == (2, 2)
            assert list(batch.item_indexes) == [3, 1, 2]
    assert [request.messages[0].text for request in model.requests] == ["c", "a"]


async def test_spend_of_a_batch_is_reported_under_its_account(engine):
    accounts = [Account("customer:*", Budget(tokens=1_000_000))]
    async with engine(AGENTS, make_model(), accounts=accounts) as delta:
        await delta.send("a", account="customer:1")
        await delta.send("a", account="customer:3")
        for account in (None, "customer:1", "customer:2"):
            batch = await delta.submit_batch(["a", "b"], account=account)
            await batch.wait()
        lines, cursor = [], None
        while not lines or cursor:
            page = await delta.spend("account", limit=1, after=cursor)
            lines, cursor = lines + [(line.name, line.tokens) for line in page], page.next
        assert lines == [(None, 200), ("customer:1", 300), ("customer:2", 200), ("customer:3", 100)]
        for account, expected in (("customer:1", 300), (batch.id, 200)):
            assert sum(line.tokens for line in await delta.spend(account=account)) == expected
