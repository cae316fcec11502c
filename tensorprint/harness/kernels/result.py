"""The result that `check_kernel` returns."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorprint.api.results import Comparison, Finding, ReportedResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line
from tensorprint.reports import json
from tensorprint.reports.comparison.records import Leaf
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.report import report
from tensorprint.reports.harness.kernels.run import KernelRun, Verdict


@dataclasses.dataclass(frozen=True, repr=False)
class KernelCheck(ReportedResult):
    """The verdict on a kernel. `str()` gives the report.

    `error_ratio` is the error divided by its tolerance. It and `comparison` are None if a function
    raised. For a pass, `sensitivity` is the smallest relative error that would have failed. For a
    failure, `inputs` holds inputs that reproduce it.
    """

    verdict: Verdict
    error_ratio: float | None
    sensitivity: float | None
    findings: tuple[Finding, ...]
    comparison: Comparison | None
    inputs: Any = dataclasses.field(compare=False)
    _run: KernelRun

    @classmethod
    def _of(cls, run: KernelRun, inputs: Any) -> KernelCheck:
        findings = tuple(map(_to_public_finding, run.findings))
        comparison = None if run.comparison is None else Comparison._of(run.comparison)
        return cls(run.verdict, run.error_ratio, run.sensitivity, findings, comparison, inputs, run)

    @property
    def ok(self) -> bool:
        """Whether the verdict is "correct"."""
        return self.verdict == "correct"

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, in the format of `docs/formats.md`."""
        return {
            "version": json.FORMAT_VERSION,
            "verdict": self.verdict,
            "ok": self.ok,
            "error_ratio": json.strict(self.error_ratio),
            "sensitivity": json.strict(self.sensitivity),
            "gradients_checked": self._run.gradients == "checked",
            "findings": [dict(vars(finding)) for finding in self.findings],
            "remarks": [remark.describe() for remark in self._run.remarks],
            "comparison": None if self.comparison is None else self.comparison.to_dict(),
        }

    def _report_lines(self, config: TensorPrintConfig) -> list[Line]:
        return report(self._run, config)

    def _failed_comparison(self) -> Comparison | None:
        return self.comparison

    def _pictured_leaf(self) -> Leaf | None:
        return self._run.leaf


def _to_public_finding(finding: KernelFinding) -> Finding:
    details = {**finding.details, "inputs": finding.blamed_inputs, "sizes": finding.blamed_sizes}
    message = finding.describe().replace(text.FIRM_SPACE, " ")
    return Finding(finding.kind, message, json.strict(details))
