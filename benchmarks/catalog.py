"""The peers, and which of them run each workload."""

from dataclasses import dataclass

DELTA_PEERS = ("delta_memory", "delta_sqlite", "delta_postgres")
STORES = ("delta_sqlite", "delta_postgres")
SQLITE = ("delta_sqlite",)
POSTGRES = ("delta_postgres",)
IN_MEMORY_PEERS = ("agno", "langgraph", "openai_agents", "pydantic_ai")
LANGGRAPH_SQLITE = ("langgraph_sqlite", "langgraph_sqlite_delta")
SQLITE_PEERS = (*LANGGRAPH_SQLITE, "pydantic_ai_dbos")
POSTGRES_PEERS = ("langgraph_postgres", "pydantic_ai_dbos_postgres")
SERVERLESS = ("delta_memory", "delta_sqlite", *IN_MEMORY_PEERS, *SQLITE_PEERS)
AGENT_PEERS = (*DELTA_PEERS, *IN_MEMORY_PEERS, *SQLITE_PEERS, *POSTGRES_PEERS)
PEERS = (*AGENT_PEERS, "bare", "dbos_sqlite")
SINGLE_ROUND_PEERS = ("openai_agents", "pydantic_ai_dbos", "pydantic_ai_dbos_postgres")
"""Slow peers that are the baseline of no target. They run only in the first round."""
INTERFACES = ("async", "sync", "http", "cli")
LARGE_SWARM_SIZE = 5000


@dataclass(frozen=True)
class Workload:
    peers: tuple[str, ...]
    jobs: tuple[str, ...]
    """Each is `module.function[:argument...]` under `workloads/` and runs in its own process."""
    provider: str | None = None
    """The script that serves the model. With none, the model is in process."""
    timeout_seconds: int = 60
    """The total for all jobs of one peer."""
    rounds: int = 1
    """Rounds interleave the peers, so that drift in machine speed affects all equally."""


def _make_workload(peers: tuple[str, ...], *jobs: str, **options: object) -> Workload:
    return Workload(peers, jobs, **options)


WORKLOADS = {
    "loop10": _make_workload(AGENT_PEERS, "comparisons.measure_loop:10", rounds=5),
    "loop100": _make_workload(SERVERLESS, "comparisons.measure_loop:100", rounds=5),
    "http10": _make_workload(
        (*SERVERLESS, "bare"), "comparisons.measure_loop:10", provider="fake_provider.py", rounds=4
    ),
    "swarm": _make_workload(AGENT_PEERS, "comparisons.measure_swarm:200", rounds=2),
    "swarm5000": _make_workload(
        ("delta_sqlite", "agno"),
        f"comparisons.measure_swarm:{LARGE_SWARM_SIZE}",
        timeout_seconds=120,
        rounds=2,
    ),
    "conversations": _make_workload(
        (*SQLITE, *LANGGRAPH_SQLITE),
        "comparisons.measure_conversations:200:20",
        provider="fake_provider.py",
        timeout_seconds=900,
    ),
    "abort_in_swarm": _make_workload(
        SQLITE, f"engine.measure_abort_in_swarm:{LARGE_SWARM_SIZE}", timeout_seconds=120
    ),
    "import": _make_workload(
        (*SERVERLESS, "bare"),
        "comparisons.cache_bytecode",
        "comparisons.measure_startup",
        provider="fake_provider.py",
        rounds=4,
    ),
    "stored": _make_workload(
        (*SQLITE, *SQLITE_PEERS), *(f"comparisons.measure_storage:{n}" for n in (0, 100, 200))
    ),
    "workflow": _make_workload(
        (*SQLITE, "langgraph_sqlite", "dbos_sqlite"), "comparisons.measure_workflow", rounds=3
    ),
    "wires": _make_workload(
        ("delta_memory", "delta_sqlite", "pydantic_ai"),
        "comparisons.measure_wire_formats",
        provider="wire_provider.py",
        rounds=2,
    ),
    "late_step": _make_workload(("delta_memory", *STORES), "engine.measure_late_step"),
    "late_http_step": _make_workload(
        SQLITE, "engine.measure_late_http_step:500", provider="fake_provider.py"
    ),
    "late_turn": _make_workload(
        STORES, "conversations.measure_turn_growth:200", timeout_seconds=120
    ),
    "team": _make_workload(STORES, "engine.measure_team"),
    "waiting": _make_workload(
        SQLITE, "engine.measure_waiting:blocked", "engine.measure_waiting:queued"
    ),
    "commits": _make_workload(SQLITE, "engine.count_commits"),
    "deadline": _make_workload(STORES, "engine.measure_deadline"),
    "big_store": _make_workload(
        STORES, "large_stores.measure_team", "large_stores.measure_search", timeout_seconds=240
    ),
    "recall": _make_workload(STORES, "large_stores.measure_recall"),
    "pages": _make_workload(STORES, "large_stores.measure_pages", timeout_seconds=120),
    "pickup": _make_workload(POSTGRES, "workers.measure_pickup"),
    "workers": _make_workload(POSTGRES, "workers.measure_throughput"),
    "failover": _make_workload(STORES, "workers.measure_failover"),
    "remote_abort": _make_workload(STORES, "workers.measure_remote_abort"),
    "recovery": _make_workload(STORES, "workers.measure_recovery", timeout_seconds=240),
    "served": _make_workload(SQLITE, "serving.measure_http_task"),
    "streams": _make_workload(SQLITE, "serving.measure_streams"),
    "cli_start": _make_workload(SQLITE, "serving.measure_cli_start"),
    "peer_import": _make_workload((*IN_MEMORY_PEERS, "bare"), "comparisons.measure_import"),
    "plans": _make_workload(SQLITE, "sweep.check_query_plans"),
    "sweep": _make_workload(STORES, "sweep.measure_features", timeout_seconds=900),
}
