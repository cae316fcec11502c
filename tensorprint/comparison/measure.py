"""The measuring pass: every figure of a comparison, from per-block results that merge."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison import locations
from tensorprint.comparison.criteria import Job, Judge
from tensorprint.comparison.locations import Locations, Points
from tensorprint.comparison.pair import Pair
from tensorprint.dtypes import Array
from tensorprint.nditer import Region, Shape
from tensorprint.sources import passes
from tensorprint.sources.base import split_mask
from tensorprint.summary import statistics
from tensorprint.summary.grid import Grid
from tensorprint.summary.statistics import Statistics, block_statistics


class Worst(NamedTuple):
    """Ordered so that the greatest is the worst, and of equals the earliest."""

    excess: Any
    error: Any
    negated_position: int


class Measurement(NamedTuple):
    actual: Statistics = Statistics()
    expected: Statistics = Statistics()
    mismatches: int = 0
    hard: int = 0  # mismatches with a NaN, an inf or a mask: never outliers
    first_hard: int | None = None
    worst_finite: Worst | None = None
    max_abs_error: Any = 0
    max_rel_error: float = 0.0
    max_ulp_error: int = 0
    tally: tuple[float, ...] = ()
    locations: Locations | None = None
    probes: Points | None = None  # the values at the positions that were asked for


def measure(job: Job, grid: Grid, probes: Array) -> Measurement:
    return passes.run(job.sources, _Task(job.judge, job.actual.shape, grid, probes), merge)


def merge(parts: Sequence[Measurement]) -> Measurement:
    if len(parts) < 2:
        return parts[0] if parts else Measurement()

    def present(field: str) -> list[Any]:
        return [value for part in parts if (value := getattr(part, field)) is not None]

    return Measurement(
        actual=statistics.merge(present("actual")),
        expected=statistics.merge(present("expected")),
        mismatches=sum(present("mismatches")),
        hard=sum(present("hard")),
        first_hard=min(present("first_hard"), default=None),
        worst_finite=max(present("worst_finite"), default=None),
        max_abs_error=max(present("max_abs_error")),
        max_rel_error=max(present("max_rel_error")),
        max_ulp_error=max(present("max_ulp_error")),
        tally=tuple(map(sum, zip(*(part.tally for part in parts if part.tally), strict=True))),
        locations=locations.merge(found) if (found := present("locations")) else None,
        probes=Points.joined(found) if (found := present("probes")) else None,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Task:
    judge: Judge
    shape: Shape
    grid: Grid
    probes: Array

    def __call__(self, region: Region, arrays: Sequence[Array]) -> Measurement:
        data, masks = zip(*map(split_mask, arrays), strict=True)
        hidden = []
        if masks[0] is not None or masks[1] is not None:
            hidden = [
                np.broadcast_to(False if mask is None else mask, data[0].shape)
                for mask in masks[:2]
            ]
        bad, hard, parts = np.zeros(data[0].shape, bool), None, []
        for block, flat in passes.flat_blocks(region, [*data, *hidden], 0.5):
            part, block_bad, block_hard = self._block(block, flat[: len(data)], flat[len(data) :])
            parts.append(part)
            if part.mismatches:
                block.store(block_bad, bad)
            if part.hard:
                hard = np.zeros_like(bad) if hard is None else hard
                block.store(block_hard, hard)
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
        self, block: passes.Block, values: list[Array], hidden: list[Array]
    ) -> tuple[Measurement, Array, Array]:
        """The block's figures, the mask of its mismatches, and the mask of the hard ones."""
        wide = [dtypes.widen(side) for side in values[:2]]
        sides = zip(wide, hidden or (None, None), strict=True)
        actual, expected = (
            block_statistics(side, mask, block, self.shape, rough=True) for side, mask in sides
        )
        found, size = Measurement(actual, expected), values[0].size
        judged = np.flatnonzero(~(hidden[0] | hidden[1])) if hidden else self._differing(*wide)
        bad, hard = np.zeros(size, bool), hidden[0] ^ hidden[1] if hidden else np.zeros(size, bool)
        if judged is None or judged.size:
            chosen = values if judged is None else [each[judged] for each in values]
            pair = Pair(chosen[0], chosen[1], chosen[2:], transient=True)
            verdict = self.judge(pair)
            nonfinite = pair.nonfinite[verdict.bad[pair.nonfinite]]
            if judged is None:
                bad, hard[nonfinite] = verdict.bad, True
            else:
                bad[judged], hard[judged[nonfinite]] = verdict.bad, True
            found = found._replace(tally=verdict.tally, **_largest_errors(pair))
            if np.count_nonzero(verdict.bad) > nonfinite.size:
                found = found._replace(
                    worst_finite=self._worst(pair, verdict.excess, verdict.bad, block, judged)
                )
        if hard_count := int(np.count_nonzero(hard)):
            bad |= hard
            found = found._replace(
                hard=hard_count, first_hard=block.earliest(np.flatnonzero(hard), self.shape)[1]
            )
        return found._replace(mismatches=int(np.count_nonzero(bad))), bad, hard

    def _differing(self, actual: Array, expected: Array) -> Array | None:
        """The positions worth judging, or None if that is most of them."""
        if actual.dtype != expected.dtype or actual.dtype.kind not in "biufc":
            return None
        if not self.judge.rule._passes_equal_values:
            return None
        differs = actual != expected
        return np.flatnonzero(differs) if np.count_nonzero(differs) * 6 < differs.size else None

    def _worst(
        self, pair: Pair, excess: Array, bad: Array, block: passes.Block, judged: Array | None
    ) -> Worst:
        top = excess.max()
        if pair.nonfinite.size or not top > 0 or not self.judge.rule._passes_equal_values:
            excess = np.where(bad, np.fmax(excess, 0), -math.inf)
            excess[pair.nonfinite] = -math.inf
            top = excess.max()
        ties = np.flatnonzero(excess == top)
        errors = pair.error[ties]  # Exact, where a huge integer's excess is rounded.
        largest = errors.max()
        ties = ties[errors == largest]
        return Worst(
            top, largest, -block.earliest(ties if judged is None else judged[ties], self.shape)[1]
        )


def _largest_errors(pair: Pair) -> dict[str, Any]:
    if pair.is_text:
        return {}
    return {
        "max_abs_error": pair.largest_error(),
        "max_rel_error": pair.largest_relative_error(),
        "max_ulp_error": int(pair.ulps().max()),
    }
