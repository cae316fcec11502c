"""Times a constant, or one for each index of an axis."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensorprint.diagnosis import linear, words
from tensorprint.diagnosis.evidence import Claim, Evidence


def detect(evidence: Evidence) -> Claim | None:
    fit = linear.constant_fit(evidence, "factor")
    if fit is None:
        return None
    factor, meaning = fit.factors[0], ""
    some = evidence.probes
    spread = float(np.median(np.abs(some.a / some.e / factor - 1)))
    for value, name in _telling_numbers(evidence):
        # Near enough that the noise could account for the rest, and nearer than to no change.
        if abs(value / factor - 1) <= min(max(spread, 1e-6), abs(factor - 1) / 8) and (
            exact := linear.verified_constant(evidence, value, 0)
        ):
            fit, factor, meaning = exact, value, name
            break
    digits = 3 + max(1, -math.floor(math.log10(abs(factor - 1) or 1)))
    statement = f"actual is expected times {words.number(factor, digits)}{meaning}"
    if factor == -1:
        statement = "actual has the opposite sign"
    return Claim(
        "scaled",
        f"{statement}: actual ≈ {words.number(factor, digits + 1)} * expected",
        fit.explained,
        fit.is_local,
    )


def detect_indexed(evidence: Evidence) -> Claim | None:
    fit = linear.indexed_fit(evidence, "factor")
    if fit is None:
        return None
    statement = f"actual is expected times {words.per_index('factor', fit.factors, fit.axes, evidence.shape)}"
    return Claim(
        "scaled", statement, fit.explained, advice="A wrong or missing scale or normalisation?"
    )


def detect_with_offset(evidence: Evidence) -> Claim | None:
    fit = linear.constant_fit(evidence, "both")
    if fit is not None:
        factor, offset = (words.number(each[0]) for each in (fit.factors, fit.offsets))
        statement = f"actual is expected scaled and offset: actual ≈ {factor} * expected + {offset}"
        return Claim("scaled", statement.replace("+ -", "- "), fit.explained, fit.is_local)
    fit = linear.indexed_fit(evidence, "both")
    if fit is None:
        return None
    factors = words.per_index("factor", fit.factors, fit.axes, evidence.shape)
    statement = (
        f"actual is expected times {factors}, plus an offset for each ({words.extent(fit.offsets)})"
    )
    return Claim(
        "scaled",
        statement,
        fit.explained,
        advice="Wrong statistics, or a missing weight and bias, in a norm?",
    )


def _telling_numbers(evidence: Evidence) -> Iterator[tuple[complex, str]]:
    named: list[tuple[float, str]] = []
    for axis in reversed(evidence.long_axes):
        n, length = evidence.shape[axis], f"the length of axis {axis}"
        named.append((n, length))
        if n > 4:  # A factor of 2 is seldom the root of 4.
            named.append((math.sqrt(n), f"sqrt({n}), the root of {length}"))
        named += [
            (n / (n - 1), f"{n}/{n - 1}, from {length}"),
            (math.sqrt(n / (n - 1)), f"sqrt({n}/{n - 1}), from {length}"),
        ]
    named += [
        (evidence.size, "the number of elements"),
        (math.log2(math.e), "log2(e)"),
        (math.pi / 180, "pi/180"),
    ]
    named += [(n, "") for n in (*range(2, 17), 32, 64, 100, 127, 128, 255, 256, 1000, 1024)]
    named += [(math.sqrt(n), f"sqrt({n})") for n in (2, 3, 8, 32, 48, 80, 96, 128, 384, 512, 768)]
    yield from ((-1, ""), (1j, ""), (-1j, ""))
    for sign in (1, -1):
        for value, name in named:
            yield sign * value, f" ({'minus ' * (sign < 0)}{name})" if name else ""
            yield sign / value, f" ({sign} over {name or value})"
