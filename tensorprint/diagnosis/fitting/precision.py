"""The size of the errors, beside the size that the tensors' own types explain."""

from __future__ import annotations

import numpy as np

from tensorprint import dtypes
from tensorprint.diagnosis.evidence import (
    FAIR_SAMPLE,
    FEWEST_MISMATCHES,
    MOST,
    Evidence,
)
from tensorprint.diagnosis.sample import Sample, quantile, share
from tensorprint.dtypes import Array

# By bits, in epsilons. Narrow types are stored from wider sums, so each step rounds about once.
# Wide ones are also summed in, over thousands of terms that may cancel.
_EXPLAINED_EPSILONS = {32: 256, 64: 4096}
_NARROW_EPSILONS = 1.25  # One rounding gives about 0.25, so this is 25 of them.
_BACKGROUND = 0.7  # A bug that touches under 30% of the elements leaves this quantile to the noise.
_NOISE_TAIL = 20  # Noise is heavy-tailed, but reaches no further than this times that quantile.
_GROSS = 0.1  # of the values' size: such an error is never noise


def relative_errors(evidence: Evidence, cloud: Sample) -> Array:
    """Beside the value or the tensor's typical size, if that is more: a sum's error ignores how
    much of it cancels."""
    sizes = np.maximum(np.abs(cloud.e), evidence.typical_size or np.nan)
    errors: Array = np.abs(cloud.a - cloud.e) / sizes
    return errors


def level(evidence: Evidence) -> float:
    """The root mean square of the relative errors of all elements."""
    wrong = relative_errors(evidence, evidence.wrong.thinned(FAIR_SAMPLE))
    right = relative_errors(evidence, evidence.right.thinned(FAIR_SAMPLE).finite)
    wrong_share = evidence.total / evidence.size
    right_part = (1 - wrong_share) * np.sum(right**2) / max(right.size, 1)
    return float(np.sqrt(wrong_share * np.mean(wrong**2) + right_part))


def coarser_type(evidence: Evidence) -> dtypes.TypeInfo:
    return max(evidence.types, key=lambda each: each.format.epsilon if each.format else 0)


def explained_level(evidence: Evidence) -> float:
    fmt = coarser_type(evidence).format
    if fmt is None:
        return 0
    return fmt.epsilon * _EXPLAINED_EPSILONS.get(min(fmt.bits, 64), _NARROW_EPSILONS)


def set_noise_aside(evidence: Evidence) -> tuple[Evidence, Evidence] | None:
    """The gross mismatches, and those no larger than the errors everywhere else, if they part."""
    floor = quantile(relative_errors(evidence, evidence.spread.finite), _BACKGROUND)
    if not floor > 0:
        return None
    errors, edge = relative_errors(evidence, evidence.wrong), min(_NOISE_TAIL * floor, _GROSS)
    slight = errors <= edge
    is_all_gross = share(~slight) * evidence.total > MOST * evidence.size and share(slight) < _GROSS
    if not slight.any() or is_all_gross:
        return None
    # Errors that only just pass the edge are the tail of the others, and no second bug.
    if np.count_nonzero(errors > 2 * edge) < max(FEWEST_MISMATCHES, np.count_nonzero(~slight) / 2):
        return None
    gross = evidence.without(slight, now_right=True)
    gross.noise_level = float(errors[slight].max()) if edge < _GROSS else 0.0
    return gross, evidence.without(~slight)
