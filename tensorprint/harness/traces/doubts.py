"""Why a run gets no verdict, though no step is to blame. Each gives the end of a sentence, or nothing."""

from __future__ import annotations

import math

from tensorprint.formatting import text
from tensorprint.harness.traces.agreement import Agreement
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.links import UNRELATED
from tensorprint.harness.traces.values import Value
from tensorprint.reports.traces import share

_LEAST_PAIRED = 0.25  # of the shorter run's tensors. Ports with other modules pair over half.
_HEAD = 3  # tensors, or that share of them, may follow the last tap: a norm, a head and a softmax
# In sound runs of real models, the median row stayed under 11% in bfloat16, and 25 steps of a quantiser.
_MOST_USUAL, _MOST_NOISES = 0.15, 40


def before_blame(known: Counterparts) -> str:
    agreement = known.agreement
    actual, expected = agreement.actual, agreement.expected
    for side, run in (("actual", actual), ("expected", expected)):
        if not run.values:
            return f"{side} holds no tensor. Was the model called inside `with record(...)`?"
    made = [value for value in actual.values if value.maker is not None and not value.is_plain]
    if any(value in agreement.sound for value in made):
        return ""
    given = [[value for value in run.values if value.maker is None] for run in (actual, expected)]
    if all(given) and given[0][0] not in agreement.sound:
        return f"the two runs were given different inputs: {given[0][0].name} is not {given[1][0].name}."
    links = (link for first in made[:1] for link, _ in known.of(first))
    if agreement.sound or any(
        link.distance < UNRELATED or link.expected.name == link.actual.name for link in links
    ):
        return ""
    return (
        "no tensor could be paired. Either the first step is wrong, or the two runs had different"
        " inputs; record the input too, to tell which."
    )


def before_a_pass(known: Counterparts) -> str:
    return _too_few(known.agreement) or _unfinished(known) or _swollen(known.agreement)


def uncompared(known: Counterparts) -> str:
    """What of the reference's main result a pass does not cover, as a sentence."""
    result = known.agreement.expected.main_result
    if result is None or _covered(known, result) == result.size:
        return ""
    if result not in known.claims:
        return f"The reference's result {result.name} has no counterpart, and was not compared."
    parts = (result.name + view.subscript() for view in known.claims[result])
    return f"Of the reference's result, only {' and '.join(dict.fromkeys(parts))} was compared."


def _covered(known: Counterparts, value: Value) -> int:
    views = set(known.claims.get(value, ()))
    return min(sum(math.prod(view.shape_of(value.shape)) for view in views), value.size)


def _too_few(agreement: Agreement) -> str:
    runs = agreement.actual, agreement.expected
    shorter = min(sum(not value.is_plain for value in run.values) for run in runs)
    paired = sum(not (shorter and value.is_plain) for value in agreement.sound)
    if paired >= _LEAST_PAIRED * (shorter or len(agreement.actual.values)):
        return ""
    tensors = text.counted(len(agreement.actual.values), "tensor")
    return (
        f"only {len(agreement.sound)} of {tensors} could be paired, too few to vouch for the port."
    )


def _unfinished(known: Counterparts) -> str:
    actual, expected = known.agreement.actual, known.agreement.expected
    result, last = expected.main_result, max(known.claims, key=lambda value: value.number)
    if result is None:
        return ""
    left = sum(not value.is_plain for value in expected.values[last.number + 1 :])
    is_cut_short = actual.is_flat and left > max(_HEAD, _LEAST_PAIRED * len(expected.values))
    if not known.is_ended() or (is_cut_short and result not in known.claims):
        return (
            f"the runs agree as far as {last.name}, but the port's output is not the reference's"
            f" result {result.name}. Record the same part of both."
        )
    # One index of an axis is what a port keeps on purpose, such as the last token's logits.
    views = known.claims.get(result, [])
    if _covered(known, result) < result.size and any(len(view.run or ()) > 1 for view in views):
        return (
            f"the port's output is only {result.name}{views[0].subscript()}, a part of the result."
        )
    return ""


def _swollen(agreement: Agreement) -> str:
    """No step stands out, but the error has grown past what a sound run reaches."""
    errors = {v: parts[0].error.usual for v, parts in agreement.sound.items() if not v.is_plain}
    worst = max(errors, key=errors.__getitem__, default=None)
    if worst is None or errors[worst] <= max(_MOST_USUAL, _MOST_NOISES * agreement.noise):
        return ""
    return (
        f"the error grows step by step to {share(errors[worst])}, in {worst.name}: too much to"
        " tell rounding from a bug. Run the port in float32."
    )
