"""A token's authorized view of an engine, shared by the API and the console."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from delta_agents.definitions.agent import get_agent_name
from delta_agents.engine import Delta
from delta_agents.engine.ids import build_not_found_error, could_be_id, expand_short_id
from delta_agents.engine.submission import GoalOptions, create_key_option
from delta_agents.errors import InvalidArgumentError, NotFoundError
from delta_agents.governance.cost import Budget, Cost
from delta_agents.records import Approval, Message, Page, Result, TaskSummary, Unresolved
from delta_agents.server import storage
from delta_agents.server.access import policy
from delta_agents.server.problems import build_forbidden_error
from delta_agents.server.tokens import ROLES, Role, Token

PERMISSIONS: dict[str, tuple[Role, ...]] = {
    "read": ROLES,
    "send": ("sender", "admin"),
    "abort": ("sender", "approver", "admin"),
    "answer": ("sender", "approver", "admin"),
    "read_prompts": ("viewer", "approver", "admin"),
    "decide": ("approver", "admin"),
    "manage": ("admin",),
}


@dataclass(frozen=True, slots=True)
class SenderLimits:
    """The server's ceilings on every sender."""

    max_budget: Budget | None
    allow: Sequence[str] | None


@dataclass(frozen=True, slots=True)
class Session:
    """A browser session."""

    id: str
    csrf: str = field(repr=False)
    expires_at: float


@dataclass(slots=True)
class Caller:
    delta: Delta
    limits: SenderLimits
    token: Token
    session: Session | None = None
    _own_keys: set[str] = field(default_factory=set)

    @property
    def bound_account(self) -> str | None:
        """The account that limits what the token sees. A key, if it has one, does that instead."""
        return self.token.account if self.token.key is None else None

    def has_permission(self, permission: str) -> bool:
        return self.token.role in PERMISSIONS[permission]

    def require_permission(self, permission: str) -> None:
        if not self.has_permission(permission):
            roles = " or ".join(PERMISSIONS[permission])
            raise build_forbidden_error(
                f"this needs the role {roles}, and the token's is {self.token.role}"
            )

    def require_every_key(self) -> None:
        if self.token.key is not None:
            raise build_forbidden_error("this covers every key, and the token is bound to one")
        if self.token.account is not None:
            raise build_forbidden_error("this covers every account, and the token is bound to one")

    async def require_own_account(self, name: str) -> None:
        """A bound token may name its account and the descendants of that."""
        if (bound := self.token.account) is None:
            self.require_every_key()
        elif not await storage.is_account_within(self.delta, name, bound):
            raise build_forbidden_error(f"this token is bound to the account {bound!r}")

    async def require_own_key(self, key: str | None) -> None:
        """A token that is bound to an account may name a key that no other account has used."""
        if key and (bound := self.bound_account):
            if not await storage.is_key_within(self.delta, key, bound):
                raise build_forbidden_error(
                    f"this token is bound to the account {bound!r}, and another has used that key"
                )
            self._own_keys.add(key)

    async def filter_page[Item: (TaskSummary, Approval, Unresolved)](
        self, kind: str, page: Page[Item]
    ) -> Page[Item]:
        """Remove the items of other accounts. The page keeps its cursor."""
        if bound := self.bound_account:
            own = await storage.filter_within(self.delta, kind, [item.id for item in page], bound)
            page[:] = [item for item in page if item.id in own]
        return page

    def resolve_key(self, requested: str | None = None) -> str | None:
        """The key to read or act under."""
        if self.bound_account and requested not in self._own_keys:
            raise build_forbidden_error(
                f"this token is bound to the account {self.bound_account!r}; name one of its keys"
            )
        return self.resolve_listing_key(requested)

    def resolve_listing_key(self, requested: str | None) -> str | None:
        """`resolve_key` for a route that limits its result to `bound_account` itself."""
        bound = self.token.key
        if bound is not None and requested not in (None, bound):
            raise build_forbidden_error(f"this token is bound to the key {bound!r}")
        return requested if bound is None else bound

    async def require_own_id(self, kind: str, full_id: str) -> str:
        """Return the full id if the token can access it. Another key's is not found."""
        requested_id, full_id = full_id, await self._expand_id(kind, full_id)
        if bound := self.bound_account:
            if could_be_id(full_id) and await storage.filter_within(
                self.delta, kind, [full_id], bound
            ):
                return full_id
            raise build_not_found_error(kind, requested_id)
        if self.token.key is None:
            return full_id
        with suppress(NotFoundError, InvalidArgumentError):
            if await self.delta.expand_id(full_id, kind, key=self.token.key) == full_id:
                return full_id
        raise build_not_found_error(kind, full_id)

    async def require_own_goal(self, full_id: str) -> str:
        """Apply `require_own_id` to the id of a task or of a queued goal."""
        is_queued = (await self._expand_id("goal", full_id)).startswith("msg_")
        return await self.require_own_id("msg" if is_queued else "task", full_id)

    async def _expand_id(self, kind: str, short_id: str) -> str:
        try:
            return await expand_short_id(self.delta, short_id, kind, self.token.key)
        except InvalidArgumentError:
            if self.bound_account:  # The message lists the matching ids of every account.
                raise build_not_found_error(kind, short_id) from None
            raise

    async def require_own_optional_task(self, task_id: str | None) -> str | None:
        return None if task_id is None else await self.require_own_id("task", task_id)

    async def restrict_goal(self, goal: GoalOptions) -> GoalOptions:
        """Return a goal's options, restricted to the token's key and limits."""
        await self.require_own_key(goal.get("key"))
        goal = goal | create_key_option(self.resolve_listing_key(goal.get("key")))
        if self.has_permission("manage"):
            return goal
        if goal.get("if_busy") == "merge":
            raise build_forbidden_error(
                "a merged goal runs on another task's budget and account, so only an admin may "
                "merge; let the goal queue"
            )
        default = await self._get_default_authority(get_agent_name(goal.get("agent")))
        ceiling, allow = self._get_scope_ceiling(default.scope), goal.get("allow")
        if allow is not None:
            policy.check_scope(storage.resolve_full_names(self.delta, allow), ceiling)
        elif not default.scope <= ceiling:
            goal["allow"] = sorted(default.scope & ceiling)
        goal["budget"] = self._restrict_budget(goal.get("budget"), default.budget, default.budget)
        goal["deps"] = policy.restrict_deps(goal.get("deps"), self.token)
        goal["account"] = goal.get("account") or self.token.account
        if not await self._may_draw_on(goal["account"]):
            permitted = f"only account {self.token.account!r}" if self.token.account else "none"
            raise build_forbidden_error(f"of the accounts, this token may draw on {permitted}")
        return goal

    async def abort_goal(self, goal_id: str, reason: str | None = None) -> Result:
        goal_id = await self.require_own_goal(goal_id)
        if goal_id.startswith("msg_"):
            await self._check_own_message(goal_id)
        return await self.delta.abort(goal_id, reason=reason or f"Aborted by {self.token.name}.")

    async def retry_task(self, task_id: str, budget: Budget | None) -> Result:
        """A retry inherits its task's authority, so a sender must be able to ask for all of it."""
        task_id = await self.require_own_id("task", task_id)
        if not self.has_permission("manage"):
            await self.delta.wait(task_id, timeout_ms=0)  # Raises unless the id is a task's.
            sent = await storage.read_authority(self.delta, task_id)
            default = await self._get_default_authority(sent.agent)
            policy.check_scope(sent.scope, self._get_scope_ceiling(default.scope))
            if not (await self._may_draw_on(sent.account) and self._may_send_deps(sent)):
                raise build_forbidden_error(
                    "this token could not send a goal with that task's deps or account"
                )
            budget = self._restrict_budget(budget, sent.budget, default.budget)
        return await self.delta.retry(task_id, budget=budget)

    async def release_unconfirmed(self, task_id: str, reason: str) -> Cost:
        task_id = await self.require_own_id("task", task_id)
        return await self.delta.release_unconfirmed(task_id, reason=reason, by=self.token.name)

    async def approve_call(self, approval_id: str, arguments: dict[str, Any] | None) -> Approval:
        approval_id = await self.require_own_id("approval", approval_id)
        return await self.delta.approve(approval_id, by=self.token.name, arguments=arguments)

    async def reject_call(self, approval_id: str, reason: str | None) -> Approval:
        approval_id = await self.require_own_id("approval", approval_id)
        return await self.delta.reject(approval_id, by=self.token.name, reason=reason)

    async def resolve_call(self, call_id: str, happened: bool, result: Any) -> Unresolved:
        call_id = await self.require_own_id("call", call_id)
        by = self.token.name
        return await self.delta.resolve(call_id, happened=happened, result=result, by=by)

    async def send_message(
        self, payload: Any, to: str, key: str | None, sender: str | None, task_id: str | None
    ) -> Message:
        if sender is not None and not self.has_permission("manage"):
            raise build_forbidden_error("only an admin may write in an agent's name; omit sender")
        task_id = await self.require_own_optional_task(task_id)
        await self.require_own_key(key)
        return await self.delta.message(
            payload, to=to, sender=sender, key=self.resolve_key(key), task_id=task_id
        )

    async def unsend_message(self, message_id: str) -> Message:
        message_id = await self.require_own_id("msg", message_id)
        await self._check_own_message(message_id)
        return await self.delta.unsend(message_id)

    async def _check_own_message(self, message_id: str) -> None:
        if not self.has_permission("manage"):
            full_id = await self.delta.expand_id(message_id, "msg", key=self.token.key)
            if await storage.read_sender(self.delta, full_id):
                raise build_forbidden_error("only an admin may unsend an agent's message")

    async def _get_default_authority(self, agent: str | None) -> storage.Authority:
        ceilings = (self.limits.max_budget, self.token.max_budget)
        has_money_ceiling = any(ceiling and ceiling.money for ceiling in ceilings)
        return await storage.get_default_authority(self.delta, agent, has_money_ceiling)

    def _restrict_budget(
        self, requested: Budget | None, fallback: Budget, default: Budget
    ) -> Budget:
        ceilings = (self.limits.max_budget, self.token.max_budget)
        return policy.restrict_budget(requested, fallback, ceilings, default)

    def _get_scope_ceiling(self, default: frozenset[str]) -> frozenset[str]:
        stated = [
            allowed_names
            for allowed_names in (self.limits.allow, self.token.allow)
            if allowed_names is not None
        ]
        return (
            frozenset.intersection(*map(self._filter_existing_names, stated)) if stated else default
        )

    def _filter_existing_names(self, names: Sequence[str]) -> frozenset[str]:
        """Drop names that a deploy removed or made ambiguous, so that they grant nothing."""
        existing_names: set[str] = set()
        for name in names:
            with suppress(InvalidArgumentError):
                existing_names |= storage.resolve_full_names(self.delta, [name])
        return frozenset(existing_names)

    async def _may_draw_on(self, account: str | None) -> bool:
        if account is None or self.token.account is None:
            return account == self.token.account
        return await storage.is_account_within(self.delta, account, self.token.account)

    def _may_send_deps(self, sent: storage.Authority) -> bool:
        if not isinstance(sent.deps, dict | None):
            return False
        free = self.token.open_deps
        sender_deps = {name: value for name, value in (sent.deps or {}).items() if name in free}
        return policy.restrict_deps(sender_deps, self.token) == (sent.deps or None)
