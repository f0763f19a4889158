"""The `on_goal` guardrails, which run in the submitting process before anything is stored."""

import asyncio
import hashlib
from dataclasses import replace

from delta_agents.definitions.attachment import TEXT
from delta_agents.governance.ledger import decode_budget
from delta_agents.records import Result
from delta_agents.runtime.calls.pipeline import GoalHandler, Submission
from delta_agents.runtime.hooks.caller import AgentCallbacks, CallbackFailure, Caller
from delta_agents.runtime.hooks.funding import SubmissionFunds
from delta_agents.runtime.journal.task_spec import TaskSpec
from delta_agents.store.tasks import lookup

WITHHELD_GOAL = "[A guardrail withheld this goal.]"


async def intercept_goal(
    callbacks: AgentCallbacks, proceed: GoalHandler, submission: Submission
) -> Result:
    spec = submission.task_spec
    if spec is None or await _is_duplicate(callbacks, submission):
        return await proceed(submission)
    funds = SubmissionFunds(callbacks.worker, submission.key, spec)
    caller = Caller(callbacks, None, submission.key, spec, funds)
    duration_ms = decode_budget(spec["budget"]).duration_ms
    try:
        async with asyncio.timeout(duration_ms and duration_ms / 1000):
            await _guard_submission(caller, submission, spec)
    except CallbackFailure as failure:
        _withhold_goal(submission, spec, *failure.failure)
    except TimeoutError:
        reason = f"The on_goal guardrails did not finish in the duration_ms of {duration_ms:,}."
        _withhold_goal(submission, spec, "guardrail_tripped", reason)
    spec["guarded_for"] = callbacks.agent.agent.name
    if funds.settled_requests:
        spec["guardrail_requests"] = funds.settled_requests
    return await proceed(submission)


async def guard_goal_text(caller: Caller, goal: str) -> str:
    guarded = await caller.guard_text("on_goal", goal)
    if not guarded.strip():
        raise CallbackFailure("guardrail_tripped", "The on_goal guardrails left an empty goal.")
    return guarded


async def _is_duplicate(callbacks: AgentCallbacks, submission: Submission) -> bool:
    """A repeated submission stores nothing, so its guardrails need not be paid for again."""
    key, idempotency_key = submission.key, submission.idempotency_key
    return bool(idempotency_key) and await callbacks.worker.transactions.run_query(
        lambda session: bool(lookup.find_earlier_request(session.tx, key, idempotency_key))
    )


async def _guard_submission(caller: Caller, submission: Submission, spec: TaskSpec) -> None:
    spec["goal"] = await guard_goal_text(caller, spec["goal"])
    if "input" in spec:
        spec["input"] = await caller.guard_text("on_goal", spec["input"])
    files = dict(submission.files)
    submission.files.clear()
    for reference in spec.get("attachments", ()):
        file = files[reference["digest"]]
        if file.media_type == TEXT:
            text = await caller.guard_text("on_goal", file.data.decode())
            file = replace(file, data=text.encode())
            reference["size"] = len(file.data)
            reference["digest"] = hashlib.sha256(file.data).hexdigest()
        submission.files[reference["digest"]] = file


def _withhold_goal(submission: Submission, spec: TaskSpec, code: str, reason: str) -> None:
    spec["goal"], spec["refusal"] = WITHHELD_GOAL, [code, reason]
    spec.pop("attachments", None)
    submission.files.clear()
    if "input" in spec:
        spec["input"] = "null"
