"""Times a constant, or one for each index of an axis; and the same with an offset."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorprint.diagnosis.answers import (
    Answer,
    Hypothesis,
    together,
)
from tensorprint.diagnosis.evidence import (
    Evidence,
)
from tensorprint.diagnosis.fitting import linear, words
from tensorprint.diagnosis.sample import middle

_FLOAT32_NOISE = 1e-6  # A telling number this near to the fit counts, however clean the data.
_NEARER = 8  # times nearer must it be to the fit than no change is
_ROUND_FACTORS = (*range(2, 17), 32, 64, 100, 127, 128, 255, 256, 1000, 1024)
_USUAL_ROOTS = (2, 3, 8, 32, 48, 80, 96, 128, 384, 512, 768)  # of head sizes and widths


def detect(evidence: Evidence) -> Answer:
    fit = linear.constant_fit(evidence, "factor")
    if not isinstance(fit, linear.Fit):
        return fit
    factor, meaning, some = fit.factors.item(), "", evidence.probes
    noise = max(middle(np.abs(some.a / some.e / factor - 1)), _FLOAT32_NOISE)
    for value, name in _telling_numbers(evidence):
        is_near = abs(value - factor) <= abs(factor) * min(noise, abs(factor - 1) / _NEARER)
        if is_near and (exact := linear.verified_constant(evidence, value, 0)):
            fit, factor, meaning = exact, value, name
            break
    digits = 3 + max(1, -math.floor(math.log10(abs(factor - 1) or 1)))
    statement = f"actual is expected times {words.number(factor, digits)}{meaning}"
    expression = f"actual ≈ {words.number(factor, digits + 1)} * expected"
    return fit.claim(
        "scaled",
        "actual has the opposite sign" if factor == -1 else statement,
        expression,
        factor=factor,
    )


def detect_indexed(evidence: Evidence) -> Answer:
    fit = linear.indexed_fit(evidence, "factor")
    return _indexed(evidence, fit, "") if isinstance(fit, linear.Fit) else fit


def detect_with_offset(evidence: Evidence) -> Answer:
    fit = linear.constant_fit(evidence, "both")
    if isinstance(fit, linear.Fit):
        factor, offset = fit.factors.item(), fit.offsets.item()
        expression = f"actual ≈ {words.number(factor)} * expected {words.plus(offset)}"
        return fit.claim(
            "scaled",
            "actual is expected scaled and offset",
            expression,
            factor=factor,
            offset=offset,
        )
    each = linear.indexed_fit(evidence, "both")
    if not isinstance(each, linear.Fit):
        return together(fit, each)
    ending = f", plus an offset for each ({words.extent(each.offsets)})"
    return _indexed(evidence, each, ending, offset_range=linear.span(each.offsets))


def _indexed(evidence: Evidence, fit: linear.Fit, ending: str, **facts: Any) -> Hypothesis:
    factors = words.per_index("factor", fit.factors, fit.axes, evidence.shape)
    statement = f"actual is expected times {factors}{ending}"
    return fit.claim("scaled", statement, factor_range=linear.span(fit.factors), **facts)


def _telling_numbers(evidence: Evidence) -> Iterator[tuple[complex, str]]:
    named: list[tuple[float, str]] = []
    for axis in reversed(evidence.long_axes):
        n, length = evidence.shape[axis], f"the length of {words.axes_text([axis])}"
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
    named += [(n, "") for n in _ROUND_FACTORS]
    named += [(math.sqrt(n), f"sqrt({n})") for n in _USUAL_ROOTS]
    yield from ((-1, ""), (1j, ""), (-1j, ""))
    for sign in (1, -1):
        for value, name in named:
            yield sign * value, f" ({'minus ' * (sign < 0)}{name})" if name else ""
            yield sign / value, f" ({sign} over {name or value})"
