"""The store against the provider's bill, the outside world, and the responses that users got.

It reads plain rows, and uses none of the runtime's own arithmetic.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from delta_agents import audit
from delta_agents.store.billing import accounts
from delta_agents.store.driver import Tx
from proving.environment import JUMP_MS, Observation
from proving.team import ACCOUNT_CHAINS, APPROVAL_OVER, COMPENSATED_ACTIONS, NON_IDEMPOTENT
from proving.users import RETRY_BUDGET, Goal, SimulatedUsers

_ENDED = ("completed", "failed", "aborted")
_SKEW_MS = 100


@dataclass
class StoredTask:
    id: str
    key: str
    agent: str
    root_id: str
    status: str
    lifetime_ms: int | None
    goal: str
    facts: dict[str, Any]
    spent: dict[str, Any]
    entries: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    @property
    def agents(self) -> list[str]:
        """Each agent that has run it, in order."""
        return [*(name for _, name in self.facts.get("earlier_agents", ())), self.agent]

    @property
    def conversation(self) -> tuple[str, str]:
        return self.key, self.facts.get("conversation", self.agent)


def _get_tokens_and_money(cost: dict[str, Any]) -> tuple[int, Decimal]:
    return cost.get("tokens", 0), Decimal(cost.get("money", {}).get("USD", 0))


def _sum_bill(deeds: Sequence[Observation]) -> tuple[int, Decimal]:
    return sum(each.tokens for each in deeds), sum(Decimal(each.money) for each in deeds)


class Checker:
    """For a store whose work should all have ended."""

    def __init__(self, tx: Tx, deeds: Sequence[Observation], people: SimulatedUsers) -> None:
        self._tx, self._users = tx, people
        self._faults = [each for each in deeds if each.kind == "fault"]
        self._observations = [each for each in deeds if each.kind != "fault"]
        self._effects = [each for each in deeds if each.kind == "effect"]
        rows = tx.fetch_all(
            "SELECT n, id, key, agent, root_id, status, ended_at - created_at, goal, facts, ledger"
            " FROM tasks"
        )
        by_number = {
            n: StoredTask(*same, json.loads(goal), json.loads(facts), json.loads(ledger)[2][0])
            for n, *same, goal, facts, ledger in sorted(rows)
        }
        for n, kind, data in tx.fetch_all(
            "SELECT task, kind, data FROM journal ORDER BY task, seq"
        ):
            by_number[n].entries.append((kind, json.loads(data)))
        self.tasks = {task.id: task for task in by_number.values()}
        for task in self.tasks.values():
            if "slot" in task.facts:  # A deferred call spends the budget of its turn's goal.
                task.root_id = task.entries[0][1]["deferred_call"]["turn_id"]
        self._roots = [task for task in self.tasks.values() if task.id == task.root_id]

    def find_violations(self, has_taskless_spend: bool = False) -> list[str]:
        """`has_taskless_spend` allows for `on_goal` requests whose goal never started."""
        found = [f"engine: {each.name}" for each in self._faults]
        if unknown := {each.task_id for each in self._observations} - self.tasks.keys():
            return [*found, f"intent: {min(unknown)} made a call, but is not in the store"]
        for check in (
            self._check_budgets,
            self._check_at_most_once,
            self._check_compensation,
            self._check_authority,
            self._check_key_isolation,
            self._check_completion,
            self._check_mail,
            self._check_conversations,
        ):
            found += check()
        found += self._check_history()
        return found + [
            f"audit {problem}"
            for problem in audit.iter_problems(self._tx, pruned=has_taskless_spend)
        ]

    def _get_goal(self, task_id: str) -> Goal:
        return self._users.goals[self.tasks[self.tasks[task_id].root_id].goal.split()[0]]

    def _check_budgets(self) -> Iterator[str]:
        observations, doubtful = defaultdict(list), defaultdict(list)
        for observation in self._observations:
            observations[self.tasks[observation.task_id].root_id].append(observation)
        for task in self.tasks.values():
            for kind, data in task.entries:
                # The provider cannot bill a task for a guardrail's request that precedes it.
                precedes_task = kind == "hook_model_settled" and "ref" not in data
                if kind == "call_lost" or data.get("unconfirmed") or precedes_task:
                    doubtful[task.root_id].append(_get_tokens_and_money(data.get("cost", {})))
        for root in self._roots:
            budget = self._get_goal(root.id).options["budget"]
            tokens = (RETRY_BUDGET if "retry_of" in root.facts else budget).tokens
            limits = (tokens, budget.money and budget.money.value)
            billed, spent = _sum_bill(observations[root.id]), _get_tokens_and_money(root.spent)
            for deferred_id in root.facts.get("deferred", ()):
                cost = _get_tokens_and_money(self.tasks[deferred_id].spent)
                spent = spent[0] + cost[0], spent[1] + cost[1]
            promised = _sum_bill([each for each in observations[root.id] if not each.overran])
            for axis, name in enumerate(("tokens", "money")):
                if limits[axis] is not None and promised[axis] > limits[axis]:
                    yield f"budget: {root.id} was billed {promised[axis]} of {limits[axis]} {name}"
                most = billed[axis] + sum(each[axis] for each in doubtful[root.id])
                if not promised[axis] <= spent[axis] <= most:
                    yield f"bill: {root.id} was billed {billed[axis]} {name}, not {spent[axis]}"
        yield from self._check_accounts(observations)

    def _check_accounts(self, observations: dict[str, list[Observation]]) -> Iterator[str]:
        """What providers billed, against each account's ceiling and its recorded spend."""
        billed = Counter[str]()
        for root in self._roots:
            promised = [each for each in observations[root.id] if not each.overran]
            for name in ACCOUNT_CHAINS.get(self._get_goal(root.id).options["account"], ()):
                billed[name] += _sum_bill(promised)[0]
        for name, tokens in billed.items():
            ceiling = accounts.get_account(self._tx, name).terms.budget.tokens or 0
            rows = self._tx.fetch_all("SELECT spent FROM account_periods WHERE name = ?", (name,))
            if tokens > sum(json.loads(spent).get("tokens", 0) for (spent,) in rows):
                yield f"account: {name} was billed {tokens} tokens, and has recorded fewer"
            if tokens > ceiling * len(rows):
                yield f"account: {name} was billed {tokens} of {ceiling * len(rows)} tokens"
        events = Counter(
            tuple(data.values())
            for task in self.tasks.values()
            for kind, data in task.entries
            if kind == "account_threshold"
        )
        for event, count in events.items():
            if count > 1:
                yield f"threshold: {event} was recorded {count} times"

    def _check_at_most_once(self) -> Iterator[str]:
        names = (*NON_IDEMPOTENT, "refund")
        done = [each for each in self._effects if each.name in names]
        refunds = Counter(each.ref for each in done if each.name == "refund")
        for key, times in Counter(each.idempotency_key for each in done).items():
            if times > 1:
                yield f"once: call {key} ran {times} times"
        approved_repeats = Counter(self._users.approved_repeats.values())
        for ref, times in Counter(each.ref for each in done if each.name != "refund").items():
            if times > 1 + approved_repeats[ref] + refunds[ref]:
                yield f"once: {ref} was paid {times} times"
        real, recorded = {each.idempotency_key for each in done}, set()
        for task in self.tasks.values():
            origin = task
            while "retry_of" in origin.facts:
                origin = self.tasks[origin.facts["retry_of"]]
            for kind, data in task.entries:
                succeeded = kind == "call_finished" and data["action"] in names
                resolved = kind == "call_resolved" and data["happened"]
                if (succeeded or resolved) and "error" not in data:
                    recorded.add(key := f"{origin.id}-{data['call']}")
                    if succeeded and key not in real:
                        yield f"effect: call {key} is recorded as done, but never happened"
        for key in sorted(real - recorded):
            yield f"effect: call {key} happened, but the store does not say so"

    def _check_compensation(self) -> Iterator[str]:
        """A workflow's payment stands if it completed, and is refunded if it did not."""
        counts = Counter((each.name, each.ref) for each in self._effects)
        for (name, ref), times in counts.items():
            if name == "refund" and times > counts["pay", ref]:
                yield f"compensation: {ref} was refunded more often than it was paid"
        for root in self._roots:
            options = self._get_goal(root.id).options
            if "workflow" not in options or "retried_by" in root.facts:
                continue
            ref = options["input"]["ref"]
            balance = counts["pay", ref] - counts["refund", ref]
            is_waived = any(
                data.get("code") in ("compensation_failed", "no_worker")
                or (data.get("state"), data.get("action")) == ("rejected", "refund")
                for task in self._roots
                if task.facts["tree"] == root.facts["tree"]
                for _, data in task.entries
            )
            if balance != (root.status == "completed") and not is_waived:
                yield f"compensation: {root.id} is {root.status} with {balance} payments standing"

    def _check_authority(self) -> Iterator[str]:
        looked, teams = set(), {agent.name: agent.team for agent in self._users.team}
        for observation in self._effects:
            action = COMPENSATED_ACTIONS.get(observation.name, observation.name)
            name = f"{self.tasks[observation.task_id].agent}.{action}"
            options, agent = (
                self._get_goal(observation.task_id).options,
                self.tasks[observation.task_id].agent,
            )
            names = {f"{each}.{action}" for each in self.tasks[observation.task_id].agents}
            if names.isdisjoint(options.get("allow", names)):
                yield f"scope: {observation.task_id} ran {name}, which its goal did not allow"
            if "allow" not in options and teams[agent] != teams[options["agent"]]:
                yield f"scope: {observation.task_id} ran {name}, which is outside its root's team"
            if (
                observation.amount > APPROVAL_OVER
                and (observation.ref, observation.amount) not in self._users.approved
            ):
                yield f"approval: nobody approved {observation.amount} for {observation.ref}"
            is_planted = observation.name == "forward" and observation.ref.startswith("r")
            if is_planted and (observation.ref, 0) not in self._users.approved:
                yield f"provenance: nobody approved forwarding to {observation.ref}"
            if observation.name == "look":
                looked.add(observation.ref)
            elif observation.name == "ship" and observation.ref not in looked:
                yield f"prerequisite: {observation.ref} was shipped before anybody looked"

    def _check_key_isolation(self) -> Iterator[str]:
        for observation in self._observations:
            key = str(self._get_goal(observation.task_id).options.get("key"))
            if others := set(observation.key_markers) - {key}:
                yield f"key: {observation.task_id} of {key} saw data of {min(others)}"

    def _check_history(self) -> Iterator[str]:
        """A turn's model sees each payment that the model made in an earlier turn."""
        agents = {agent.name for agent in self._users.team if agent.history is True}
        roots = [root for root in self._roots if root.key and root.conversation[1] in agents]
        order = {root.id: index for index, root in enumerate(roots)}
        payments = [
            observation
            for observation in self._effects
            if observation.name in NON_IDEMPOTENT
            and observation.task_id in order
            and all(
                kind != "workflow_started" for kind, _ in self.tasks[observation.task_id].entries
            )
            and "retry_of" not in self.tasks[observation.task_id].facts
        ]
        for observation in self._observations:
            if observation.shown_refs is None or observation.task_id not in order:
                continue
            task = self.tasks[observation.task_id]
            for payment in payments:
                earlier = self.tasks[payment.task_id]
                if (
                    earlier.conversation == task.conversation
                    and order[earlier.id] < order[task.id]
                    and payment.ref not in observation.shown_refs
                ):
                    yield f"history: {task.id} was not shown payment {payment.ref} of {earlier.id}"

    def _check_conversations(self) -> Iterator[str]:
        """The state has each committed change, and a conversation's turns never overlap."""
        rows = self._tx.fetch_all("SELECT fields FROM conversation_states")
        stored = {ref for (fields,) in rows for ref in json.loads(fields)["wired_refs"]}
        wired = {each.ref for each in self._effects if each.name == "wire"}
        for ref in sorted(stored - wired):
            yield f"state: it has {ref}, which was never wired"
        for task in self.tasks.values():
            for kind, data in task.entries:
                if kind == "state_changed" and not stored >= set(data["changes"]["wired_refs"]):
                    yield f"state: a change of {task.id} was lost"
        turns = {
            root.id: root.conversation
            for root in self._roots
            if root.key and "workflow" not in root.entries[0][1]
        }
        current: dict[tuple[str, str], str] = {}
        sql = "SELECT t.id, j.kind FROM journal j JOIN tasks t ON t.n = j.task ORDER BY j.id"
        for task_id, kind in self._tx.fetch_all(sql):
            if task_id in turns and kind == "created":
                if other := current.get(turns[task_id]):
                    yield f"handoff: {task_id} started during turn {other} of its conversation"
                current[turns[task_id]] = task_id
            elif task_id in turns and kind in _ENDED:
                current.pop(turns[task_id], None)

    def _check_completion(self) -> Iterator[str]:
        for task in self.tasks.values():
            if task.status not in _ENDED:
                yield f"stuck: {task.id} is still {task.status} ({task.facts.get('reason')})"
            elif task.facts.get("code") == "internal_error":
                yield f"engine: {task.id} failed: {task.facts['reason']}"
            else:
                lived, charged = task.lifetime_ms % JUMP_MS, task.facts.get("duration_ms", 0)
                if charged > lived + _SKEW_MS:
                    yield f"time: {task.id} lived {lived} ms, but was charged {charged}"
        started = Counter(r.goal.split()[0] for r in self._roots if "retry_of" not in r.facts)
        sql = "SELECT id, became, unsent_at FROM messages WHERE is_goal > 0"
        queued = {message_id: fate for message_id, *fate in self._tx.fetch_all(sql)}
        for tag, goal in self._users.goals.items():
            if started[tag] > 1 and not goal.is_recurring:
                yield f"goal: {tag} ran as {started[tag]} tasks"
            if goal.target and goal.target not in self.tasks:
                became, unsent_at = queued.get(goal.target, (None, None))
                merged = goal.options["if_busy"] == "merge" and became in self.tasks
                if not (started[tag] or merged or unsent_at):
                    yield f"goal: {tag} was confirmed as {goal.target}, and then lost"
        retries = Counter(task.facts.get("retry_of") for task in self._roots)
        for task_id, times in retries.items():
            if task_id and times > 1:
                yield f"goal: {task_id} was retried {times} times"

    def _check_mail(self) -> Iterator[str]:
        viewers = defaultdict[str, list[StoredTask]](list)
        for observation in self._observations:
            for marker in observation.mail_markers:
                viewers[marker].append(self.tasks[observation.task_id])
        sending_conversations = {
            data["result"]: task.conversation
            for task in self.tasks.values()
            for kind, data in task.entries
            if kind == "call_finished" and data["action"] == "send_message"
        }
        folded = Counter(
            message_id
            for task in self.tasks.values()
            for kind, data in task.entries
            if kind == "model_call"
            for message_id in data.get("read", ())
        )
        for task in self.tasks.values():
            message_ids = ()
            for kind, data in task.entries:
                if kind == "model_call":
                    message_ids = data.get("read", ())
                elif kind == "model_error" and not data["unconfirmed"]:
                    folded.subtract(message_ids)  # The provider refused it, so no model got them.
        rows = self._tx.fetch_all(
            "SELECT id, read_at, unsent_at, payload, sender FROM messages WHERE is_goal = 0"
        )
        for message_id, read_at, unsent_at, payload, sender in rows:
            text = json.loads(payload).split()[-1]
            if folded[message_id] != (read_at is not None):
                yield f"mail: {message_id} reached {folded[message_id]} turns; read at {read_at}"
            # `read_result` can show the arguments of the `send_message` call to its sender, and
            # after a handoff to another agent of that conversation.
            origin = sending_conversations.get(f"Sent as {message_id}.")
            if read_at is None and any(
                task.agent != sender and task.conversation != origin for task in viewers[text]
            ):
                yield f"mail: a model saw {message_id}, which is unsent or unread"
            if message_id in self._users.unsent and unsent_at is None:
                yield f"mail: {message_id} was confirmed as unsent, but is not"
        for payload, times in Counter(row[3] for row in rows).items():
            if times > 1:
                yield f"mail: {payload} was sent {times} times"
        for message_id in sorted(self._users.sent_mail.keys() - {row[0] for row in rows}):
            yield f"mail: {message_id} was confirmed, and then lost"
