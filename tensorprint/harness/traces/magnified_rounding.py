"""Finding a tensor or a buffer that 16 bits are too coarse for, by perturbing it in float32."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.quantisation_error import ROUNDING_IN_EPSILONS
from tensorprint.harness.traces.activation import to_real_float64
from tensorprint.harness.traces.difference import MEDIAN_ROW, Difference
from tensorprint.harness.traces.jitter import measure_changes
from tensorprint.harness.traces.padding import find_padding
from tensorprint.harness.traces.sides import PORT
from tensorprint.harness.traces.torch_side import TorchSide
from tensorprint.harness.traces.trace import Trace

if TYPE_CHECKING:
    from tensorprint.harness.traces.weight_plan import WeightPlan

# A buffer is to blame if its rounding moves a tensor this many times as far as all other rounding.
_MAX_BUFFER_EFFECT = 3
_MAX_MAGNIFICATION = 20  # In trained models, one step magnifies rounding by up to 7 times.
# A small share of a rounding error is magnified just as much, but it breaks hardly any near tie.
_NUDGE = 1 / 64
_MAX_TRIED_TENSORS = 4  # Each takes a run.


def find_coarse_tensor(
    port: TorchSide, narrow: Trace, widened: Trace, rounding: Mapping[str, Difference]
) -> str | None:
    """Return a tensor whose rounding the next step magnifies, as a sine does that of an angle."""
    names = list(rounding)
    errors = np.array([rounding[name].errors[MEDIAN_ROW] for name in names])
    before = np.maximum.accumulate([_get_one_rounding(port.dtype), *errors[:-1]])
    for position in np.flatnonzero(errors > _MAX_MAGNIFICATION * before)[:1]:
        magnified = names[position]
        # Under its first name, a tensor belongs to the step that made it.
        first_names = {narrow._members[name]: name for name in reversed(names[:position])}
        sources = [narrow._members[name] for name in names[:position] if rounding[name].rel_l2]
        for source in list(dict.fromkeys(reversed(sources)))[:_MAX_TRIED_TENSORS]:
            name = first_names[source]
            error = to_real_float64(source.read_whole()) - np.asarray(widened[name])
            nudge = functools.partial(np.add, _NUDGE * error, dtype=np.float32)
            nudged = port.run_widened({}, {name: nudge})
            effect = measure_changes(nudged, widened, find_padding(widened)).get(magnified)
            if effect and effect.errors[MEDIAN_ROW] > _NUDGE * errors[position] / 2:
                return name
    return None


def _get_one_rounding(dtype: str) -> float:
    return ROUNDING_IN_EPSILONS * dtypes.FLOAT_FORMATS[dtype].epsilon


def find_magnified_buffer(
    port: TorchSide,
    plan: WeightPlan,
    buffers: list[str],
    widened: Trace,
    rounding: Mapping[str, Difference],
) -> tuple[str, Difference] | None:
    """Return the first tensor that jittering `buffers` moves far more than other rounding, and how far.

    The error of a rounded `inv_freq` grows with the position; that of a batch norm's statistics
    does not.
    """

    def measure_effects(names: list[str]) -> dict[str, Difference]:
        jittered = port.run_widened(plan.make_jitter(PORT, 0, names))
        return measure_changes(jittered, widened, find_padding(widened))

    one_rounding = _get_one_rounding(port.dtype)
    forward = {name for step in widened._steps for name in (*step.inputs, *step.outputs)}
    moved = {
        name: effect
        for name, effect in measure_effects(buffers).items()
        if name in forward and name in rounding
        if effect.rel_l2 > _MAX_BUFFER_EFFECT * max(rounding[name].rel_l2, one_rounding)
    }
    # Pooling averages out the rounding of activations, but not that of weights or buffers.
    of_weights = measure_effects(sorted(plan.lost_digits[PORT] - set(buffers))) if moved else {}
    for name, effect in moved.items():
        if name in of_weights and effect.rel_l2 > _MAX_BUFFER_EFFECT * of_weights[name].rel_l2:
            return name, effect
    return None
