"""The console's pages and forms for batches."""

from typing import Annotated

from fastapi import Form, Request, Response

from delta_agents.governance.cost import UNSET
from delta_agents.server.access import batches
from delta_agents.server.console.actions import BudgetForm
from delta_agents.server.console.page_queries import ROWS_PER_PAGE
from delta_agents.server.console.rendering import render_notice, render_page
from delta_agents.server.web.routing import CurrentCaller, Routes
from delta_agents.store.tasks.batch_rows import ITEM_STATES

routes = Routes(include_in_schema=False)


@routes("GET", "/batches", "read")
async def show_batches(request: Request, caller: CurrentCaller, after: str = "") -> Response:
    page = await batches.list_own_batches(caller, None, ROWS_PER_PAGE, after or None)
    return await render_page(request, "batches.html", batches=page)


@routes("GET", "/batches/{batch_id}", "read")
async def show_batch(
    request: Request, caller: CurrentCaller, batch_id: str, status: str = "", after: str = ""
) -> Response:
    batch = await batches.get_own_batch(caller, batch_id)
    results = await batch.list_results(
        status=status or None, limit=ROWS_PER_PAGE, after=after or None
    )
    progress = await batch.get_progress()
    return await render_page(
        request, "batch.html", batch=progress, results=results, states=list(ITEM_STATES)
    )


@routes("POST", "/batches/{batch_id}/pause", "decide")
async def pause_batch(request: Request, caller: CurrentCaller, batch_id: str) -> Response:
    await (await batches.get_own_batch(caller, batch_id)).pause()
    return render_notice(request, "Paused. Running items finish.")


@routes("POST", "/batches/{batch_id}/resume", "decide")
async def resume_batch(request: Request, caller: CurrentCaller, batch_id: str) -> Response:
    await (await batches.get_own_batch(caller, batch_id)).resume()
    return render_notice(request, "Resumed.")


@routes("POST", "/batches/{batch_id}/abort", "abort")
async def abort_batch(request: Request, caller: CurrentCaller, batch_id: str) -> Response:
    await (await batches.get_own_batch(caller, batch_id)).abort()
    return render_notice(request, "Aborted.")


@routes("POST", "/batches/{batch_id}/retry", "send")
async def retry_batch(
    request: Request, caller: CurrentCaller, batch_id: str, form: Annotated[BudgetForm, Form()]
) -> Response:
    ceiling = form.to_budget()
    await batches.retry_failed(caller, batch_id, None if ceiling == UNSET else ceiling, None)
    return render_notice(request, "The failed items are queued again.")
