"""Run seeds: `python -m proving.simulator --help`."""

import argparse
import sys
import time
from collections import Counter
from contextlib import nullcontext

from proving.simulator import planted
from proving.simulator.run import simulate_seed


def main() -> int:
    parser = argparse.ArgumentParser("python -m proving.simulator", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one seed's event log")
    parser.add_argument("--crash", metavar="N:WHEN", help="replay with a crash, such as 12:after")
    parser.add_argument(
        "--every-commit",
        action="store_true",
        help="run each seed again with a crash before, and one after, each of its writes",
    )
    parser.add_argument("--bug", choices=sorted(planted.BUGS), help="plant this bug first")
    parser.add_argument("--planted", action="store_true", help="show that each bug is caught")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    if options.planted:
        return _detect_planted_bugs(seeds)
    with planted.BUGS[options.bug].planted() if options.bug else nullcontext():
        if options.replay is not None:
            return _replay_seed(options.replay, options.crash)
        return _run_seeds(seeds, options.every_commit)


def _run_seeds(seeds: range, every_commit: bool) -> int:
    counts, runs, broken, started = Counter(), 0, 0, time.process_time()
    for seed in seeds:
        crashes = simulate_seed(seed).crash_points if every_commit else []
        for crash in (None, *crashes):
            outcome = simulate_seed(seed, crash)
            counts += outcome.counts
            runs += 1
            if outcome.violations:
                broken += 1
                option = f" --crash {crash[0]}:{crash[1]}" if crash else ""
                print(f"--replay {seed}{option}: {outcome.violations[0]}", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    seconds = time.process_time() - started
    print(f"{len(seeds):,} seeds, {runs:,} runs, {seconds:.0f} s of CPU: {broken:,} broken")
    return int(broken > 0)


def _replay_seed(seed: int, crash: str | None) -> int:
    number, _, when = (crash or "").partition(":")
    outcome = simulate_seed(seed, (int(number), when) if crash else None)
    for at, task_id, agent, kind, data in outcome.journal:
        print(at - outcome.journal[0][0], task_id, agent, kind, data[:400])
    for observation in outcome.observations:
        print(*(part for part in observation if part))
    print(*outcome.violations, f"fingerprint {outcome.fingerprint}", sep="\n")
    return int(bool(outcome.violations))


def _detect_planted_bugs(seeds: range) -> int:
    missed = 0
    for name, bug in planted.BUGS.items():
        caught = bug.find_violation(seeds)
        missed += caught is None
        print(f"{name}: " + (f"seed {caught[0]}: {caught[1]}" if caught else "MISSED"), flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
