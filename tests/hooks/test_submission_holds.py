"""The model requests of `on_goal` guardrails are held and charged before a task exists."""

import asyncio
import signal

import pytest
from support.hook_agents import CARD
from support.running import start_python_process

from delta_agents import Account, Agent, AgentBusyError, Budget, Guardrail, Money, limits
from delta_agents.audit import check_store
from delta_agents.models import ModelError, Price
from delta_agents.testing import ScriptedModel

ACCOUNTS = [
    Account("org", Budget(tokens=3000)),
    Account("team", Budget(tokens=10**6), parent="org"),
]
SUBMITTER = """
import asyncio, os, signal, sys
from delta_agents import Agent, Delta, Guardrail, limits
from delta_agents.testing import ScriptedModel

limits.SUBMISSION_HOLD_SECONDS = 0
model = ScriptedModel(lambda request: os.kill(os.getpid(), signal.SIGKILL))
guardrail = Guardrail(on_goal=lambda ctx, text: ctx.ask_model(text, model=model))

async def main(store, goal):
    async with Delta([Agent("a", guardrails=[guardrail])], model, store, work=False) as delta:
        await delta.submit(goal, account="team")

asyncio.run(main(*sys.argv[1:]))
"""


class PausedModel(ScriptedModel):
    """Replies once `may_reply` is set."""

    def __init__(self, reply="safe"):
        super().__init__(lambda request: reply, name="classifier")
        self.has_request, self.may_reply = asyncio.Event(), asyncio.Event()

    async def request(self, *arguments, **options):
        self.has_request.set()
        await self.may_reply.wait()
        return await super().request(*arguments, **options)


def make_agent(classifier):
    async def ask_classifier(ctx, text):
        await ctx.ask_model(text, model=classifier)
        return "Go"

    model = ScriptedModel(lambda request: "Done.")
    return Agent("a", model=model, guardrails=[Guardrail(on_goal=ask_classifier)])


async def count_reported_tokens(delta):
    return sum(line.tokens for line in await delta.spend(by="model"))


async def test_concurrent_submissions_stay_within_the_parent_ceiling(audited):
    classifier = PausedModel()
    async with audited([make_agent(classifier)], accounts=ACCOUNTS, work=False) as delta:
        submissions = asyncio.gather(
            *(delta.submit("word " * 300, key=str(n), account="team") for n in range(12))
        )
        await classifier.has_request.wait()
        classifier.may_reply.set()
        results, account = await submissions, await delta.get_account("org")
        assert account.spent.tokens == await count_reported_tokens(delta)
    assert 0 < account.spent.tokens == sum(each.spent.tokens for each in results) <= 3000
    assert classifier.request_count == 12 - [each.code for each in results].count(
        "budget_exhausted"
    )
    assert classifier.request_count < 12


async def test_a_goal_that_never_starts_is_charged(audited):
    classifier = ScriptedModel(lambda request: "safe")
    async with audited([make_agent(classifier)], accounts=ACCOUNTS, work=False) as delta:
        first = await delta.submit("Go", account="team")
        with pytest.raises(AgentBusyError):
            await delta.submit("Go", account="team", if_busy="reject")
        await delta.abort(await delta.submit("Go", account="team"))
        account = await delta.get_account("org")
        assert account.spent.tokens == await count_reported_tokens(delta) == 3 * first.spent.tokens


async def test_a_request_whose_submitter_is_killed_is_charged_its_hold(audited, store, tmp_path):
    async with audited([], accounts=ACCOUNTS):
        pass
    with start_python_process(SUBMITTER, store, CARD) as submitter:
        assert await asyncio.to_thread(submitter.wait, 90) == -signal.SIGKILL
    assert await check_store(store) == []
    async with audited([]) as delta:
        account, [line] = await delta.get_account("org"), await delta.spend(by="account")
    assert not account.held.tokens
    assert account.spent.tokens == line.tokens == line.unconfirmed_tokens > 256
    assert account.unconfirmed.tokens == account.spent.tokens
    assert not any(
        CARD.encode() in path.read_bytes() for path in tmp_path.glob("*.db*") if path.is_file()
    )


async def test_a_reply_after_the_hold_expired_corrects_the_charge(audited, monkeypatch):
    monkeypatch.setattr(limits, "SUBMISSION_HOLD_SECONDS", 0)
    classifier = PausedModel()
    async with audited([make_agent(classifier)], accounts=ACCOUNTS) as delta:
        sending = asyncio.create_task(delta.send("Go", account="team"))
        while not (await delta.get_account("org")).spent.tokens:
            await asyncio.sleep(0.05)
        classifier.may_reply.set()
        result, [line] = await sending, await delta.spend(by="account")
        assert (await delta.get_account("org")).spent.tokens == result.spent.tokens == line.tokens
    assert (line.model_calls, line.unconfirmed_tokens) == (2, 0)


async def test_erasing_a_key_leaves_none_of_its_holds_on_the_account(audited):
    classifier = PausedModel()
    async with audited([make_agent(classifier)], accounts=ACCOUNTS) as delta:
        sending = asyncio.create_task(delta.send("Go", key="customer", account="team"))
        await classifier.has_request.wait()
        assert (await delta.get_account("org")).held.tokens > 256
        await delta.erase(key="customer")
        assert not (await delta.get_account("org")).held.tokens
        assert (await delta.export_key("customer"))["tables"] == {}
        classifier.may_reply.set()
        assert (await sending).output == "Done."


async def test_an_operator_can_release_a_guardrails_unconfirmed_charge(audited):
    classifier = ScriptedModel([ModelError("the connection was dropped"), "safe"])
    async with audited([make_agent(classifier)], accounts=ACCOUNTS) as delta:
        result = await delta.send("Go", account="team")
        released = await delta.release_unconfirmed(result, reason="Not on the invoice")
        account = await delta.get_account("org")
    assert account.spent.tokens == result.spent.tokens - released.tokens < released.tokens


async def test_a_batch_items_guardrail_is_charged_once_under_the_items_key(audited):
    model = ScriptedModel(lambda request: "safe", price=Price(input="1", output="2"))
    guardrail = Guardrail(on_goal=lambda ctx, text: ctx.ask_model(text))
    accounts = [Account("team", Budget(money=Money(1, "USD")))]
    async with audited([Agent("a", guardrails=[guardrail])], model, accounts=accounts) as delta:
        batch = await delta.submit_batch(["first", "second"], account="team")
        await batch.wait()
        account, lines = await delta.get_account("team"), await delta.spend(by="key")
    assert [line.model_calls for line in lines] == [2, 2]
    assert 0 < account.spent.money.value == sum(line.money[0].value for line in lines)
