"""Expected, rounded or truncated to a narrower format, or with its subnormals flushed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorprint.diagnosis.answers import (
    NOT_APPLICABLE,
    TOO_FEW,
    Answer,
    Hypothesis,
    refuted_if,
)
from tensorprint.diagnosis.evidence import (
    GLANCE,
    MOST,
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.fitting import words
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.fitting.precision import relative_errors
from tensorprint.diagnosis.sample import Sample, quantile, share
from tensorprint.dtypes import FLOAT_FORMATS, Array, FloatFormat

_NAMES = (
    "float8_e5m2",
    "float8_e4m3fn",
    "float8_e5m2fnuz",
    "float8_e4m3fnuz",
    "bfloat16",
    "float16",
)
_FORMATS = {
    **{name: FLOAT_FORMATS[name] for name in _NAMES},
    "tf32": FloatFormat("TF32", 19, 10, -126, 2.0**128 - 2.0**117),
    "float32": FLOAT_FORMATS["float32"],
}
_TO_INTEGERS = {
    "rounded": np.rint,
    "truncated": np.trunc,
    "rounded down": np.floor,
    "rounded up": np.ceil,
}
_FEWEST = 4  # mismatches that all land on one grid
# Noise before the rounding tips some values over to the neighbour, and those are the likeliest to
# fail. So this share of the mismatches must be exact, and this share of all elements:
_EXACT_OF_WRONG, _EXACT_OF_ALL = 0.6, 0.8
_ON_THE_GRID = 0.999
_ABOUT_HALF = (0.3, 0.7)  # Two rounding modes disagree on half of all values.
_ONE_WAY, _FEWEST_ONE_WAY = 0.99, 16  # By chance, 16 steps go one way once in 30'000.
_COARSEST = 0.5  # of the values' size: no rounding that keeps any of the signal errs by more


def detect(evidence: Evidence) -> Answer:
    if evidence.is_complex:
        return NOT_APPLICABLE
    if evidence.wrong.size < _FEWEST:
        return TOO_FEW
    return _flushed(evidence) or _narrowed(evidence) or _rounded_one_way(evidence) or _any(evidence)


def _any(evidence: Evidence) -> Answer:
    """Every rounding, to any grid, keeps the order of values that are well apart."""
    some = evidence.wrong.thinned(GLANCE).finite
    is_coarse = quantile(relative_errors(evidence, some), MOST) > _COARSEST
    return refuted_if(is_coarse and share(np.diff(some.a[np.argsort(some.e)]) < 0) > 1 - MOST)


def _flushed(evidence: Evidence) -> Hypothesis | None:
    kept = np.abs(evidence.right.a[evidence.right.a != 0])
    for name in ("float64", "float32", "float16"):
        edge = FLOAT_FORMATS[name].smallest_normal

        def holds(cloud: Sample, edge: float = edge) -> Array:
            return np.asarray((cloud.a == 0) & (np.abs(cloud.e) < edge))

        # Zeros among tiny values are no flush if equally tiny ones came through.
        if (
            share(flushed := holds(evidence.wrong)) >= NEARLY_ALL
            and kept.size
            and not (kept < edge).any()
        ):
            statement = (
                f"subnormals are flushed: actual is 0 where |expected| < {words.number(edge, 3)},"
                f" {name}'s smallest normal"
            )
            return Hypothesis(
                "rounded", statement, holds, flushed, {"format": name, "mode": "flushed"}
            )
    return None


class _Rounding(NamedTuple):
    mode: str
    target: str
    function: Callable[[Array], Array]

    def holds(self, cloud: Sample) -> Array:
        return np.asarray(self.function(cloud.e) == cloud.a)


def _roundings() -> Iterator[_Rounding]:
    for mode, function in _TO_INTEGERS.items():
        yield _Rounding(mode, "integers", function)
    for name, fmt in _FORMATS.items():
        yield _Rounding("rounded", name, fmt.rounded)
        yield _Rounding("truncated", name, functools.partial(fmt.rounded, truncate=True))


def _narrowed(evidence: Evidence) -> Hypothesis | None:
    some, others = evidence.wrong.thinned(2 * GLANCE), evidence.spread.thinned(2 * GLANCE).finite
    if np.unique(some.a).size < 2:
        return None  # Zeros where expected is small would pass for rounding to integers.
    fitting = [(share(each.holds(some)), each) for each in _roundings()]
    scores = [(n, share(each.holds(others)), each) for n, each in fitting if n >= _EXACT_OF_WRONG]
    for _, of_all, rounding in sorted(scores, key=lambda score: -score[0] - score[1]):
        mode, target, function = rounding
        on_grid = (
            (function(c.a) == c.a) | ~np.isfinite(c.a) for c in (evidence.wrong, evidence.right)
        )
        if of_all >= _EXACT_OF_ALL and all(share(each) > _ON_THE_GRID for each in on_grid):
            is_cut = mode == "truncated" and target != "integers"
            return Hypothesis(
                "rounded",
                f"actual is expected {mode} to {target}" + " (rounded towards zero)" * is_cut,
                rounding.holds,
                rounding.holds(evidence.wrong),
                {"format": target, "mode": mode},
                f"actual == np.{function.__name__}(expected)" if target == "integers" else "",
                "tf32 keeps the same bits." * (target == "float16"),
                is_universal=True,
            )
    return None


_WAYS: dict[str, Callable[[Sample], Array]] = {
    "nearer to zero": lambda cloud: np.abs(cloud.a) < np.abs(cloud.e),
    "lower": lambda cloud: cloud.a < cloud.e,
    "higher": lambda cloud: cloud.a > cloud.e,
    "further from zero": lambda cloud: np.abs(cloud.a) > np.abs(cloud.e),
}


# For an even side, how the other side rounds ties if it is one step that way.
_TIE_RULES = {
    "nearer to zero": ("toward zero", "away from zero"),
    "lower": ("down", "up"),
    "higher": ("up", "down"),
    "further from zero": ("away from zero", "toward zero"),
}


def _rounded_one_way(evidence: Evidence) -> Hypothesis | None:
    """Both sides were rounded to one type, but differently, so they are one step apart, one way.

    Two rounding modes disagree on about half of the values. Two rules for ties disagree on fewer,
    and then one side is even at each.
    """
    wrong, own = evidence.wrong, evidence.types[0]
    wrong_share = evidence.total / (evidence.size * share(evidence.spread.e != 0) or 1)
    if wrong.size < _FEWEST_ONE_WAY or own != evidence.types[1] or own.kind == "bool":
        return None

    def step(cloud: Sample) -> Array | int:
        lesser = np.minimum(np.abs(cloud.a), np.abs(cloud.e))
        return 1 if own.format is None else own.format.spacing(lesser)

    is_even = [share(side / step(wrong) % 2 == 0) >= _ONE_WAY for side in (wrong.a, wrong.e)]
    # A few values that are one off, such as indices, are even by chance.
    is_at_ties = any(is_even) and np.unique(wrong.e).size >= _FEWEST_ONE_WAY
    if wrong_share >= _ABOUT_HALF[1] or not (is_at_ties or wrong_share > _ABOUT_HALF[0]):
        return None
    for way, goes in _WAYS.items():

        def holds(cloud: Sample, goes: Callable[[Sample], Array] = goes) -> Array:
            return np.asarray(goes(cloud) & (np.abs(cloud.a - cloud.e) == step(cloud)))

        if share(goes(wrong)) >= _ONE_WAY <= share(holds(wrong)) and find_place(evidence) is None:
            statement = f"where they differ, actual is one {own.name} step {way}"
            if is_at_ties:
                even, other = ("actual", "expected") if is_even[0] else ("expected", "actual")
                statement += (
                    f", and {even} is even: it rounds ties to even, and {other} rounds them"
                )
                statement += f" {_TIE_RULES[way][1 if is_even[0] else 0]}"
            else:
                statement += ", as another rounding mode gives"
            facts = {"format": own.name, "mode": way}
            return Hypothesis("rounded", statement, holds, holds(wrong), facts)
    return None
