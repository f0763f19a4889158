"""An agent as one engine runs it, with resolved models and actions and cached tool lists."""

from collections.abc import Collection, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import cast

from delta_agents.definitions.action import Action, CallTarget
from delta_agents.definitions.agent import Agent, ModelChoice
from delta_agents.errors import ConfigurationError
from delta_agents.governance.ledger import encode_budget
from delta_agents.governance.sizing import MIN_OUTPUT
from delta_agents.models import resolve_model
from delta_agents.models.base import Model
from delta_agents.models.messages import ToolSpec, join_instructions
from delta_agents.runtime.registry.builtins import BuiltinDefinition, ToolConditions
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.registry.prompt import Prompt
from delta_agents.runtime.registry.tool_index import ToolIndex
from delta_agents.text import compute_digest

_ROSTER_ALLOWANCE = 300
_MAX_TOOLS_WITHOUT_SEARCH = 50
_TOOL_SEARCH_NAMES = ("search_tools", "call_tool")


class Preamble:
    """The instructions and tools for one model: the whole request except its messages."""

    def __init__(self, model: Model, instructions: str, specs: tuple[ToolSpec, ...]) -> None:
        self._model, self._instructions, self._specs = model, instructions, specs
        described = [(spec.name, spec.description, spec.parameters) for spec in specs]
        self.digest = compute_digest(
            type(model).__name__, model.name, model.origin, instructions, described
        )
        self.bound_tokens = model.preamble_tokens(instructions, specs)
        self.reported_tokens: int | None = None
        """The store's count for it, if there was one at `looked_up_at`."""
        self.looked_up_at = 0

    @cached_property
    def estimated_tokens(self) -> int:
        return self._model.estimate_preamble_tokens(self._instructions, self._specs)


class ResolvedTools:
    """The tools that a task may call, and the corresponding instructions."""

    def __init__(
        self,
        instructions: str,
        shown: Sequence[CallTarget],
        hidden: Sequence[CallTarget],
        models: list[Model],
        conditions: ToolConditions,
    ) -> None:
        self.conditions = conditions
        self.is_shared = True
        """False if one key's data may be in the preamble, so its usage must not be shared."""
        self.targets = {target.name: target for target in shown}
        self.hidden = {target.name: target for target in hidden}
        """Omitted from requests. A call still reaches the handler, which gives the reason."""
        deferred = conditions.tool_index.targets if conditions.tool_index else ()
        self.specs = tuple(target.spec for target in shown if target.name not in deferred)
        self.prompt = Prompt(instructions, self.specs)
        """Without a task's dynamic instructions, which its journal has."""
        self._set_instructions(instructions, models)

    def copy_with_dynamic_text(self, text: str) -> ResolvedTools:
        tools = copy(self)
        tools.is_shared = False
        tools._set_instructions(join_instructions(self.instructions, text), list(self._preambles))
        return tools

    def _set_instructions(self, instructions: str, models: list[Model]) -> None:
        self.instructions = instructions
        self._preambles = {model: Preamble(model, instructions, self.specs) for model in models}
        self.shape = compute_digest([self._preambles[model].digest for model in models])

    def get_preamble(self, model: Model) -> Preamble:
        return self._preambles[model]


def resolve_models(choice: ModelChoice | None, known: dict[str, Model]) -> list[Model]:
    """Agents that name one model share it, and with it its connections and concurrency limit."""
    models = []
    for model_choice in choice if isinstance(choice, list | tuple) else [choice] if choice else []:
        if isinstance(model_choice, str):
            known[model_choice] = known.get(model_choice) or resolve_model(model_choice)
            models.append(known[model_choice])
        else:
            models.append(resolve_model(cast(Model, model_choice)))
    return models


class ResolvedAgent:
    def __init__(
        self,
        agent: Agent,
        models: list[Model],
        discovered: Iterable[Action],
        builtins: Sequence[BuiltinDefinition],
    ) -> None:
        self.agent = agent
        self.models = models
        self.discovered = tuple(discovered)
        self.actions = agent.catalogue(self.discovered)
        self.aliases = {
            alias: action for action in self.actions.values() for alias in action.aliases
        }
        self.workflows = {workflow.name: workflow for workflow in agent.workflows}
        compensations = [action.compensate for action in self.actions.values() if action.compensate]
        self.compensations = {
            name: compensation for compensation in compensations for name in compensation.names
        }
        """The compensating actions, by name and by alias."""
        self.compensation_tools = ResolvedTools(
            "", compensations, (), [], ToolConditions(agent, ())
        )
        """The tools that a task may call during compensation. No model is offered these."""
        self._builtins = builtins
        self.resolve_tools = lru_cache(maxsize=256)(self._build_tools)
        self.is_task_copy = False
        self._task_actions: Sequence[Action] = ()

    @property
    def needs_setup(self) -> bool:
        """Whether any of the agent's functions must run before each task."""
        agent = self.agent
        return bool(agent.instruction_functions or agent.task_toolsets or agent.resources) or any(
            action.conditions or action.filters for action in self.actions.values()
        )

    def copy_for_task(self, actions: Sequence[Action]) -> ResolvedAgent:
        """Return one task's copy, with `actions` added. Raises `ConfigurationError` on a clash."""
        agent = copy(self)
        agent.is_task_copy, agent._task_actions = True, actions
        if actions:
            agent.actions = self.agent.catalogue([*self.discovered, *actions])
            agent.aliases = self.aliases | {
                name: action for action in actions for name in action.aliases
            }
        return agent

    def resolve_task_tools(
        self, conditions: ToolConditions, excluded: Collection[str], dynamic_text: str
    ) -> ResolvedTools:
        """Return a task copy's tools: the scope without `excluded`, and the task's own actions."""
        removed = {self.aliases[name].name if name in self.aliases else name for name in excluded}
        removed |= {alias for alias, action in self.aliases.items() if action.name in removed}
        own_names = {name for action in self._task_actions for name in action.names}
        scope = tuple(name for name in conditions.scope if name not in removed) + tuple(own_names)
        conditions = replace(conditions, scope=scope, tool_index=None)
        if own_names:
            tools = self._build_tools(conditions)
            tools.is_shared, tools.prompt.is_private = False, True
        else:
            tools = self.resolve_tools(conditions)
        return tools.copy_with_dynamic_text(dynamic_text) if dynamic_text else tools

    @property
    def needs_callbacks(self) -> bool:
        """Whether it has hooks, guardrails, validators or contextual approval predicates."""
        agent = self.agent
        # The actions of a per-task toolset are not known yet, and may have predicates.
        has_predicates = agent.task_toolsets or any(
            action.approval_callback for action in self.actions.values()
        )
        return bool(agent.hooks or agent.guardrails or agent.output_validators or has_predicates)

    def check_models(self, currency: str | None) -> None:
        """Raise unless its models can be called, and billed in the currency if there is one."""
        name = self.agent.name
        if not self.models:
            raise ConfigurationError(
                f"agent {name!r} has no model; pass model= to Delta or to the agent, such as "
                "'openai:gpt-6-luna', or a delta_agents.testing.ScriptedModel in a test"
            )
        for model in self.models:
            model.check()
            if currency is None:
                continue
            pricing = model.pricing()
            if pricing is None:
                raise ConfigurationError(
                    f"a money budget needs prices, and model {model.name!r} of agent {name!r} has "
                    "no known price; give the model price=Price(input=..., output=...)"
                )
            if pricing.currency != currency:
                raise ConfigurationError(
                    f"the budget is in {currency}, but model {model.name!r} is priced in "
                    f"{pricing.currency}, and currencies never convert; use a {pricing.currency} "
                    f"budget, or give the model a price= in {currency}"
                )

    def build_profile(self, engine_agents: list[str], inbox_cap: int | None) -> Profile:
        agent = self.agent
        tools = self.resolve_tools(ToolConditions(agent, tuple(self.actions)))
        preamble = max((tools.get_preamble(model).bound_tokens for model in self.models), default=0)
        return Profile(
            name=agent.name,
            team=agent.team,
            description=agent.description,
            actions=sorted([*self.actions, *agent.task_toolsets]),
            workflows=sorted(self.workflows),
            currencies={
                target.name: target.estimated_cost.money.currency
                for target in (*self.actions.values(), *agent.workflows)
                if target.estimated_cost.money
            },
            budget=encode_budget(agent.budget) if agent.budget else None,
            inbox_cap=inbox_cap if agent.inbox_cap is None else agent.inbox_cap,
            history=agent.history,
            structured=agent.output is not None,
            scripted=any(model.provider == "scripted" for model in self.models),
            first_call_tokens=preamble + _ROSTER_ALLOWANCE + MIN_OUTPUT,
            engine_agents=engine_agents,
            memory=bool(agent.memory),
            guards_goals=any("on_goal" in guardrail.callbacks for guardrail in agent.guardrails),
            has_guardrails=bool(agent.guardrails),
            has_state=agent.state is not None,
            handoffs=list(agent.handoffs),
            delegates_to=list(agent.delegates_to),
            signals=[
                [workflow.name, name, step.signal_name, step.payload_schema]
                for workflow in agent.workflows
                for name, step in workflow.signal_steps.items()
            ],
        )

    def _build_tools(self, conditions: ToolConditions) -> ResolvedTools:
        scope = conditions.scope
        allowed = {*scope, *(self.aliases[name].name for name in scope if name in self.aliases)}
        shown: list[CallTarget] = [
            action for action in self.actions.values() if action.name in allowed
        ]
        if index := self._build_tool_index(shown):
            conditions = replace(conditions, tool_index=index)
        shown += [workflow for workflow in self.workflows.values() if workflow.actions <= allowed]
        hidden: list[CallTarget] = []
        for builtin in self._builtins:
            if builtin.is_offered(replace(conditions, has_other_tools=bool(shown))):
                shown.append(self._check_name_unused(builtin.build_target(conditions)))
            elif builtin.is_callable_when_hidden:
                hidden.append(builtin.build_target(conditions))
        return ResolvedTools(self.agent.instructions, shown, hidden, self.models, conditions)

    def _build_tool_index(self, actions: Sequence[CallTarget]) -> ToolIndex | None:
        is_enabled = self.agent.tool_search
        if is_enabled is None:
            is_enabled = len(actions) > _MAX_TOOLS_WITHOUT_SEARCH and not any(
                map(self._is_name_used, _TOOL_SEARCH_NAMES)
            )
        if not is_enabled:
            return None
        deferred = [action for action in actions if not self.actions[action.name].preload]
        return ToolIndex(deferred) if deferred else None

    def _is_name_used(self, name: str) -> bool:
        return any(name in names for names in (self.actions, self.aliases, self.workflows))

    def _check_name_unused(self, builtin: CallTarget) -> CallTarget:
        if self._is_name_used(builtin.name):
            raise ConfigurationError(
                f"agent {self.agent.name!r}: the engine offers its own {builtin.name!r}; "
                "give yours another name="
            )
        return builtin
