"""Turn the JSON of one or more runs into Markdown tables, and an SVG chart."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from catalog import INTERFACES, PEERS, STORES, WORKLOADS
from chart import render_chart
from results import Results
from targets import TARGETS, Row, format_number

COLUMNS = [
    ("loop10", "us", "µs/step"),
    ("loop100", "us", "µs/step"),
    ("http10", "us", "µs/step"),
    ("http10", "cpu_us", "CPU µs/step"),
    ("swarm", "steps_per_s", "steps/s"),
    ("swarm", "peak_mb", "peak MB"),
    ("import", "ms", "ms"),
    ("import", "first_answer_ms", "+ first task, ms"),
    ("stored", "bytes_per_step", "bytes/step"),
]


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join(lines) if len(lines) > 2 else ""


def evaluate_targets(results: Results) -> list[Row]:
    """A row for each target whose workload was run, in the order of the workloads."""
    measured_targets = [
        target for target in TARGETS if target.peer in results.cells.get(target.workload, ())
    ]
    measured_targets.sort(key=lambda target: list(WORKLOADS).index(target.workload))
    return [target.evaluate(results) for target in measured_targets]


def format_targets_table(results: Results) -> str:
    rows = [row._replace(workload=f"`{row.workload}`") for row in evaluate_targets(results)]
    return format_table([name.capitalize() for name in Row._fields], rows, labels=2)


def format_peers_table(results: Results) -> str:
    def format_cell(workload: str, peer: str, key: str) -> str:
        value, status = results.get_value(workload, peer, key), results.get_status(workload, peer)
        if status in ("ok", "not run"):
            return format_number(value)
        return status if value is None else f"{format_number(value)} ({status})"

    columns = [column for column in COLUMNS if column[0] in results.cells]
    return format_table(
        ["Peer", *(f"`{workload}` {unit}" for workload, _, unit in columns)],
        [
            [f"`{peer}`", *(format_cell(workload, peer, key) for workload, key, _ in columns)]
            for peer in PEERS
            if any(peer in results.cells[workload] for workload, _, _ in columns)
        ],
    )


def format_sweep_table(results: Results, peer: str) -> str:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for sample in results.get_samples("sweep", peer):
        label = sample["feature"], f"{sample['size']:,} {sample['unit']}"
        cell_text = "error"
        if "growth" in sample:
            cell_text = f"{format_number(sample['ms'])} → {format_number(sample['ms_10x'])}"
        rows.setdefault(label, {})[sample["interface"]] = cell_text
    return format_table(
        ["Feature", "Usual size", *INTERFACES],
        [
            [*label, *(cells.get(interface, "-") for interface in INTERFACES)]
            for label, cells in rows.items()
        ],
        labels=2,
    )


def render_markdown(results: Results) -> str:
    sections = {
        "Environment": ", ".join(f"{key} {value}" for key, value in results.environment.items()),
        "Peers": format_peers_table(results),
        "Targets": format_targets_table(results),
    }
    for peer in STORES:
        title = f"Sweep on `{peer}`: ms at the usual size → at ten times that"
        sections[title] = format_sweep_table(results, peer)
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in sections.items() if body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="later files override earlier ones")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="write the chart here")
    args = parser.parse_args()
    results = Results.read_files(args.files)
    print(render_markdown(results))
    if args.svg:
        args.svg.write_text(render_chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
