"""The outcome of an evaluation, and its table."""

from dataclasses import dataclass
from io import StringIO
from typing import Any

from pydantic_evals.reporting import EvaluationReport
from rich.console import Console
from rich.table import Table
from rich.text import Text

from delta_agents.engine.replay.recording import Recording
from delta_agents.engine.replay.results import format_cost
from delta_agents.governance.cost import Cost
from delta_agents.text import truncate_text

type Report = EvaluationReport[Recording, Any, Any]


@dataclass(frozen=True, slots=True)
class CaseOutcome:
    goal: str
    failures: tuple[str, ...]
    spent: Cost | None
    """None if the replay raised."""


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The pydantic-evals reports of one or two versions."""

    report: Report
    baseline: Report | None
    billed: Cost
    """What the model requests of both versions cost."""

    @property
    def failures(self) -> dict[str, tuple[str, ...]]:
        """By case name, the failed assertions and the errors of the evaluated version."""
        outcomes = list_outcomes(self.report)
        return {name: case.failures for name, case in outcomes.items() if case.failures}

    @property
    def exit_code(self) -> int:
        """1 if a case of the evaluated version failed or did not run, else 0."""
        return int(bool(self.failures or self.report.report_evaluator_failures))

    def summarize_cases(self) -> dict[str, Any]:
        """Collect the verdicts, without the recordings.

        Returns:
            `exit_code`, `billed`, and the cases of `candidate` and `baseline` by name.
        """
        return {
            "exit_code": self.exit_code,
            "billed": self.billed,
            "candidate": list_outcomes(self.report),
            "baseline": None if self.baseline is None else list_outcomes(self.baseline),
        }

    def render_table(self, width: int = 140) -> str:
        """Draw one row per case, with the verdict and cost of each version.

        Args:
            width: In characters.

        Returns:
            Plain text, in which the control characters of goals and answers are escaped.
        """
        versions = {r.name: list_outcomes(r) for r in (self.baseline, self.report) if r is not None}
        table = Table()
        for heading in ("Case", "Goal", *map(str.title, versions), "Failures"):
            table.add_column(heading, overflow="fold")
        for name, case in versions[self.report.name].items():
            verdicts = [_format_verdict(outcomes[name]) for outcomes in versions.values()]
            cells = [name, truncate_text(case.goal, 60), *verdicts]
            failures = "\n".join(_escape_text(truncate_text(line, 600)) for line in case.failures)
            table.add_row(*(Text(_escape_text(cell)) for cell in cells), Text(failures))
        totals = [
            f"{sum(not case.failures for case in outcomes.values())} of {len(outcomes)} passed"
            for outcomes in versions.values()
        ]
        table.add_section()
        table.add_row("Total", "", *totals, "")
        output = StringIO()
        Console(file=output, width=width, color_system=None).print(table)
        return f"{output.getvalue()}Billed: {format_cost(self.billed)}"


def list_outcomes(report: Report) -> dict[str, CaseOutcome]:
    outcomes = {}
    for case in report.cases:
        failures = [
            f"{name}: {assertion.reason or 'failed'}"
            for name, assertion in case.assertions.items()
            if not assertion.value
        ]
        failures += [f"{error.name}: {error.error_message}" for error in case.evaluator_failures]
        outcomes[case.name] = CaseOutcome(case.inputs.goal, tuple(failures), case.output.spent)
    for failure in report.failures:
        outcomes[failure.name] = CaseOutcome(failure.inputs.goal, (failure.error_message,), None)
    return outcomes


def _format_verdict(case: CaseOutcome) -> str:
    if case.spent is None:
        return "ERROR"
    return f"{'FAIL' if case.failures else 'pass'}, {format_cost(case.spent)}"


def _escape_text(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
