"""Small unstructured errors, of the size that lower precision or another summation order gives."""

from __future__ import annotations

import numpy as np

from tensorprint.diagnosis import hints, words
from tensorprint.diagnosis.evidence import Claim, Cloud, Evidence, share
from tensorprint.diagnosis.places import find_place
from tensorprint.dtypes import FLOAT_FORMATS, Array
from tensorprint.formatting import numbers

# What leaves errors of up to this size, as a share of the values' size.
_SOURCES = (
    (1e-12, "float64 rounding"),
    (3e-5, "float32 rounding"),
    (1.2e-3, "float16 or tf32 precision"),
    (2e-2, "bfloat16 precision"),
)
_BANDS = 32


def relative_errors(evidence: Evidence, cloud: Cloud) -> Array:
    """Beside the value or the tensor's typical size, if that is more: a sum's error ignores how
    much of it cancels."""
    errors: Array = np.abs(cloud.a - cloud.e) / np.maximum(
        np.abs(cloud.e), evidence.typical_size or np.nan
    )
    return errors


def set_aside(evidence: Evidence) -> tuple[Evidence, Evidence] | None:
    """The gross mismatches, and those no larger than the errors everywhere else, if they part."""
    background = relative_errors(evidence, evidence.spread)
    background = background[np.isfinite(background)]
    if not background.size or not (floor := np.quantile(background, 0.7)):
        return None
    errors, edge = relative_errors(evidence, evidence.wrong), min(20 * floor, 0.1)
    slight = errors <= edge
    if not slight.any() or (share(slight) < 0.1 and evidence.total > 0.9 * evidence.size):
        return None
    # Errors that only just pass the edge are the tail of the others, and no second bug.
    if np.count_nonzero(errors > 2 * edge) < max(3, np.count_nonzero(~slight) / 2):
        return None
    gross = evidence.without(slight, now_right=True)
    gross.noise_level = float(errors[slight].max()) if edge < 0.1 else 0.0
    return gross, evidence.without(~slight)


def detect(evidence: Evidence, *, beside_bug: bool = False) -> Claim | None:
    formats = [each.format for each in evidence.types]
    if any(layout is None for layout in formats):
        return None
    epsilon = max(layout.epsilon for layout in formats if layout is not None)
    wrong, right = (
        relative_errors(evidence, evidence.wrong),
        relative_errors(evidence, evidence.right.thinned(8192)),
    )
    right, wrong_share = right[np.isfinite(right)], evidence.total / evidence.size
    level = np.sqrt(
        wrong_share * np.mean(wrong**2) + (1 - wrong_share) * np.sum(right**2) / max(right.size, 1)
    )
    ceiling = max(_SOURCES[-1][0], epsilon)
    if not (0 < level <= ceiling and wrong.max() <= min(10 * ceiling, 0.5)):
        return None
    worst = evidence.outcome.worst_finite
    if not beside_bug and worst is not None and worst.errors is not None:
        size = max(abs(worst.expected.item()), evidence.typical_size)
        if worst.errors[0] > size * 4 * wrong.max():
            return None  # A gross error that the sample missed.
    if not _is_everywhere(evidence, wrong, right, epsilon) or _follows_the_values(evidence):
        return None
    if (level > 2 * epsilon and _drowns_the_signal(evidence, epsilon)) or hints.low_rank(evidence):
        return None
    source = next((name for limit, name in _SOURCES if level <= limit), "8-bit precision")
    if level <= 16 * epsilon and epsilon >= FLOAT_FORMATS["float16"].epsilon:
        source = f"rounding in {min(evidence.types, key=lambda each: each.bits).name}"
    statement = (
        f"the errors look like rounding noise: they have no pattern, and are about {words.number(level, 2)}"
        f" of the values' size, as {source} or another summation order gives"
    )
    advice = ""
    if not beside_bug and evidence.outcome.suggests_tolerance:
        atol = numbers.rounded_up(2 * evidence.outcome.max_abs_error)
        advice = f"If that is expected, atol={atol} passes with room to spare."
    return Claim("noise", statement, np.ones(wrong.size, bool), advice=advice)


def _is_everywhere(evidence: Evidence, wrong: Array, right: Array, epsilon: float) -> bool:
    """Noise touches the passing elements too, and the mismatches are only its tail."""
    touched = right[right > 0]
    if touched.size >= 8 and np.quantile(touched, 0.9) * 12 >= np.median(wrong):
        return np.quantile(touched, 0.9) * 3 >= np.median(wrong) or find_place(evidence) is None
    if find_place(evidence) is not None:
        return False
    return wrong.size >= 4 and (
        wrong.max() <= 4 * epsilon or (evidence.total > 0.3 * evidence.size and wrong.size >= 16)
    )


def _drowns_the_signal(evidence: Evidence, epsilon: float) -> bool:
    """Around a large mean, even unrelated values are near each other."""
    cloud = evidence.finite_spread
    if cloud.size < 16:
        return False
    spread, error = (np.mean(np.abs(cloud.e - other)) for other in (cloud.e.mean(), cloud.a))
    # Sums that should all be 1 have no signal to drown.
    return bool(4 * epsilon * evidence.typical_size < spread < 2 * error)


def _follows_the_values(evidence: Evidence) -> bool:
    """A wrong formula gives like values like errors; noise does not."""
    cloud = evidence.finite_spread
    errors = (cloud.a - cloud.e)[np.unique(cloud.e, return_index=True)[1]]
    signs = np.sign(errors.real[errors != 0])
    if signs.size >= 16 and share(signs[1:] == signs[:-1]) > 0.9:
        return True
    return cloud.size >= 16 * _BANDS and _curve_share(cloud.e.real, (cloud.a - cloud.e).real) > 0.2


def _curve_share(values: Array, errors: Array) -> float:
    """How much of the errors' variance the band of the value tells, beyond a straight line:
    truncation gives noise a slope."""
    order = np.argsort(values)[: values.size - values.size % _BANDS]
    x, y = (side[order] / np.abs(side).max() for side in (values, errors))
    x, y = x - x.mean(), y - y.mean()
    bent = y - x * (np.dot(x, y) / np.dot(x, x))
    return float(bent.reshape(_BANDS, -1).mean(axis=1).var() / y.var())
