"""Finding the weaknesses of a reference, and deciding whether they leave the verdict open."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.dtypes import to_float64
from tensorprint.harness.kernels.evaluation import Evaluation
from tensorprint.harness.tensors import mask_unequal
from tensorprint.reports.harness.kernels import remarks
from tensorprint.reports.harness.kernels.remarks import Remark


class Caveat(NamedTuple):
    """A remark for the report on a weakness of the reference."""

    remark: Remark
    prevents_verdict: bool = False  # True if the verdict must be "undecided".


def find_caveats(evaluation: Evaluation) -> Iterator[Caveat]:
    """Yield everything that the report should say about the reference, besides the verdict."""
    no_float64 = evaluation.baseline.no_float64
    if no_float64 is not None:
        # Without a float64 run, a difference in values may be the reference's own rounding error.
        values_differ = evaluation.shapes_match and bool(evaluation.failing_outputs)
        yield Caveat(no_float64, prevents_verdict=values_differ)
    for name in evaluation.expected:
        if name not in evaluation.actual:
            yield Caveat(remarks.MissingOutput("kernel", name))
    for name in evaluation.actual:
        if name not in evaluation.expected:
            yield Caveat(remarks.MissingOutput("reference", name))
    if evaluation.shapes_match:
        for name in evaluation.actual:
            yield from _find_output_caveats(evaluation, name)


def _find_output_caveats(evaluation: Evaluation, name: str) -> Iterator[Caveat]:
    """Yield the caveats about one output. They can make a pass undecided, but a failure stands.

    `native` is the reference's result in the inputs' own dtypes, and `wide` its result in float64.
    """
    actual, native = evaluation.actual[name], evaluation.baseline.native[name]
    passes = not evaluation.failing_outputs
    if actual.dtype != native.dtype and native.dtype != np.float64:
        kernel_dtype, reference_dtype = dtypes.info(actual.dtype), dtypes.info(native.dtype)
        yield Caveat(remarks.OtherDtype(name, kernel_dtype.name, reference_dtype.name))

    ties = evaluation.ties.get(name)
    if ties is not None and ties.is_excused:
        yield Caveat(remarks.ExcusedTies(ties))

    if name not in evaluation.noise:  # This output is compared exactly.
        return
    if evaluation.noise[name].is_dtype_dependent:
        matches_only_wide = name in evaluation.matching_only_wide
        remark = remarks.DtypeDependentReference(name, matches_only_wide)
        yield Caveat(remark, prevents_verdict=passes and matches_only_wide)

    expected = to_float64(evaluation.expected[name])
    is_nan, is_nonfinite = np.isnan(expected), ~np.isfinite(expected)
    if is_nan.any() or (expected.size and is_nonfinite.all()):
        disagreements = int(np.count_nonzero(mask_unequal(actual, expected) & is_nan))
        is_unchecked = disagreements > 0 or bool(is_nan.all())
        yield Caveat(
            remarks.NonfiniteReference(name, int(np.count_nonzero(is_nonfinite)), disagreements),
            prevents_verdict=passes and is_unchecked,
        )
