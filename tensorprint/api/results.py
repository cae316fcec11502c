"""What a comparison returns, what a failed assertion raises, and what all results have in common."""

from __future__ import annotations

import dataclasses
import shutil
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tensorprint.api.calls import ignore_caller_settings
from tensorprint.comparison.result import Element, TensorResult
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.formatting import styles, text
from tensorprint.formatting.styles import Line
from tensorprint.reduce.results import Norms
from tensorprint.reports import json
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.causes import Wording
from tensorprint.reports.comparison.failure import WIDTH
from tensorprint.reports.comparison.records import KEYWORDS, Leaf, Record, Tree

_UNLIMITED_WIDTH = 10**6  # A repr has the whole verdict on one line.
_NUMERIC_FIELDS = (
    "ok",
    "size",
    "mismatches",
    "max_abs_error",
    "max_rel_error",
    "max_ulp_error",
    "rel_l2_error",
    "cosine",
)


class ReportedResult:
    """The base of every result that has a verdict and a report.

    A subclass has an attribute `ok` and defines `_report_lines`. If it compares tensors, it also
    defines `_failed_comparison` and `_pictured_leaf`.
    """

    def _report_lines(self, config: TensorPrintConfig) -> list[Line]:
        """Return the report, laid out by these options."""
        raise NotImplementedError

    def _failed_comparison(self) -> Comparison | None:
        """Return the comparison that `assert_ok` attaches to its error, if there is one."""
        return None

    def _pictured_leaf(self) -> Leaf | None:
        """Return the pair of tensors that the HTML report draws, if there is one."""
        return None

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        if self:
            return
        comparison = self._failed_comparison()
        if comparison is None or comparison.ok:
            raise AssertionError(str(self))
        raise MismatchError(str(self), comparison)

    @ignore_caller_settings
    def format(self, config: TensorPrintConfig | None = None, **options: Any) -> str:
        """Return the report as text. `str()` gives the same with the ambient print options."""
        config = fit_to_terminal(resolve(config, options))
        return styles.to_text(self._report_lines(config), styles.wants_color(config, None))

    def to_html(self) -> str:
        """Return the report, with pictures to explore, as self-contained HTML."""
        return self._html(resolve(None, {}))

    @ignore_caller_settings
    def _html(self, config: TensorPrintConfig) -> str:
        from tensorprint.reports.page.comparison import write_report_page

        return write_report_page(self._report_lines(config), self._pictured_leaf(), config)

    def _repr_html_(self) -> str:
        return self.to_html()

    def __bool__(self) -> bool:
        # The base declares no `ok`, so that a subclass may make it a field or a property.
        return bool(self.ok)  # type: ignore[attr-defined]

    def __str__(self) -> str:
        return self.format()

    def __repr__(self) -> str:
        report = self.format(color=False, line_width=_UNLIMITED_WIDTH)
        return f"<{type(self).__name__} {report.splitlines()[0]}>"


def fit_to_terminal(config: TensorPrintConfig) -> TensorPrintConfig:
    """Return the options with the terminal's width, if none is set and the terminal is narrow."""
    if config.line_width is not None:
        return config
    try:
        is_terminal = sys.stdout.isatty()
    except (AttributeError, ValueError):  # Standard output may be None, replaced or closed.
        is_terminal = False
    if not is_terminal:
        return config
    return dataclasses.replace(config, line_width=min(shutil.get_terminal_size().columns, WIDTH))


@dataclasses.dataclass(frozen=True)
class Finding:
    """A cause that was checked against the data. `docs/diagnosis.md` lists the kinds and details."""

    kind: str
    message: str
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)


@ignore_caller_settings
def _make_findings(leaf: Leaf) -> tuple[Finding, ...]:
    """Return the causes that diagnosis found for one pair of tensors, in their public form."""
    if leaf.diagnosis is None:
        return ()
    result = leaf.result
    rank = max(len(result.actual.shape), len(result.expected.shape))
    wording = Wording(rank, KEYWORDS, names=result.dims or ())
    findings = []
    for cause in leaf.diagnosis.causes:
        message = wording.sentences(cause, result.size).replace(text.FIRM_SPACE, " ")
        findings.append(Finding(cause.kind, message, json.strict(wording.details(cause))))
    return tuple(findings)


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One element that differs. A masked value is None."""

    index: tuple[int, ...]
    actual: Any
    expected: Any


@ignore_caller_settings
def _make_mismatch(element: Element) -> Mismatch:
    return Mismatch(element.index, element.actual.item(), element.expected.item())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(ReportedResult):
    """The result of `compare`: plain data that holds no reference to the tensors.

    For trees, the counts and errors are over all `leaves`, and `worst`, `first` and `findings`
    are those of the first leaf that differs.
    """

    # Each member is worked out on first use, since a failed assertion needs only the text.
    _record: Record

    @classmethod
    def _of(cls, record: Record) -> Comparison:
        return cls(record)

    @cached_property
    def ok(self) -> bool:
        """Whether the comparison passed."""
        return self._record.ok

    @cached_property
    def size(self) -> int:
        """The number of elements. Where two shapes differ, the larger counts."""
        return sum(result.size for result in self._tensor_results())

    @cached_property
    def mismatches(self) -> int:
        """The number of elements that fail the rule."""
        return sum(result.mismatches for result in self._tensor_results())

    @cached_property
    def max_abs_error(self) -> Any:
        """The largest `|actual - expected|` over the finite pairs; None if the shapes differ."""
        return _find_largest(result.max_abs_error for result in self._tensor_results())

    @cached_property
    def max_rel_error(self) -> float | None:
        """The largest error as a share of `|expected|`; None if the shapes differ."""
        largest: float | None = _find_largest(
            result.max_rel_error for result in self._tensor_results()
        )
        return largest

    @cached_property
    def max_ulp_error(self) -> int | None:
        """The largest error in steps of actual's dtype; None if the shapes differ."""
        largest: int | None = _find_largest(
            result.max_ulp_error for result in self._tensor_results()
        )
        return largest

    @cached_property
    @ignore_caller_settings
    def rel_l2_error(self) -> float | None:
        """The norm of the difference over the norm of expected; None where that is undefined."""
        return self._norms.relative_error

    @cached_property
    @ignore_caller_settings
    def cosine(self) -> float | None:
        """The cosine of the angle between the two sides; None where that is undefined."""
        return self._norms.cosine

    @cached_property
    def worst(self) -> Mismatch | None:
        """The mismatch that is furthest beyond its tolerance. A NaN or inf comes first."""
        leaf = self._pictured_leaf()
        if leaf is None or leaf.result.worst is None:
            return None
        return _make_mismatch(leaf.result.worst)

    @cached_property
    def first(self) -> Mismatch | None:
        """The first mismatch in row-major order."""
        leaf = self._pictured_leaf()
        if leaf is None or not leaf.result.first_mismatches:
            return None
        return _make_mismatch(leaf.result.first_mismatches[0])

    @cached_property
    def findings(self) -> tuple[Finding, ...]:
        """The causes that were checked against the data."""
        leaf = self._pictured_leaf()
        return () if leaf is None else _make_findings(leaf)

    @cached_property
    def leaves(self) -> Mapping[str, Comparison]:
        """For trees, the comparison of each leaf, by its path."""
        if isinstance(self._record, Leaf):
            return {}
        return {path: Comparison(leaf) for path, leaf in self._record.leaves.items()}

    @property
    def only_in_actual(self) -> tuple[str, ...]:
        """For trees, the paths that expected lacks."""
        return self._record.only_in_actual if isinstance(self._record, Tree) else ()

    @property
    def only_in_expected(self) -> tuple[str, ...]:
        """For trees, the paths that actual lacks."""
        return self._record.only_in_expected if isinstance(self._record, Tree) else ()

    @property
    def not_compared(self) -> Mapping[str, str]:
        """What the files hold besides their tensors, with the reason why each was not read."""
        return self._record.unread

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data, in the format of `docs/formats.md`."""
        fields: dict[str, Any] = json.strict(self._json_fields())
        return {"version": json.FORMAT_VERSION, **fields}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Comparison) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.ok, self.size, self.mismatches))

    def _report_lines(self, config: TensorPrintConfig) -> list[Line]:
        return trees.report(self._record, config, KEYWORDS)

    @ignore_caller_settings
    def _html(self, config: TensorPrintConfig) -> str:
        from tensorprint.reports.page.comparison import write_comparison_page

        return write_comparison_page(self._record, config, KEYWORDS)

    def _failed_comparison(self) -> Comparison:
        return self

    def _pictured_leaf(self) -> Leaf | None:
        if isinstance(self._record, Leaf):
            return self._record
        path = self._record.featured
        return None if path is None else self._record.leaves[path]

    def _tensor_results(self) -> list[TensorResult]:
        if isinstance(self._record, Leaf):
            return [self._record.result]
        return [leaf.result for leaf in self._record.leaves.values()]

    @cached_property
    def _norms(self) -> Norms:
        return Norms.merge([result.norms for result in self._tensor_results()])

    def _json_fields(self) -> dict[str, Any]:
        """Return the fields of `to_dict`, before their values are turned into JSON's types."""
        fields = {name: getattr(self, name) for name in _NUMERIC_FIELDS}
        fields["worst"] = None if self.worst is None else vars(self.worst)
        fields["first"] = None if self.first is None else vars(self.first)
        fields["findings"] = [vars(finding) for finding in self.findings]
        if self.not_compared:
            fields["not_compared"] = dict(self.not_compared)
        if isinstance(self._record, Tree):
            fields["only_in_actual"] = self.only_in_actual
            fields["only_in_expected"] = self.only_in_expected
            fields["leaves"] = {path: leaf._json_fields() for path, leaf in self.leaves.items()}
        else:
            result = self._record.result
            fields["rule"] = result.rule
            fields["actual"] = {"dtype": result.actual.dtype, "shape": result.actual.shape}
            fields["expected"] = {"dtype": result.expected.dtype, "shape": result.expected.shape}
        return fields


def _find_largest(values: Iterable[Any]) -> Any:
    """Return the largest of the values that are not None, or None if there is none."""
    return max((value for value in values if value is not None), default=None)


class MismatchError(AssertionError):
    """A failed `assert_close` or `assert_equal`. Its text is the report."""

    __module__ = "tensorprint"  # Test runners print it before the report, so keep it short.

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling would call `__init__` with the message alone.
        return type(self), (str(self), self.comparison)
