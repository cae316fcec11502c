"""Expected, rounded or truncated to a narrower format, or with its subnormals flushed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from tensorprint.diagnosis import words
from tensorprint.diagnosis.evidence import NEARLY_ALL, Claim, Cloud, Evidence, share
from tensorprint.diagnosis.places import find_place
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


def detect(evidence: Evidence) -> Claim | None:
    wrong = evidence.wrong
    if wrong.size < 4 or wrong.a.dtype.kind == "c" or wrong.e.dtype.kind == "c":
        return None
    return _flushed(evidence) or _narrowed(evidence) or _rounded_one_way(evidence)


def _flushed(evidence: Evidence) -> Claim | None:
    wrong, kept = evidence.wrong, np.abs(evidence.right.a[evidence.right.a != 0])
    for name in ("float64", "float32", "float16"):
        edge = FLOAT_FORMATS[name].smallest_normal
        flushed = (wrong.a == 0) & (np.abs(wrong.e) < edge)
        # Zeros among tiny values are no flush if equally tiny ones came through.
        if share(flushed) >= NEARLY_ALL and kept.size and not (kept < edge).any():
            statement = (
                f"subnormals are flushed: actual is 0 where |expected| < {words.number(edge, 3)}"
            )
            return Claim(
                "rounded",
                f"{statement}, {name}'s smallest normal",
                flushed,
                advice="Fast math, or FTZ?",
            )
    return None


def _roundings() -> Iterator[tuple[str, Callable[[Array], Array]]]:
    for verb, function in _TO_INTEGERS.items():
        yield f"{verb} to integers: actual == np.{function.__name__}(expected)", function
    for name, layout in _FORMATS.items():
        yield f"rounded to {name}", layout.rounded
        yield (
            f"truncated to {name} (rounded towards zero)",
            functools.partial(layout.rounded, truncate=True),
        )


def _narrowed(evidence: Evidence) -> Claim | None:
    def exact_share(cloud: Cloud, rounding: Callable[[Array], Array]) -> float:
        return share(rounding(cloud.e) == cloud.a)

    some, others = evidence.wrong.thinned(512), evidence.spread.thinned(512)
    others = others.subset(np.isfinite(others.a) & np.isfinite(others.e))
    if np.unique(some.a).size < 2:
        return None  # Zeros where expected is small would pass for rounding to integers.
    wrong, right = evidence.wrong, evidence.right
    scores = [(exact_share(some, f), exact_share(others, f), text, f) for text, f in _roundings()]
    for of_wrong, of_all, text, rounding in sorted(scores, key=lambda score: -score[0] - score[1]):
        if of_wrong < 0.6 or of_all < 0.8:
            continue
        # Noise before the rounding tips some values over to the neighbour, but all stay on the grid.
        if all(share((rounding(c.a) == c.a) | ~np.isfinite(c.a)) > 0.999 for c in (wrong, right)):
            advice = "tf32 keeps the same bits." if " float16" in text else ""
            return Claim(
                "rounded", f"actual is expected {text}", rounding(wrong.e) == wrong.a, advice=advice
            )
    return None


def _rounded_one_way(evidence: Evidence) -> Claim | None:
    """Both sides were rounded to one type, but differently: about half are one step off, one way."""
    wrong, layout = evidence.wrong, evidence.types[0].format
    is_about_half = (
        0.3 < evidence.total / (evidence.size * share(evidence.spread.e != 0) or 1) < 0.7
    )
    if wrong.size < 16 or not is_about_half or evidence.types[0] != evidence.types[1]:
        return None
    step = 1 if layout is None else layout.spacing(np.minimum(np.abs(wrong.a), np.abs(wrong.e)))
    is_one_step = np.abs(wrong.a - wrong.e) == step
    if share(is_one_step) < NEARLY_ALL or evidence.types[0].kind == "bool":
        return None
    ways = {
        "nearer to zero": np.abs(wrong.a) < np.abs(wrong.e),
        "lower": wrong.a < wrong.e,
        "higher": wrong.a > wrong.e,
        "further from zero": np.abs(wrong.a) > np.abs(wrong.e),
    }
    for way, holds in ways.items():
        if share(holds & is_one_step) >= 0.99 and find_place(evidence) is None:
            statement = f"where they differ, actual is one {evidence.types[0].name} step {way}"
            return Claim(
                "rounded",
                statement,
                holds & is_one_step,
                advice="Another rounding mode, such as truncation?",
            )
    return None
