"""Start the servers, and run each job in a separate process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

lazy import psycopg

from job import BENCHMARKS_DIRECTORY
from results import Cell
lazy from support.postgres import Cluster

TESTS_DIRECTORY = BENCHMARKS_DIRECTORY.parent / "tests"
ENV = os.environ | {
    "AGNO_TELEMETRY": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Otherwise `import` would time the compiler.
    "no_proxy": "127.0.0.1",
}


@contextmanager
def start_provider(script: str) -> Iterator[str]:
    """Start a fake provider and yield its base URL."""
    command, env = (
        [sys.executable, str(BENCHMARKS_DIRECTORY / script)],
        ENV | {"PYTHONPATH": str(TESTS_DIRECTORY)},
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.terminate()


@contextmanager
def start_postgres() -> Iterator[str]:
    """Start a temporary server that syncs every commit, and yield its URL."""
    sys.path.append(str(TESTS_DIRECTORY))
    with Cluster(durable=True) as server:
        with psycopg.connect(server.url) as connection:
            for setting in ("fsync", "synchronous_commit", "full_page_writes"):
                if connection.execute(f"SHOW {setting}").fetchone() != ("on",):
                    raise RuntimeError(f"the PostgreSQL server is not durable: {setting} is off")
        yield server.url


def run_cell(
    peer: str, jobs: Sequence[str], servers: Mapping[str, str], timeout_seconds: float = 60
) -> Cell:
    """Run the jobs within `timeout_seconds` in total. Samples emitted before a failure are kept."""
    started = time.monotonic()
    status, samples = "ok", []
    for job in jobs:
        status, output = _run_job(peer, job, servers, started + timeout_seconds - time.monotonic())
        samples += [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
        if status != "ok":
            break
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "samples": samples}


def _run_job(
    peer: str, job: str, servers: Mapping[str, str], timeout_seconds: float
) -> tuple[str, bytes]:
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(
            [sys.executable, "job_runner.py", peer, job, directory],
            cwd=BENCHMARKS_DIRECTORY,
            env=ENV | dict(servers),
            stdout=subprocess.PIPE,
            process_group=0,
        ) as process,
    ):
        try:
            output, _ = process.communicate(timeout=timeout_seconds)
        except subprocess.TimeoutExpired as expired:
            return "timeout", expired.stdout or b""
        finally:
            with suppress(ProcessLookupError):  # Also ends the workers that the job started.
                os.killpg(process.pid, signal.SIGKILL)
        return "error" if process.returncode else "ok", output
