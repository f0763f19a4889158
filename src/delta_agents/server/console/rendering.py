"""Templates, and the three kinds of response: a page, a notice and an error."""

from collections import defaultdict
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from delta_agents.runtime.queries.compaction_text import describe_cache_usage
from delta_agents.server.access.caller import Caller
from delta_agents.server.console import formats, plain_words
from delta_agents.server.problems import ProblemError
from delta_agents.server.web.middleware import CALLER, get_local_path, get_path_prefix
from delta_agents.text import replace_surrogates, truncate_text

_MAX_BADGE_COUNT = 99
_templates = Environment(
    loader=PackageLoader("delta_agents.server.console"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    editable=formats.build_editable_field,
    gauges=formats.build_gauges,
    share=formats.compute_percentage,
    unlimited=formats.format_unlimited_spend,
)
_templates.filters.update(
    as_text=formats.as_text,
    cost=formats.format_cost,
    plain=plain_words.describe_code,
    limits=formats.describe_token_limits,
    describe_cache_usage=describe_cache_usage,
    duration=formats.format_duration,
    money=str,
    number=formats.format_count,
    relative=formats.format_relative_time,
    shorten=truncate_text,
)


async def render_page(request: Request, template: str, **values: Any) -> Response:
    caller: Caller = request.scope[CALLER]
    badges = {}
    for name in ("approvals", "unresolved"):
        waiting = await getattr(caller.delta, name)(
            key=caller.resolve_key(), limit=_MAX_BADGE_COUNT
        )
        badges[name] = f"{_MAX_BADGE_COUNT}+" if waiting.next else len(waiting)
    # Jinja keeps the name `caller` for itself.
    return render_template(request, template, me=caller, badges=badges, **values)


def render_notice(request: Request, text: str) -> Response:
    """Render a success notice, and make the page refresh."""
    response = render_template(request, "notice.html", text=text, tone="good")
    response.headers["HX-Trigger"] = "refresh, done"
    return response


def redirect_to(request: Request, path: str) -> Response:
    return Response(status_code=204, headers={"HX-Redirect": get_path_prefix(request) + path})


def redirect_to_first_page(request: Request) -> Response:
    """Respond to a cursor with no items after it. Items before it may remain."""
    query = {name: value for name, value in request.query_params.items() if name != "after"}
    path = get_local_path(request.scope) + (f"?{urlencode(query)}" if query else "")
    if "hx-request" in request.headers:
        return redirect_to(request, path)
    return RedirectResponse(get_path_prefix(request) + path, 303)


def render_error_page(request: Request, problem: ProblemError) -> Response:
    status, from_htmx = problem.status_code, "hx-request" in request.headers
    if status == 401:
        response = render_sign_in_page(request, get_local_path(request.scope), request.url.query)
    elif from_htmx:
        response = render_template(request, "notice.html", status, text=problem.detail, tone="bad")
    else:
        response = render_template(request, "error.html", status, problem=problem)
    response.headers.update(problem.headers or {})
    if from_htmx and (status == 401 or (status == 404 and request.method == "GET")):
        response.headers["HX-Refresh"] = "true"
    elif from_htmx:
        response.headers.update(
            {"HX-Retarget": "#notice", "HX-Reswap": "innerHTML", "HX-Reselect": ".notice"}
        )
    return response


def render_sign_in_page(
    request: Request, path: str, query: str = "", failed: bool = False
) -> Response:
    redirect_path = f"{path}?{query}" if query else path
    return render_template(request, "sign_in.html", 401, then=redirect_path, failed=failed)


def render_template(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    base, path = get_path_prefix(request), get_local_path(request.scope)

    def build_link(**changes: Any) -> str:
        """This page, with some of its query changed."""
        query = {**request.query_params, **changes}
        encoded = urlencode({name: value for name, value in query.items() if value})
        return base + quote(path) + (f"?{encoded}" if encoded else "")

    html = _templates.get_template(template).render(
        base=base,
        path=path,
        link=build_link,
        query=defaultdict(str, request.query_params),
        **values,
    )
    return HTMLResponse(replace_surrogates(html), status)
