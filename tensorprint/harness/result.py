"""What a run of the harness returns."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorprint.api.results import Comparison, Finding, raise_unless, report_html
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.formatting import styles
from tensorprint.reports import json
from tensorprint.reports.comparison.records import KEYWORDS
from tensorprint.reports.harness import runs, traces
from tensorprint.reports.harness.traces import Pairing, TraceRun


@dataclasses.dataclass(frozen=True, repr=False)
class RunResult:
    """`str()` is the report. `comparison` is None if a side raised before there was one."""

    ok: bool
    comparison: Comparison | None
    seed: int
    _run: runs.Run

    @classmethod
    def _of(cls, run: runs.Run) -> RunResult:
        return cls(
            run.ok, None if run.record is None else Comparison._of(run.record), run.seed, run
        )

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        raise_unless(self.ok, str(self), self.comparison)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return styles.to_text(runs.report(self._run, resolve(None, {}), KEYWORDS), color=False)

    def __repr__(self) -> str:
        return f"<RunResult {str(self).splitlines()[0]}>"


@dataclasses.dataclass(frozen=True, repr=False)
class TraceComparison:
    """`str()` is the report. `culprit` is a path in actual: "" for the root, None if no step is to blame.

    `sensitivity` is, for a pass, the smallest relative error of an output that would have failed.
    """

    ok: bool
    culprit: str | None
    sensitivity: float | None
    pairs: tuple[Pairing, ...]
    findings: tuple[Finding, ...]
    _run: TraceRun

    @classmethod
    def _of(cls, run: TraceRun) -> TraceComparison:
        findings = () if run.leaf is None else Comparison._of(run.leaf).findings
        if (culprit := run.culprit) is not None:
            facts = {
                "path": culprit.step.name,
                "step": culprit.number,
                "after": culprit.after and culprit.after.name,
                "before": culprit.before and culprit.before.name,
                "unchecked": [step.name for step in culprit.unchecked],
                "backward": run.gradients in ("wrong", "cut"),
            }
            findings = (*findings, Finding("step", " ".join(traces.verdict_sentences(run)), facts))
        sensitivity = run.sensitivity if run.ok else None
        return cls(run.ok, culprit and culprit.step.name, sensitivity, run.pairs, findings, run)

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        raise_unless(self.ok, str(self), self._run.leaf and Comparison._of(self._run.leaf))

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {
            "version": json.FORMAT_VERSION,
            "ok": self.ok,
            "culprit": self.culprit,
            "sensitivity": json.strict(self.sensitivity),
            "pairs": json.strict([pair._asdict() for pair in self.pairs]),
            "findings": [dict(vars(finding)) for finding in self.findings],
        }

    def to_html(self) -> str:
        """The report with heatmaps of the culprit's tensor, as self-contained HTML."""
        return self._html(resolve(None, {}))

    def _html(self, config: TensorPrintConfig) -> str:
        return report_html(traces.report(self._run, config, KEYWORDS), self._run.leaf, config)

    _repr_html_ = to_html

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return styles.to_text(traces.report(self._run, resolve(None, {}), KEYWORDS), color=False)

    def __repr__(self) -> str:
        return f"<TraceComparison {str(self).splitlines()[0]}>"
