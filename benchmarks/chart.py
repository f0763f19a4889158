"""Bar charts of the headline workloads, as one SVG."""

from collections.abc import Iterator
from html import escape

from catalog import IN_MEMORY_PEERS, POSTGRES_PEERS, SQLITE_PEERS
from results import Results
from targets import format_number

DISPLAY_NAMES = {
    "delta_memory": "Delta Agents",
    "delta_sqlite": "Delta Agents",
    "delta_postgres": "Delta Agents",
    "agno": "Agno",
    "langgraph": "LangGraph",
    "langgraph_sqlite": "LangGraph",
    "langgraph_sqlite_delta": "LangGraph, delta channel",
    "langgraph_postgres": "LangGraph",
    "openai_agents": "OpenAI Agents SDK",
    "pydantic_ai": "Pydantic AI",
    "pydantic_ai_dbos": "Pydantic AI + DBOS",
    "pydantic_ai_dbos_postgres": "Pydantic AI + DBOS",
}
GROUPS = {
    "Durable on SQLite": ("delta_sqlite", *SQLITE_PEERS),
    "Durable on PostgreSQL": ("delta_postgres", *POSTGRES_PEERS),
    "In memory": ("delta_memory", *IN_MEMORY_PEERS),
}
MEASURES = [
    ("loop10", "us", "One task: µs a step (less is better)"),
    ("swarm", "steps_per_s", "200 tasks at once: steps a second (more is better)"),
]
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE_HEIGHT, MARGIN = 440, 170, 200, 22, 16
STYLE = (
    "text{font:13px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600}"
    "rect{fill:#9aa4af}.ours{fill:#2f6feb}.page{fill:#fff}"
)


def _render_panel(bars: list[tuple[float, str]], left: int, top: int) -> Iterator[str]:
    max_value = max(value for value, _ in bars)
    for row, (value, peer) in enumerate(bars):
        x, y, width = (
            left + LABEL_WIDTH,
            top + row * LINE_HEIGHT,
            max(BAR_WIDTH * value / max_value, 1),
        )
        css_class = "ours" if peer.startswith("delta_") else "peer"
        label = format_number(value)
        yield f'<text x="{x - 8}" y="{y}" text-anchor="end">{escape(DISPLAY_NAMES[peer])}</text>'
        yield (
            f'<rect class="{css_class}" x="{x}" y="{y - 12}"'
            f' width="{width:.1f}" height="15" rx="2"/>'
        )
        yield f'<text x="{x + width + 6:.1f}" y="{y}">{label}</text>'


def render_chart(results: Results) -> str:
    parts, bottom = [], 0
    for column, (workload, key, title) in enumerate(MEASURES):
        left, y = MARGIN + column * PANEL_WIDTH, MARGIN + 12
        parts.append(f'<text class="title" x="{left}" y="{y}">{title}</text>')
        for group, peers in GROUPS.items():
            peer_values = [(results.get_value(workload, peer, key), peer) for peer in peers]
            if bars := [(value, peer) for value, peer in peer_values if value]:
                y += LINE_HEIGHT + 10
                parts.append(f'<text class="title" x="{left}" y="{y}">{group}</text>')
                parts += _render_panel(
                    sorted(bars, reverse=key.endswith("_per_s")), left, y + LINE_HEIGHT
                )
                y += LINE_HEIGHT * len(bars)
        bottom = max(bottom, y + MARGIN)
    view_box = f"0 0 {2 * MARGIN + len(MEASURES) * PANEL_WIDTH} {bottom}"
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{view_box}" role="img">'
        f"<title>Delta Agents and its peers. Each group has its own scale.</title>"
        f'<style>{STYLE}</style><rect class="page" width="100%" height="100%" rx="6"/>'
    )
    return "\n".join([head, *parts, "</svg>\n"])
