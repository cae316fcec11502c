"""What `check_kernel` returns."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorprint.api.results import Comparison, Finding, raise_unless, report_html
from tensorprint.config import resolve
from tensorprint.formatting import styles, text
from tensorprint.reports import json
from tensorprint.reports.harness import kernels
from tensorprint.reports.harness.kernels import KernelRun, Verdict


@dataclasses.dataclass(frozen=True, repr=False)
class KernelCheck:
    """`str()` is the report. `error_ratio` and `comparison` are None if a side raised.

    `sensitivity` is the smallest relative error that would have failed, and None for a failure.
    `inputs` are those on which the kernel failed, and None for a pass.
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
        findings = tuple(
            Finding(
                finding.kind,
                finding.statement.replace(text.FIRM_SPACE, " "),
                json.strict({**finding.facts, "inputs": finding.inputs, "sizes": finding.sizes}),
            )
            for finding in run.findings
        )
        comparison = run.record and Comparison._of(run.record)
        return cls(run.verdict, run.ratio, run.sensitivity, findings, comparison, inputs, run)

    @property
    def ok(self) -> bool:
        return self.verdict == "correct"

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        raise_unless(self.ok, str(self), self.comparison)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {
            "version": json.FORMAT_VERSION,
            "verdict": self.verdict,
            "ok": self.ok,
            "error_ratio": json.strict(self.error_ratio),
            "sensitivity": json.strict(self.sensitivity),
            "gradients_checked": self._run.gradients == "checked",
            "findings": [dict(vars(finding)) for finding in self.findings],
            "remarks": list(self._run.remarks),
            "comparison": None if self.comparison is None else self.comparison.to_dict(),
        }

    def to_html(self) -> str:
        """The report with heatmaps to explore, as self-contained HTML."""
        config = resolve(None, {})
        return report_html(kernels.report(self._run, config), self._run.leaf, config)

    _repr_html_ = to_html

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return styles.to_text(kernels.report(self._run, resolve(None, {})), color=False)

    def __repr__(self) -> str:
        return f"<KernelCheck {str(self).splitlines()[0]}>"
