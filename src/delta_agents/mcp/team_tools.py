"""The tools through which MCP clients use a team, within what its operator allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, TypedDict

from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, Field

from delta_agents.definitions.schemas.signature import as_json
from delta_agents.engine import Delta
from delta_agents.engine.submission import GoalOptions, create_key_option
from delta_agents.errors import (
    ConfigurationError,
    DeltaError,
    InvalidArgumentError,
    NotFoundError,
    StoreError,
    format_unknown_name,
)
from delta_agents.governance.cost import Budget, Money, apply_default_budget
from delta_agents.governance.status import Status
from delta_agents.records import Question, Result
from delta_agents.runtime.history.history_format import encode_message
from delta_agents.runtime.validation import validate_budget, validate_name

_WAIT_SECONDS = 45
"""Many clients give up on a call after a minute."""
_Seconds = Annotated[
    float, Field(ge=0, le=3600, description="How long to wait before reporting where it stands.")
]


class ServerOptions(TypedDict, total=False):
    agents: Sequence[str] | None
    key: str | None
    budget: Budget | None
    account: str | None
    allow: Sequence[str] | None
    deps: Any
    import_history: bool
    name: str


class Standing(BaseModel):
    """Where a goal stands."""

    id: str = Field(description="Pass this to `wait` or `abort`.")
    status: Status
    output: Any
    partial_output: str | None
    code: str | None
    reason: str | None
    tokens: int
    money: str | None
    awaiting_approval: list[str] = Field(description="Actions that wait for the operator.")
    questions: list[Question] = Field(description="Reply to each with `answer`.")
    waiting_until: datetime | None


_GoalResult = Annotated[CallToolResult, Standing]


class Teammate(BaseModel):
    agent: str
    description: str
    status: str
    goal: str | None
    queued: int
    overloaded: bool


class TeamTools:
    """The tools. Their docstrings are what a client's model reads."""

    def __init__(self, delta: Delta, terms: ServerOptions) -> None:
        if unknown := terms.keys() - ServerOptions.__annotations__.keys():
            raise ConfigurationError(
                format_unknown_name("option", unknown.pop(), ServerOptions.__annotations__)
            )
        team = {agent.name: agent for agent in delta.agents}
        offered = team if terms.get("agents") is None else terms["agents"]
        if not offered:
            raise ConfigurationError("there is no agent to offer; pass an engine that has some")
        if isinstance(offered, str):
            raise ConfigurationError(f"agents= must be a list of names, such as [{offered!r}]")
        if unknown_agents := set(offered) - team.keys():
            raise ConfigurationError(format_unknown_name("agent", min(unknown_agents), team))
        self.agents = {name: team[name] for name in offered}
        self._delta = delta
        self._key = validate_name(terms.get("key"), "key") or "mcp"
        self._budget = validate_budget(terms.get("budget")) or Budget()
        self._options = terms

    async def send(
        self,
        goal: str,
        agent: str | None = None,
        max_tokens: int | None = None,
        max_duration_ms: int | None = None,
        max_money: Decimal | None = None,
        idempotency_key: Annotated[
            str | None, Field(description="Sending it again returns the first goal's result.")
        ] = None,
        wait_seconds: _Seconds = _WAIT_SECONDS,
    ) -> _GoalResult:
        """Give an agent a goal. The max_ arguments can lower its budget, but not raise it."""
        with _convert_to_tool_error():
            name = self._resolve_agent_name(agent)
            options = GoalOptions(
                agent=name,
                budget=self._lower_budget(name, max_tokens, max_duration_ms, max_money),
                account=self._options.get("account"),
                allow=self._options.get("allow"),
                deps=self._options.get("deps"),
                idempotency_key=idempotency_key,
            )
            options["interactive"] = True
            stored = await self._delta.submit(goal, **options | create_key_option(self._key))
            return _report_goal(await self._delta.wait(stored, timeout_ms=wait_seconds * 1000))

    async def wait(self, id: str, wait_seconds: _Seconds = _WAIT_SECONDS) -> _GoalResult:
        """Follow a goal until it ends or is blocked."""
        with _convert_to_tool_error():
            target = await self._resolve_own_id(id)
            return _report_goal(await self._delta.wait(target, timeout_ms=wait_seconds * 1000))

    async def answer(
        self, id: str, question_id: str, text: str, wait_seconds: _Seconds = _WAIT_SECONDS
    ) -> _GoalResult:
        """Answer one of a goal's `questions`, and follow the goal again."""
        with _convert_to_tool_error():
            target = await self._resolve_own_id(id)
            await self._delta.answer(target, text, question_id=question_id)
        return await self.wait(target, wait_seconds)

    async def abort(self, id: str) -> Standing:
        """End a goal and its subtasks. What they have already done is not undone."""
        with _convert_to_tool_error():
            target = await self._resolve_own_id(id)
            return _summarize_result(
                await self._delta.abort(target, reason="Aborted by an MCP client.")
            )

    async def roster(self) -> list[Teammate]:
        """The agents that take goals, and what each is doing."""
        with _convert_to_tool_error():
            entries = await self._delta.roster(key=self._key)
        return [
            Teammate.model_validate(entry, from_attributes=True)
            for entry in entries
            if entry.agent in self.agents
        ]

    async def get_history(
        self,
        agent: str | None = None,
        turns: Annotated[int, Field(ge=1, le=1000, description="How many of the last.")] = 10,
    ) -> list[dict[str, Any]]:
        """The last turns of the conversation with an agent, as Chat Completions messages."""
        with _convert_to_tool_error():
            name = self._resolve_agent_name(agent)
            messages = await self._delta.get_history(name, key=self._key, turns=turns)
        return list(map(encode_message, messages))

    async def set_history(
        self,
        messages: Annotated[list[dict[str, Any]], Field(description="As `get_history` returns.")],
        agent: str | None = None,
    ) -> str:
        """Replace the conversation with an agent by Chat Completions messages. No call runs."""
        with _convert_to_tool_error():
            await self._delta.set_history(self._resolve_agent_name(agent), messages, key=self._key)
        return "Replaced the conversation."

    async def clear_history(self, agent: str | None = None) -> str:
        """Start the conversation with an agent afresh. What it has done is not undone."""
        with _convert_to_tool_error():
            await self._delta.clear_history(self._resolve_agent_name(agent), key=self._key)
        return "Cleared the conversation."

    def _resolve_agent_name(self, name: str | None) -> str:
        if name is None and len(self.agents) == 1:
            return next(iter(self.agents))
        if name is None:
            raise InvalidArgumentError(f"specify which agent: {', '.join(self.agents)}")
        if name not in self.agents:
            raise NotFoundError(format_unknown_name("agent", name, self.agents))
        return name

    def _lower_budget(
        self, agent: str, tokens: int | None, duration_ms: int | None, money: Decimal | None
    ) -> Budget:
        ceiling = self._budget.over(self.agents[agent].budget).over(self._delta.default_budget)
        ceiling, _ = apply_default_budget(ceiling)
        if money is not None and ceiling.money is None:
            raise InvalidArgumentError("the operator set no currency; leave out max_money")
        limits = [
            ("max_tokens", tokens, ceiling.tokens),
            ("max_duration_ms", duration_ms, ceiling.duration_ms),
            ("max_money", money, ceiling.money.value if ceiling.money else None),
        ]
        for argument, requested, maximum in limits:
            if requested is not None and maximum is not None and requested > maximum:
                raise InvalidArgumentError(
                    f"{argument} is at most {maximum}, as the operator set it"
                )
        priced = None
        if money is not None and ceiling.money:
            priced = Money(money, ceiling.money.currency)
        return Budget(tokens, duration_ms, money=priced).over(self._budget)

    async def _resolve_own_id(self, id_prefix: str) -> str:
        kind = "msg" if id_prefix.startswith("msg_") else "task"
        return await self._delta.expand_id(id_prefix, kind, key=self._key)


def _report_goal(result: Result) -> CallToolResult:
    summary = _summarize_result(result)
    return CallToolResult(
        content=[TextContent(text=summary.model_dump_json())],
        structured_content=summary.model_dump(mode="json"),
        is_error=result.status in (Status.FAILED, Status.ABORTED),
    )


def _summarize_result(result: Result) -> Standing:
    return Standing(
        # While a goal is queued, `task_id` is another goal's.
        id=result.id,
        status=result.status,
        output=as_json(result.output),
        partial_output=result.partial_output,
        code=result.code,
        reason=result.reason,
        tokens=result.spent.tokens,
        money=str(result.spent.money) if result.spent.money else None,
        awaiting_approval=[approval.action for approval in result.pending_approvals],
        questions=list(result.questions),
        waiting_until=result.waiting_until,
    )


@contextmanager
def _convert_to_tool_error() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise  # Its text says where the store is, so only the operator's log gets it.
    except DeltaError as error:
        raise ToolError(str(error)) from None
