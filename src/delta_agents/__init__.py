"""Teams of LLM agents that cannot overspend, overreach or lose work."""

from delta_agents.definitions.account import Account
from delta_agents.definitions.action import Action, action, tool
from delta_agents.definitions.agent import Agent
from delta_agents.definitions.attachment import Attachment
from delta_agents.definitions.context import Context
from delta_agents.definitions.hooks.declarations import Guardrail, Hooks
from delta_agents.definitions.schedule import Schedule
from delta_agents.definitions.task_context import HookContext, TaskContext
from delta_agents.definitions.toolset import Toolset
from delta_agents.definitions.trust import Trusted, Untrusted
from delta_agents.definitions.workflows.wait_steps import Sleep, WaitForSignal
from delta_agents.definitions.workflows.workflow import (
    END,
    Branch,
    Delegate,
    Phase,
    Retry,
    Run,
    Step,
    Workflow,
)
from delta_agents.engine import Delta
from delta_agents.errors import (
    ActionError,
    AgentBusyError,
    BudgetError,
    ConfigurationError,
    ConflictError,
    DeltaError,
    InvalidArgumentError,
    LimitError,
    NotFoundError,
    StoreError,
    TaskNotCompletedError,
)
from delta_agents.governance.cost import Budget, CacheUsage, ContentCost, Cost, Money
from delta_agents.governance.status import Status
from delta_agents.models import Price
from delta_agents.records import (
    AccountChange,
    AccountState,
    Approval,
    BatchProgress,
    BatchResult,
    Effect,
    Estimate,
    Event,
    Execution,
    Health,
    Memory,
    Message,
    Overload,
    Page,
    PartialOutput,
    Question,
    Result,
    RosterEntry,
    ScheduleState,
    Spend,
    TaskState,
    TaskSummary,
    TextDelta,
    Turn,
    Unresolved,
)
from delta_agents.runtime.settings import Clock
lazy from delta_agents.definitions.hooks.values import (
    CallRequest,
    CallResponse,
    ModelRequest,
    ModelRetry,
    Refusal,
    Skip,
    TaskEnd,
)
lazy from delta_agents.engine.batches.handle import Batch
lazy from delta_agents.engine.batches.options import BatchItem
lazy from delta_agents.store.maintenance.copying import copy_store
lazy from delta_agents.store.maintenance.erasure import Erased
lazy from delta_agents.store.maintenance.pruning import Pruned
lazy from delta_agents.sync import SyncBatch, SyncDelta

__all__ = [
    "END",
    "Account",
    "AccountChange",
    "AccountState",
    "Action",
    "ActionError",
    "Agent",
    "AgentBusyError",
    "Approval",
    "Attachment",
    "Batch",
    "BatchItem",
    "BatchProgress",
    "BatchResult",
    "Branch",
    "Budget",
    "BudgetError",
    "CacheUsage",
    "CallRequest",
    "CallResponse",
    "Clock",
    "ConfigurationError",
    "ConflictError",
    "ContentCost",
    "Context",
    "Cost",
    "Delegate",
    "Delta",
    "DeltaError",
    "Effect",
    "Erased",
    "Estimate",
    "Event",
    "Execution",
    "Guardrail",
    "Health",
    "HookContext",
    "Hooks",
    "InvalidArgumentError",
    "LimitError",
    "Memory",
    "Message",
    "ModelRequest",
    "ModelRetry",
    "Money",
    "NotFoundError",
    "Overload",
    "Page",
    "PartialOutput",
    "Phase",
    "Price",
    "Pruned",
    "Question",
    "Refusal",
    "Result",
    "Retry",
    "RosterEntry",
    "Run",
    "Schedule",
    "ScheduleState",
    "Skip",
    "Sleep",
    "Spend",
    "Status",
    "Step",
    "StoreError",
    "SyncBatch",
    "SyncDelta",
    "TaskContext",
    "TaskEnd",
    "TaskNotCompletedError",
    "TaskState",
    "TaskSummary",
    "TextDelta",
    "Toolset",
    "Trusted",
    "Turn",
    "Unresolved",
    "Untrusted",
    "WaitForSignal",
    "Workflow",
    "action",
    "copy_store",
    "tool",
]
