"""Rules with an allowance for each element, such as a quantised format's own rounding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.block_diff import BlockDiff
from tensorprint.comparison.comparators import Comparator
from tensorprint.comparison.rules import Rule
from tensorprint.dtypes import Array
from tensorprint.formatting import numbers
from tensorprint.sources.base import Source
from tensorprint.sources.rounding import Rounding, magnitudes
from tensorprint.sources.views import Computed


@dataclasses.dataclass(frozen=True)
class PerElementTolerance(Rule):
    """Each element has an allowance of its own. A `breach` fails the tensor as a whole."""

    name: str
    bounds: Source
    breach: str = ""

    def _bind(self, actual: Source, expected: Source, equal_nan: bool) -> Comparator:
        return _Bounded(self, equal_nan)


class _Bounded(Comparator):
    checks_dtype = is_adjustable = False

    def __init__(self, rule: PerElementTolerance, equal_nan: bool) -> None:
        super().__init__(rule.name, equal_nan)
        self.operands, self._breach = [rule.bounds], rule.breach

    def excess(self, pair: BlockDiff) -> Array:
        return np.asarray(pair.error - np.nan_to_num(pair.operands[0], posinf=0))

    def breaches(self, tally: Sequence[float], size: int) -> list[str]:
        return [self._breach] if self._breach else []

    def bound(self, pair: BlockDiff) -> str:
        return f"{numbers.significant(float(pair.operands[0][0]), 2)} is allowed"


def allowance(quantised: Source, original: Source) -> Source | None:
    """For the rounding of a tensor, if it has any, by the range of what it is compared with."""
    if not isinstance(rounding := quantised.rounding, Rounding):
        return None
    is_alike = original.shape == quantised.shape and dtypes.info(original.dtype).kind != "text"
    return rounding.given(original) if is_alike else None


def reach(source: Source) -> Source:
    """Stands for the original in `allowance`. If it is quantised too, that may have been larger."""
    own = allowance(source, source)
    return (
        source if own is None else Computed(lambda x, y: magnitudes(x) + y, own.dtype, source, own)
    )


def own_rounding(sides: Sequence[Source], bounds: Sequence[Source | None]) -> Rule | None:
    """For two sides and the `allowance` of each, if either has one."""
    known = [each for each in bounds if each is not None]
    if not known or sides[0].shape != sides[1].shape:
        return None
    formats = " and ".join(
        side.storage or "its format"
        for side, each in zip(sides, bounds, strict=True)
        if each is not None
    )
    return PerElementTolerance(
        f"the rounding of {formats}",
        known[0] if len(known) == 1 else Computed(np.add, known[0].dtype, *known),
    )
