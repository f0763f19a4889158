"""Plain-language labels for the engine's codes. A code that is not listed is shown as words."""

_LABELS_BY_CODE = {
    # Failed tasks
    "budget_exhausted": "Ran out of budget",
    "currency_mismatch": "A price is in another currency than the budget",
    "context_full": "The conversation is too long for the model",
    "output_limit": "The answer is too long for the model to finish",
    "model_error": "The model provider returned an error",
    "model_refused": "The model declined to answer",
    "model_unusable": "The model is not set up correctly",
    "provider_unavailable": "The model provider is unavailable",
    "invalid_calls": "The model kept making requests that cannot be carried out",
    "no_progress": "The agent kept repeating itself",
    "step_limit": "Took too many steps",
    "workflow_failed": "A step of the workflow failed",
    "invalid_input": "The workflow's input is not valid",
    "out_of_scope": "Needs an action that is not allowed",
    "interrupted": "The program was stopped",
    "crash_loop": "The worker kept crashing on this task",
    "internal_error": "Something went wrong in the engine",
    "setup_failed": "The agent could not be prepared for this task",
    "replay_diverged": "The replay needed a result that was never recorded",
    "refused": "Could not be started",
    # Waiting, blocked and paused tasks
    "approval_needed": "Waiting for a person's approval",
    "outcome_unknown": "A person must check whether an action happened",
    "code_changed": "An update removed something that this task needs",
    "no_worker": "No worker is running this agent",
    "store_rolled_back": "The database lost recent progress",
    "paused": "Paused by a person",
    "timer": "Waiting until a set time",
    "signal": "Waiting for another system",
    "user_input": "Waiting for the customer's answer",
    # Aborted tasks
    "aborted": "Stopped on request",
    "parent_aborted": "Stopped because its main task was stopped",
    "parent_failed": "Stopped because its main task failed",
    "unsent": "Withdrawn before it started",
    # Verdicts
    "allowed": "Passed all checks",
    "approved": "Approved by a person",
    "rejected": "Not approved",
    "scope": "This agent may not use that action",
    "schema": "The action's details are not valid",
    "prerequisites": "A required earlier step is missing",
    "tool_budget": "The tool has reached its own limit",
    "budget": "Costs more than the budget has left",
    # Events
    "blocked": "Needs a person",
    "running": "Continued",
    "recovered": "Continued after a worker stopped",
    "answer_refused": "Answer sent back to the model for correction",
    "call_unaffordable": "An action costs more than the budget has left",
    "reserved": "Budget set aside",
    "released": "Unused budget returned",
    "memory_used": "Used its memory",
    "subtask_queued": "Subtask waits its turn",
    "backoff_started": "Waiting before another attempt",
    # Roles
    "viewer": "Can only look",
    "sender": "Can send goals and mail",
    "approver": "Can approve and stop work",
    "admin": "Can do everything",
    # HTTP errors
    "not_found": "This could not be found",
    "forbidden": "Your access token does not allow this",
    "unknown_host": "The console is not set up for this address",
    "csrf": "This page is out of date",
    "invalid_argument": "A value is not valid",
    "invalid_json": "A value is not valid",
    "agent_busy": "The agent is busy",
    "configuration": "The app is not set up correctly",
    "unavailable": "The service is unavailable",
    "conflict": "That is no longer possible",
    "limit": "That is too large",
    "store_unavailable": "The database is unavailable",
    "internal": "Something went wrong on the server",
}


def describe_code(code: str) -> str:
    """Return the label of `code`, or `code` itself as a capitalized phrase if it has none."""
    return _LABELS_BY_CODE.get(code) or code.replace("_", " ").capitalize()
