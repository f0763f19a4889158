"""The records of a goal that waits for its start time, and so has no task."""

from delta_agents.governance.cost import Cost
from delta_agents.governance.ledger import decode_budget
from delta_agents.governance.status import Status
from delta_agents.governance.waits import WaitReason
from delta_agents.records import Result, TaskState, to_datetime
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.operations.scheduled_goals import START_MESSAGE
from delta_agents.store.teams.mail import MessageRow
from delta_agents.text import load_json


def build_scheduled_result(goal: MessageRow) -> Result:
    return Result(
        goal.id, Status.WAITING, reason=START_MESSAGE, code=WaitReason.TIMER.value,
        message_id=goal.id, waiting_until=goal.get_start_time(),
    )  # fmt: skip


def build_scheduled_state(goal: MessageRow) -> TaskState:
    spec: TaskSpec = load_json(goal.task_spec or "")
    budget = decode_budget(spec["budget"])
    return TaskState(
        goal.id, goal.recipient, goal.key or None, load_json(goal.payload), Status.WAITING,
        START_MESSAGE, WaitReason.TIMER.value, goal.id, None, budget, Cost(),
        to_datetime(goal.created_at), None, waiting_until=goal.get_start_time(), held=Cost(),
        remaining=budget, output=None, partial_output=None, phase=None,
        account=spec.get("account"), retry_of=None,
        retried_by=None, executions=(), turns=(), children=(),
        scope=tuple(f"{agent}.{name}" for agent, names in spec["scope"].items() for name in names),
        pending_approvals=(), unresolved=(),
    )  # fmt: skip
