"""The public result of `compare_traces` and `check_port`."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorprint.api.calls import ignore_caller_settings
from tensorprint.api.results import Comparison, Finding, ReportedResult
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting.styles import Line
from tensorprint.reports import json
from tensorprint.reports.comparison.records import KEYWORDS
from tensorprint.reports.harness import traces
from tensorprint.reports.harness.trace_records import Culprit, Pairing, TraceRun


@dataclasses.dataclass(frozen=True, repr=False)
class TraceComparison(ReportedResult):
    """The verdict on a port. `str()` gives the report.

    `culprit` is the path of the step that goes wrong: "" for the root module, and None if no step
    is to blame. For a pass, `sensitivity` is the smallest relative error of an output that would
    have failed.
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
        if run.culprit is not None:
            findings = (*findings, _make_step_finding(run, run.culprit))
        return cls(
            ok=run.ok,
            culprit=None if run.culprit is None else run.culprit.step.name,
            sensitivity=run.sensitivity if run.ok else None,
            pairs=run.pairs,
            findings=findings,
            _run=run,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {
            "version": json.FORMAT_VERSION,
            "ok": self.ok,
            "culprit": self.culprit,
            "sensitivity": json.strict(self.sensitivity),
            "pairs": json.strict([pair._asdict() for pair in self.pairs]),
            "findings": [dict(vars(finding)) for finding in self.findings],
        }

    def _report_lines(self, config: TensorPrintConfig) -> list[Line]:
        return traces.report(self._run, config, KEYWORDS)

    def _failed_comparison(self) -> Comparison | None:
        return None if self._run.leaf is None else Comparison._of(self._run.leaf)

    @ignore_caller_settings
    def _html(self, config: TensorPrintConfig) -> str:
        from tensorprint.reports.page.port import write_port_page

        return write_port_page(self._run, config, KEYWORDS)


def _make_step_finding(run: TraceRun, culprit: Culprit) -> Finding:
    """Return the finding of kind "step", which says where the port goes wrong."""
    details = {
        "path": culprit.step.name,
        "step": culprit.number,
        "after": culprit.previous_child.name if culprit.previous_child else None,
        "before": culprit.next_child.name if culprit.next_child else None,
        "unchecked": [step.name for step in culprit.unchecked],
        "backward": run.has_wrong_gradients,
    }
    return Finding("step", " ".join(traces.describe_verdict(run)), details)
