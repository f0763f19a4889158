import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from proving.simulator.planted import BUGS, Edit, StaleBugError
from proving.simulator.run import simulate_seed

REGRESSION_SEEDS = (121, 495, 579, 611, 625, 653, 946, 1241, 4369, 6101)


def test_no_guarantee_breaks_under_every_kind_of_fault():
    counts, broken = Counter(), {}
    for seed in (*range(100), *REGRESSION_SEEDS):
        outcome = simulate_seed(seed)
        counts += outcome.counts
        if outcome.violations:
            broken[seed] = outcome.violations[0]
    assert broken == {}, "see one with: python -m proving.simulator --replay SEED"
    faults = {
        "crash before a commit", "crash after a commit", "failed write", "rerun transaction",
        "delayed commit", "lost answer", "lost lease", "kill", "shutdown", "clock jump",
        "erasure", "occurrence",
    }  # fmt: skip
    entries = {
        "model_error", "call_lost", "call_resolved", "call_refused", "approval_decided", "paused",
        "compensation_called", "compensation_released",
        "subtask_queued", "cost_corrected", "recovered", "step_started", "aborted", "completed",
        "waiting", "wait_started", "handed_off", "state_changed", "call_deferred",
        "hook_model_call", "hook_model_settled", "model_hold_changed",
    }  # fmt: skip
    assert faults | {f"entry {kind}" for kind in entries} <= counts.keys()


def test_no_guarantee_breaks_with_a_crash_before_or_after_any_commit():
    # Few seeds qualify, so the search starts at one that does while the scenarios are unchanged.
    seed = next(seed for seed in range(606, 2000) if _is_short_and_eventful(simulate_seed(seed)))
    outcomes = {crash: simulate_seed(seed, crash) for crash in simulate_seed(seed).crash_points}
    assert {crash: each.violations for crash, each in outcomes.items() if each.violations} == {}
    assert {each.counts["planned crash"] for each in outcomes.values()} == {1}


def _is_short_and_eventful(outcome):
    paid = any(deed.name == "pay" for deed in outcome.observations)
    return len(outcome.crash_points) <= 80 and paid and outcome.counts["entry subtask_started"]


def test_a_seed_replays_exactly_in_another_process():
    source = (
        "from proving.simulator.run import simulate_seed\n"
        "print(*(simulate_seed(seed).fingerprint for seed in reversed(range(15))))"
    )
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", source],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        text=True,
    )
    here = [simulate_seed(seed).fingerprint for seed in range(15)]
    assert elsewhere.split() == here[::-1]
    assert len(set(here)) == 15


@pytest.mark.parametrize("name", BUGS)
def test_the_simulator_catches_a_planted_bug(name):
    caught = BUGS[name].find_violation(range(1000))
    assert caught is not None
    assert caught[1] not in simulate_seed(caught[0]).violations


@pytest.mark.parametrize(
    "function",
    [
        "runtime.worker.runner.TaskRunner.owns_task",
        "runtime.worker.runner.TaskRunner.gone",
        "gone.owns",
    ],
)
def test_a_bug_whose_place_has_changed_says_so_instead_of_passing_for_missed(function):
    with pytest.raises(StaleBugError, match=function), Edit(function, "no such code", "").applied():
        pass
