"""The record of where a run goes wrong, while the traces are still at hand."""

from __future__ import annotations

from typing import NamedTuple

from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.search import Pair
from tensorprint.harness.traces.suspects import GROSS_ERROR


class Fault(NamedTuple):
    """Where a run goes wrong. Steps are given by their indices."""

    step: int | None  # None if the fault lies outside all steps
    activation: Activation
    pairs: list[Pair]  # with what the activation should have been, if that is known
    # For a fault in the step's own code: the children that run just before and just after it.
    previous_child: int | None = None
    next_child: int | None = None
    is_misordered: bool = False  # whether the activation has the right values in a wrong layout
    has_odd_weights: bool = False  # whether the step's weights are unlike the other layers'
    expected_input: Activation | None = None  # what `next_child` should have been given
    unchecked: tuple[int, ...] = ()  # other steps that could be to blame
    is_contained: bool = False  # whether the outputs agree all the same
    repaired_name: str = ""  # the name under which replacing the activation made the run agree


def is_gross(pairs: list[Pair]) -> bool:
    """Return whether a tensor has no counterpart, or is far off it."""
    return not pairs or pairs[0].difference.rel_l2 > GROSS_ERROR
