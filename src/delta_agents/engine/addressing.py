"""Checks of the agent and the key that a goal is sent to, and the choice of its guardrails."""

from delta_agents.definitions.attachment import LoadedAttachment
from delta_agents.engine.runtime import Runtime
from delta_agents.errors import ConfigurationError, InvalidArgumentError, format_unknown_name
from delta_agents.governance.status import Status
from delta_agents.records import Result
from delta_agents.runtime.calls.pipeline import Pipeline, Submission
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle.routing import get_active_agent
from delta_agents.runtime.registry.directory import Directory, Profile
from delta_agents.runtime.worker.worker_context import RunnerHandle


def reject_missing_key(directory: Directory, profile: Profile) -> None:
    """Raise if an explicit `key=None` would make unrelated callers share memory or history."""
    if profile.history:
        state = f"agent {profile.name!r} has history"
    elif any(
        reachable_profile.has_state for reachable_profile in directory.find_reachable(profile.name)
    ):
        state = f"agent {profile.name!r} can reach conversation state"
    elif names := sorted(
        reachable.name for reachable in directory.find_reachable(profile.name) if reachable.memory
    ):
        state = f"agent {profile.name if profile.memory else names[0]!r} has memory"
    else:
        return
    raise InvalidArgumentError(
        f"key is None, but {state}, which must not be shared by callers whose id is missing; "
        "pass the caller's id as key, or omit key to use the shared instance"
    )


async def check_delegates(runtime: Runtime, profile: Profile) -> None:
    """Raise if `delegates_to` or `handoffs` names an agent that no engine defines."""
    for option, names in (("delegates_to", profile.delegates_to), ("handoffs", profile.handoffs)):
        for name in names:
            if name not in runtime.directory.profiles:
                await runtime.sweeper.refresh_directory()
            if name not in runtime.directory.profiles:
                problem = format_unknown_name("agent", name, runtime.directory.profiles)
                raise ConfigurationError(f"{option} of agent {profile.name!r}: {problem}")


async def find_goal_pipeline(runtime: Runtime, key: str, spec: TaskSpec) -> Pipeline[RunnerHandle]:
    """The pipeline with the `on_goal` guardrails of the recipient and of its active specialist."""
    name = active_name = spec["agent"]
    directory = runtime.directory
    if key and "workflow" not in spec and has_guarding_specialist(directory, name):
        active_name = await runtime.run_query(
            lambda session: get_active_agent(session.tx, directory, key, name)
        )
    return get_goal_pipeline(runtime, active_name, name)


def get_goal_pipeline(runtime: Runtime, name: str, first_name: str) -> Pipeline[RunnerHandle]:
    """The pipeline for text that agent `name` gets in the conversation of agent `first_name`.

    Raises:
        ConfigurationError: Either has `on_goal` guardrails that this engine lacks.
    """
    guarding_name = first_name
    for each in (first_name, name):
        if (profile := runtime.directory.profiles.get(each)) and profile.guards_goals:
            runtime.worker.require_guardrail_code(profile)
            guarding_name = each
    inherited = runtime.worker.handoff_pipelines.get((guarding_name, first_name))
    return inherited or runtime.pipelines.get(guarding_name, runtime.default_pipeline)


def has_guarding_specialist(directory: Directory, name: str) -> bool:
    return any(each.guards_goals for each in directory.find_specialists(name).values())


async def guard_without_storing(
    runtime: Runtime, key: str, spec: TaskSpec, files: dict[str, LoadedAttachment]
) -> None:
    """Run the `on_goal` guardrails for a goal that starts later. They edit `spec` and `files`."""

    async def skip_storing(_: Submission) -> Result:
        return Result("", Status.QUEUED)

    pipeline = await find_goal_pipeline(runtime, key, spec)
    await pipeline.submit_goal(Submission(key, spec, skip_storing, "", files))


def has_goal_guardrails(directory: Directory, name: str) -> bool:
    return directory.get_profile(name).guards_goals or has_guarding_specialist(directory, name)
