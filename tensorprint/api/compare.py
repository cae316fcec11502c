"""Comparing tensors or trees, and asserting that they agree."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Literal

from tensorprint.api.calls import ignore_caller_settings, resolve_file, write
from tensorprint.api.paired_tree import PairedTree
from tensorprint.api.results import Comparison, MismatchError
from tensorprint.api.tensor_pairs import pair_tensors
from tensorprint.comparison.listing import iterate_mismatches
from tensorprint.comparison.measure import proves_arrays_close
from tensorprint.comparison.options import CompareOptions, TensorPair
from tensorprint.comparison.rules import Rule, Tolerance
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.formatting.pairs import PairFormat, add_differing_bits

Message = str | Callable[[str], str] | None
_EXACT = Tolerance(0, 0)


@ignore_caller_settings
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
    broadcast: bool = False,
    ignore: str | Iterable[str] = (),
    pair_by: Literal["name", "value"] = "name",
) -> Comparison:
    """Compare two tensors or trees by a rule, by rtol and atol, or by the dtype's defaults.

    A tree is a nest of dicts, lists or other containers, and its leaves are tensors. `outliers` is
    how many finite mismatches to allow: a count, or a fraction if it is below 1. With `broadcast`,
    `expected` is broadcast to the shape of `actual`. With `pair_by="value"`, leaves whose names do
    not match are paired by their values. Leaves whose names match a glob in `ignore` are left out.

    >>> result = compare(np.uint8([2, 7]), np.uint8([250, 7]))
    >>> result.ok, result.mismatches, result.max_abs_error
    (False, 1, 248)
    """
    options = CompareOptions.from_arguments(
        rule, rtol, atol, equal_nan, check_dtype, outliers, broadcast
    )
    if pair_by not in ("name", "value"):
        raise BadValueError(f"pair_by={pair_by!r} is not allowed; use 'name' or 'value'")
    pair_leaves = PairedTree.by_value if pair_by == "value" else PairedTree.of
    paired = pair_leaves(actual, expected, options, _check_globs(ignore))
    return Comparison._of(paired.examine(diagnose=diagnose))


@ignore_caller_settings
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
    broadcast: bool = False,
    ignore: str | Iterable[str] = (),
    msg: Message = None,
    config: TensorPrintConfig | None = None,
) -> None:
    """Raise `MismatchError`, with the report as its text, unless `compare` would pass.

    `msg` goes before the report; as a function, it is given the report and returns the text.

    >>> assert_close(np.float32([0.1 + 0.2]), [0.3])
    """
    __tracebackhide__ = True
    options = CompareOptions.from_arguments(
        rule, rtol, atol, equal_nan, check_dtype, outliers, broadcast
    )
    config = resolve(config, {})
    if proves_arrays_close(actual, expected, options):
        return
    globs = _check_globs(ignore)  # The pytest plugin reads this variable from the frame.
    paired = PairedTree.of(actual, expected, options, globs)
    if not paired.proves_close():
        record = paired.examine(diagnose=diagnose, pictures="never")
        raise_unless_ok(Comparison._of(record), msg, config)


def assert_equal(
    actual: object,
    expected: object,
    *,
    check_dtype: bool = True,
    broadcast: bool = False,
    ignore: str | Iterable[str] = (),
    msg: Message = None,
    config: TensorPrintConfig | None = None,
) -> None:
    """Like `assert_close` with no tolerance. NaN equals NaN, and -0.0 equals 0.0.

    >>> assert_equal([1.0, np.nan], [1.0, np.nan])
    """
    __tracebackhide__ = True
    assert_close(
        actual,
        expected,
        _EXACT,
        equal_nan=True,
        check_dtype=check_dtype,
        broadcast=broadcast,
        ignore=ignore,
        msg=msg,
        config=config,
    )


@ignore_caller_settings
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
    tensor_pair = pair_tensors(
        actual, expected, CompareOptions.from_arguments(rule, rtol, atol, equal_nan)
    )
    write(resolve_file(file), mismatch_rows(tensor_pair, limit))


@ignore_caller_settings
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
    tensor_pair = pair_tensors(
        actual, expected, CompareOptions.from_arguments(rule, rtol, atol, equal_nan)
    )
    return "".join(mismatch_rows(tensor_pair, limit))


def _check_globs(ignore: object) -> list[str]:
    """Return the `ignore` argument as a list of globs."""
    is_several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    globs: list[Any] = list(ignore) if is_several else [ignore]  # type: ignore[call-overload]
    if not all(isinstance(glob, str) for glob in globs):
        raise BadTypeError(f"ignore={ignore!r} is not allowed; use a glob or a list of them")
    return globs


def mismatch_rows(tensor_pair: TensorPair, limit: int | None) -> Iterator[str]:
    """Yield the text of `print_mismatches` in pieces, without the last newline."""
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 0):
        raise BadValueError(f"limit={limit!r} is not allowed; use a count, or None for all")
    if tensor_pair.shapes_differ:
        raise BadValueError(
            f"shapes {list(tensor_pair.actual.shape)} and {list(tensor_pair.expected.shape)} differ,"
            " so no elements pair up; compare() reports on that"
        )
    yield "Actual, Reference"
    for actual, expected in iterate_mismatches(tensor_pair, limit):
        texts = PairFormat(actual, expected, TensorPrintConfig()).format_as_c()
        yield "".join(
            f"\n{a}, {e}"
            for a, e in add_differing_bits(texts, actual, expected, [True] * len(texts))
        )


def raise_unless_ok(comparison: Comparison, msg: Message, config: TensorPrintConfig) -> None:
    """Raise `MismatchError` if the comparison failed. `msg` is as for `assert_close`."""
    __tracebackhide__ = True
    if not comparison.ok:
        report = comparison.format(config)
        if callable(msg):
            report = msg(report)
        elif msg is not None:
            report = f"{msg}\n{report}"
        raise MismatchError(report, comparison)
