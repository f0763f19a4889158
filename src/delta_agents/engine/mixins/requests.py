"""Reading what a model was sent."""

from delta_agents.engine.base import EngineBase
from delta_agents.engine.ids import accept_short_id
from delta_agents.errors import InvalidArgumentError
from delta_agents.models.messages import Request
from delta_agents.records import Result
from delta_agents.runtime.prompts.request_records import rebuild_request


class RequestsMixin(EngineBase):
    @accept_short_id("task_id", "goal")
    async def get_request(self, task_id: Result | str, turn: int = 1) -> Request:
        """Read one model request, with the instructions, tools and messages that it had then.

        Args:
            task_id: A `Result`, a task id or a goal id.
            turn: The request's position in `TaskState.turns`, from 1.

        Returns:
            The request, without the changes of `before_model` hooks, which are never stored.

        Raises:
            NotFoundError: The task or the turn does not exist, or a part of it was pruned.
            InvalidArgumentError: `turn` is not an integer.
        """
        if type(turn) is not int:
            raise InvalidArgumentError(f"turn must be a whole number, from 1; got {turn!r}")
        full_id = await self._resolve_task_id(task_id)
        return await self._runtime.run_query(
            lambda session: rebuild_request(session, session.get_task(full_id), turn), slow=True
        )
