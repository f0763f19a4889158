"""Memory: notes per agent and key, found by full-text search and paid for by the byte."""

import pytest
from support.team import (
    LARGE_BUDGET,
    echo_results,
    get_goal,
    get_tool_names,
    make_delegate_call,
    make_team,
    make_team_model,
)

from delta_agents import Agent, Budget, BudgetError, Context, Cost, NotFoundError, action
from delta_agents.testing import call


def follow_goal(request):
    """Turns the goal `remember X` or `recall X` into that call."""
    verb, _, text = get_goal(request).partition(" ")
    return call(verb, **{"text" if verb == "remember" else "query": text})


@pytest.fixture
async def delta(engine):
    async with engine(
        make_team("a", "b", memory=True),
        make_team_model(a=[follow_goal, echo_results], b=[follow_goal, echo_results]),
    ) as delta:
        yield delta


async def remember(delta, *notes, **options):
    for note in notes:
        (await delta.send(f"remember {note}", **{"agent": "a", **options})).raise_for_status()


async def recall_texts(delta, query, agent="a", key=None):
    return [memory.text for memory in await delta.memories(agent, key=key, query=query)]


async def test_a_model_recalls_in_a_later_task_and_engine_what_it_remembered(delta, engine):
    await remember(delta, "Ann prefers window seats", "Bob is vegan")
    await delta.close()
    async with engine(
        make_team("a", memory=True), make_team_model(a=[follow_goal, echo_results])
    ) as later:
        assert (
            await later.send("recall seat?", agent="a")
        ).output == '["Ann prefers window seats"]'


async def test_only_an_agent_with_memory_is_offered_it(engine):
    model = make_team_model(a=["ok"], b=["ok"])
    async with engine([Agent("a", memory=True, team="x"), Agent("b", team="y")], model) as delta:
        for agent in "ab":
            await delta.send("go", agent=agent)
    assert list(map(get_tool_names, model.requests)) == [
        {"remember", "recall", "read_result"},
        set(),
    ]


async def test_the_best_match_comes_first(delta):
    await remember(delta, "the red car", "the red bicycle bell", "the blue bicycle", "a cat")
    first, *rest = await recall_texts(delta, "red bicycle")
    assert (first, len(rest)) == ("the red bicycle bell", 2)


async def test_nothing_is_recalled_across_keys_or_agents(delta):
    await remember(delta, "the code is 4711", key="ann")
    for agent, key in (("a", "bob"), ("a", None), ("a", "Ann"), ("b", "ann")):
        options = {"key": key} if key else {}
        assert "4711" not in (await delta.send("recall code", agent=agent, **options)).output
        assert await delta.memories(agent, key=key) == []
    assert await recall_texts(delta, "code", key="ann") == ["the code is 4711"]


async def test_memories_are_listed_newest_first_and_can_be_forgotten(delta):
    await remember(delta, "note 1", "note 2", "note 3")
    page = await delta.memories("a", limit=2)
    rest = await delta.memories("a", after=page.next)
    assert [memory.text for memory in page + rest] == ["note 3", "note 2", "note 1"]
    await delta.forget(page[0].id)
    await remember(delta, "unrelated")
    assert sorted(await recall_texts(delta, "note")) == ["note 1", "note 2"]
    with pytest.raises(NotFoundError):
        await delta.forget(page[0].id)


async def test_any_text_is_a_valid_query(delta):
    await remember(delta, "Ann likes tea")
    for noise in (
        "", '"', "'", "*", "AND OR NOT", "NEAR(a b)", "a:b", "(", "!x & y | z:*", "\\", "%_", "\0",
        "\ud800", "🙂", "-- ;", "x" * 100_000, "ﷺ ½ ²", " ".join(map(str, range(5000))),
    ):  # fmt: skip
        assert await recall_texts(delta, noise) == []
        assert await recall_texts(delta, f"tea {noise}") == ["Ann likes tea"]


NOTES = {
    "cafe": "Le CAFÉ ouvre à midi",
    "STRASSE": "Sie wohnt in der Straße",
    "чай": "Анна любит Чай",
    "καφε": "Πίνει καφέ",
    "北京": "他住在北京市中心",
    "寿司": "田中さんは寿司が好きです",
    "서울": "그는 서울에 산다",
    "กาแฟ": "ลูกค้าชอบกาแฟเย็น",
    "قهوة": "يحب قَهْوَة باردة",
    "किताब": "उसे यह किताब पसंद है",
    "बिल्ली": "बिल्ली सो रही है",
}


async def test_notes_in_other_languages_are_found_by_their_own_words_only(delta):
    await remember(delta, *NOTES.values())
    assert {word: await recall_texts(delta, word) for word in NOTES} == {
        word: [note] for word, note in NOTES.items()
    }


async def test_bytes_stored_and_recalled_count_on_the_memory_axis(delta):
    assert (await delta.send("remember thé vert", agent="a")).spent.memory == 9
    assert (await delta.send("recall vert", agent="a")).spent.memory == 9
    assert (await delta.send("recall noir", agent="a")).spent.memory == 0


async def test_a_note_past_the_memory_budget_is_not_stored_and_fails_the_task(delta):
    result = await delta.send("remember 0123456789", agent="a", budget=Budget(memory=9))
    assert result.code == "budget_exhausted" and "memory" in result.reason
    assert await delta.memories("a") == []


async def test_recall_returns_only_what_the_budget_affords(delta):
    await remember(delta, "tea one", "tea two", "tea six")
    result = await delta.send("recall tea", agent="a", budget=Budget(memory=15))
    assert (result.output.count("tea"), result.spent.memory) == (2, 14)


async def test_a_subtasks_memory_counts_on_the_root(engine):
    model = make_team_model(
        a=[make_delegate_call("b", "remember 12345"), echo_results], b=[follow_goal, echo_results]
    )
    async with engine(make_team("a", "b", memory=True), model) as delta:
        assert (await delta.send("go", agent="a", budget=LARGE_BUDGET)).spent.memory == 5


@action
async def tidy(ctx: Context) -> list[str]:
    await ctx.remember("likes tea")
    await ctx.remember("likes rain")
    await ctx.forget((await ctx.recall("rain"))[0].id)
    return [memory.text for memory in await ctx.memories()]


@action(name="tidy")
def tidy_in_a_thread(ctx: Context) -> list[str]:
    ctx.remember("likes tea")
    ctx.remember("likes rain")
    ctx.forget(ctx.recall("rain")[0].id)
    return [memory.text for memory in ctx.memories()]


async def run_script(engine, function, **options):
    model = make_team_model(a=[call(function.name), echo_results])
    async with engine([Agent("a", actions=[function])], model) as delta:
        return await delta.send("go", **options)


@pytest.mark.parametrize("function", [tidy, tidy_in_a_thread], ids=["async", "sync"])
async def test_an_action_remembers_recalls_lists_and_forgets(engine, function):
    result = await run_script(engine, function)
    assert (result.output, result.spent.memory) == ('["likes tea"]', 9 + 10 + 10 + 9)


async def test_an_action_cannot_forget_another_keys_memory(engine):
    ids = []

    @action
    async def forget_the_first(ctx: Context) -> None:
        ids.append((await ctx.remember("mine")).id)
        if len(ids) > 1:
            await ctx.forget(ids[0])

    await run_script(engine, forget_the_first, key="ann")
    result = await run_script(engine, forget_the_first, key="bob")
    assert result.output.startswith("Error: NotFoundError")


async def test_an_action_can_use_the_memory_that_it_declared(engine):
    @action(estimated_cost=Cost(memory=100))
    async def note(ctx: Context) -> str:
        await ctx.remember("x" * 80)
        return "noted"

    result = await run_script(engine, note, budget=Budget(memory=100))
    assert result.output == "noted" and 80 <= result.spent.memory <= 100


async def test_an_action_past_the_memory_budget_gets_an_error_that_it_can_handle(engine):
    @action
    async def note(ctx: Context) -> str:
        await ctx.remember("likes tea")
        with pytest.raises(BudgetError, match="memory"):
            await ctx.remember("likes rain")
        with pytest.raises(BudgetError, match="memory"):
            await ctx.recall("tea")
        return "handled"

    result = await run_script(engine, note, budget=Budget(memory=15))
    assert (result.output, result.spent.memory) == ("handled", 9)
