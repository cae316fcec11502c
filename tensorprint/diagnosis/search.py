"""Running the detectors in the order that leads to the bug, and keeping what is worth saying."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.measure import DiffStats
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.answers import (
    NOT_APPLICABLE,
    REFUTED,
    TOO_COSTLY,
    Answer,
    Hypothesis,
    Refuted,
    together,
)
from tensorprint.diagnosis.detectors import (
    located,
    noise,
    nonfinite,
    offset,
    permuted,
    printed,
    reordered,
    repeated,
    reshaped,
    rounded,
    saturated,
    scaled,
    shifted,
    shuffled,
    swizzled,
    unwritten,
    wrapped,
)
from tensorprint.diagnosis.detectors import reversed as flipped
from tensorprint.diagnosis.evidence import (
    FEWEST_MISMATCHES,
    NEARLY_ALL,
    Evidence,
)
from tensorprint.diagnosis.findings import PLACE_KINDS, Cause, Diagnosis
from tensorprint.diagnosis.fitting import patterns, precision
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import share
from tensorprint.errors import first_line
from tensorprint.formatting import text

Detector = Callable[[Evidence], Answer]


class _Row(NamedTuple):
    names: str  # of the causes that it tests; each is ruled out only if all its rows refute it
    detect: Detector
    is_exact: bool = False  # It goes by the stored values, so it sees what float64 would blur.
    is_slight: bool = False  # It may move most elements by less than the rule allows.
    yields_to: Detector | None = None  # if that one explains every mismatch, and this does not
    after_local: str = ""  # It is skipped once a claim of this kind holds in one place.
    is_vague: bool = False  # Any other claim that holds says more.


# The first claim that holds throughout wins; failing that, a fill of part, then a claim that holds
# in one place, then a vague one. Of two that both hold, the earlier is the more telling: a flush or
# a clamp also leaves one value, a wrap is also an offset, and a flip is also a reordering.
_PRECEDENCE = (
    _Row("rounding", rounded.detect, is_slight=True),
    _Row("clamping", saturated.detect),
    _Row("wrap-round", wrapped.detect),
    _Row("one fill value", unwritten.detect),
    _Row("a scale", scaled.detect, is_slight=True),
    # A ramp that was rolled is also offset, but for its end.
    _Row("an offset", offset.detect, is_exact=True, is_slight=True, yields_to=shifted.detect),
    _Row("a repeated slice", repeated.detect),
    _Row("a flip", flipped.detect, is_exact=True),
    _Row("a shift", shifted.detect, is_exact=True),
    _Row("a transpose", permuted.detect, is_exact=True),
    _Row("a reordering", reordered.detect),
    _Row("a shift", shifted.detect_far),
    _Row("a reordering", swizzled.detect),
    _Row("a reordering", reordered.detect_any),
    # What holds in one place says more than a number for each index, most of them idle.
    _Row("a scale", scaled.detect_indexed, is_slight=True, after_local="scaled"),
    _Row("an offset", offset.detect_indexed, is_slight=True, after_local="offset"),
    _Row("a scale/an offset", scaled.detect_with_offset, is_slight=True, after_local="scaled"),
    _Row("a reordering", shuffled.detect, is_vague=True),
    _Row("noise", noise.detect),
    _Row("a repeated slice", repeated.detect_any),
)
_MOST_FINDINGS = 3
_BLURRED = 0.1  # of the mismatches look equal in float64: too many for a detector that works in it
_MANY_MORE = 2  # times as many elements must differ as fail, for a look at those to add anything
_MAIN_CAUSE = 0.3  # of the mismatches: beside a move that explains so many, the rest are its edge
_NOISE_WORTH_TELLING = 0.05  # of the mismatches


def find_causes(
    tensor_pair: TensorPair, outcome: TensorResult, measurement: DiffStats
) -> Diagnosis:
    """Never raises: a failure here must not hide the verdict."""
    is_text = any(dtypes.info(side.dtype).kind == "text" for side in tensor_pair.sources)
    if outcome.actual.masked or outcome.expected.masked or is_text or not outcome.mismatches:
        return Diagnosis()
    try:
        with np.errstate(all="ignore"):
            if tensor_pair.shapes_differ:
                return reshaped.diagnose(tensor_pair)
            return _Inquiry(Evidence(tensor_pair, outcome, measurement)).diagnosis()
    except OverBudgetError:
        return Diagnosis(
            remark="No cause was looked for: that would read the tensors many times over."
        )
    except Exception as error:
        return broken_off(error)


def broken_off(error: Exception) -> Diagnosis:
    """Only a bug of ours leads here, so the tests make it raise."""
    reason = text.escaped(first_line(error)).replace("{", "{{").replace("}", "}}")
    return Diagnosis(remark=f"The search for a cause failed: {reason}")


class _Inquiry:
    def __init__(self, evidence: Evidence) -> None:
        self._all = evidence
        self._causes: list[Cause] = []
        self._answers: dict[_Row, Answer] = {}  # on all the finite mismatches
        self._judged: Evidence | None = None
        is_blurred = share(evidence.wrong.a == evidence.wrong.e) > _BLURRED
        self._rows = [row for row in _PRECEDENCE if row.is_exact or not is_blurred]

    def diagnosis(self) -> Diagnosis:
        evidence, outcome = self._all, self._all.outcome
        if outcome.strictness == "bitwise" and not (outcome.hard or outcome.max_abs_error):
            return Diagnosis(remark="The values are equal: they differ in zeros of opposite sign.")
        if isinstance(claim := nonfinite.detect(evidence), Hypothesis):
            evidence = self._explain_nonfinite(evidence, claim)
        self._judged = evidence
        if evidence.wrong.size and isinstance(claim := printed.detect(evidence), Hypothesis):
            self._explain_beside_digits(evidence, claim)
            return Diagnosis(tuple(self._causes))
        if evidence.wrong.size >= FEWEST_MISMATCHES:
            self._explain_with_noise(evidence)
        elif evidence.wrong.size and (few := self._cause_of_few(evidence)):
            self._record(few, evidence)
        causes = tuple(self._causes[:_MOST_FINDINGS])
        if any(cause.kind not in PLACE_KINDS for cause in causes):
            return Diagnosis(causes)
        if evidence.wrong.size < FEWEST_MISMATCHES:
            return Diagnosis(
                remark="No cause named: too few mismatches to tell a pattern from chance."
            )
        verdicts: dict[str, Answer] = {}
        for row in _PRECEDENCE:
            answer = self._answers.get(row, NOT_APPLICABLE)
            for name in row.names.split("/"):
                verdicts[name] = together(verdicts.get(name, REFUTED), answer)
        return Diagnosis(
            causes,
            tuple(name for name, answer in verdicts.items() if isinstance(answer, Refuted)),
            tuple(name for name, a in verdicts.items() if a not in (REFUTED, NOT_APPLICABLE)),
            "" if causes else patterns.hint(evidence),
        )

    def _explain_nonfinite(self, evidence: Evidence, claim: Hypothesis) -> Evidence:
        """NaN and inf come first, unless they are a fill, or were only moved with everything else."""
        profiles = evidence.outcome.actual, evidence.outcome.expected
        on_both_sides = all(each.nans or each.infs for each in profiles)
        odd, solid = evidence.wrong.subset(claim.explained), unwritten.SOLID
        have_moved = share(np.isnan(odd.a) & np.isnan(odd.e)) <= solid
        could_be_other = have_moved and (on_both_sides or share(claim.explained) > solid)
        if evidence.wrong.size >= FEWEST_MISMATCHES and could_be_other:
            other = (
                self._best(evidence, self._rows) if on_both_sides else unwritten.detect(evidence)
            )
            if (
                isinstance(other, Hypothesis)
                and not other.is_local
                and share(other.explained[claim.explained]) > solid
            ):
                self._record(other, evidence)
                return evidence.without(other.explained | (share(other.explained) > _MAIN_CAUSE))
        self._record(claim, evidence)
        return evidence.without(claim.explained) if claim.explained.any() else evidence

    def _explain_beside_digits(self, evidence: Evidence, claim: Hypothesis) -> None:
        """What a text's few digits do not explain is the more telling, and so comes first."""
        rest = evidence.without(claim.explained, now_right=True)
        if rest.wrong.size >= FEWEST_MISMATCHES:
            self._explain(rest)
        del self._causes[_MOST_FINDINGS - 1 :]
        self._record(claim, evidence)

    def _explain_with_noise(self, evidence: Evidence) -> None:
        """A tolerance that the noise itself fails can bury a real bug among slight mismatches."""
        if (split := precision.set_noise_aside(evidence)) is None:
            self._explain(evidence)
            return
        gross, slight = split
        # Slight mismatches among the gross ones are more likely the same bug, on small values.
        place = find_place(gross) if gross.noise_level else None
        are_apart = place is not None and share(place.contains(slight.wrong)) < 1 / 2
        if not are_apart and self._explain(evidence):
            return
        if self._explain(gross) and slight.total > _NOISE_WORTH_TELLING * evidence.total:
            claim = noise.detect(slight, beside_bug=True)
            if isinstance(claim, Hypothesis):
                self._record(claim, slight)

    def _explain(self, evidence: Evidence) -> bool:
        """Record a cause, or failing that a place. Whether there was either."""
        claim = self._best(evidence, self._rows)
        if (claim is None or claim.kind == "noise") and evidence is self._judged:
            claim = self._cause_of_all(evidence) or claim
        if claim is not None:
            self._record(claim, evidence)
        is_placed = (
            claim is None or claim.is_local or ("extent" in claim.facts and not claim.expression)
        )
        if is_placed and isinstance(place := located.detect(evidence), Hypothesis):
            self._record(place, evidence)
            return True
        if claim is not None and _is_partial(claim) and len(self._causes) < _MOST_FINDINGS:
            rest = evidence.without(claim.explained)
            if rest.wrong.size >= FEWEST_MISMATCHES:
                self._explain(rest)
        return claim is not None

    def _cause_of_few(self, evidence: Evidence) -> Hypothesis | None:
        rows = [row for row in self._rows if row.is_vague or row.detect is noise.detect]
        return self._cause_of_all(evidence) or self._best(evidence, rows)

    def _cause_of_all(self, evidence: Evidence) -> Hypothesis | None:
        """What the elements that pass show too, for a fault that only just reaches the rule."""
        strict = evidence.strict()
        if strict.total < _MANY_MORE * evidence.total or strict.wrong.size < patterns.FEWEST_TESTED:
            return None
        claim = self._best(strict, [row for row in self._rows if row.is_slight])
        if claim is None or claim.is_local:
            return None
        explained = claim.holds(evidence.wrong)
        return claim._replace(explained=explained) if share(explained) >= NEARLY_ALL else None

    def _best(self, evidence: Evidence, rows: Iterable[_Row]) -> Hypothesis | None:
        lesser: dict[str, Hypothesis | None] = dict.fromkeys(("partial", "local", "vague"))
        for row in rows:
            if lesser["local"] and (row.is_vague or lesser["local"].kind == row.after_local):
                continue
            claim = _asked(row.detect, evidence)
            if evidence is self._judged:
                self._answers[row] = claim
            if not isinstance(claim, Hypothesis):
                continue
            standing = (
                "vague"
                if row.is_vague
                else "partial"
                if _is_partial(claim)
                else "local" * claim.is_local
            )
            if not standing:
                rival = (
                    row.yields_to and not claim.explained.all() and _asked(row.yields_to, evidence)
                )
                return rival if isinstance(rival, Hypothesis) and rival.explained.all() else claim
            # A rule that holds only for scattered elements describes them, but is no cause.
            if standing != "local" or find_place(evidence) is not None:
                lesser[standing] = lesser[standing] or claim
        return next(filter(None, lesser.values()), None)

    def _record(self, claim: Hypothesis, evidence: Evidence) -> None:
        """With its count over all the mismatches, whichever of them it was found on."""
        everything, total = self._all, self._all.outcome.mismatches
        is_whole = evidence is everything or claim.kind == "noise"
        explained = int(
            np.count_nonzero(claim.explained if is_whole else claim.holds(everything.wrong))
        )
        is_sampled = claim.exact_count is None and (
            claim.is_sampled or not everything.is_exhaustive
        )
        holds_for = None
        if claim.is_universal and not is_sampled:
            holds_for = explained + int(np.count_nonzero(claim.holds(everything.right)))
        count = claim.exact_count or round(explained * total / everything.wrong.size)
        self._causes.append(
            Cause(
                claim.kind, claim.statement, claim.expression, claim.advice, claim.facts,
                claim.is_local, count, total, is_sampled, holds_for,
            )
        )  # fmt: skip


def _asked(detect: Detector, evidence: Evidence) -> Answer:
    try:
        return detect(evidence)
    except OverBudgetError:
        return TOO_COSTLY


def _is_partial(claim: Hypothesis) -> bool:
    """Whether it is a fill of only some mismatches: a later cause may explain those and the rest."""
    return claim.kind == "unwritten" and share(claim.explained) < unwritten.SOLID
