"""Running a model with its tensors reset to given values as soon as they arise.

Each step then starts from known inputs, so its output shows its own error and no earlier one.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.difference import FILL_THRESHOLD
from tensorprint.harness.traces.padding import broadcast_padding
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.torch_side import Edits, TorchSide
from tensorprint.harness.traces.trace import Trace


class Resets(NamedTuple):
    """A model, and the values to which some of its tensors are reset, by their names."""

    side: TorchSide
    targets: Trace
    padding: Array | None

    def run(self, edits: Edits, kept: Collection[str] = ()) -> Trace:
        """Reset all but the `kept` tensors. The trace has what each held before its reset."""
        before = Trace()

        def reset(name: str, values: Array) -> Array:
            before._add(name, values)
            return self._reset(name, values)

        changes = {
            name: functools.partial(reset, name) for name in self.targets if name not in kept
        }
        trace = self.side.run_widened(edits, changes)
        trace._members |= before._members
        return trace

    def run_corrected(self, edits: Edits, before: Trace, kept: Collection[str]) -> Trace:
        """Run the model, and subtract from each tensor the error that it has in `before`.

        The errors of the `kept` tensors stay, and spread to all that follow.
        """

        def correct(name: str, values: Array) -> Array:
            error = self.compute_error(name, before)
            return values - error if values.shape == error.shape else values

        changes = {
            name: functools.partial(correct, name) for name in self.targets if name not in kept
        }
        return self.side.run_widened(edits, changes)

    def compute_error(self, name: str, trace: Trace) -> Array:
        """Return what a reset would subtract from a tensor of `trace`."""
        target = np.asarray(self.targets[name])
        values = np.asarray(trace.get(name, target))
        if values.shape != target.shape:
            return np.zeros_like(target)
        return np.asarray(np.nan_to_num(values - self._reset(name, values), posinf=0, neginf=0))

    def _reset(self, name: str, values: Array) -> Array:
        """Return the target's values, except at padded and masked positions."""
        target = np.asarray(self.targets[name])
        if target.shape != values.shape:  # A router has sent other tokens to an expert.
            return values
        is_compared = np.isfinite(target) & (target > FILL_THRESHOLD)
        is_padded = broadcast_padding(self.padding, values.shape)
        if is_padded is not None:
            is_compared &= ~is_padded
        return np.where(is_compared, target, values)


def can_be_reset(activation: Activation) -> bool:
    """Return whether a tensor of a widened run holds real values, and is no mask or constant."""
    return not activation.is_trivial and activation.source.dtype.kind == "f"


def collect_targets(matches: Mapping[str, list[Pair]]) -> Trace:
    """Return the reference's values for each of the port's tensors, in the port's layout."""
    targets = Trace()
    for name, pairs in matches.items():
        activation = pairs[0].actual
        values = np.empty(activation.size, activation.source.dtype)
        positions = np.arange(activation.size).reshape(activation.shape)
        for pair in pairs:
            values[pair.actual_view._replace(order=None).apply(positions)] = pair.read_arrays()[1]
        targets._add(name, activation.lay_out_as_source(values))
    return targets
