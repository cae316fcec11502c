"""The measuring pass: every figure of a comparison, from per-block results that merge."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint.comparison import locations
from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.fast.triage import triage, triage_masked
from tensorprint.comparison.locations import Locations, Points
from tensorprint.comparison.norms import Norms
from tensorprint.comparison.options import TensorPair
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.scratch import scratch
from tensorprint.sources import map_reduce
from tensorprint.sources.base import split_mask
from tensorprint.summary import statistics
from tensorprint.summary.grid import Grid
from tensorprint.summary.statistics import PartialStats


class Worst(NamedTuple):
    """Ordered so that the greatest is the worst, and of equals the earliest."""

    excess: Any
    error: Any
    negated_position: int


class DiffStats(NamedTuple):
    actual: PartialStats = PartialStats()
    expected: PartialStats = PartialStats()
    mismatches: int = 0
    hard: int = 0  # mismatches with a NaN, an inf or a mask: never outliers
    first_hard: int | None = None
    worst_finite: Worst | None = None
    max_abs_error: Any = 0
    max_rel_error: float = 0.0
    max_ulp_error: int = 0
    norms: Norms = Norms()
    tally: tuple[float, ...] = ()
    locations: Locations | None = None
    probes: Points | None = None  # the values at the positions that were asked for


def measure(tensor_pair: TensorPair, grid: Grid, probes: Array) -> DiffStats:
    sources, judge = tensor_pair.sources, tensor_pair.judge
    task, found = _Task(judge, tensor_pair.actual.shape, grid, probes), None
    if any(source.on_device() for source in sources):
        from tensorprint.comparison.on_device import DeviceMeasure, device_to_measure_on

        if device := device_to_measure_on(sources, judge):
            there = DeviceMeasure(device, sources, judge)
            found = there.located(there.figures(task), grid)._replace(probes=there.points(probes))
    found = found or map_reduce.run(sources, task, merge)
    return found._replace(
        actual=statistics.settled(tensor_pair.actual, found.actual),
        expected=statistics.settled(tensor_pair.expected, found.expected),
    )


def merge(parts: Sequence[DiffStats]) -> DiffStats:
    if len(parts) < 2:
        return parts[0] if parts else DiffStats()

    def present(field: str) -> list[Any]:
        return [value for part in parts if (value := getattr(part, field)) is not None]

    return DiffStats(
        actual=statistics.merge(present("actual")),
        expected=statistics.merge(present("expected")),
        mismatches=sum(present("mismatches")),
        hard=sum(present("hard")),
        first_hard=min(present("first_hard"), default=None),
        worst_finite=max(present("worst_finite"), default=None),
        max_abs_error=max(present("max_abs_error")),
        max_rel_error=max(present("max_rel_error")),
        max_ulp_error=max(present("max_ulp_error")),
        norms=Norms.merged(present("norms")),
        tally=tuple(map(sum, zip(*(part.tally for part in parts if part.tally), strict=True))),
        locations=locations.merge(found) if (found := present("locations")) else None,
        probes=Points.joined(found) if (found := present("probes")) else None,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Task:
    judge: Comparator
    shape: Shape
    grid: Grid
    probes: Array

    def __call__(self, region: Region, arrays: Sequence[Array]) -> DiffStats:
        data, masks = zip(*map(split_mask, arrays), strict=True)
        hidden = []
        if masks[0] is not None or masks[1] is not None:
            hidden = [
                np.broadcast_to(False if mask is None else mask, data[0].shape)
                for mask in masks[:2]
            ]
        scale = 8 / max(4, *(each.itemsize for each in data))
        bad, hard, parts = scratch("task", data[0].size, bool).reshape(data[0].shape), None, []
        for block, flat in map_reduce.flat_blocks(region, [*data, *hidden], scale):
            part, block_bad, block_hard = self._block(block, flat[: len(data)], flat[len(data) :])
            parts.append(part)
            block.store(block_bad, bad)
            if part.hard:
                hard = np.zeros_like(bad) if hard is None else hard
                mask = np.zeros_like(block_bad)
                mask[block_hard] = True
                block.store(mask, hard)
        found = merge(parts)
        if found.mismatches:
            found = found._replace(
                locations=locations.locate(bad, hard, region, self.shape, self.grid, data)
            )
        return (
            found._replace(probes=Points.picked(self.probes, region, self.shape, data))
            if self.probes.size
            else found
        )

    def _block(
        self, block: map_reduce.Block, values: list[Array], hidden: list[Array]
    ) -> tuple[DiffStats, Array, Array]:
        """The block's figures, the mask of its mismatches, and the offsets of the hard ones."""
        size, hard = values[0].size, [np.zeros(0, np.intp)]
        bad = scratch("bad", size, bool)
        if hidden:
            first_look = triage_masked(block, self.shape, values, hidden, bad)
            hard.append(np.flatnonzero(bad))
        else:
            first_look = triage(self.judge, block, self.shape, values, bad)
        actual, expected, judged, errors, norms = first_look
        parts = [DiffStats(actual, expected, norms=norms or Norms(), **errors)]
        step = max(map_reduce.BLOCK_SIZE // 2, 1)  # The exact path takes several float64 buffers.
        for start in range(0, size if judged is None else judged.size, step):
            chosen = slice(start, start + step) if judged is None else judged[start : start + step]
            part, bad[chosen], nonfinite = self._exactly(block, values, chosen, norms is None)
            parts.append(part)
            hard.append(nonfinite)
        found, offsets = merge(parts), np.sort(np.concatenate(hard))
        if offsets.size:
            found = found._replace(
                hard=offsets.size, first_hard=block.earliest(offsets, self.shape)
            )
        return found._replace(mismatches=int(np.count_nonzero(bad))), bad, offsets

    def _exactly(
        self, block: map_reduce.Block, values: list[Array], chosen: slice | Array, with_norms: bool
    ) -> tuple[DiffStats, Array, Array]:
        """The same of some elements of a block, by the rule itself."""

        def in_block(offsets: Array) -> Array:
            return offsets + chosen.start if isinstance(chosen, slice) else chosen[offsets]

        actual, expected, *operands = (each[chosen] for each in values)
        pair = BlockDiff(actual, expected, operands, transient=True)
        verdict = self.judge(pair)
        nonfinite = pair.nonfinite[verdict.bad[pair.nonfinite]]
        norms = Norms.of_pair(pair) if with_norms else Norms()
        found = DiffStats(norms=norms, tally=verdict.tally, **_largest_errors(pair))
        if np.count_nonzero(verdict.bad) > nonfinite.size:
            excess, error, ties = self._worst(pair, verdict.excess, verdict.bad)
            found = found._replace(
                worst_finite=Worst(excess, error, -block.earliest(in_block(ties), self.shape))
            )
        return found, verdict.bad, in_block(nonfinite)

    def _worst(self, pair: BlockDiff, excess: Array, bad: Array) -> tuple[Any, Any, Array]:
        """The greatest excess of a finite mismatch, its error, and all the offsets that have them."""
        top = excess.max()
        if pair.nonfinite.size or not top > 0 or not self.judge.passes_equal_values:
            excess = np.where(bad, np.fmax(excess, 0), -math.inf)
            excess[pair.nonfinite] = -math.inf
            top = excess.max()
        ties = np.flatnonzero(excess == top)
        errors = pair.error[ties]  # Exact, where a huge integer's excess is rounded.
        return top, errors.max(), ties[errors == errors.max()]


def _largest_errors(pair: BlockDiff) -> dict[str, Any]:
    if pair.is_text:
        return {}
    if not (largest := pair.largest_error()):
        return {}
    return {
        "max_abs_error": largest,
        "max_rel_error": pair.largest_relative_error(),
        "max_ulp_error": int(pair.ulps().max()),
    }
