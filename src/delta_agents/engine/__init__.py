"""`Delta`, the public interface of the runtime, composed of one mixin per topic."""

from delta_agents.engine.batches.mixin import BatchesMixin
from delta_agents.engine.mixins.accounts import AccountsMixin
from delta_agents.engine.mixins.approvals import ApprovalsMixin
from delta_agents.engine.mixins.erasure import ErasureMixin
from delta_agents.engine.mixins.history import HistoryMixin
from delta_agents.engine.mixins.maintenance import MaintenanceMixin
from delta_agents.engine.mixins.replays import ReplaysMixin
from delta_agents.engine.mixins.reports import ReportsMixin
from delta_agents.engine.mixins.requests import RequestsMixin
from delta_agents.engine.mixins.schedules import SchedulesMixin
from delta_agents.engine.mixins.state import StateMixin
from delta_agents.engine.mixins.task_inputs import TaskInputsMixin
from delta_agents.engine.mixins.tasks import TasksMixin
from delta_agents.engine.mixins.team import TeamMixin
from delta_agents.engine.mixins.unconfirmed import UnconfirmedMixin


class Delta(
    ReplaysMixin,
    TasksMixin,
    TaskInputsMixin,
    SchedulesMixin,
    ApprovalsMixin,
    TeamMixin,
    HistoryMixin,
    StateMixin,
    RequestsMixin,
    AccountsMixin,
    BatchesMixin,
    ReportsMixin,
    MaintenanceMixin,
    UnconfirmedMixin,
    ErasureMixin,
):
    """An engine: it runs a team's tasks against one store. Use it with `async with`."""
