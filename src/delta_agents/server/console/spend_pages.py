"""The spend page and its CSV export."""

import asyncio
import calendar
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response

from delta_agents import limits
from delta_agents.records import Spend
from delta_agents.runtime.queries.spend_csv import format_spend_csv
from delta_agents.server.console import charts
from delta_agents.server.console.page_queries import ROWS_PER_PAGE, resolve_typed_key
from delta_agents.server.console.rendering import render_page
from delta_agents.server.web.routing import CurrentCaller, Routes

routes = Routes(include_in_schema=False)
Month = Annotated[str, Query(pattern=r"^([1-9][0-9]{3}-(0[1-9]|1[0-2]))?$")]


@routes("GET", "/spend", "read")
async def spend_page(
    request: Request,
    caller: CurrentCaller,
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    month: Month = "",
    unit: str = "",
    key: str = "",
    account: str = "",
    after: str | None = None,
) -> Response:
    delta, only_key = caller.delta, await resolve_typed_key(caller, key)
    since, until = _get_period(month, days)
    read_all_time = partial(delta.spend, key=only_key, account=account.strip() or None)
    read_period = partial(read_all_time, since=since, until=until)
    by_day = await read_period("day")
    total = charts.sum_spend(by_day)
    units = [*(money.currency for money in total.money), charts.TOKENS]
    unit = unit if unit in units else units[0]
    return await render_page(
        request,
        "spend.html",
        total=total,
        by_day=charts.build_daily_bars(by_day, unit, since, (until - since).days + 1),
        by_agent=charts.build_ranked_bars(await read_period("agent"), unit),
        by_model=charts.build_ranked_bars(await read_period("model"), unit),
        by_key=await read_period("key", limit=ROWS_PER_PAGE, after=after),
        by_month=(await read_all_time("month"))[::-1],
        accounts=[] if caller.token.key else await delta.accounts(include_members=False, limit=50),
        days=days,
        month=month,
        unit=unit,
        units=units,
        key=key,
        account=account,
        after=after,
    )


@routes("GET", "/spend.csv", "read")
async def export_spend(
    caller: CurrentCaller,
    days: Annotated[int | None, Query(ge=1, le=366)] = None,
    month: Month = "",
    key: str = "",
    account: str = "",
) -> Response:
    """One row per month and key. With neither `days` nor `month`, it covers all time."""
    only_key = await resolve_typed_key(caller, key)
    read_spend = partial(caller.delta.spend, key=only_key, account=account.strip() or None)
    since, until = _get_period(month, days or 1) if month or days else (date.min, date.max)
    rows: list[tuple[list[str], Spend]] = []
    for month_line in await read_spend("month", since=since, until=until):
        month_name = month_line.name or ""
        first_day, last_day = _get_month_range(month_name)
        read_page = partial(
            read_spend, "key", since=max(since, first_day), until=min(until, last_day)
        )
        cursor = None
        while True:
            page = await read_page(limit=limits.PAGE_SIZE, after=cursor)
            rows += [([month_name, line.name or ""], line) for line in page]
            if not (cursor := page.next):
                break
    text = await asyncio.to_thread(format_spend_csv, ["month", "key"], rows)
    return Response(
        text.encode("utf-8-sig"),  # Excel reads UTF-8 only after a byte order mark.
        media_type="text/csv",
        headers={"Content-Disposition": f'attachment; filename="spend-{month or "report"}.csv"'},
    )


def _get_period(month: str, days: int) -> tuple[date, date]:
    """Return the first and last UTC day of `month`, or if it is blank, of the last `days` days."""
    today = datetime.now(UTC).date()
    return _get_month_range(month) if month else (today - timedelta(days - 1), today)


def _get_month_range(month: str) -> tuple[date, date]:
    first_day = date.fromisoformat(f"{month}-01")
    _, day_count = calendar.monthrange(first_day.year, first_day.month)
    return first_day, first_day.replace(day=day_count)
