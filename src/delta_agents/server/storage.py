"""The server's only access to engine internals beyond the public API."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from delta_agents.engine import Delta
from delta_agents.engine.submission import find_agent
from delta_agents.governance import scope
from delta_agents.governance.cost import DEFAULT_BUDGET, Budget
from delta_agents.governance.ledger import decode_budget
from delta_agents.models.messages import Message
from delta_agents.runtime.history.turn_loader import load_last_turns
from delta_agents.runtime.journal import reader
from delta_agents.runtime.validation import validate_name
from delta_agents.store.billing import accounts, ownership
from delta_agents.store.driver import Tx
from delta_agents.store.session import TaskSession
from delta_agents.store.teams import mail
from delta_agents.text import load_exact_json


@dataclass(frozen=True, slots=True)
class Authority:
    """The limits and permissions that a goal runs under."""

    agent: str
    budget: Budget
    scope: frozenset[str]
    """Names of the form `agent.action`."""
    deps: Any = None
    account: str | None = None


async def run_query[T](delta: Delta, operation: Callable[[Tx, int], T]) -> T:
    """Run `operation` on one snapshot, passing it the engine's time."""
    return await delta._runtime.run_query(lambda session: operation(session.tx, session.now))


async def run_transaction[T](delta: Delta, operation: Callable[[Tx, int], T]) -> T:
    """Run `operation` under one shared lock, so that its checks and writes are atomic."""
    return await delta._runtime.run_transaction("", lambda change: operation(change.tx, change.now))


async def get_default_authority(
    delta: Delta, agent: str | None, has_money_ceiling: bool
) -> Authority:
    """What a goal for this agent gets if it asks for nothing."""
    runtime = delta._runtime
    profile = await find_agent(runtime, agent)
    budget = (profile.own_budget or Budget()).over(delta.default_budget)
    # A limit on money takes the place of the built-in limit on tokens.
    is_money_limited = has_money_ceiling or budget.money is not None
    built_in = replace(DEFAULT_BUDGET, tokens=None) if is_money_limited else DEFAULT_BUDGET
    return Authority(
        profile.name,
        budget.over(built_in),
        _qualify_names(runtime.directory.get_default_scope(profile.name)),
    )


async def read_authority(delta: Delta, task_id: str) -> Authority:
    """What a task was sent with, which a retry of it inherits."""
    sent = await delta._runtime.run_query(
        lambda s: reader.read_task_spec(s.tx, s.get_task(task_id))
    )
    return Authority(
        sent["agent"],
        decode_budget(sent["budget"]),
        _qualify_names(sent["scope"]),
        load_exact_json(sent.get("deps", "null")),
        sent.get("account"),
    )


def resolve_full_names(delta: Delta, allow: Iterable[str]) -> frozenset[str]:
    """Read `allow=` as the engine does."""
    return _qualify_names(scope.select_scope(delta._runtime.directory.get_full_scope(), allow))


async def check_token_limits(delta: Delta, allow: Iterable[str], account: str | None) -> None:
    """Raise if an action or the account is unknown. A store with no agents yet accepts any."""
    runtime = delta._runtime
    await runtime.sweeper.refresh_directory()
    if runtime.directory.profiles:
        resolve_full_names(delta, allow)
        if account:
            await run_query(delta, lambda tx, _: accounts.get_account(tx, account))


async def is_account_within(delta: Delta, name: str, ancestor: str) -> bool:
    validate_name(name or None, "account")
    return await run_query(delta, lambda tx, _: ownership.is_within(tx, name, ancestor))


async def is_key_within(delta: Delta, key: str, ancestor: str) -> bool:
    validate_name(key, "key")
    return await run_query(delta, lambda tx, _: ownership.is_key_within(tx, key, ancestor))


async def filter_within(delta: Delta, kind: str, ids: list[str], ancestor: str) -> set[str]:
    return await run_query(delta, lambda tx, _: ownership.filter_within(tx, kind, ids, ancestor))


def list_workflows(delta: Delta) -> dict[str, list[str]]:
    return {name: profile.workflows for name, profile in delta._runtime.directory.profiles.items()}


async def read_sender(delta: Delta, message_id: str) -> str | None:
    message_row = await run_query(delta, lambda tx, _: mail.find_message(tx, message_id))
    return message_row.sender if message_row else None


def _qualify_names(names: scope.Scope) -> frozenset[str]:
    return frozenset(
        f"{agent}.{name}" for agent, action_names in names.items() for name in action_names
    )


async def find_active_turn(delta: Delta, agent: str, key: str) -> str | None:
    """Return the id of the conversation's unfinished root task, whichever agent has it now."""
    active_agent = await delta.get_active_agent(agent, key=key)
    task = await delta._runtime.run_query(lambda s: s.get_active_tasks(key).get(active_agent))
    return task.id if task and not task.parent_id and task.conversation_agent == agent else None


async def count_entries(delta: Delta, task_id: str) -> int:
    return await delta._runtime.run_query(lambda session: session.get_task(task_id).seq)


async def read_turns(
    delta: Delta, agent: str, key: str, limit: int, before_task_id: str | None
) -> list[tuple[int, list[Message]]]:
    """Return the ordinal and messages of the last `limit` turns that precede `before_task_id`."""

    def read_messages(session: TaskSession) -> list[tuple[int, list[Message]]]:
        end = session.get_task(before_task_id).n if before_task_id else float("inf")
        return [
            (turn.ordinal, [logged.message for logged in turn.messages if not logged.is_notice])
            for turn in load_last_turns(session, key, agent, limit)
            if turn.ordinal < end
        ]

    return await delta._runtime.run_query(read_messages, slow=True)
