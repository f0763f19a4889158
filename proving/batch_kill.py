"""Run one batch through `kill -9`, and check its effects, ceiling and memory. Linux only.

python -m proving.batch_kill --items 100000 [--store URL]
"""

import argparse
import asyncio
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from delta_agents import Agent, Budget, Delta, action
from delta_agents.audit import check_store
from delta_agents.testing import ScriptedModel, call

KILL_FRACTIONS = (0.02, 0.06)
"""Both are before 10%, so that one process gives both readings of memory."""
CEILING_TOKENS_PER_ITEM = 250
_LINE_BYTES = 10


async def run_worker(store: str, effects_path: Path, item_count: int) -> None:
    """Submit the batch, and resolve each call that a kill interrupted, until the batch ends."""

    @action
    async def record_effect(number: int) -> str:
        """Append the number to a file, which is not idempotent."""
        with effects_path.open("a") as file:
            file.write(f"{number:09}\n")
        await asyncio.sleep(0.002)  # So that some kills come between the effect and its record.
        return "recorded"

    def build_reply(request):
        if request.messages[-1].role == "tool":
            return "done"
        return call("record_effect", number=int(request.messages[0].text))

    model = ScriptedModel(build_reply, max_output_tokens=64, keep_requests=0)
    async with Delta([Agent("clerk", actions=[record_effect])], model, store) as delta:
        # The constant covers the holds of the last calls, and those that a kill charges in full.
        ceiling = Budget(tokens=CEILING_TOKENS_PER_ITEM * item_count + 50_000)
        batch = await delta.submit_batch(map(str, range(item_count)), budget=ceiling)
        while not (progress := await batch.wait(timeout_ms=200)).status.ended:
            if progress.code == "budget_exhausted":
                break
            for unresolved in await delta.unresolved():
                with effects_path.open() as file:
                    happened = f"{unresolved.arguments['number']:09}\n" in file
                await delta.resolve(unresolved.id, happened=happened)
        outputs = Counter[str]()
        async for result in batch.results():
            outputs[result.output] += 1
        progress = await batch.get_progress()
    report = {
        "completed": outputs["done"],
        "spent_tokens": progress.spent.tokens,
        "ceiling_tokens": progress.budget.tokens,
        "peak_mb_at_end": read_peak_mb("self"),
    }
    print(json.dumps(report))


def read_peak_mb(process_id: int | str) -> float | None:
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())
    return match and round(int(match[1]) / 1024, 1)


def run_with_kills(store: str, directory: Path, item_count: int) -> dict[str, Any]:
    """Returns the measurements, with each violated guarantee in `problems`."""
    effects_path, started_at = directory / "effects.txt", time.monotonic()
    effects_path.write_text("")
    command = [sys.executable, "-m", "proving.batch_kill", "--store", store]
    command += ["--items", str(item_count), "--worker", str(effects_path)]

    def start_worker() -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])

    def wait_for_effects(worker: subprocess.Popen[bytes], fraction: float) -> None:
        expected_size = max(fraction * item_count * _LINE_BYTES, effects_path.stat().st_size + 1)
        while effects_path.stat().st_size < expected_size:
            if worker.poll() is not None:
                raise RuntimeError(f"the worker exited early with code {worker.returncode}")
            time.sleep(0.002)

    for fraction in KILL_FRACTIONS:
        with start_worker() as worker:
            try:
                wait_for_effects(worker, fraction)
            finally:
                worker.kill()
    with start_worker() as worker:
        try:
            wait_for_effects(worker, 0.1)
            early_peak_mb = read_peak_mb(worker.pid)
            report = json.loads(worker.communicate()[0])
        finally:
            worker.kill()
    seconds, effects = round(time.monotonic() - started_at, 1), effects_path.read_text().split()
    problems = list(map(str, asyncio.run(check_store(store))))
    if sorted(map(int, effects)) != list(range(item_count)):
        problems.append("an effect is missing or repeated")
    if report["completed"] != item_count:
        problems.append("an item did not complete")
    if report["spent_tokens"] > report["ceiling_tokens"]:
        problems.append("spend exceeds the ceiling")
    return report | {
        "peak_mb_at_10_percent": early_peak_mb,
        "effects": len(effects),
        "kills": len(KILL_FRACTIONS),
        "seconds": seconds,
        "problems": problems,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--store", help="An empty store. By default, a temporary SQLite file.")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        logging.disable(logging.WARNING)
        asyncio.run(run_worker(arguments.store, arguments.worker, arguments.items))
        return 0
    with tempfile.TemporaryDirectory() as directory:
        store = arguments.store or f"{directory}/delta.db"
        report = run_with_kills(store, Path(directory), arguments.items)
    print(json.dumps(report, indent=2))
    return bool(report["problems"])


if __name__ == "__main__":
    sys.exit(main())
