"""Comparing tensors or trees, and asserting that they agree."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import IO, Any

from tensorprint import trees
from tensorprint.api.calls import destination, untraced, write
from tensorprint.api.results import Comparison, MismatchError
from tensorprint.comparison.criteria import Criteria, Job, prepare
from tensorprint.comparison.listing import mismatching_values
from tensorprint.comparison.outcome import Outcome, examine
from tensorprint.comparison.rules import Rule, Tolerance
from tensorprint.comparison.screen import surely_passes
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.errors import BadValueError
from tensorprint.formatting.pairs import PairFormat, with_bits
from tensorprint.sources.resolve import is_tensor

Message = str | Callable[[str], str] | None
_EXACT = Tolerance(0, 0)
_PICTURED_LEAVES = 8  # Pictures of every leaf of a large model would take hundreds of MB.


@untraced
def compare(
    actual: object,
    expected: object,
    rule: Rule | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
    outliers: float = 0,
    diagnose: bool = True,
) -> Comparison:
    """Compare two tensors or trees by a rule, by rtol and atol, or by the dtype's defaults.

    `outliers` is the count, or share below 1, of finite mismatches that is let pass.

    >>> result = compare(np.uint8([2, 7]), np.uint8([250, 7]))
    >>> result.ok, result.mismatches, result.max_abs_error
    (False, 1, 248)
    """
    criteria = Criteria.checked(rule, rtol, atol, equal_nan, check_dtype, outliers)
    return compare_by(actual, expected, criteria, diagnose)


@untraced
def assert_close(
    actual: object,
    expected: object,
    rule: Rule | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
    outliers: float = 0,
    diagnose: bool = True,
    msg: Message = None,
    config: TensorPrintConfig | None = None,
) -> None:
    """Raise `MismatchError`, with the report as its text, unless `compare` would pass.

    `msg` goes before the report; as a function, it is given the report and returns the text.

    >>> assert_close(np.float32([0.1 + 0.2]), [0.3])
    """
    __tracebackhide__ = True
    criteria = Criteria.checked(rule, rtol, atol, equal_nan, check_dtype, outliers)
    config = resolve(config, {})
    if not screened(actual, expected, criteria):
        raise_unless_ok(compare_by(actual, expected, criteria, diagnose), msg, config)


def assert_equal(
    actual: object,
    expected: object,
    *,
    check_dtype: bool = True,
    msg: Message = None,
    config: TensorPrintConfig | None = None,
) -> None:
    """Like `assert_close` with no tolerance. NaN equals NaN, and -0.0 equals 0.0.

    >>> assert_equal([1.0, np.nan], [1.0, np.nan])
    """
    __tracebackhide__ = True
    assert_close(
        actual, expected, _EXACT, equal_nan=True, check_dtype=check_dtype, msg=msg, config=config
    )


@untraced
def print_mismatches(
    actual: object,
    expected: object,
    rule: Rule | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    limit: int | None = None,
    file: IO[str] | None = None,
) -> None:
    """Print a row for each mismatch, in row-major order, as Apache TVM's test harness does.

    >>> print_mismatches([1.0, 2.0, 1e-9], [1.0, 2.5, 0.0], atol=0)
    Actual, Reference
    2.000000, 2.500000
    0.000000001, 0.000000000
    """
    job = prepare(actual, expected, Criteria.checked(rule, rtol, atol, equal_nan))
    write(destination(file), mismatch_rows(job, limit))


@untraced
def format_mismatches(
    actual: object,
    expected: object,
    rule: Rule | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    limit: int | None = None,
) -> str:
    """What `print_mismatches` writes, without the last newline."""
    job = prepare(actual, expected, Criteria.checked(rule, rtol, atol, equal_nan))
    return "".join(mismatch_rows(job, limit))


def mismatch_rows(job: Job, limit: int | None) -> Iterator[str]:
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 0):
        raise BadValueError(f"limit={limit!r} is not allowed; use a count, or None for all")
    if job.shapes_differ:
        raise BadValueError(
            f"shapes {list(job.actual.shape)} and {list(job.expected.shape)} differ, so no elements"
            " pair up; compare() reports on that"
        )
    yield "Actual, Reference"
    for actual, expected in mismatching_values(job, limit):
        texts = PairFormat(actual, expected, TensorPrintConfig()).c_style()
        yield "".join(
            f"\n{a}, {e}" for a, e in with_bits(texts, actual, expected, [True] * len(texts))
        )


def raise_unless_ok(comparison: Comparison, msg: Message, config: TensorPrintConfig) -> None:
    __tracebackhide__ = True
    if not comparison.ok:
        report = comparison.format(config)
        text = report if msg is None else msg(report) if callable(msg) else f"{msg}\n{report}"
        raise MismatchError(text, comparison)


def compare_by(actual: object, expected: object, criteria: Criteria, diagnose: bool) -> Comparison:
    if are_tensors(actual, expected):
        job = prepare(actual, expected, criteria)
        return Comparison._of_tensors(*_examined(job, diagnose, pictures=True))
    return compare_paired(trees.pair(actual, expected, is_tensor), criteria, diagnose)


def compare_paired(paired: trees.Paired, criteria: Criteria, diagnose: bool) -> Comparison:
    leaves, failures = {}, 0
    for path, sides in paired.leaves.items():
        job = prepare(*sides, criteria, path)
        outcome, diagnosis = _examined(job, diagnose, pictures=failures < _PICTURED_LEAVES)
        if outcome.values_pass:
            outcome = dataclasses.replace(outcome, pictures=None)
        leaves[path] = Comparison._of_tensors(outcome, diagnosis)
        failures += not outcome.values_pass
    return Comparison._of_trees(leaves, paired.only_in_actual, paired.only_in_expected)


def _examined(job: Job, diagnose: bool, *, pictures: bool) -> tuple[Outcome, Diagnosis]:
    outcome, measurement = examine(job, pictures=pictures)
    if outcome.values_pass or not diagnose:
        return outcome, Diagnosis()
    from tensorprint.diagnosis.run import find_causes  # Only a failure pays for the import.

    return outcome, find_causes(job, outcome, measurement)


def are_tensors(*sides: Any) -> bool:
    return all(trees.children(side, is_tensor) is None for side in sides)


def screened(actual: object, expected: object, criteria: Criteria) -> bool:
    if are_tensors(actual, expected):
        return surely_passes(prepare(actual, expected, criteria))
    leaves, *lonely = trees.pair(actual, expected, is_tensor)
    return not any(lonely) and all(
        surely_passes(prepare(*sides, criteria, path)) for path, sides in leaves.items()
    )
