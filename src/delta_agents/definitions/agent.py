"""An agent: a plain definition, bound to no engine."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeForm

from delta_agents.definitions.action import (
    Action,
    ActionSource,
    Function,
    action,
    check_name,
    tool,
)
from delta_agents.definitions.callback import Callback
from delta_agents.definitions.hooks.declarations import Guardrail, Hooks, OutputValidator
from delta_agents.definitions.instructions import Instructions, split_instructions
from delta_agents.definitions.output import TypedValue
from delta_agents.definitions.rules import is_count, is_list_of, require_rules
from delta_agents.definitions.state import StateType
from delta_agents.definitions.task_context import TaskContext
from delta_agents.definitions.toolset import Toolset, ToolsetFactory, name_task_toolsets
from delta_agents.definitions.workflows.workflow import Workflow
from delta_agents.errors import ConfigurationError, format_unknown_name
from delta_agents.governance.cost import Budget
from delta_agents.models.base import Model
from delta_agents.text import replace_surrogates
lazy from delta_agents.definitions.skills import SkillDirectories, build_skill_tool

type ModelChoice = str | Model | Sequence[str | Model]
"""A model, a string such as `"openai:gpt-6-luna"`, or a list of them to fall back through."""

RESERVED_NAMES = frozenset(
    {"delegate", "send_message", "unsend_message", "read_result", "final_answer"}
)
MEMORY_NAMES = frozenset({"remember", "recall"})


class Agent[Output = str]:
    """One member of a team.

    Args:
        name: What callers and teammates address it by.
        instructions: The system prompt: text, a sync or async function of `ctx`, or a list of
            both. Functions run once per task, and their text follows the static text.
        description: What teammates are told about it.
        actions: Functions that may have side effects, and MCP servers. A plain function is taken
            as `@action` with its defaults.
        tools: Functions that only read. A plain function is taken as `@tool`.
        toolsets: `Toolset`s, MCP servers, and functions of `ctx` that build one for each task.
        skills: A directory of `SKILL.md` skills, or a list of directories. It needs the `skills`
            extra.
        tool_search: Whether the model searches for definitions instead of receiving them all. By
            default, it does in a task with more than 50 actions and tools.
        resources: A function of `ctx` that returns or yields `ctx.resources` for one task. A
            context manager is entered, and is exited when the task ends or leaves its worker.
        workflows: Callers start them by name, and the model can call them.
        team: It sees, mails and delegates to this team. With no team it peers with everyone.
        delegates_to: Names of agents outside its team that it may delegate to. Their actions are
            in the default scope of its goals.
        handoffs: Agents, or their names, that the model may pass the conversation to with
            `hand_off`. Their actions are in the default scope of its goals.
        model: Overrides the engine's. A list gives the models to fall back to on overload.
        budget: The default for its goals, and a ceiling on its subtasks.
        output_type: Any type that pydantic validates. The answer is then of that type.
        history: True gives a keyed root task every earlier turn of its key, and N the last N.
            By default, only an agent with `handoffs` has history.
        state_type: A pydantic model or dataclass with defaults. Actions read and write the key's
            conversation state as `ctx.state`, an instance of it.
        summarize: Whether the model summarises the messages that compaction removes.
        context_target_tokens: Overrides the engine's.
        inbox_cap: Overrides the engine's.
        memory: Whether the model gets `remember` and `recall`.
        ask_user: Whether the model gets `ask_user`, which waits for `Delta.answer`.
        hooks: Run around each of its tasks, model requests and calls, inside the engine's hooks.
        guardrails: Check or redact its goals, results and output before they are stored.
        output_validators: Functions of `(ctx, output)` that raise `ModelRetry` to reject an answer.
    """

    def __init__(
        self,
        name: str,
        instructions: Instructions = "",
        *,
        description: str = "",
        actions: Iterable[Action | ActionSource | Function] = (),
        tools: Iterable[Action | Function] = (),
        toolsets: Sequence[Toolset | ActionSource | ToolsetFactory] = (),
        skills: SkillDirectories = (),
        tool_search: bool | None = None,
        resources: Callable[[TaskContext[Any]], Any] | None = None,
        workflows: Sequence[Workflow] = (),
        team: str | None = None,
        delegates_to: Sequence[str] = (),
        handoffs: Sequence[Agent[Any] | str] = (),
        model: ModelChoice | None = None,
        budget: Budget | None = None,
        output_type: TypeForm[Output] = str,  # type: ignore[assignment]
        history: bool | int | None = None,
        state_type: type | None = None,
        summarize: bool = False,
        context_target_tokens: int | None = None,
        inbox_cap: int | None = None,
        memory: bool = False,
        ask_user: bool = False,
        hooks: Sequence[Hooks] = (),
        guardrails: Sequence[Guardrail] = (),
        output_validators: Sequence[OutputValidator] = (),
    ) -> None:
        check_name(name, "an agent")
        history = bool(handoffs) if history is None else history
        rules = {
            "handoffs must be a list of other agents, or of their names": (
                isinstance(handoffs, list | tuple)
                and all(isinstance(handoff, Agent | str) for handoff in handoffs)
                and name not in map(get_agent_name, handoffs)
            ),
            "instructions must be text, a function of ctx, or a list of those": (
                isinstance(instructions, str | list | tuple) or callable(instructions)
            ),
            "description must be text": isinstance(description, str),
            "toolsets must be a list": isinstance(toolsets, list | tuple),
            "tool_search must be True, False or None": isinstance(tool_search, bool | None),
            "team must be a name, or None": team is None or (isinstance(team, str) and team),
            "delegates_to must be a list of other agents' names": (
                is_list_of(delegates_to, str) and name not in delegates_to
            ),
            "budget must be a Budget(...)": isinstance(budget, Budget | None),
            "history must be True, False or a number of turns": is_count(history),
            "summarize must be True or False": isinstance(summarize, bool),
            "context_target_tokens must be 1 or more": context_target_tokens is None
            or (is_count(context_target_tokens) and context_target_tokens > 0),
            "ask_user must be True or False": isinstance(ask_user, bool),
            "inbox_cap must be 0 or more": inbox_cap is None or is_count(inbox_cap),
            "actions and tools must be lists": (
                isinstance(actions, Iterable) and isinstance(tools, Iterable)
            ),
            "workflows must be a list of Workflow(...)": is_list_of(workflows, Workflow),
            "hooks must be a list of Hooks(...)": is_list_of(hooks, Hooks),
            "guardrails must be a list of Guardrail(...)": is_list_of(guardrails, Guardrail),
            "output_validators must be a list of functions": is_list_of(output_validators, object),
        }
        require_rules(f"agent {name!r}", rules)
        self.name = name
        self.instructions, self.instruction_functions = split_instructions(name, instructions)
        self.tool_search = tool_search
        self.resources = None
        if resources is not None:
            subject = f"the resources= of agent {name!r}"
            self.resources = Callback(subject, resources, allows_generator=True)
        self.description = replace_surrogates(description)
        self.team = team
        self.delegates_to = tuple(delegates_to)
        self.handoffs: tuple[str, ...] = tuple(map(get_agent_name, handoffs))
        for other in handoffs:
            if isinstance(other, Agent) and (other.output_type or str) != (output_type or str):
                raise ConfigurationError(
                    f"agent {other.name!r} answers the goals of {name!r} after a handoff, so they "
                    "need the same output_type; change one, or use delegates_to"
                )
        self.model = model
        self.budget = budget
        self.history = history
        self.state = None if state_type is None else StateType(state_type, name)
        self.summarize = summarize
        self.context_target_tokens = context_target_tokens
        self.inbox_cap = inbox_cap
        self.memory = memory
        self.output_type: Any = output_type
        self.ask_user = ask_user
        self.hooks, self.guardrails = tuple(hooks), tuple(guardrails)
        self.output_validators = tuple(
            Callback("an output validator", validator, "output") for validator in output_validators
        )
        self.output: TypedValue | None = None
        if output_type not in (None, str):
            self.output = TypedValue(output_type, f"the output_type of agent {name!r}", "result")

        combined = Toolset([Toolset(toolset) for toolset in toolsets])
        self.task_toolsets = name_task_toolsets(combined.task_toolsets)
        actions_and_sources = [*actions, *combined.actions, *combined.sources]
        if any(isinstance(definition, Toolset) for definition in actions_and_sources):
            raise ConfigurationError(f"agent {name!r}: a Toolset belongs in toolsets=")
        if skills:
            tools = [*tools, build_skill_tool(skills)]
        self.sources = tuple(
            definition for definition in actions_and_sources if isinstance(definition, ActionSource)
        )
        self.actions = tuple(
            definition if isinstance(definition, Action) else action(definition)
            for definition in actions_and_sources
            if not isinstance(definition, ActionSource)
        )
        self.tools = tuple(
            definition if isinstance(definition, Action) else tool(definition)
            for definition in tools
        )
        self.workflows = tuple(workflows)
        if writer := next(
            (definition for definition in self.tools if not definition.read_only), None
        ):
            raise ConfigurationError(
                f"{writer.name!r} is an action, so it belongs in actions= of agent {name!r}; "
                "if it only reads, declare it with @tool"
            )
        if self.state is None:
            self._reject_stateful_actions()
        if not self.sources:
            self.catalogue()

    def _reject_stateful_actions(self) -> None:
        # At run time, `ctx.state` would raise inside the action and leave an unknown outcome.
        for definition in (*self.actions, *self.tools):
            if state_type := getattr(definition.signature, "state_type", None):
                raise ConfigurationError(
                    f"{definition.name!r} takes a Context with the state {state_type.__name__}, "
                    f"but agent {self.name!r} has none; pass state_type={state_type.__name__}"
                )

    def catalogue(self, discovered: Iterable[Action] = ()) -> dict[str, Action]:
        """Check the names and prerequisites of this agent's actions, tools and workflows.

        Args:
            discovered: Actions from connected sources, such as MCP servers.

        Returns:
            The actions and tools by name.

        Raises:
            ConfigurationError: A name is duplicated or reserved, or a required action is missing.
        """
        actions = [*self.actions, *self.tools, *discovered]
        names = Counter(
            name for definition in (*actions, *self.workflows) for name in definition.names
        )
        names.update(self.task_toolsets.keys())
        for name, count in names.items():
            if count > 1:
                raise ConfigurationError(
                    f"agent {self.name!r} has two actions, tools or workflows named {name!r}; "
                    "give one another name=, or remove it from aliases="
                )
            if name in RESERVED_NAMES or (self.memory and name in MEMORY_NAMES):
                raise ConfigurationError(
                    f"agent {self.name!r}: the engine offers its own {name!r}; "
                    "give yours another name="
                )
        by_name = {definition.name: definition for definition in actions}
        prerequisites = [(definition.name, set(definition.requires)) for definition in actions]
        prerequisites += [(definition.name, definition.actions) for definition in self.workflows]
        known = dict(by_name)
        for compensation in filter(None, (definition.compensate for definition in actions)):
            if known.setdefault(compensation.name, compensation) is not compensation:
                raise ConfigurationError(
                    f"agent {self.name!r} has two actions named {compensation.name!r}, one of "
                    "them in compensate=; give one another name="
                )
            prerequisites.append((compensation.name, set(compensation.requires)))
        for dependent, required_names in prerequisites:
            if missing := sorted(required_names - by_name.keys()):
                problem = format_unknown_name("action", missing[0], by_name)
                raise ConfigurationError(
                    f"{dependent!r} needs an action that agent {self.name!r} lacks: {problem}"
                )
        return by_name

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"


type AgentReference[Output = Any] = Agent[Output] | str
"""An agent, or its name."""


def get_agent_name[Name](reference: Agent[Any] | Name) -> str | Name:
    """Return the name of an `Agent`, and any other value unchanged."""
    return reference.name if isinstance(reference, Agent) else reference
