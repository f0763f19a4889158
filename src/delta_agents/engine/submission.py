"""Goal submission. All validation runs before anything is stored or spent."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, TypedDict

from delta_agents import limits
from delta_agents.definitions import attachment
from delta_agents.definitions.agent import Agent, AgentReference
from delta_agents.definitions.attachment import AttachmentSource, LoadedAttachment
from delta_agents.definitions.workflows.wait_steps import convert_time
from delta_agents.engine.addressing import (
    check_delegates,
    find_goal_pipeline,
    reject_missing_key,
)
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import (
    ConfigurationError,
    ConflictError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    format_unknown_name,
)
from delta_agents.governance import scope
from delta_agents.governance.cost import UNSET, Budget, apply_default_budget
from delta_agents.governance.ledger import encode_budget
from delta_agents.models.messages import Media
from delta_agents.records import Result
from delta_agents.runtime.calls.pipeline import Submission
from delta_agents.runtime.journal import deps
from delta_agents.runtime.journal.task_spec import AttachmentRef, TaskSpec
from delta_agents.runtime.lifecycle.start import IfBusy, start_or_queue_goal
from delta_agents.runtime.operations.scheduled_goals import schedule_goal
from delta_agents.runtime.provenance.labels import locate_untrusted_parts
from delta_agents.runtime.queries import views
from delta_agents.runtime.registry.directory import Profile
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.runtime.validation import (
    check_size,
    encode_payload,
    validate_budget,
    validate_name,
)
from delta_agents.store.billing import accounts
from delta_agents.store.tasks import attachments, lookup
from delta_agents.text import canonicalize_json, compute_digest, replace_surrogates


class GoalOptions[Output = Any](TypedDict, total=False):
    """The keyword arguments of `send`, `submit` and `stream`."""

    agent: AgentReference[Output] | None
    key: str | None
    budget: Budget | None
    allow: Sequence[str] | None
    workflow: str | None
    input: Any
    attachments: Sequence[AttachmentSource] | None
    deps: Any
    account: str | None
    idempotency_key: str | None
    if_busy: IfBusy
    interactive: bool
    provider_wait_ms: int | None
    untrusted: bool | Sequence[str]
    start_at: datetime | None


def create_key_option(key: str | None) -> GoalOptions:
    """For interfaces in which None means an omitted key. `send` may reject `key=None`."""
    return GoalOptions() if key is None else GoalOptions(key=key)


async def find_agent(runtime: Runtime, name: object) -> Profile:
    """Return the profile of agent `name`, or of the only agent if `name` is None."""
    if isinstance(name, Agent):
        runtime.register_output_type(name)
        name = name.name
    if not isinstance(name, str) or name not in runtime.directory.profiles:
        if name is None and len(runtime.profiles) == 1:
            return runtime.profiles[0]
        await runtime.sweeper.refresh_directory()
    profiles = runtime.directory.profiles
    if name is None and len(profiles) != 1:
        raise InvalidArgumentError(
            "specify which agent with agent=. Valid names: "
            f"{', '.join(sorted(profiles)) or 'none'}."
        )
    return runtime.directory.get_profile(next(iter(profiles)) if name is None else name)


async def prepare_goal(
    runtime: Runtime, default_budget: Budget | None, goal: str, options: GoalOptions
) -> tuple[str, TaskSpec, dict[str, LoadedAttachment]]:
    """Validate a goal. Returns its key, its spec, and its attachments by digest."""
    if unknown := options.keys() - GoalOptions.__annotations__.keys():
        raise InvalidArgumentError(
            format_unknown_name("argument", unknown.pop(), GoalOptions.__annotations__)
        )
    if_busy = options.get("if_busy") or "queue"
    if if_busy not in ("queue", "merge", "reject"):
        raise InvalidArgumentError(f"if_busy is 'queue', 'merge' or 'reject', not {if_busy!r}")
    key = validate_name(options.get("key"), "key")
    profile = await find_recipient(runtime, options.get("agent"))
    if "key" in options and not key:
        reject_missing_key(runtime.directory, profile)
    requested_budget = validate_budget(options.get("budget")) or UNSET
    effective_budget = requested_budget.over(profile.own_budget).over(default_budget)
    spec = build_task_spec(runtime, profile, goal, options, effective_budget)
    if options.get("start_at") is not None:
        spec["start_at"] = convert_time(options["start_at"], "start_at")
        if if_busy != "queue":
            raise InvalidArgumentError("a goal with start_at always queues; omit if_busy")
    currency = await check_funds(runtime, spec, effective_budget)
    files = await load_attachments(runtime, profile, options.get("attachments"), spec)
    check_team(runtime, spec, currency)
    return key, spec, files


def mark_untrusted_parts(spec: TaskSpec, options: GoalOptions) -> None:
    """A workflow's input has no parts, so it is marked whole."""
    if untrusted := locate_untrusted_parts(spec["goal"], options.get("untrusted") or False):
        spec["untrusted"] = "workflow" in spec or untrusted


async def find_recipient(runtime: Runtime, name: object) -> Profile:
    """`find_agent` for an agent that this engine is to submit goals to."""
    profile = await find_agent(runtime, name)
    runtime.worker.require_guardrail_code(profile)
    await check_delegates(runtime, profile)
    return profile


async def submit_goal(
    runtime: Runtime,
    default_budget: Budget | None,
    goal: str,
    options: GoalOptions,
    stream: str | None,
    on_stored: Callable[[str], None] | None = None,
) -> Result:
    await runtime.goal_throttle.wait_for_admission()
    idempotency_key = validate_name(options.get("idempotency_key"), "idempotency_key")
    key, spec, files = await prepare_goal(runtime, default_budget, goal, options)
    if_busy = options.get("if_busy") or "queue"
    fingerprint = ""
    if idempotency_key:
        # Only explicit arguments are hashed: a deploy may change the defaults between attempts.
        request_fields = {
            **spec,
            "budget": encode_budget(options.get("budget") or UNSET),
            "defaulted": None,
            "deps_type": None,
        }
        request_fields |= {
            name: canonicalize_json(str(request_fields.get(name))) for name in ("deps", "input")
        }
        fingerprint = compute_digest(
            {
                **request_fields,
                "scope": options.get("allow") is not None and request_fields["scope"],
            }
        )
    if options.get("allow") is not None:
        spec["has_explicit_scope"] = True
    if stream:
        spec["stream"] = stream
    _add_wait_options(spec, options)

    def store_goal(unit_of_work: UnitOfWork) -> Result:
        tx = unit_of_work.tx
        if idempotency_key and (previous := lookup.find_earlier_request(tx, key, idempotency_key)):
            if previous[0] != fingerprint:
                raise ConflictError(
                    f"idempotency_key {idempotency_key!r} was already used with other arguments, "
                    f"for {previous[1]}; use a new one for a new goal"
                )
            return views.read_latest_result(unit_of_work, previous[1], runtime.output_agents)
        for file_digest, file in files.items():
            attachments.store_attachment(tx, key, file_digest, file.data)
        if spec.get("start_at", 0) > unit_of_work.now:
            target = schedule_goal(unit_of_work, spec).id
        else:
            target = start_or_queue_goal(unit_of_work, spec, if_busy=if_busy).id
        if on_stored:
            on_stored(target)
        if idempotency_key:
            lookup.record_request(tx, key, idempotency_key, fingerprint, target)
        unit_of_work.flush_changes()
        return views.read_result(unit_of_work, target, runtime.output_agents)

    async def store_submission(submission: Submission) -> Result:
        mark_untrusted_parts(spec, options)  # Interceptors may have rewritten the goal.
        if submission.trace:
            spec["trace"] = submission.trace
        await runtime.ready.wait()  # So that this engine can claim the task in the same commit.
        return await runtime.run_transaction(key, store_goal)

    pipeline = await find_goal_pipeline(runtime, key, spec)
    return await pipeline.submit_goal(
        Submission(key, spec, store_submission, idempotency_key, files)
    )


def build_task_spec(
    runtime: Runtime, profile: Profile, goal: str, options: GoalOptions, budget: Budget
) -> TaskSpec:
    max_bytes, workflow = runtime.settings.max_payload_bytes, options.get("workflow")
    workflow = None if workflow is None else check_workflow(profile, workflow)
    goal = f"Run workflow {workflow}" if workflow and not goal else goal
    if not isinstance(goal, str) or not goal.strip():
        raise InvalidArgumentError("the goal must be text that is not empty")
    check_size(goal, "the goal", max_bytes)
    budget, defaulted = apply_default_budget(budget)
    allow, directory = options.get("allow"), runtime.directory
    spec = TaskSpec(
        agent=profile.name,
        goal=replace_surrogates(goal),
        budget=encode_budget(budget),
        scope=(
            directory.get_default_scope(profile.name)
            if allow is None
            else scope.select_scope(directory.get_full_scope(), allow)
        ),
    )
    if defaulted:
        spec["defaulted"] = defaulted
    if options.get("deps") is not None:
        spec["deps"], spec["deps_type"] = deps.encode_deps(options["deps"], max_bytes)
    if account := validate_name(options.get("account"), "account"):
        spec["account"] = account
    if workflow is not None:
        _add_workflow(runtime, profile, spec, workflow, options.get("input"))
    elif options.get("input") is not None:
        raise InvalidArgumentError("input= requires workflow=; put data for a model in the goal")
    return spec


def _add_wait_options(spec: TaskSpec, options: GoalOptions) -> None:
    is_interactive, wait_ms = options.get("interactive", False), options.get("provider_wait_ms")
    if not isinstance(is_interactive, bool):
        raise InvalidArgumentError(f"interactive is True or False, not {is_interactive!r}")
    if is_interactive:
        spec["interactive"] = True
    if wait_ms is not None:
        if type(wait_ms) is not int or not 0 <= wait_ms < 10**14:
            raise InvalidArgumentError(
                f"provider_wait_ms must be a whole number, 0 or more; got {wait_ms!r}"
            )
        spec["provider_wait_ms"] = wait_ms


def check_workflow(profile: Profile, workflow: Any) -> str:
    """Return the name of `workflow`, or raise `NotFoundError` if the agent does not have it."""
    name: str = getattr(workflow, "name", workflow)
    if name not in profile.workflows:
        raise NotFoundError(
            format_unknown_name(f"workflow of {profile.name!r}", name, profile.workflows)
        )
    return name


def _add_workflow(
    runtime: Runtime, profile: Profile, spec: TaskSpec, name: str, value: Any
) -> None:
    limit = runtime.settings.max_payload_bytes
    spec["workflow"] = name
    spec["input"] = encode_payload({} if value is None else value, "input", limit)
    if resolved_agent := runtime.agents.get(profile.name):
        resolved_agent.workflows[name].input.load_value(
            spec["input"], f"input for workflow {name!r}"
        )


async def check_funds(runtime: Runtime, spec: TaskSpec, budget: Budget) -> str | None:
    """Check `budget` against the account, and return the task's currency, if any."""
    currency = budget.money.currency if budget.money else None
    if "account" not in spec:
        return currency
    name = spec["account"]
    chain = await runtime.run_query(lambda session: accounts.get_open_chain(session.tx, name))
    account_currency = accounts.find_currency(chain)
    if account_currency and currency not in (None, account_currency):
        raise InvalidArgumentError(
            f"the budget is in {currency}, but account {name!r} is in {account_currency}, "
            "and currencies never convert"
        )
    return account_currency or currency


def check_team(runtime: Runtime, spec: TaskSpec, currency: str | None) -> None:
    """Raise unless the models and actions that the task can reach are usable under its budget."""
    name, directory = spec["agent"], runtime.directory
    reachable = {name: directory.get_profile(name), **directory.get_delegates(name)}
    reachable |= directory.find_specialists(name)
    for agent, profile in reachable.items() if currency else ():
        usable = {*spec["scope"].get(agent, ()), *profile.workflows}
        for target_name, declared in profile.currencies.items():
            if declared != currency and target_name in usable:
                raise ConfigurationError(
                    f"the budget is in {currency}, but {agent}.{target_name} "
                    f"is estimated in {declared}, "
                    f"and currencies never convert; use one currency, or leave it out of allow="
                )
    resolved_agent = runtime.agents.get(name)
    if resolved_agent is None or not runtime.dispatcher.agents:
        return  # The worker that runs it has the API keys, and validates before its first call.
    if "workflow" in spec:
        delegate_names = resolved_agent.workflows[spec["workflow"]].teammates
        for teammate in sorted(delegate_names):
            directory.get_delegate(name, teammate)
    else:
        resolved_agent.check_models(currency)
        delegate_names = set(reachable)
    for other in delegate_names & runtime.agents.keys() - {name}:
        if runtime.agents[other].models:
            runtime.agents[other].check_models(currency)


async def load_attachments(
    runtime: Runtime, profile: Profile, sources: Any, spec: TaskSpec
) -> dict[str, LoadedAttachment]:
    if not sources:
        return {}
    if not isinstance(sources, list | tuple):
        raise InvalidArgumentError("attachments is a list, such as attachments=['invoice.pdf']")
    if len(sources) > limits.ATTACHMENTS_PER_GOAL:
        raise LimitError(f"a goal takes at most {limits.ATTACHMENTS_PER_GOAL} attachments")
    resolved_agent = runtime.agents.get(profile.name)
    models = resolved_agent.models if resolved_agent and "workflow" not in spec else []

    def load_all() -> list[tuple[str, LoadedAttachment]]:
        max_bytes = runtime.settings.max_attachment_bytes
        files = [
            attachment.load_attachment(source, n, max_bytes) for n, source in enumerate(sources, 1)
        ]
        for file in files:
            for model in models if file.media_type != attachment.TEXT else ():
                model.media_tokens(Media(file.name, file.media_type, file.data))
        return [(hashlib.sha256(file.data).hexdigest(), file) for file in files]

    loaded = await asyncio.to_thread(load_all)
    spec["attachments"] = [
        AttachmentRef(name=file.name, media_type=file.media_type, size=len(file.data), digest=sha)
        for sha, file in loaded
    ]
    for reference, source in zip(spec["attachments"], sources, strict=True):
        if getattr(source, "trusted", False) is True:
            reference["trusted"] = True
    return dict(loaded)
