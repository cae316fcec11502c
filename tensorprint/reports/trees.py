"""The report of two trees: a line for each leaf, and the full report of the first that differs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorprint.comparison.outcome import Outcome
from tensorprint.config import TensorPrintConfig
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.formatting import numbers, text
from tensorprint.formatting.styles import Line, Span, aligned
from tensorprint.reports import failure


class Leaf(NamedTuple):
    outcome: Outcome
    diagnosis: Diagnosis


def featured(leaves: Mapping[str, Leaf]) -> str | None:
    """The first leaf that differs, passing over those that differ only in dtype if it can."""
    failing = [path for path, leaf in leaves.items() if not leaf.outcome.ok]
    return min(failing, key=lambda path: leaves[path].outcome.values_pass, default=None)


def tree_report(
    leaves: Mapping[str, Leaf],
    only_in_actual: Sequence[str],
    only_in_expected: Sequence[str],
    config: TensorPrintConfig,
    *,
    list_passing: bool = False,
) -> list[Line]:
    failing = {path: leaf for path, leaf in leaves.items() if not leaf.outcome.ok}
    ok = not (failing or only_in_actual or only_in_expected)
    total = text.counted(len(leaves), "tensor", config.thousands_sep)
    facts = [
        f"{len(failing)} of {total} {'differs' if len(failing) == 1 else 'differ'}"
        if failing
        else f"{total} compared, none differs"
    ]
    if by_dtype := sum(leaf.outcome.values_pass for leaf in failing.values()):
        facts[0] += f", {by_dtype} of them only in dtype"
    rows = [
        _row(path, leaf, config) for path, leaf in (leaves if list_passing else failing).items()
    ]
    for side, paths in (("actual", only_in_actual), ("expected", only_in_expected)):
        facts += [f"{len(paths)} only in {side}"] if paths else []
        rows += [
            [Span("  FAIL", "bad"), Span(text.escaped(path)), Span(f"only in {side}")]
            for path in paths
        ]
    if ok:
        fillings = Counter(failure.uniform_filling(leaf.outcome) for leaf in leaves.values())
        facts += [f"{count} {filling}" for filling, count in fillings.items() if filling]
    elif not leaves:
        facts[0] = "no names in common"
    headline = [
        Span("Match:", "good") if ok else Span("Mismatch:", "bad"),
        Span(f" {'; '.join(facts)}"),
    ]
    # After a long list, the verdict belongs where the eye lands: at the end.
    lines = (
        [*aligned(rows, "<<<<"), [], headline]
        if list_passing and rows
        else [headline, *aligned(rows, "<<<<")]
    )
    if (path := featured(leaves)) is not None:
        leaf = leaves[path]
        in_values = " in values" * (path != next(iter(failing)))
        title = [Span(f"First difference{in_values}: "), Span(text.escaped(path), "heading")]
        lines += [[], title, *failure.report(*leaf, config)]
    return lines


def _row(path: str, leaf: Leaf, config: TensorPrintConfig) -> list[Span]:
    outcome = leaf.outcome
    row = [Span("  ok", "good") if outcome.ok else Span("  FAIL", "bad"), Span(text.escaped(path))]
    if outcome.dtypes_differ and outcome.values_pass:
        dtypes = text.escaped(f"{outcome.actual.dtype}, not {outcome.expected.dtype}")
        return [Span("  dtype", "cause"), row[1], Span(f"{dtypes}; the values pass")]
    if outcome.shapes_differ or outcome.breaches:
        return [*row, Span(failure.verdict(outcome, config).partition("; ")[0])]
    error = (
        f"max abs {numbers.significant(outcome.max_abs_error, 3)}" if outcome.max_abs_error else ""
    )
    if outcome.ok and not outcome.mismatches:
        filling = failure.uniform_filling(outcome)
        return [*row, Span(error or (f"equal, {filling}" if filling else "equal"))]
    counts = " of ".join(
        text.count(n, config.thousands_sep) for n in (outcome.mismatches, outcome.actual.size)
    )
    causes = ", ".join(finding.kind for finding in leaf.diagnosis.findings)
    share = text.percent(outcome.mismatches, outcome.actual.size)
    return [*row, Span(f"{counts} ({share})" + f", {error}" * bool(error)), Span(causes, "cause")]
