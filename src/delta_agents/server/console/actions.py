"""Handlers of the console's forms."""

from decimal import Decimal
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import Form, Request, Response, UploadFile
from pydantic import BaseModel, Field

from delta_agents.definitions.attachment import Attachment
from delta_agents.engine.submission import GoalOptions, create_key_option
from delta_agents.governance.cost import Budget, Money
from delta_agents.records import Result
from delta_agents.server import tokens
from delta_agents.server.console.page_queries import resolve_typed_key
from delta_agents.server.console.rendering import redirect_to, render_notice, render_template
from delta_agents.server.problems import ProblemError
from delta_agents.server.web.routing import GOAL_BODY_BYTES, CurrentCaller, Routes, parse_json

routes = Routes(include_in_schema=False)
Text = Annotated[str, Form()]
Amount = Annotated[str, Field(pattern=r"^([0-9]{0,16}\.?[0-9]{1,30}([eE][+-]?[0-9]{1,2})?)?$")]
"""What a number field sends."""


class BudgetForm(BaseModel):
    tokens: Amount = ""
    seconds: Amount = ""
    money: Amount = ""
    currency: str = "USD"

    def to_budget(self) -> Budget:
        if self.tokens and Decimal(self.tokens) != int(Decimal(self.tokens)):
            raise ProblemError(
                422, "invalid_argument", f"tokens must be a whole number, not {self.tokens}"
            )
        return Budget(
            tokens=int(Decimal(self.tokens)) if self.tokens else None,
            duration_ms=int(Decimal(self.seconds) * 1000) if self.seconds else None,
            money=Money(self.money, self.currency) if self.money else None,
        )


class GoalForm(BudgetForm):
    goal: str = ""
    agent: str = ""
    key: str = ""
    account: str = ""
    allow: str = ""
    workflow: str = ""
    input: str = ""
    deps: str = ""
    once: str = ""
    """Makes a double click, or a request that is sent again, one goal."""
    encoding: str = ""
    files: list[UploadFile | Literal[""]] = Field(default_factory=list)


class TokenForm(BudgetForm):
    name: str
    role: str
    key: str = ""
    account: str = ""
    allow: str = ""
    deps: str = ""
    open_deps: str = ""


@routes("POST", "/send", "send", body_bytes=GOAL_BODY_BYTES)
async def send_goal(
    request: Request, caller: CurrentCaller, form: Annotated[GoalForm, Form()]
) -> Response:
    options = GoalOptions(
        agent=form.agent or None,
        budget=form.to_budget(),
        allow=_split_names(form.allow) or None,
        workflow=form.workflow or None,
        input=_parse_optional_json(form.input, "the input"),
        deps=_parse_optional_json(form.deps, "deps"),
        account=form.account or None,
        idempotency_key=form.once or None,
        interactive=True,
        attachments=[
            Attachment(await file.read(), file.filename, form.encoding.strip() or None)
            for file in form.files
            if file and file.filename
        ],
    )
    options |= create_key_option(await resolve_typed_key(caller, form.key))
    options = await caller.restrict_goal(options)
    result = await caller.delta.submit(_normalize_newlines(form.goal), **options)
    return await _redirect_to_goal(request, caller, result)


@routes("POST", "/tasks/{task_id}/abort", "abort")
async def abort_task(request: Request, caller: CurrentCaller, task_id: str) -> Response:
    return render_notice(request, f"The task is {(await caller.abort_goal(task_id)).status}.")


@routes("POST", "/tasks/{task_id}/pause", "decide")
async def pause_task(request: Request, caller: CurrentCaller, task_id: str) -> Response:
    await caller.delta.pause(await caller.require_own_id("task", task_id))
    return render_notice(request, "Paused. Calls in flight will settle, and nothing more starts.")


@routes("POST", "/tasks/{task_id}/resume", "decide")
async def resume_task(request: Request, caller: CurrentCaller, task_id: str) -> Response:
    await caller.delta.resume(await caller.require_own_id("task", task_id))
    return render_notice(request, "Resumed.")


@routes("POST", "/tasks/{task_id}/release", "manage")
async def release_unconfirmed(
    request: Request, caller: CurrentCaller, task_id: str, reason: Text = ""
) -> Response:
    released = await caller.release_unconfirmed(task_id, reason)
    return render_notice(request, f"Released {released.tokens:,} unconfirmed tokens.")


@routes("POST", "/tasks/{task_id}/answer", "answer")
async def answer_question(
    request: Request, caller: CurrentCaller, task_id: str, question_id: Text = "", text: Text = ""
) -> Response:
    target = await caller.require_own_id("task", task_id)
    await caller.delta.answer(target, _normalize_newlines(text), question_id=question_id or None)
    return render_notice(request, "Answered.")


@routes("POST", "/tasks/{task_id}/retry", "send")
async def retry_task(
    request: Request, caller: CurrentCaller, task_id: str, form: Annotated[BudgetForm, Form()]
) -> Response:
    return await _redirect_to_goal(
        request, caller, await caller.retry_task(task_id, form.to_budget())
    )


@routes("POST", "/approvals/{approval_id}/approve", "decide")
async def approve_call(request: Request, caller: CurrentCaller, approval_id: str) -> Response:
    arguments = {}
    for field, value in (await request.form(max_files=0)).items():
        form, _, name = field.partition(":")
        text = _normalize_newlines(str(value))
        if form not in ("text", "json"):
            raise ProblemError(422, "invalid_argument", "a field is named text:NAME or json:NAME")
        # A text field never starts out with surrounding whitespace, which it could not show.
        arguments[name] = text.strip() if form == "text" else parse_json(text.encode(), name)
    return render_notice(
        request, f"Approved {(await caller.approve_call(approval_id, arguments)).action}."
    )


@routes("POST", "/approvals/{approval_id}/reject", "decide")
async def reject_call(
    request: Request, caller: CurrentCaller, approval_id: str, reason: Text = ""
) -> Response:
    return render_notice(
        request, f"Rejected {(await caller.reject_call(approval_id, reason or None)).action}."
    )


@routes("POST", "/unresolved/{call_id}/resolve", "decide")
async def resolve_call(
    request: Request,
    caller: CurrentCaller,
    call_id: str,
    happened: Annotated[bool, Form()],
    result: Text = "",
) -> Response:
    call = await caller.resolve_call(call_id, happened, result or None)
    verdict = "happened" if happened else "did not happen"
    return render_notice(request, f"Recorded that {call.action} {verdict}.")


@routes("POST", "/mail", "send")
async def send_mail(
    request: Request, caller: CurrentCaller, to: Text, payload: Text, key: Text = ""
) -> Response:
    only_key = await resolve_typed_key(caller, key)
    await caller.send_message(_normalize_newlines(payload), to, only_key, None, None)
    return render_notice(request, f"Sent. {to} reads it on its next turn.")


@routes("POST", "/mail/{message_id}/unsend", "send")
async def unsend_message(request: Request, caller: CurrentCaller, message_id: str) -> Response:
    await caller.unsend_message(message_id)
    return render_notice(request, "Unsent.")


@routes("POST", "/tokens", "manage")
async def create_token(
    request: Request, caller: CurrentCaller, form: Annotated[TokenForm, Form()]
) -> Response:
    max_budget = form.to_budget()
    token, secret = await tokens.create(
        caller.delta,
        form.name.strip(),
        form.role,
        key=form.key.strip() or None,
        max_budget=None if max_budget == Budget() else max_budget,
        allow=_split_names(form.allow) or None,
        account=form.account or None,
        deps=_parse_optional_json(form.deps, "deps"),
        open_deps=_split_names(form.open_deps),
    )
    response = render_template(request, "secret.html", token=token, secret=secret)
    response.headers["HX-Trigger"] = "refresh, done"
    return response


@routes("POST", "/tokens/{token_id}/revoke", "manage")
async def revoke_token(request: Request, caller: CurrentCaller, token_id: str) -> Response:
    return render_notice(request, f"Revoked {(await tokens.revoke(caller.delta, token_id)).name}.")


async def _redirect_to_goal(request: Request, caller: CurrentCaller, result: Result) -> Response:
    """Go to a goal's task, or to the inbox in which it waits for a busy agent."""
    if result.message_id is None:
        return redirect_to(request, f"/tasks/{result.task_id}")
    preceding_task = await caller.delta.inspect(result.task_id, detail=False)
    return redirect_to(
        request,
        "/mail?" + urlencode({"agent": preceding_task.agent, "key": preceding_task.key or ""}),
    )


def _normalize_newlines(text: str) -> str:
    """A form sends every line break as CRLF."""
    return text.replace("\r\n", "\n")


def _split_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_optional_json(text: str, subject: str) -> Any:
    return parse_json(text.encode(), subject) if text.strip() else None
