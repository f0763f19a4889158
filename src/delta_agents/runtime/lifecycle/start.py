"""Starts a task for a goal, or queues the goal behind the agent's active task."""

from functools import reduce
from typing import Literal

from delta_agents.errors import AgentBusyError, LimitError
from delta_agents.governance.amount import Amount, merge_content
from delta_agents.governance.cost import ContentCost
from delta_agents.governance.ledger import Ledger, decode_budget
from delta_agents.governance.status import Status
from delta_agents.runtime.billing.hook_costs import charge_submission_requests
from delta_agents.runtime.journal import entries, reader
from delta_agents.runtime.journal.loader import create_projection
from delta_agents.runtime.journal.task_spec import AttachmentRef, TaskSpec
from delta_agents.runtime.lifecycle.batch_tracking import update_batch_item
from delta_agents.runtime.lifecycle.finalize import close_task
from delta_agents.runtime.lifecycle.routing import route_goal, switch_to_retried_agent
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.billing import account_keys, accounts
from delta_agents.store.tasks import attachments, decision_rows, guards, signal_rows
from delta_agents.store.tasks.task import Task
from delta_agents.store.teams import mail
from delta_agents.store.teams.start_flags import load_start_flags
from delta_agents.text import canonicalize_json, dump_json, load_json, truncate_text

IfBusy = Literal["queue", "merge", "reject"]
_GOAL_PREVIEW = 300


def start_or_queue_goal(
    unit_of_work: UnitOfWork, spec: TaskSpec, sender: str | None = None, if_busy: IfBusy = "queue"
) -> Task | mail.MessageRow:
    """Raises before any write if the goal can be neither started nor queued."""
    spec = route_goal(unit_of_work, spec)
    if spec["agent"] not in unit_of_work.active and switch_to_retried_agent(unit_of_work, spec):
        spec = route_goal(unit_of_work, spec)
    agent = spec["agent"]
    active_task = unit_of_work.active.get(agent)
    if active_task is None:
        return _start_task(unit_of_work, spec)
    if if_busy == "reject":
        raise AgentBusyError(
            f"agent {agent!r} is busy with task {active_task.id}; "
            "let the goal queue, or use another key="
        )
    if if_busy == "merge" and "refusal" in spec:
        if_busy = "queue"  # It must fail as a task of its own.
    if if_busy == "merge":
        _check_mergeable(unit_of_work, active_task, spec)
        spec = spec.copy()
        charge_submission_requests(unit_of_work, active_task, spec.pop("guardrail_requests", ()))
    message = store_goal_message(unit_of_work, spec, mail.QUEUED_GOAL, sender, active_task.id)
    if if_busy == "merge":
        active_task.merging = [*(active_task.merging or ()), message.id]
    unit_of_work.needs_status_update = unit_of_work.needs_status_update or sender is not None
    return message


def create_deferred_task(unit_of_work: UnitOfWork, spec: TaskSpec) -> Task:
    """Create the task of `spec["deferred_call"]`. The decision on its approval schedules it."""
    return _start_task(unit_of_work, spec)


def store_goal_message(
    unit_of_work: UnitOfWork, spec: TaskSpec, is_goal: int, sender: str | None, task_id: str | None
) -> mail.MessageRow:
    """Queued and scheduled goals are each limited to `max_queue`."""
    agent, key, services = spec["agent"], unit_of_work.key, unit_of_work.services
    limit = services.settings.max_queue
    if mail.queue_is_full(unit_of_work.tx, key, agent, limit, is_goal):
        raise LimitError(
            f"the queue of agent {agent!r} is full ({limit:,} goals); try later, spread the work "
            "over keys, or raise Delta(max_queue=)"
        )
    goal = mail.MessageRow(
        0, services.clock.new_id("msg"), key, is_goal, sender, agent, task_id, unit_of_work.now,
        dump_json(spec["goal"]), dump_json({**spec, "goal": ""}),
    )  # fmt: skip
    mail.add_message(unit_of_work.tx, goal)
    if account := spec.get("account"):
        account_keys.record_use(unit_of_work.tx, account, key)
    _record_attachments(unit_of_work, spec, goal.id)
    trim_inbox(unit_of_work, agent)
    return goal


def start_next_goal(unit_of_work: UnitOfWork, agent: str) -> None:
    """The oldest queued goal becomes the agent's task, or the next if that one fails at once."""
    while agent not in unit_of_work.active and (
        waiting := mail.list_unread(unit_of_work.tx, unit_of_work.key, agent, True, 1)
    ):
        message = waiting[0]
        spec: TaskSpec = load_json(message.task_spec or "")
        if retried_agent := switch_to_retried_agent(unit_of_work, spec):
            start_next_goal(unit_of_work, retried_agent)
            continue
        spec["goal"] = load_json(message.payload)
        task = _start_task(unit_of_work, spec)
        mail.mark_read(unit_of_work.tx, message, task.id, unit_of_work.now)
        signal_rows.transfer_signals(unit_of_work.tx, message.id, task.tree)
        trim_inbox(unit_of_work, agent)
        unit_of_work.topics.append(message.id)
        unit_of_work.needs_status_update = True


def trim_inbox(unit_of_work: UnitOfWork, agent: str) -> None:
    profile = unit_of_work.directory.profiles.get(agent)
    if profile and profile.inbox_cap is not None:
        mail.evict_read_messages(unit_of_work.tx, unit_of_work.key, agent, profile.inbox_cap)


def _check_mergeable(unit_of_work: UnitOfWork, active_task: Task, spec: TaskSpec) -> None:
    running = reader.read_task_spec(unit_of_work.tx, active_task)
    for subject, differs in (
        (
            "deps",
            canonicalize_json(running.get("deps", "")) != canonicalize_json(spec.get("deps", "")),
        ),
        (
            "conversation",
            active_task.conversation_agent != spec.get("conversation", active_task.agent),
        ),
        ("scope", running["scope"] != spec["scope"]),
        ("account", active_task.account != spec.get("account", active_task.account)),
        ("workflow", "workflow" in running or "workflow" in spec),
        ("attachments", "attachments" in spec),
        ("untrusted text", "untrusted" in spec),
    ):
        if differs:
            raise AgentBusyError(
                f"the goal cannot merge into task {active_task.id} "
                f"because of its {subject}: merging needs "
                "equal deps and scope, and no workflow or attachment. Let it queue instead."
            )


def _start_task(unit_of_work: UnitOfWork, spec: TaskSpec) -> Task:
    spec = spec.copy()
    guardrail_requests = spec.pop("guardrail_requests", ())
    task_id = unit_of_work.services.clock.new_id("task")
    task = Task(
        id=task_id,
        key=unit_of_work.key,
        agent=spec["agent"],
        conversation=spec.get("conversation"),
        slot=task_id if "deferred_call" in spec else "",
        root_id=task_id,
        tree=task_id,
        parent_id=spec.get("parent_id"),
        created_at=unit_of_work.now,
        goal=truncate_text(spec["goal"], _GOAL_PREVIEW),
        budget=spec["budget"],
        ledger=Ledger(decode_budget(spec["budget"])),
        defaulted=spec.get("defaulted"),
        account=spec.get("account"),
        trace=spec.pop("trace", None),
        stream=spec.pop("stream", None),
        is_interactive=spec.pop("interactive", False),
        provider_wait_ms=spec.pop("provider_wait_ms", None),
    )
    if refs := spec.get("attachments"):
        task.attached = Amount(
            content=reduce(merge_content, map(_get_content_cost, refs), None)
        ).to_stored()
        _record_attachments(unit_of_work, spec, task_id)
    if task.parent_id:
        _link_to_parent(unit_of_work, unit_of_work.get_task(task.parent_id), task, spec["ref"])
    if "retry_of" in spec:
        _link_to_retried_task(unit_of_work, unit_of_work.get_task(spec["retry_of"]), task)
    load_start_flags(unit_of_work.tx, task)
    if task.account and not task.parent_id:
        _link_to_account(unit_of_work, task, task.account)
    unit_of_work.add_task(task)
    if "batch_index" in spec:
        task.batch_index = spec["batch_index"]
        update_batch_item(unit_of_work, task)
    if not refs and not task.retry_of:
        task.projection = create_projection(unit_of_work, task, spec)  # Avoids a journal read.
    unit_of_work.append_entry(task, entries.TaskCreated(spec=spec))
    charge_submission_requests(unit_of_work, task, guardrail_requests)
    if "refusal" in spec:
        code, reason = spec["refusal"]
        close_task(unit_of_work, task, Status.FAILED, entries.TaskOutcome(code=code, reason=reason))
    elif not task.slot:
        unit_of_work.schedule_task(task)
    return task


def _link_to_parent(unit_of_work: UnitOfWork, parent: Task, task: Task, ref: str) -> None:
    task.root_id, task.tree, task.depth = parent.root_id, parent.tree, parent.depth + 1
    task.ref, task.guarded, task.account = ref, parent.guarded, parent.account
    task.is_funded_per_call = parent.is_funded_per_call
    task.account_currency = parent.account_currency
    task.trace, task.stream = parent.trace, parent.stream
    task.is_interactive, task.provider_wait_ms = parent.is_interactive, parent.provider_wait_ms
    unit_of_work.append_entry(parent, entries.SubtaskStarted(ref=ref, task_id=task.id))
    unit_of_work.needs_status_update |= parent.status is Status.WAITING


def _link_to_retried_task(unit_of_work: UnitOfWork, old: Task, task: Task) -> None:
    task.retry_of, task.tree = old.id, old.tree
    task.guarded = task.guarded or old.guarded
    old.retried_by = old.successor = task.id
    decision_rows.transfer_unknowns(unit_of_work.tx, old, task)
    if old.parent_id:
        guards.withdraw_keys(unit_of_work.tx, old)


def _link_to_account(unit_of_work: UnitOfWork, task: Task, name: str) -> None:
    account_keys.record_use(unit_of_work.tx, name, task.key)
    chain = unit_of_work.accounts.get_chain(name)
    accounts.store_members(unit_of_work.tx, chain)
    task.is_funded_per_call, task.account_currency = True, accounts.find_currency(chain)


def _record_attachments(unit_of_work: UnitOfWork, spec: TaskSpec, user_id: str) -> None:
    if "attachments" in spec and "parent_id" not in spec:
        digests = [ref["digest"] for ref in spec["attachments"]]
        attachments.record_uses(unit_of_work.tx, unit_of_work.key, digests, user_id)


def _get_content_cost(ref: AttachmentRef) -> ContentCost:
    is_image = ref["media_type"].startswith("image/")
    return ContentCost(1, ref["size"], "images" if is_image else "bytes", ref["size"])
