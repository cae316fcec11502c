"""The table of detectors, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tensorprint.diagnosis.answers import Answer, NoHypothesis
from tensorprint.diagnosis.detectors import (
    clamp,
    fill,
    flip,
    index_formula,
    noise,
    offset,
    repeated_slice,
    rounding,
    same_multiset,
    scale,
    shift,
    slice_permutation,
    transpose,
    wraparound,
)
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.findings import Kind, Suspect
from tensorprint.diagnosis.preconditions import (
    check_all_values_are_kept,
    check_copy_is_possible,
    check_permutation_is_possible,
    check_scan_is_worthwhile,
    check_shift_is_possible,
)


class Detector(NamedTuple):
    """A detector function, and when the search runs it."""

    detect: Callable[[Evidence], Answer]
    # The families of causes that it tests. One is ruled out only if every detector that lists it
    # refutes it. A detector lists none if it tests only a special case of what another one does.
    suspects: tuple[Suspect, ...] = ()
    precondition: Callable[[Evidence], NoHypothesis | None] | None = None
    uses_stored_values: bool = False  # It sees differences that float64 would round away.
    finds_slight_errors: bool = False  # Its cause may leave most elements within the tolerance.
    needs_few_mismatches: bool = False  # It can run on fewer than `MIN_MISMATCHES`.
    is_vague: bool = False  # Any other hypothesis that holds says more.
    # It is not run once a hypothesis of this kind holds for a part of the tensor.
    redundant_after: Kind | None = None
    yields_to: Detector | None = None  # That one wins if it alone explains every mismatch.


_SHIFT = Detector(shift.detect, ("shift",), check_shift_is_possible, uses_stored_values=True)

# Of two hypotheses that both hold, the earlier is the more telling: a flush to zero or a clamp also
# leaves one value, a wraparound is also an offset, and a flip is also a reordering.
DETECTORS = (
    Detector(rounding.detect, ("rounding",), finds_slight_errors=True),
    Detector(clamp.detect, ("clamp",)),
    Detector(wraparound.detect, ("wraparound",)),
    Detector(fill.detect, ("fill",)),
    Detector(scale.detect, ("scale",), finds_slight_errors=True),
    # A rolled ramp is also an offset ramp, except at its end.
    Detector(
        offset.detect,
        ("offset",),
        uses_stored_values=True,
        finds_slight_errors=True,
        yields_to=_SHIFT,
    ),
    Detector(repeated_slice.detect, ("repeated_slice",), check_copy_is_possible),
    Detector(flip.detect, ("flip",), check_permutation_is_possible, uses_stored_values=True),
    _SHIFT,
    Detector(
        transpose.detect, ("transpose",), check_permutation_is_possible, uses_stored_values=True
    ),
    Detector(slice_permutation.detect_named, ("reordering",), check_permutation_is_possible),
    Detector(shift.detect_long_roll, (), check_scan_is_worthwhile),
    Detector(index_formula.detect, (), check_all_values_are_kept),
    Detector(slice_permutation.detect_any, ("reordering",), check_permutation_is_possible),
    # One factor in one place says more than a factor for each index, most of which are 1.
    Detector(
        scale.detect_per_index, ("scale",), finds_slight_errors=True, redundant_after="scaled"
    ),
    Detector(
        offset.detect_per_index, ("offset",), finds_slight_errors=True, redundant_after="offset"
    ),
    Detector(
        scale.detect_with_offset,
        ("scale", "offset"),
        finds_slight_errors=True,
        redundant_after="scaled",
    ),
    Detector(
        same_multiset.detect,
        ("reordering",),
        check_permutation_is_possible,
        needs_few_mismatches=True,
        is_vague=True,
    ),
    Detector(noise.detect, ("noise",), needs_few_mismatches=True),
    Detector(repeated_slice.refute_any_copy, ("repeated_slice",), check_copy_is_possible),
)
