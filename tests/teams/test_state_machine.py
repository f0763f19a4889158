"""Random sends, delegations, mail, unsends, approvals, aborts and restarts keep every rule.

A goal is a JSON plan, and the model does what its plan says. Tasks stop at approvals, so after
each step the engine comes to rest with trees half done, queues behind them and budgets held.
"""

import asyncio
import json
from contextlib import suppress
from decimal import Decimal
from itertools import count

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support.running import wait_until
from support.team import get_goal, get_prompt_text, iter_task_states, make_delegate_call, make_team

from delta_agents import Budget, ConflictError, Context, Money, Price, action
from delta_agents.testing import ScriptedModel, call

NAMES = "abcd"
names, picks = st.sampled_from(NAMES), st.integers(0, 20)
sides = st.sampled_from([0, 0, 0, 1])


def plans(depth):
    subtasks = st.lists(plans(depth - 1), max_size=3) if depth else st.just([])
    return st.fixed_dictionaries(
        {
            "agent": names,
            "tokens": st.sampled_from([None, None, 3000 * 4**depth]),
            "allow": st.sampled_from([None, None, None, [f"{name}.pay" for name in "abc"], []]),
            "mail": st.none() | names,
            "subtasks": subtasks,
        }
    )


def build_money(cost):
    return cost.money.value if cost.money else 0


class Team(RuleBasedStateMachine):
    def __init__(self, engine, runs, coverage):
        super().__init__()
        self.coverage = coverage
        self.keys = [f"<key {next(runs)}>" for _ in range(2)]
        self.numbers = count()
        self.goals, self.letters, self.payments, self.requests = [], [], [], []
        self.unsent, self.started = set(), {}
        self.tasks, self.messages, self.pending = {}, [], []

        @action(approval=True)
        async def pay(ctx: Context) -> str:
            self.payments.append((ctx.task_id, f"{ctx.agent}.pay", ctx.key, ctx.deps))
            return "paid"

        self.runner = asyncio.Runner()
        self.run = self.runner.run
        model = ScriptedModel(self.follow_plan, price=Price(input=1, output=2))
        options = {"inbox_cap": 2, "drain_ms": 30_000}
        self.delta = self.run(engine(make_team(*NAMES, actions=[pay]), model, **options).open())

    def teardown(self):
        try:
            self.run(self.finish())
        finally:
            self.run(self.delta.close())
            self.runner.close()

    def follow_plan(self, request):
        self.requests.append(request)
        plan = json.loads(get_goal(request))
        if any(message.calls for message in request.messages):
            return f"done for {plan['key']}"
        calls = [
            make_delegate_call(
                each["agent"],
                json.dumps({"key": plan["key"], "n": n, **each}),
                budget={"tokens": each["tokens"]},
                allow=each["allow"],
            )
            for n, each in enumerate(plan["subtasks"])
        ]
        if plan["mail"]:
            calls.append(call("send_message", to=plan["mail"], payload=plan["key"]))
        return [*calls, call("pay")]

    @rule(plan=plans(2), side=sides)
    def send(self, plan, side):
        key = self.keys[side]
        goal = json.dumps({"key": key, "n": next(self.numbers), **plan})
        tokens = plan["tokens"] or 200_000
        budget = Budget(tokens=tokens, money=Money(Decimal(tokens) / 500_000, "USD"))
        options = {"agent": plan["agent"], "allow": plan["allow"], "budget": budget}
        self.goals.append(self.run(self.delta.submit(goal, key=key, deps=key, **options)))

    @rule(to=names, side=sides)
    def mail(self, to, side):
        text = f"{self.keys[side]} letter {next(self.numbers)}."
        self.letters.append(self.run(self.delta.message(text, to=to, key=self.keys[side])))

    @rule(pick=picks, kind=st.sampled_from(["goal", "mail"]))
    def unsend(self, pick, kind):
        if messages := [each for each in self.messages if each.kind == kind]:
            message = messages[pick % len(messages)]
            with suppress(ConflictError):
                self.run(self.delta.unsend(message.id))
                assert not message.read_at
                self.unsent.add(message.id)
                self.coverage.add(f"unsent {message.kind}")

    @rule(pick=picks, verdict=st.sampled_from(["approve", "approve", "reject"]))
    def decide(self, pick, verdict):
        if self.pending:
            self.run(getattr(self.delta, verdict)(self.pending[pick % len(self.pending)].id))
            self.coverage.add(verdict)

    @rule(pick=picks)
    def abort(self, pick):
        if live := self.live_tasks():
            self.run(self.delta.abort(live[pick % len(live)].id))
            self.coverage.add("abort")

    @rule()
    def restart(self):
        self.run(self.delta.close())
        self.delta = self.run(self.delta.replace().open())
        if self.live_tasks():
            self.coverage.add("restart")

    @invariant()
    def every_rule_holds(self):
        self.run(self.check())

    async def of_both_keys(self, listing, *arguments, **options):
        return [e for key in self.keys for e in await listing(*arguments, key=key, **options)]

    def live_tasks(self):
        return [task for task in self.tasks.values() if not task.ended_at]

    async def is_at_rest(self):
        return not (await self.delta.health()).running_here and not await self.of_both_keys(
            self.delta.tasks, status="running"
        )

    async def check(self):
        await wait_until(self.is_at_rest)
        roots = await self.of_both_keys(self.delta.tasks, roots_only=True)
        trees = [await self.delta.inspect(root.id, detail=False) for root in roots]
        tasks = self.tasks = {task.id: task for tree in trees for task in iter_task_states(tree)}
        self.pending = [approval for tree in trees for approval in tree.pending_approvals]
        self.messages = [e for n in NAMES for e in await self.of_both_keys(self.delta.inbox, n)]
        live = [(task.agent, task.key) for task in self.live_tasks()]
        assert len(live) == len(set(live))
        for task in tasks.values():
            self.check_task(task)
        for task_id, name, key, deps in self.payments:
            assert name in tasks[task_id].scope and key == deps == tasks[task_id].key
        assert len(self.payments) == len(set(self.payments))
        await self.check_queues()
        await self.check_roster()
        self.check_mail()
        for request in self.requests:
            assert sum(key in get_prompt_text(request) for key in self.keys) == 1

    def check_task(self, task):
        active = [child for child in task.children if not child.ended_at]
        self.coverage.add(f"{len(active)} active subtasks")
        assert len(active) <= 2
        assert task.spent.tokens + task.held.tokens <= task.budget.tokens
        assert build_money(task.spent) + build_money(task.held) <= build_money(task.budget)
        assert task.spent.tokens >= sum(child.spent.tokens for child in task.children)
        assert not task.ended_at or (task.held.tokens, build_money(task.held), active) == (0, 0, [])
        assert task.code != "internal_error"
        for child in task.children:
            assert set(child.scope) <= set(task.scope) and child.key == task.key
        for name in NAMES:
            order = [json.loads(child.goal)["n"] for child in task.children if child.agent == name]
            assert order == sorted(order)

    async def check_queues(self):
        """No goal has started while an older one for the same agent and key still waits."""
        waiting = {each.id: each for each in self.messages if not each.read_at}
        stuck = set()
        for goal in self.goals:
            if message := waiting.get(goal.message_id):
                stuck.add((message.recipient, message.key))
                self.coverage.add("a queue")
            elif goal.message_id not in self.unsent:
                if goal not in self.started:
                    self.started[goal] = (await self.delta.wait(goal)).task_id
                task = self.tasks[self.started[goal]]
                assert (task.agent, task.key) not in stuck

    async def check_roster(self):
        """It names each agent's live task, and no goal waits for an idle agent."""
        live = {(task.agent, task.key): task.id for task in self.live_tasks()}
        goals = [(e.recipient, e.key) for e in self.messages if e.kind == "goal" and not e.read_at]
        assert set(goals) <= live.keys()
        for key in self.keys:
            for entry in await self.delta.roster(key=key):
                assert entry.task_id == live.get((entry.agent, key))
                assert entry.queued >= goals.count((entry.agent, key))

    def check_mail(self):
        """Each letter is unread in its inbox, unsent, or was shown to its recipient: just one."""
        unread = {each.id for each in self.messages if not each.read_at}
        for letter in self.letters:
            readers = {
                each.agent for each in self.requests if letter.payload in get_prompt_text(each)
            }
            assert readers <= {letter.recipient}
            assert (letter.id in unread) + (letter.id in self.unsent) + len(readers) == 1

    async def finish(self):
        """Once everything is approved, nothing is left waiting."""
        await wait_until(self.is_at_rest)
        while pending := await self.of_both_keys(self.delta.approvals):
            await self.delta.approve(pending[0].id)
            await wait_until(self.is_at_rest)
        await self.check()
        assert {each.status for each in await self.of_both_keys(self.delta.roster)} == {"idle"}
        for goal in self.goals:
            assert (await self.delta.wait(goal)).status.ended


def test_every_rule_of_a_team_holds_after_every_step(engine, store):
    runs, coverage = count(), set()
    run_state_machine_as_test(
        seed(3)(lambda: Team(engine, runs, coverage)),
        settings=settings(
            max_examples=6 if store.startswith("postgres") else 15,
            stateful_step_count=25,
            phases=[Phase.generate],  # Shrinking would outlast the timeout, and lose the failure.
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert coverage >= {"2 active subtasks", "a queue", "unsent mail", "unsent goal"}
    assert coverage >= {"approve", "reject", "abort", "restart"}
