"""What a run of the harness returns."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Sequence

from tensorprint.api.results import Comparison, MismatchError
from tensorprint.formatting import text


@dataclasses.dataclass(frozen=True, repr=False)
class RunResult:
    """`str()` is the report. `comparison` is None if a side raised before there was one."""

    ok: bool
    comparison: Comparison | None
    seed: int
    _report: str

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        if self.comparison is not None and not self.comparison.ok:
            raise MismatchError(self._report, self.comparison)
        if not self.ok:
            raise AssertionError(self._report)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self._report

    def __repr__(self) -> str:
        return f"<RunResult {self._report.splitlines()[0]}>"


def concluded(
    subject: str,
    seed: int,
    comparison: Comparison | None,
    problems: Sequence[str],
    notes: Sequence[str] = (),
) -> RunResult:
    """A result that passes if there are no `problems`, each a paragraph of the report."""
    headline = f"{'FAILED' if problems else 'Passed'}: {subject} (seed {seed})"
    body = problems or ([] if comparison is None else [comparison.format(color=False)])
    return RunResult(
        not problems, comparison, seed, "\n\n".join(["\n".join([headline, *notes]), *body])
    )


def raised(side: str, error: BaseException) -> str:
    """A paragraph for an exception, with the last frames of its traceback that are not ours."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame for frame in frames if "tensorprint/harness" not in frame.filename.replace("\\", "/")
    ]
    lines = "".join(
        [*traceback.format_list(theirs[-4:]), *traceback.format_exception_only(error)]
    ).splitlines()
    return "\n".join(
        [f"{side} raised {type(error).__name__}:", *(text.escaped(line) for line in lines[:40])]
    )
