"""What a comparison returns, and what a failed assertion raises."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from tensorprint.api.calls import untraced
from tensorprint.comparison.result import Element
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.diagnosis.findings import Cause
from tensorprint.formatting import html, styles, text
from tensorprint.formatting.styles import Line
from tensorprint.reports import json
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.causes import Wording
from tensorprint.reports.comparison.records import KEYWORDS, Leaf, Record, Tree


@dataclasses.dataclass(frozen=True)
class Finding:
    """A cause that was checked against the data. `docs/diagnosis.md` lists the kinds and details."""

    kind: str
    message: str
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def _of(cls, cause: Cause, wording: Wording, size: int) -> Finding:
        details = {
            **cause.facts,
            "explained": cause.explained,
            "sampled": cause.is_sampled,
            "local": cause.is_local,
        }
        if cause.expression:
            details.setdefault("expression", cause.expression)
        if cause.holds_for is not None:
            details["holds_for"] = cause.holds_for
        message = wording.sentences(cause, size).replace(text.FIRM_SPACE, " ")
        return cls(cause.kind, message, json.strict(details))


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
    rel_l2_error: float | None = None
    cosine: float | None = None
    not_compared: Mapping[str, str] = dataclasses.field(default_factory=dict)
    _record: Record = Tree({})  # noqa: RUF009

    @classmethod
    def _of(cls, record: Record) -> Comparison:
        return cls._of_tensors(record) if isinstance(record, Leaf) else cls._of_trees(record)

    @classmethod
    def _of_tensors(cls, leaf: Leaf) -> Comparison:
        def public(element: Element | None) -> Mismatch | None:
            if element is None:
                return None
            return Mismatch(element.index, element.actual.item(), element.expected.item())

        outcome, causes = leaf.outcome, leaf.diagnosis.causes if leaf.diagnosis else ()
        size = max(outcome.actual.size, outcome.expected.size)
        wording = Wording(
            max(len(outcome.actual.shape), len(outcome.expected.shape)),
            KEYWORDS,
            names=outcome.dims or (),
        )
        return cls(
            leaf.ok,
            size,
            outcome.mismatches,
            outcome.max_abs_error,
            outcome.max_rel_error,
            outcome.max_ulp_error,
            public(outcome.worst),
            public(outcome.listed[0] if outcome.listed else None),
            tuple(Finding._of(cause, wording, size) for cause in causes),
            rel_l2_error=outcome.norms.relative_error,
            cosine=outcome.norms.cosine,
            not_compared=leaf.unread,
            _record=leaf,
        )

    @classmethod
    def _of_trees(cls, tree: Tree) -> Comparison:
        def largest(field: str) -> Any:
            values = (getattr(leaf, field) for leaf in leaves.values())
            return max((value for value in values if value is not None), default=None)

        leaves = {path: cls._of_tensors(leaf) for path, leaf in tree.leaves.items()}
        failing, norms = None if tree.featured is None else leaves[tree.featured], tree.norms
        return cls(
            tree.ok,
            sum(leaf.size for leaf in leaves.values()),
            sum(leaf.mismatches for leaf in leaves.values()),
            largest("max_abs_error"),
            largest("max_rel_error"),
            largest("max_ulp_error"),
            None if failing is None else failing.worst,
            None if failing is None else failing.first,
            () if failing is None else failing.findings,
            leaves,
            tree.only_in_actual,
            tree.only_in_expected,
            norms.relative_error,
            norms.cosine,
            tree.unread,
            tree,
        )

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {"version": json.FORMAT_VERSION, **self._fields()}

    @untraced
    def format(self, config: TensorPrintConfig | None = None, **options: Any) -> str:
        """The report, as `str()` gives it with the ambient options."""
        config = resolve(config, options)
        return styles.to_text(
            trees.report(self._record, config, KEYWORDS), styles.wants_color(config, None)
        )

    def to_html(self) -> str:
        """The report with heatmaps to explore, as self-contained HTML."""
        return self._html(resolve(None, {}))

    @untraced
    def _html(self, config: TensorPrintConfig) -> str:
        record: Record | None = self._record
        if isinstance(record, Tree):
            record = None if record.featured is None else record.leaves[record.featured]
        return report_html(trees.report(self._record, config, KEYWORDS), record, config)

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

    def _fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        for name in ("worst", "first"):
            fields[name] = None if getattr(self, name) is None else vars(getattr(self, name))
        fields["findings"] = [vars(each) for each in self.findings]
        if self.not_compared:
            fields["not_compared"] = dict(self.not_compared)
        if isinstance(self._record, Tree):
            fields["only_in_actual"], fields["only_in_expected"] = (
                self.only_in_actual,
                self.only_in_expected,
            )
            fields["leaves"] = {path: leaf._fields() for path, leaf in self.leaves.items()}
        else:
            outcome = self._record.outcome
            fields["rule"] = outcome.rule
            for name, side in (("actual", outcome.actual), ("expected", outcome.expected)):
                fields[name] = {"dtype": side.dtype, "shape": side.shape}
        strict: dict[str, Any] = json.strict(fields)
        return strict


_PLAIN_FIELDS = (
    "ok",
    "size",
    "mismatches",
    "max_abs_error",
    "max_rel_error",
    "max_ulp_error",
    "rel_l2_error",
    "cosine",
)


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


def raise_unless(is_ok: bool, report: str, comparison: Comparison | None) -> None:
    __tracebackhide__ = True
    if not is_ok:
        raise (
            AssertionError(report)
            if comparison is None or comparison.ok
            else MismatchError(report, comparison)
        )


@untraced
def report_html(lines: Iterable[Line], pictured: Leaf | None, config: TensorPrintConfig) -> str:
    from tensorprint.reports.page import explorer

    return html.fragment(
        html.preformatted(lines), explorer.of_comparison(pictured and pictured.outcome, config)
    )
