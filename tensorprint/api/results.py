"""What a comparison returns, and what a failed assertion raises."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tensorprint.comparison.outcome import Element, Outcome
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.diagnosis.findings import Diagnosis, Finding
from tensorprint.formatting import html, styles
from tensorprint.formatting.styles import Line
from tensorprint.reports import failure, json
from tensorprint.reports.pictures import comparison_pictures
from tensorprint.reports.trees import Leaf, featured, tree_report


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One element that differs. A masked value is None."""

    index: tuple[int, ...]
    actual: Any
    expected: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`: plain data that holds no reference to the tensors.

    For trees, the counts and errors are over all `leaves`, and `worst`, `first` and `findings`
    are those of the first leaf that differs.
    """

    ok: bool
    size: int
    mismatches: int
    max_abs_error: Any
    max_rel_error: float | None
    max_ulp_error: int | None
    worst: Mismatch | None
    first: Mismatch | None
    findings: tuple[Finding, ...]
    leaves: Mapping[str, Comparison] = dataclasses.field(default_factory=dict)
    only_in_actual: tuple[str, ...] = ()
    only_in_expected: tuple[str, ...] = ()
    _leaf: Leaf | None = None  # None for trees

    @classmethod
    def _of_tensors(cls, outcome: Outcome, diagnosis: Diagnosis) -> Comparison:
        def public(element: Element | None) -> Mismatch | None:
            if element is None:
                return None
            return Mismatch(element.index, element.actual.item(), element.expected.item())

        return cls(
            outcome.ok,
            max(outcome.actual.size, outcome.expected.size),
            outcome.mismatches,
            outcome.max_abs_error,
            outcome.max_rel_error,
            outcome.max_ulp_error,
            public(outcome.worst),
            public(outcome.listed[0] if outcome.listed else None),
            diagnosis.findings,
            _leaf=Leaf(outcome, diagnosis),
        )

    @classmethod
    def _of_trees(
        cls,
        leaves: Mapping[str, Comparison],
        only_in_actual: Iterable[str],
        only_in_expected: Iterable[str],
    ) -> Comparison:
        def largest(field: str) -> Any:
            values = (getattr(leaf, field) for leaf in leaves.values())
            return max((value for value in values if value is not None), default=None)

        lonely = (tuple(only_in_actual), tuple(only_in_expected))
        failing = _featured(leaves)
        return cls(
            failing is None and not any(lonely),
            sum(leaf.size for leaf in leaves.values()),
            sum(leaf.mismatches for leaf in leaves.values()),
            largest("max_abs_error"),
            largest("max_rel_error"),
            largest("max_ulp_error"),
            None if failing is None else failing.worst,
            None if failing is None else failing.first,
            () if failing is None else failing.findings,
            dict(leaves),
            *lonely,
        )

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {"version": json.FORMAT_VERSION, **self._fields()}

    def format(self, config: TensorPrintConfig | None = None, **options: Any) -> str:
        """The report, as `str()` gives it with the ambient options."""
        config = resolve(config, options)
        return styles.to_text(self._lines(config), styles.wants_color(config, None))

    def to_html(self) -> str:
        """The report with heatmaps, as self-contained HTML."""
        shown = _featured(self.leaves)
        leaf = self._leaf if shown is None else shown._leaf
        pictures = "" if leaf is None else comparison_pictures(leaf.outcome)
        return html.fragment(html.preformatted(self._lines(resolve(None, {}))), pictures)

    _repr_html_ = to_html

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.format()

    def __repr__(self) -> str:
        return f"<Comparison {self.format(color=False, line_width=10**6).splitlines()[0]}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Comparison) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.ok, self.size, self.mismatches))

    def _lines(self, config: TensorPrintConfig, *, list_passing: bool = False) -> list[Line]:
        if self._leaf is not None:
            return failure.report(*self._leaf, config)
        leaves = _records(self.leaves)
        return tree_report(
            leaves, self.only_in_actual, self.only_in_expected, config, list_passing=list_passing
        )

    def _fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        for name in ("worst", "first"):
            fields[name] = None if getattr(self, name) is None else vars(getattr(self, name))
        fields["findings"] = [
            {"kind": each.kind, "message": each.message} for each in self.findings
        ]
        if self._leaf is None:
            fields["only_in_actual"], fields["only_in_expected"] = (
                self.only_in_actual,
                self.only_in_expected,
            )
            fields["leaves"] = {path: leaf._fields() for path, leaf in self.leaves.items()}
        else:
            outcome = self._leaf.outcome
            fields["rule"] = outcome.rule
            for name, side in (("actual", outcome.actual), ("expected", outcome.expected)):
                fields[name] = {"dtype": side.dtype, "shape": side.shape}
        strict: dict[str, Any] = json.strict(fields)
        return strict


_PLAIN_FIELDS = ("ok", "size", "mismatches", "max_abs_error", "max_rel_error", "max_ulp_error")


def _records(leaves: Mapping[str, Comparison]) -> dict[str, Leaf]:
    return {path: each._leaf for path, each in leaves.items() if each._leaf is not None}


def _featured(leaves: Mapping[str, Comparison]) -> Comparison | None:
    path = featured(_records(leaves))
    return None if path is None else leaves[path]


class MismatchError(AssertionError):
    """A failed `assert_close` or `assert_equal`. Its text is the report."""

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.comparison)


MismatchError.__module__ = (
    "tensorprint"  # Test runners print it before the report, so keep it short.
)
