"""Pairing two tensors, of which one may have been parsed from text that names no dtype."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.options import CompareOptions, TensorPair, prepare
from tensorprint.comparison.rules import default_tolerance
from tensorprint.reduce.rule import EXACT_INTEGER_LIMIT
from tensorprint.sources.base import PrintedArray, Source
from tensorprint.sources.resolve import SourceWrapper, as_source, is_tensor
from tensorprint.sources.views import Computed


def pair_tensors(
    actual: object, expected: object, options: CompareOptions, path: str | None = None
) -> TensorPair:
    """Return two tensors as a pair, with the tolerance rule that will judge them.

    If one was parsed from text that names no dtype, the dtypes are not checked, and the default
    tolerance is that of the other tensor's dtype.
    """
    if not (_is_untyped(actual) or _is_untyped(expected)):
        return prepare(actual, expected, options, path)
    typed = [
        as_source(side) for side in (actual, expected) if is_tensor(side) and not _is_untyped(side)
    ]
    rule = options.rule or (default_tolerance(typed[0].dtype, typed[0].dtype) if typed else None)
    if _is_untyped(actual) and is_tensor(expected):
        actual = _read_integers_as_floats(as_source(actual), as_source(expected))
    return prepare(actual, expected, options._replace(rule=rule, check_dtype=False), path)


def _is_untyped(side: object) -> bool:
    """Return whether a tensor was parsed from text that names no dtype."""
    side = side._source if isinstance(side, SourceWrapper) else side
    printing = side.text_origin if isinstance(side, Source | PrintedArray) else None
    return printing is not None and not printing.is_typed


def _read_integers_as_floats(actual: Source, expected: Source) -> Source:
    """Return `actual` as floats if it holds integers and `expected` holds floats.

    `%g` prints whole floats as integers, and as integers their ulp would be 1.
    """
    if actual.dtype.kind not in "iu" or dtypes.info(expected.dtype).format is None:
        return actual
    values = actual.read_whole()
    is_exact = max(int(values.max(initial=0)), -int(values.min(initial=0))) <= EXACT_INTEGER_LIMIT
    wide = np.dtype(np.float64 if is_exact else np.longdouble)
    as_floats = Computed(lambda part: part.astype(wide), wide, actual)
    as_floats.text_origin = actual.text_origin
    return as_floats
