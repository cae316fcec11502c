"""The result of `run_and_compare` and `run_model`."""

from __future__ import annotations

import dataclasses

from tensorprint.api.results import Comparison, ReportedResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.styles import Line
from tensorprint.reports.comparison.records import KEYWORDS, Leaf
from tensorprint.reports.harness import runs


@dataclasses.dataclass(frozen=True, repr=False)
class RunResult(ReportedResult):
    """The result of `run_and_compare` or `run_model`. `str()` gives the report.

    `comparison` is None if a function raised before there was anything to compare.
    """

    ok: bool
    comparison: Comparison | None
    seed: int
    _run: runs.Run

    @classmethod
    def _of(cls, run: runs.Run) -> RunResult:
        comparison = None if run.record is None else Comparison._of(run.record)
        return cls(run.ok, comparison, run.seed, run)

    def _report_lines(self, config: TensorPrintConfig) -> list[Line]:
        return runs.report(self._run, config, KEYWORDS)

    def _failed_comparison(self) -> Comparison | None:
        return self.comparison

    def _pictured_leaf(self) -> Leaf | None:
        return None if self.comparison is None else self.comparison._pictured_leaf()
