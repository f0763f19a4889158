"""Commands for pending decisions: approvals and unresolved calls."""

from typing import Annotated, Any

from typer import Argument

from delta_agents import Approval, Delta, InvalidArgumentError
from delta_agents.cli import options
from delta_agents.cli.approval_prompt import parse_typed_value
from delta_agents.cli.options import flag_option, get_operator_name, parse_json, text_option
from delta_agents.cli.rendering.output import format_value, print_listing, print_record
from delta_agents.cli.rendering.views import render_decision_panels
from delta_agents.cli.stores import open_client
from delta_agents.cli.targets import resolve_task_id
from delta_agents.cli.worker_warnings import warn_if_unserved
from delta_agents.errors import format_unknown_name

ApprovalId = Annotated[
    str, Argument(metavar="APPROVAL", help="An approval's id, or its first characters.")
]


async def list_approvals(
    task: options.OfTask = None,
    key: options.Key = None,
    limit: options.Limit = 50,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List the calls that wait for approval, oldest first."""
    async with open_client(store) as delta:
        task_id = None if task is None else await resolve_task_id(delta, task)
        page = await delta.approvals(task_id=task_id, key=key, limit=limit, after=after)
    print_listing(page, as_json, render_decision_panels, "Nothing waits for approval.")


async def approve_call(
    approval: ApprovalId,
    changes: Annotated[
        list[str] | None, text_option("--set", "NAME=VALUE", "Change one argument. Repeatable.")
    ] = None,
    arguments: Annotated[
        str | None, text_option("--arguments", "JSON", "An object of the arguments to change.")
    ] = None,
    by: options.By = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Let one call run, once, as asked or with changed arguments."""
    edits = {} if arguments is None else parse_json(arguments, "--arguments")
    if not isinstance(edits, dict):
        raise InvalidArgumentError("""--arguments must be an object, such as '{"amount": 40}'""")
    async with open_client(store) as delta:
        approval_id = await delta.expand_id(approval, "approval")
        # If it is no longer pending, `approve` reports its state.
        if (edits or changes) and (pending := await _find_pending(delta, approval_id)):
            edits = _validate_edits(pending, edits, changes or [])
        decided = await delta.approve(approval_id, by=get_operator_name(by), arguments=edits)
        print_record(
            decided, as_json, f"Approved {decided.action} {format_value(decided.arguments)}"
        )
        await warn_if_unserved(delta, decided.root_id)


async def _find_pending(delta: Delta, approval_id: str) -> Approval | None:
    after = None
    while True:
        page = await delta.approvals(after=after)
        approval = next((candidate for candidate in page if candidate.id == approval_id), None)
        if approval or page.next is None:
            return approval
        after = page.next


def _validate_edits(pending: Approval, edits: dict[str, Any], changes: list[str]) -> dict[str, Any]:
    """This process has no schema, and a mistyped name must not use up the approval."""
    pairs = [change.partition("=") for change in changes]
    if not all(equals for _, equals, _ in pairs):
        raise InvalidArgumentError("--set takes NAME=VALUE, such as --set amount=40")
    names = [*edits, *(name for name, _, _ in pairs)]
    for name in names:
        if name not in pending.arguments:
            raise InvalidArgumentError(format_unknown_name("argument", name, pending.arguments))
        if names.count(name) > 1:
            raise InvalidArgumentError(f"{name} is given twice; give it one value")
    return edits | {
        name: parse_typed_value(name, text, pending.arguments) for name, _, text in pairs
    }


async def reject_call(
    approval: ApprovalId,
    reason: Annotated[str | None, text_option("--reason", "TEXT", "The model is told.")] = None,
    by: options.By = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Refuse a call. Later calls of that action in the tree need approval too."""
    async with open_client(store) as delta:
        approval_id = await delta.expand_id(approval, "approval")
        decided = await delta.reject(approval_id, reason=reason, by=get_operator_name(by))
        print_record(
            decided, as_json, f"Rejected {decided.action} {format_value(decided.arguments)}"
        )
        await warn_if_unserved(delta, decided.root_id)


async def list_unresolved(
    task: options.OfTask = None,
    key: options.Key = None,
    limit: options.Limit = 50,
    after: options.After = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List the calls that may or may not have happened, oldest first."""
    async with open_client(store) as delta:
        task_id = None if task is None else await resolve_task_id(delta, task)
        page = await delta.unresolved(task_id=task_id, key=key, limit=limit, after=after)
    print_listing(page, as_json, render_decision_panels, "Every call's outcome is known.")


async def resolve_call(
    call: Annotated[str, Argument(metavar="CALL", help="Its id, or its first characters.")],
    happened: Annotated[bool, flag_option("--happened", help="It took effect.")] = False,
    not_happened: Annotated[
        bool, flag_option("--not-happened", help="It had no effect, so run it again.")
    ] = False,
    result: Annotated[
        str | None, text_option("--result", "TEXT", "What the model is told it returned.")
    ] = None,
    is_data: Annotated[bool, flag_option("--data", help="Read the result as JSON.")] = False,
    by: options.By = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Record the outcome of an unresolved call."""
    if happened == not_happened:
        raise InvalidArgumentError("give either --happened or --not-happened")
    if not_happened and result is not None:
        raise InvalidArgumentError("a call that did not happen has no result; leave out --result")
    returned = parse_json(result, "with --data, --result") if is_data and result else result
    async with open_client(store) as delta:
        call_id = await delta.expand_id(call, "call")
        settled = await delta.resolve(
            call_id, happened=happened, result=returned, by=get_operator_name(by)
        )
        verdict = "happened" if happened else "did not happen"
        print_record(settled, as_json, f"Recorded that {settled.action} {verdict}.")
        await warn_if_unserved(delta, settled.root_id)
