"""Recording and replaying stored tasks."""

from typing import Unpack

from delta_agents.engine.ids import accept_short_id
from delta_agents.engine.mixins.tasks import TasksMixin
from delta_agents.records import Result
lazy from delta_agents.engine.replay.capture import capture_task
lazy from delta_agents.engine.replay.options import ReplayOptions
lazy from delta_agents.engine.replay.recording import Recording
lazy from delta_agents.engine.replay.results import ReplayResult
lazy from delta_agents.engine.replay.scratch_engine import run_replay


class ReplaysMixin(TasksMixin):
    @accept_short_id("task_id", "goal")
    async def get_recording(self, task_id: Result | str) -> Recording:
        """Copy what a replay needs of an ended task. The engine needs no agents for this.

        Args:
            task_id: A `Result`, a task id or a goal id.

        Returns:
            A pydantic model, which `replay` accepts on any engine with the same agents.

        Raises:
            NotFoundError: The task does not exist, or its history was pruned or replaced.
            ConflictError: The task has not ended.
        """
        full_id = await self._resolve_task_id(task_id)
        return await self._runtime.run_query(
            lambda session: capture_task(session, full_id), slow=True
        )

    async def replay(
        self, task_id: Result | Recording | str, **options: Unpack[ReplayOptions]
    ) -> ReplayResult:
        """Run a stored goal on this engine's code and model, with no action.

        A call that matches a recorded one gets the recorded result. Any other ends the replay as
        `replay_diverged`, unless it has a stub. Only the cost of its model requests is stored.

        Args:
            task_id: A `Result`, a task id, or a `Recording`, which needs no open engine.

        Keyword Args:
            model (str | Model): Replaces the model of every agent.
            instructions (str | dict): Replaces the static instructions of the task's agent, or of
                each agent that the dict names.
            from_turn (int): The turns before this one get their recorded replies.
            stubs (dict): By action, signal or `ask_user`, the result of a call that has no
                recorded one: a value, an `ActionError`, or a function of the call's arguments.
            results (dict): Like `stubs`, but they also replace recorded results.
            budget (Budget): By default, the limits of the recorded task.
            offline (bool): Every turn gets its recorded reply, so no model is called.

        Returns:
            The result, with the recorded one and the differences.

        Raises:
            NotFoundError: The task, its history, its agent or its workflow does not exist.
            ConflictError: The task has not ended.
            InvalidArgumentError: An option is invalid, or a stub is a real action.
            ConfigurationError: A model is unusable under the budget.
        """
        if not isinstance(task_id, Recording):
            task_id = await self.get_recording(task_id)
        return await run_replay(self, task_id, options)
