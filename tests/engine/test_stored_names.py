"""Names that stores and clients depend on, compared with literals.

A new name extends a list here. A released name never changes, whatever its Python name becomes.
"""

from dataclasses import dataclass
from decimal import Decimal

import pytest
import typer

from delta_agents import Agent, Budget, Delta, Money, Status, cli, errors
from delta_agents.governance.amount import Amount
from delta_agents.governance.ledger import Hold, Ledger, encode_budget
from delta_agents.mcp import as_server
from delta_agents.runtime.journal import entries
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.runtime.lifecycle import settlement
from delta_agents.runtime.registry.directory import PROFILE_KEYS
from delta_agents.server import create_app
from delta_agents.server.webhooks import webhook
from delta_agents.store.postgres import transaction
from delta_agents.store.postgres.address import Address
from delta_agents.store.stored_keys import StoredKeys
from delta_agents.store.tasks.task_rows import FACT_KEYS
from delta_agents.testing import ScriptedModel

JOURNAL_KINDS = """
    spend_released
    account_threshold
    call_deferred handed_off state_changed state_loaded
    compensation_called compensation_held compensation_released compensation_started
    signal_discarded wait_started
    aborted answer_refused approval_decided approval_requested backoff_started call_finished
    call_lost call_refused call_renamed call_resolved call_started call_unaffordable compacted
    compaction_undone completed created delegated failed model_call model_error model_reply
    phase_started step_renamed step_started subtask_finished subtask_started summarized
    waiting
    configured
    workflow_finished workflow_started blocked cost_corrected memory_used paused recovered released
    reserved running subtask_queued
    call_prepared hook_model_call hook_model_settled model_hold_changed task_prepared
    validation_failed
"""
TASK_FACT_KEYS = """
    interactive provider_wait_ms queued_at unavailable_since unconfirmed unconfirmed_charges
    compensating
    batch_index
    awaits_funds currency per_call
    conversation deferred earlier_agents slot
    account asked attached block budget claims clock_since clock_users code defaulted depth
    duration_ms end_seq guarded has_mail merging paused period phase reason ref retried_by retry_of
    stream successor ticking trace tree waiting_until
"""
AGENT_PROFILE_KEYS = """
    handoffs has_state
    signals
    actions beside budget currencies delegates_to description first_call_tokens history inbox_cap
    memory name scripted structured team workflows guards_goals has_guardrails
"""
TASK_SPEC_KEYS = """
    has_explicit_scope
    interactive provider_wait_ms
    conversation deferred_call
    batch_index
    start_at untrusted
    account agent attachments budget defaulted deps deps_type goal input parent_id ref retry_of
    scope stream trace workflow
    guarded_for guardrail_requests refusal
"""
OPERATION_IDS = """
    evaluate_tasks export_pytest get_recording replay_task
    abort_batch get_batch list_batch_results list_batches pause_batch resume_batch retry_batch
    submit_batch
    erase export_key
    list_schedules release_unconfirmed remove_schedule
    close_account create_account get_account list_account_changes reopen_account set_account_limit
    top_up_account
    attach_stream run_ag_ui
    get_state set_state
    answer_question send_signal
    abort_task approve clear_history create_token follow_events follow_task forget_memory
    get_external_outbox list_overloads get_request
    get_estimate get_health get_history get_inbox get_metrics get_outbox get_result get_roster
    get_spend inspect_task list_accounts list_approvals list_memories list_tasks list_tokens
    list_unresolved pause_task probe prune reject resolve resume_task retry_task revoke_token
    send_goal send_message set_history stream_goal unsend_message whoami
"""
SCHEMA_NAMES = """
    CallComparison CallOutcome CallSummary EvaluationBody ExportedTest Json RecordedCall
    RecordedDecision RecordedMail RecordedReply RecordedSource Recording ReplayBody ReplayResult
    ReleaseBody
    BatchBody BatchItemBody BatchProgress BatchResult BatchRetryBody Listing_BatchProgress_
    Listing_BatchResult_
    EraseBody Erased ExportBody
    Listing_ScheduleState_ ScheduleState
    AccountBody AccountChange AccountLimitBody Listing_AccountChange_ TopUpBody
    ConversationState StateBody
    AnswerBody CacheUsage Question SignalBody
    AccountState Approval ApproveBody AttachmentBody Budget BudgetBody ContentCost Cost Effect
    Estimate Execution GoalBody HTTPValidationError Health History Listing_AccountState_
    Listing_Approval_ Listing_Memory_ Listing_Message_ Listing_RosterEntry_ Listing_Spend_
    Listing_TaskSummary_ Listing_Token_ Listing_Unresolved_ Memory Message MessageBody Money
    Listing_Overload_ Overload
    MoneyBody NewToken PruneBody Pruned ReasonBody ResolveBody Result RetryBody RosterEntry Spend
    Status TaskState TaskSummary Token TokenBody Turn Unresolved ValidationError
"""
CLI_COMMANDS = """
    eval replay
    batch batches.abort batches.list batches.pause batches.resume
    release
    erase export
    schedules.list schedules.remove
    account.changes account.close account.create account.reopen account.set-limit account.show
    account.top-up
    attach
    answer request signal
    abort accounts approvals approve chat demo events health history.clear history.get history.set
    inbox init inspect mcp message outbox pause reject resolve resume retry roster run serve spend
    store.check store.copy store.prune tasks tokens.create tokens.list tokens.revoke unresolved
    unsend wait worker
"""


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        pytest.param(entries.ENTRY_CLASSES, JOURNAL_KINDS, id="journal kinds"),
        pytest.param(
            Status, "queued running waiting blocked paused completed failed aborted", id="statuses"
        ),
        pytest.param(FACT_KEYS.keys_by_field.values(), TASK_FACT_KEYS, id="tasks.facts"),
        pytest.param(PROFILE_KEYS.keys_by_field.values(), AGENT_PROFILE_KEYS, id="agents.profile"),
        pytest.param(TaskSpec.__annotations__, TASK_SPEC_KEYS, id="task spec"),
        pytest.param(
            webhook._PAYLOAD_FIELDS, "id task_id root_id agent key action why", id="webhook payload"
        ),
    ],
)
def test_stored_names_equal_their_literals(actual, expected):
    assert sorted(actual) == sorted(expected.split())


def test_budget_and_ledger_keep_their_array_order_and_keys():
    budget = Budget(tokens=1, duration_ms=2, latency_ms=3, memory=4, money=Money("5.5", "USD"))
    spent = Amount(tokens=6, latency_ms=7, memory=8, money={"USD": Decimal("0.9")})
    ledger = Ledger(budget, spent, {"call 0": Hold("action", "refund", Amount(tokens=10))})
    assert encode_budget(budget) == [1, 2, 3, 4, ["5.5", "USD"]]
    assert ledger.to_stored() == [
        {"tokens": 6, "latency_ms": 7, "memory": 8, "money": {"USD": "0.9"}},
        {"call 0": ("action", "refund", {"tokens": 10})},
    ]


def test_hold_names_equal_their_literals():
    assert settlement.MODEL_HOLD == "model"
    assert settlement.format_call_hold(3) == "call 3"
    assert settlement.format_compensation_hold(3) == "compensation 3"
    assert settlement.format_subtask_hold("3.1") == "subtask 3.1"


def test_job_and_queue_names_equal_their_literals():
    assert (transaction.JOB, transaction.TIMER_JOB) == ("advance", "timer")
    address = Address("postgresql://localhost/example")
    assert transaction.format_queue_name(address, "clerk") == "clerk-0aac717bc179ad207305"


@pytest.mark.parametrize(
    "name", ["InvalidArgumentError", "NotFoundError", "LimitError", "BudgetError", "AgentBusyError"]
)
def test_error_class_of_refused_subtask_keeps_its_stored_name(name):
    assert getattr(errors, name).__name__ == name


def test_openapi_names_equal_their_literals():
    document = create_app(Delta([], store=":memory:")).openapi()
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    assert sorted(operation["operationId"] for operation in operations) == sorted(
        OPERATION_IDS.split()
    )
    assert sorted(document["components"]["schemas"]) == sorted(SCHEMA_NAMES.split())


async def test_mcp_tool_names_equal_their_literals():
    server = as_server(Delta([Agent("clerk")], ScriptedModel(["Done."]), store=":memory:"))
    assert [tool.name for tool in await server.list_tools()] == ["send", "wait", "abort", "roster"]


def test_cli_command_names_equal_their_literals():
    names = []
    for name, command in typer.main.get_command(cli._build_application(None)).commands.items():
        names += [f"{name}.{verb}" for verb in getattr(command, "commands", ())] or [name]
    assert sorted(names) == sorted(CLI_COMMANDS.split())


def test_stored_keys_rejects_table_that_omits_a_field():
    @dataclass
    class Record:
        clock_running: bool
        depth: int

    with pytest.raises(TypeError, match="depth"):
        StoredKeys(Record.__annotations__, {"clock_running": "ticking"})
