"""The target of each measurement. Ratios are computed within one run."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from catalog import IN_MEMORY_PEERS, LANGGRAPH_SQLITE, POSTGRES_PEERS, SQLITE_PEERS, STORES
from results import Results

_OPERATORS = {"≥": operator.ge, ">": operator.gt, "≤": operator.le, "<": operator.lt}
_SEARCHES = "common rare missing rare_hot_key missing_hot_key missing_small_key"
_PAGES = (
    "api_tasks api_failed api_by_key api_task api_approvals api_roster api_spend metrics"
    " console_tasks console_task console_approvals console_unresolved console_roster console_mail"
    " console_spend"
)


class Row(NamedTuple):
    workload: str
    measure: str
    ours: str
    against: str
    ratio: str
    target: str
    met: str


@dataclass(frozen=True)
class Target:
    """`threshold` is a limit such as `≤ 1000`, a ratio such as `≥ 5x`, or empty for no target.

    With `≥` or `>`, the ratio is the speedup of `peer` over the best of `baseline_peers`. With `≤`
    or `<`, it is the cost of `peer` divided by theirs. `base_key` and `base_workload` select the
    baseline measurement if it differs from `key` and `workload`.
    """

    workload: str
    measure: str
    peer: str
    key: str
    threshold: str = ""
    baseline_peers: tuple[str, ...] = ()
    base_key: str | None = None
    base_workload: str | None = None

    def evaluate(self, results: Results) -> Row:
        ours = results.get_value(self.workload, self.peer, self.key)
        status = results.get_status(self.workload, self.peer)
        title = f"{self.measure}, `{self.peer}`"
        row = Row(self.workload, title, format_number(ours), "", "", self.threshold, "")
        if ours is None:
            return row._replace(met="not measured" if status == "ok" else status)
        if not self.threshold:
            return row
        rule, limit = self.threshold.split()
        figure = ours
        if limit.endswith("x"):
            if not (baselines := self._get_baselines(results)):
                return row._replace(met="nothing to compare with")
            is_rate = self.key.endswith("_per_s")
            base, baseline_peer = (max if is_rate else min)(baselines)
            figure = base / ours if rule in "≥>" and not is_rate else ours / base
            against = format_number(base) + (
                f" (`{baseline_peer}`)" if baseline_peer != self.peer else ""
            )
            row = row._replace(against=against, ratio=f"{figure:.2f}x")
        met = _OPERATORS[rule](figure, float(limit.removesuffix("x").replace(",", "")))
        return row._replace(met=status if status != "ok" else "yes" if met else "**no**")

    def _get_baselines(self, results: Results) -> list[tuple[float, str]]:
        workload, key = self.base_workload or self.workload, self.base_key or self.key
        peer_values = [
            (results.get_value(workload, peer, key), peer)
            for peer in self.baseline_peers or [self.peer]
        ]
        return [(value, peer) for value, peer in peer_values if value]


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):.3g}"


def _iter_peer_targets() -> Iterator[Target]:
    memory, sqlite, postgres = "delta_memory", "delta_sqlite", "delta_postgres"
    for loop, durable in (("loop10", "≥ 10x"), ("loop100", "≥ 10x"), ("http10", "≥ 6x")):
        yield Target(loop, "µs a step", sqlite, "us", durable, SQLITE_PEERS)
        yield Target(loop, "µs a step", memory, "us", "≥ 2x", IN_MEMORY_PEERS)
    yield Target("loop10", "µs a step", postgres, "us", "≥ 5x", POSTGRES_PEERS)
    rate = "steps a second"
    yield Target("swarm", rate, sqlite, "steps_per_s", "≥ 25x", SQLITE_PEERS)
    yield Target("swarm", rate, sqlite, "steps_per_s", "> 1x", ("agno",))
    yield Target("swarm", rate, postgres, "steps_per_s", "≥ 15x", POSTGRES_PEERS)
    yield Target("swarm5000", rate, sqlite, "steps_per_s", "≥ 1.5x", ("agno",))
    yield Target("swarm5000", "peak MB", sqlite, "peak_mb", "≤ 0.5x", ("agno",))
    yield Target("swarm5000", "the loop's worst stall, ms", sqlite, "stall_ms", "≤ 100")
    yield Target("swarm5000", "the loop's worst stall, ms", "agno", "stall_ms")
    yield Target("conversations", "turns a second", sqlite, "turns_per_s", "≥ 5x", LANGGRAPH_SQLITE)
    yield Target("abort_in_swarm", "median abort, ms", sqlite, "abort_ms")
    yield Target("abort_in_swarm", "slowest abort, ms", sqlite, "worst_abort_ms", "≤ 250")
    frameworks = (*IN_MEMORY_PEERS, *SQLITE_PEERS)
    yield Target("import", "ms to import and build", sqlite, "ms", "≥ 2x", ("agno",))
    yield Target("import", "ms with a first task", sqlite, "first_answer_ms", "≥ 2x", frameworks)
    yield Target("stored", "bytes a step", sqlite, "bytes_per_step", "≤ 1,000")
    for baseline_peer in ("langgraph_sqlite", "dbos_sqlite"):
        yield Target("workflow", "µs a step", sqlite, "us", "≥ 3x", (baseline_peer,))
    for wire in ("chat", "responses", "anthropic"):
        for unit, key in (("step", "cpu_us"), ("chunk", "chunk_us")):
            title = f"{wire}: CPU µs a {unit}"
            yield Target("wires", title, memory, f"{wire}_{key}", "≤ 0.5x", ("pydantic_ai",))
    yield Target(
        "cli_start", "`delta-agents tasks` against a bare import, ms", sqlite, "ms", "> 1x",
        (*IN_MEMORY_PEERS, "bare"), base_workload="peer_import",
    )  # fmt: skip


def _iter_store_targets(peer: str) -> Iterator[Target]:
    def make_ratio_target(workload: str, measure: str, key: str, goal: str, base: str) -> Target:
        return Target(workload, measure, peer, key, goal, base_key=base)

    def make_size_target(workload: str, measure: str, name: str, goal: str) -> Target:
        return make_ratio_target(workload, measure, f"{name}_big_us", goal, f"{name}_small_us")

    yield make_ratio_target(
        "late_step", "late against early step, µs", "late_us", "≤ 1.2x", "early_us"
    )
    yield make_ratio_target(
        "late_turn", "turn 200 against turn 5, µs", "late_us", "≤ 1.5x", "early_us"
    )
    yield make_ratio_target(
        "team", "delegation against a step, µs", "delegation_us", "≤ 4x", "step_us"
    )
    yield Target("team", "a step that sends mail, µs", peer, "mail_us")
    for slow, title in (("model", "model"), ("async", "async action"), ("sync", "sync action")):
        yield Target("deadline", f"ms to fail a slow {title}", peer, f"{slow}_ms", "≤ 150")
    for call in ("roster", "inbox", "message", "send"):
        yield make_size_target("big_store", f"`{call}`, big against empty, µs", call, "≤ 1.5x")
    for search in _SEARCHES.split():
        measure = f"`tasks(text=)` in 100,000 tasks, {search}, µs"
        yield Target("big_store", measure, peer, f"search_{search}_us")
    yield make_size_target("recall", "100,000 against 10,000 memories, µs", "recall", "≤ 2x")
    for page in _PAGES.split():
        yield make_size_target("pages", f"{page}: 100,000 against 100 tasks, µs", page, "≤ 2x")
    yield Target("failover", "seconds until a dead worker's tasks move", peer, "seconds", "≤ 15")
    yield Target("remote_abort", "ms to stop a remote grandchild", peer, "ms", "≤ 1,000")
    yield Target("recovery", "seconds to finish 10,000 interrupted tasks", peer, "big_seconds")
    yield make_ratio_target(
        "recovery", "10,000 against 1,000, µs a task", "big_us", "≤ 1.5x", "small_us"
    )
    yield Target("sweep", "worst growth of time per unit of work", peer, "growth", "≤ 1.5")


def _iter_single_store_targets() -> Iterator[Target]:
    sqlite, postgres = "delta_sqlite", "delta_postgres"
    for kind in ("blocked", "queued"):
        yield Target("waiting", f"MB added by 10,000 {kind}", sqlite, f"{kind}_mb", "< 50")
    yield Target(
        "late_http_step", "step 500 against step 5, CPU µs", sqlite, "late_us", "≤ 1.2x",
        base_key="early_us",
    )  # fmt: skip
    yield Target("late_turn", "bytes a turn", sqlite, "bytes_per_turn")
    yield Target("commits", "commits a step", sqlite, "plain", "≤ 2")
    yield Target("commits", "with an estimate and a risk", sqlite, "learning", "≤ 2")
    yield Target(
        "pickup", "submit to first model call against a step, µs", postgres, "pickup_us", "< 10x",
        base_key="step_us",
    )  # fmt: skip
    for measure, key in {
        "steps a second, one worker": "one_steps_per_s",
        "steps a second, two workers": "two_steps_per_s",
        "database CPU µs a step": "database_cpu_us",
        "worker CPU µs a step": "worker_cpu_us",
        "busy workers that one database core supports": "workers_per_core",
    }.items():
        yield Target("workers", measure, postgres, key)
    yield Target(
        "served", "ten-step task over HTTP against in process, µs", sqlite, "http_us", "≤ 1.5x",
        base_key="direct_us",
    )  # fmt: skip
    yield Target(
        "streams", "idle statements a second, 500 streams against 1", sqlite, "many_statements",
        "≤ 2x", base_key="one_statements",
    )  # fmt: skip
    yield Target(
        "streams", "ms to reach 500 readers, with and without a stalled one", sqlite, "stuck_ms",
        "≤ 1.5x", base_key="free_ms",
    )  # fmt: skip
    yield Target("plans", "statements that scan a growing table", sqlite, "scans", "≤ 0")


TARGETS = [
    *_iter_peer_targets(),
    *(target for store in STORES for target in _iter_store_targets(store)),
    *_iter_single_store_targets(),
]
