"""Soak both stores: `python -m proving.soak --help`."""

import argparse
import asyncio
import logging
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from proving.soak import resource_usage
from proving.soak.faults import is_small_disk
from proving.soak.run import Report, Soak
from proving.soak.server import Server


def main() -> int:
    parser = argparse.ArgumentParser("python -m proving.soak", description=__doc__)
    parser.add_argument("--store", choices=("sqlite", "postgres"), help="by default, both in turn")
    parser.add_argument("--kills", type=int, default=500, help="for each store")
    parser.add_argument("--steady", type=float, metavar="MINUTES", help="watch for leaks instead")
    parser.add_argument("--rate", type=float, default=2, help="goals a second, when steady")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="chooses the team and the goals")
    parser.add_argument(
        "--small-disk", type=Path, metavar="FOLDER", help="keep the store here, and fill it up"
    )
    parser.add_argument(
        "--libfaketime", type=Path, metavar="FILE", help="make PostgreSQL's own clock jump too"
    )
    options = parser.parse_args()
    if options.small_disk and not is_small_disk(options.small_disk):
        parser.error("--small-disk must be the mount point of a file system of 1 GiB or less")
    if options.libfaketime and not options.libfaketime.is_file():
        parser.error("--libfaketime must be the path of libfaketime.so.1")
    logging.disable(logging.ERROR)
    broken = 0
    for kind in [options.store] if options.store else ["sqlite", "postgres"]:
        report = _run_soak(kind, options)
        broken += len(report.violations)
        _print_report(kind, report)
    return int(broken > 0)


def _run_soak(kind: str, options: argparse.Namespace) -> Report:
    with ExitStack() as stack:
        if kind == "sqlite":
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir=options.small_disk))
            store, server = str(Path(directory, "delta.db")), None
        else:
            server = stack.enter_context(Server(options.small_disk, options.libfaketime))
            store = server.store
        soak = Soak(store, options.seed, options.workers)
        if options.steady:
            return asyncio.run(soak.run_steadily(60 * options.steady, options.rate))
        return asyncio.run(soak.run_with_faults(options.kills, server, options.small_disk))


def _print_report(kind: str, report: Report) -> None:
    for name, count in sorted(report.counts.items()):
        print(f"{count:>12,}  {name}")
    for number, quarter in enumerate(
        resource_usage.get_quarter_medians(report.samples) if report.samples else (), 1
    ):
        figures = ", ".join(f"{name} {value:.1f}" for name, value in quarter._asdict().items())
        print(f"quarter {number}: {figures}")
    print(f"{report.format_violations()}{kind}: {len(report.violations):,} broken", flush=True)


if __name__ == "__main__":
    sys.exit(main())
