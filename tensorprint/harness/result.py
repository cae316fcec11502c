"""What a run of the harness returns."""

from __future__ import annotations

import dataclasses

from tensorprint.api.results import Comparison, raise_unless
from tensorprint.config import resolve
from tensorprint.formatting import styles
from tensorprint.reports.comparison.records import KEYWORDS
from tensorprint.reports.harness import runs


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
