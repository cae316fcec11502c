"""Detect values that were moved by a formula: any reshape and transpose, or XORs of index bits."""

from __future__ import annotations

import math

from tensorprint import nditer
from tensorprint.diagnosis.answers import Answer, Hypothesis, Untested
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import Shuffle
from tensorprint.diagnosis.fitting import digit_search
from tensorprint.diagnosis.fitting.index_maps import map_bit_xor, map_transpose
from tensorprint.diagnosis.fitting.moves import Guess, choose_move
from tensorprint.nditer import Shape

# A formula moves half of the values or more. With far fewer mismatches than that, the search is not
# worth the reads that it takes from a device's budget.
_MIN_FAILING_SHARE = 0.05


def detect(evidence: Evidence) -> Answer:
    """Search for a formula, first a transpose and then an XOR swizzle, and verify it."""
    nonzero_count = evidence.size - evidence.result.expected.zeros
    is_widespread = evidence.mismatch_count >= _MIN_FAILING_SHARE * nonzero_count
    if evidence.reader.reads_a_device and not is_widespread:
        return Untested.TOO_COSTLY
    for guess_formula in (_guess_transpose, _guess_bit_xor):
        guess = guess_formula(evidence)
        if guess is not None and isinstance(answer := choose_move(evidence, [guess]), Hypothesis):
            return answer
    return Untested.INCONCLUSIVE


def _guess_transpose(evidence: Evidence) -> Guess | None:
    transpose = digit_search.find_transpose(evidence)
    if transpose is None:
        return None
    keeps_first_axis = transpose.order[0] == 0
    run_length = math.prod(transpose.view[1:] if keeps_first_axis else transpose.view)
    explanation = Shuffle(_find_block(evidence.shape, run_length), transpose)
    return Guess("reordered", explanation, map_transpose(transpose))


def _guess_bit_xor(evidence: Evidence) -> Guess | None:
    formula = digit_search.find_bit_xor(evidence)
    if formula is None or not (formula.masks or formula.constant):
        return None
    run_length = 1 << max([formula.constant, *formula.masks.values()]).bit_length()
    explanation = Shuffle(_find_block(evidence.shape, run_length), formula)
    return Guess("reordered", explanation, map_bit_xor(formula))


def _find_block(shape: Shape, run_length: int) -> Shape:
    """Return the smallest block that is made of whole runs of `run_length` row-major positions."""
    block = list(shape)
    for axis, stride in enumerate(nditer.row_major_strides(shape)):
        whole_runs = math.lcm(run_length, stride)
        if stride * shape[axis] % whole_runs == 0:
            block[axis] = whole_runs // stride
    return tuple(block)
