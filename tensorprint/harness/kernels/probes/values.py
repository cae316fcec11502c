"""Whether the failure goes away once an input's values are brought to an ordinary size or mean.

Only an input that is out of the ordinary is tried: shrinking any other would hide most bugs.
"""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from tensorprint.formatting import numbers
from tensorprint.harness.kernels.subject import CannotRunError, wide
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.reports.kernels import Probed

# Activations lie between: an exp or a square is safe, and an epsilon idle.
_LARGE, _SMALL = 16, 0.125
_OFF_CENTRE = 1.5  # standard deviations between the mean and 0
_CLEARLY = 0.75  # of the allowance may the error then be


def probe(trial: KernelTrial) -> Probed | None:
    subject = trial.subject
    is_finite = trial.ratio < math.inf
    for name in subject.floats:
        values = wide(subject.tensors[name])
        finite = values[np.isfinite(values)].real
        if finite.size < 2 or not (spread := float(finite.std())):
            continue
        largest, mean = float(np.abs(finite).max()), float(finite.mean())
        size = math.hypot(mean, spread)
        ways = []
        if abs(mean) > _OFF_CENTRE * spread and (mean < 0 or mean > _LARGE / 2):
            ways.append(
                ("centred", values - mean, f"its mean of {numbers.significant(mean, 3)} taken away")
            )
        if largest > _LARGE:
            factor = 2.0 ** -math.ceil(math.log2(largest / (_LARGE / 4)))
            why = f"its values, which reach {numbers.significant(largest, 3)}, divided by {1 / factor:.0f}"
            ways.append(
                (
                    "smaller",
                    values * factor,
                    why + ": something may overflow" * (not is_finite or largest**2 > 65504),
                )
            )
        if (
            size < _SMALL
            and len(values.shape) > 1
            and values.size >= max(x.size for x in subject.tensors.values())
        ):
            factor = 2.0 ** round(-math.log2(size))
            why = f"its values, of about {numbers.significant(size, 2)}, times {factor:.0f}"
            why += ": a misplaced epsilon or an underflow acts so"
            ways.append(("larger", values * factor, why))
        for how, changed, words in ways:
            with suppress(CannotRunError):
                if (
                    KernelTrial.of(
                        subject, {name: changed.astype(subject.tensors[name].dtype)}, trial.seed
                    ).ratio
                    < _CLEARLY
                ):
                    return Probed(
                        "values", f"it passes for {name} with {words}.", (name,), facts={"how": how}
                    )
    return None
