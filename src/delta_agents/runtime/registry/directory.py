"""The agent directory: this engine's agents, and those that other engines have recorded."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from delta_agents.errors import InvalidArgumentError, NotFoundError, format_unknown_name
from delta_agents.governance.cost import Budget
from delta_agents.governance.ledger import decode_budget
from delta_agents.governance.scope import Scope
from delta_agents.store.stored_keys import StoredKeys


@dataclass(frozen=True)
class Profile:
    """The metadata of an agent, for processes that do not have its code."""

    name: str
    team: str | None
    description: str
    actions: list[str]
    """Actions and tools, sorted."""
    workflows: list[str]
    currencies: dict[str, str]
    """The currency of each action or workflow that declares money."""
    budget: list[Any] | None
    inbox_cap: int | None
    history: bool | int
    structured: bool
    scripted: bool
    first_call_tokens: int
    engine_agents: list[str]
    """The agents of the engine that recorded it."""
    memory: bool = False
    guards_goals: bool = False
    has_guardrails: bool = False
    delegates_to: list[str] = field(default_factory=list)
    has_state: bool = False
    handoffs: list[str] = field(default_factory=list)
    signals: list[list[Any]] = field(default_factory=list)
    """For each `WaitForSignal`: the workflow, the step, the signal and the payload's schema."""

    def to_stored(self) -> dict[str, Any]:
        return PROFILE_KEYS.encode_fields(asdict(self))

    @classmethod
    def from_stored(cls, data: dict[str, Any]) -> Profile:
        return cls(**PROFILE_KEYS.decode_fields(data))

    @property
    def own_budget(self) -> Budget | None:
        return decode_budget(self.budget) if self.budget else None

    def is_peer_of(self, other: Profile) -> bool:
        return self.name != other.name and (
            self.team is None or other.team is None or self.team == other.team
        )


PROFILE_KEYS = StoredKeys(
    Profile.__annotations__,
    {
        "name": "name",
        "team": "team",
        "description": "description",
        "actions": "actions",
        "workflows": "workflows",
        "currencies": "currencies",
        "budget": "budget",
        "inbox_cap": "inbox_cap",
        "history": "history",
        "structured": "structured",
        "scripted": "scripted",
        "first_call_tokens": "first_call_tokens",
        "engine_agents": "beside",
        "memory": "memory",
        "guards_goals": "guards_goals",
        "has_guardrails": "has_guardrails",
        "delegates_to": "delegates_to",
        "has_state": "has_state",
        "handoffs": "handoffs",
        "signals": "signals",
    },
)


class Directory:
    """Immutable, so that a transaction on another thread sees one consistent team."""

    def __init__(
        self,
        local: Iterable[Profile],
        recorded: Iterable[Profile] = (),
        served: Collection[str] = (),
    ) -> None:
        """`served` names the agents of the engines that are alive."""
        own = {profile.name: profile for profile in local}
        teams = {profile.team for profile in own.values()} - {None}
        named = {
            name for profile in own.values() for name in (*profile.delegates_to, *profile.handoffs)
        }
        # A store outlives programs. An agent that no engine serves is included only if it is from
        # another deployment, which may be restarting, and not if this deployment has removed it.
        self.profiles = own | {
            profile.name: profile
            for profile in recorded
            if profile.name not in own
            and (
                not own
                or profile.name in served
                or (profile.name in named and own.keys().isdisjoint(profile.engine_agents))
                or (profile.team in teams and own.keys().isdisjoint(profile.engine_agents))
            )
        }
        self._peers: dict[str, dict[str, Profile]] = {}

    def get_profile(self, name: object) -> Profile:
        if isinstance(name, str) and name in self.profiles:
            return self.profiles[name]
        raise NotFoundError(format_unknown_name("agent", name, self.profiles))

    def get_peers(self, name: str) -> dict[str, Profile]:
        if name not in self._peers:
            own_profile = self.get_profile(name)
            self._peers[name] = {
                other.name: other
                for other in self.profiles.values()
                if own_profile.is_peer_of(other)
            }
        return self._peers[name]

    def get_peer(self, name: str, other: str) -> Profile:
        """Return the teammate that an agent's message is addressed to."""
        return self._select_recipient(name, other, self.get_peers(name))

    def get_delegates(self, name: str) -> dict[str, Profile]:
        """The agents that `name` may delegate to: its peers, and those in its `delegates_to`."""
        named = (item for item in self.get_profile(name).delegates_to if item in self.profiles)
        return self.get_peers(name) | {delegate: self.profiles[delegate] for delegate in named}

    def get_delegate(self, name: str, other: str) -> Profile:
        return self._select_recipient(name, other, self.get_delegates(name))

    def list_handoff_targets(self, name: str, first_agent: str) -> tuple[tuple[str, str], ...]:
        """The name and description of the `handoffs` of `name`, and of `first_agent`."""
        names = dict.fromkeys((*self.get_profile(name).handoffs, first_agent))
        return tuple(
            (other_name, self.profiles[other_name].description)
            for other_name in names
            if other_name != name and other_name in self.profiles
        )

    def find_specialists(self, name: str) -> dict[str, Profile]:
        """The other agents that a chain of handoffs from `name` can reach."""
        reached: dict[str, Profile] = {}
        pending = list(self.get_profile(name).handoffs)
        for pending_item in pending:
            if (
                pending_item != name
                and pending_item not in reached
                and pending_item in self.profiles
            ):
                reached[pending_item] = self.profiles[pending_item]
                pending += reached[pending_item].handoffs
        return reached

    def is_handoff_removed(self, name: str, specialist: str) -> bool:
        """Whether no chain of handoffs from `name` reaches `specialist` any longer.

        An agent that is missing here proves nothing, since its engine may be restarting.
        """
        if specialist == name or name not in self.profiles:
            return False
        reached = {name: self.profiles[name], **self.find_specialists(name)}
        targets = {target for profile in reached.values() for target in profile.handoffs}
        return specialist not in targets and targets <= reached.keys()

    def find_reachable(self, name: str) -> list[Profile]:
        """The agent, and every agent that a chain of delegations from it can reach."""
        reached, pending = {name: self.get_profile(name)}, [name]
        while pending:
            found = self.get_delegates(pending.pop())
            pending += found.keys() - reached.keys()
            reached |= found
        return list(reached.values())

    def _select_recipient(self, name: str, other: str, peers: dict[str, Profile]) -> Profile:
        if other in peers:
            return peers[other]
        if other not in self.profiles:
            raise NotFoundError(format_unknown_name("teammate", other, peers))
        problem = "cannot address itself" if other == name else f"is not on a team with {other!r}"
        raise InvalidArgumentError(
            f"{name!r} {problem}. Valid names: {', '.join(sorted(peers)) or 'none'}."
        )

    def get_default_scope(self, name: str) -> Scope:
        """The team and `delegates_to` of the agent and of each agent that it can hand off to."""
        scope = self._get_team_scope(name)
        for specialist in self.find_specialists(name):
            scope |= self._get_team_scope(specialist)
        return scope

    def _get_team_scope(self, name: str) -> Scope:
        """Agents with no team are one team."""
        root = self.get_profile(name)
        return {
            profile.name: profile.actions
            for profile in (root, *self.get_delegates(name).values())
            if profile.actions and (profile.team == root.team or profile.name in root.delegates_to)
        }

    def get_full_scope(self) -> Scope:
        return {name: profile.actions for name, profile in self.profiles.items()}
