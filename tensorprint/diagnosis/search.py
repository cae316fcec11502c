"""Run the detectors, and choose the hypotheses that are worth reporting.

A "place" is a simple set of indices that holds the mismatches, such as a box. A "fill" is one value
in many wrong elements. A hypothesis is "local" if it is false for the elements that pass.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.measure import Measurement
from tensorprint.comparison.options import TensorPair
from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.answers import REFUTED, Answer, Hypothesis, Untested, combine_answers
from tensorprint.diagnosis.coverage import Accepted, count_causes
from tensorprint.diagnosis.detectors import (
    fill,
    location,
    noise,
    nonfinite,
    printed_digits,
    reshape,
)
from tensorprint.diagnosis.evidence import Evidence
from tensorprint.diagnosis.explanations.moves import Shuffle
from tensorprint.diagnosis.findings import PLACE_KINDS, Diagnosis, Remark, Suspect
from tensorprint.diagnosis.fitting import error_patterns, error_size
from tensorprint.diagnosis.fitting.places import find_place
from tensorprint.diagnosis.precedence import DETECTORS, Detector
from tensorprint.diagnosis.reader import OverBudgetError
from tensorprint.diagnosis.sample import share
from tensorprint.diagnosis.thresholds import MIN_ERRORS_FOR_PATTERN, MIN_MISMATCHES, NEARLY_ALL
from tensorprint.dtypes import Array
from tensorprint.errors import first_line

_MAX_CAUSES = 3
# If float64 hides more than this share of the mismatches, only stored values can be trusted.
_MAX_HIDDEN_BY_FLOAT64 = 0.1
# The passing elements add evidence only if this many times as many elements differ as fail.
_MIN_DIFFERING_RATIO = 2
# If the cause of the NaN and inf explains over this share of the mismatches, no other is sought.
# The rest are taken to be its side effect, such as the edge that a shift leaves.
_MAIN_CAUSE = 0.3
_MIN_REPORTED_NOISE = 0.05  # Noise beside a bug is mentioned if it makes this share of mismatches.


def find_causes(
    tensor_pair: TensorPair, result: TensorResult, measurement: Measurement
) -> Diagnosis:
    """Return the diagnosis of a failed comparison. It never raises, so it cannot hide a verdict."""
    is_text = any(dtypes.info(source.dtype).kind == "text" for source in tensor_pair.sources)
    if result.actual.masked or result.expected.masked or is_text or not result.mismatches:
        return Diagnosis()
    try:
        with np.errstate(all="ignore"):
            if tensor_pair.shapes_differ:
                return reshape.diagnose(tensor_pair)
            return _Search(Evidence(tensor_pair, result, measurement)).run()
    except OverBudgetError:
        return Diagnosis(remark=Remark("too_costly"))
    except Exception as error:
        return report_failed_search(error)


def report_failed_search(error: Exception) -> Diagnosis:
    """Return a diagnosis that admits a bug in the search. The tests replace this to fail loudly."""
    return Diagnosis(remark=Remark("search_failed", error=first_line(error)))


class _Search:
    """One search for causes. It sets explained mismatches aside, and searches the rest again."""

    def __init__(self, evidence: Evidence) -> None:
        self._everything = evidence
        self._finite = evidence  # what is left once NaN and inf are explained
        self._accepted: list[Accepted] = []
        self._answers: dict[Detector, Answer] = {}  # those that were given for `_finite`
        self._detectors: Iterable[Detector] = DETECTORS
        failing = evidence.failing
        if share(failing.actual == failing.expected) > _MAX_HIDDEN_BY_FLOAT64:
            self._detectors = [detector for detector in DETECTORS if detector.uses_stored_values]

    def run(self) -> Diagnosis:
        result = self._everything.result
        if result.strictness == "bitwise" and not (
            result.nonfinite_mismatches or result.max_abs_error
        ):
            return Diagnosis(remark=Remark("signed_zeros"))
        self._finite = evidence = self._explain_nonfinite(self._everything)
        if evidence.failing.size:
            self._explain_finite(evidence)
        causes = count_causes(self._everything, self._accepted[:_MAX_CAUSES])
        if any(cause.kind not in PLACE_KINDS for cause in causes):
            return Diagnosis(causes)
        if evidence.failing.size < MIN_MISMATCHES:
            return Diagnosis(remark=Remark("too_few_mismatches"))
        remark = None if causes else error_patterns.describe_errors(evidence)
        return Diagnosis(causes, *self._sort_suspects(), remark)

    def _sort_suspects(self) -> tuple[tuple[Suspect, ...], tuple[Suspect, ...]]:
        """Return the suspects that were ruled out, and those that were left untested."""
        answers: dict[Suspect, Answer] = {}
        for detector in DETECTORS:
            answer = self._answers.get(detector, Untested.SKIPPED)
            for suspect in detector.suspects:
                answers[suspect] = combine_answers(answers.get(suspect, REFUTED), answer)
        ruled_out = tuple(suspect for suspect, answer in answers.items() if answer is REFUTED)
        untested = tuple(
            suspect
            for suspect, answer in answers.items()
            if answer is not REFUTED and answer is not Untested.NOT_APPLICABLE
        )
        return ruled_out, untested

    def _accept(self, hypothesis: Hypothesis, evidence: Evidence) -> None:
        self._accepted.append(Accepted(hypothesis, evidence))

    def _explain_nonfinite(self, evidence: Evidence) -> Evidence:
        """Explain the mismatches that involve NaN or inf, and return the evidence that is left."""
        hypothesis = nonfinite.detect(evidence)
        if not isinstance(hypothesis, Hypothesis):
            return evidence
        if (better := self._find_cause_of_nonfinite(evidence, hypothesis.explained)) is not None:
            self._accept(better, evidence)
            return evidence.without(better.explained | (share(better.explained) > _MAIN_CAUSE))
        self._accept(hypothesis, evidence)
        return evidence.without(hypothesis.explained) if hypothesis.explained.any() else evidence

    def _find_cause_of_nonfinite(
        self, evidence: Evidence, is_nonfinite: Array
    ) -> Hypothesis | None:
        """Return a hypothesis if the NaN and inf are a fill, or were moved with the other values."""
        nonfinite_sample = evidence.failing.select(is_nonfinite)
        are_both_nan = np.isnan(nonfinite_sample.actual) & np.isnan(nonfinite_sample.expected)
        if evidence.failing.size < MIN_MISMATCHES or share(are_both_nan) > fill.SOLID:
            return None
        sides = (evidence.result.actual, evidence.result.expected)
        answer: Answer | None = None
        if all(side.nans or side.infs for side in sides):
            answer = self._find_best(evidence, self._detectors, keep_answers=False)
        elif share(is_nonfinite) > fill.SOLID:
            answer = fill.detect(evidence)
        if not isinstance(answer, Hypothesis) or answer.is_local:
            return None
        return answer if share(answer.explained[is_nonfinite]) > fill.SOLID else None

    def _explain_finite(self, evidence: Evidence) -> None:
        """Accept causes for the finite mismatches. Rounding in printed text is tested first."""
        if isinstance(digits := printed_digits.detect(evidence), Hypothesis):
            # What a text's few digits do not explain is more telling, so it is reported first.
            rest = evidence.without(digits.explained, as_passing=True)
            if rest.failing.size >= MIN_MISMATCHES:
                self._explain(rest)
            del self._accepted[_MAX_CAUSES - 1 :]
            self._accept(digits, evidence)
        elif evidence.failing.size >= MIN_MISMATCHES:
            self._explain_under_noise(evidence)
        else:
            detectors = [detector for detector in self._detectors if detector.needs_few_mismatches]
            hypothesis = self._find_slight_cause(evidence) or self._find_best(evidence, detectors)
            if hypothesis is not None:
                self._accept(hypothesis, evidence)

    def _explain_under_noise(self, evidence: Evidence) -> None:
        """Explain the mismatches, setting noise aside first if it would bury a real bug."""
        parts = error_size.split_off_noise(evidence)
        if parts is None:
            self._explain(evidence)
            return
        gross, slight = parts
        # Slight mismatches in the same place as the gross ones are likely the same bug, acting on
        # small values. Then one cause for all of them is tried first.
        place = find_place(gross) if gross.noise_level else None
        lie_apart = place is not None and share(place.contains(slight.failing)) < 1 / 2
        if not lie_apart and self._explain(evidence):
            return
        is_worth_reporting = slight.mismatch_count > _MIN_REPORTED_NOISE * evidence.mismatch_count
        if self._explain(gross) and is_worth_reporting:
            answer = noise.detect(slight, beside_bug=True)
            if isinstance(answer, Hypothesis):
                self._accept(answer, slight)

    def _explain(self, evidence: Evidence) -> bool:
        """Accept a cause, a place, or both. Return whether either was found."""
        is_main_search = evidence is self._finite
        hypothesis = self._find_best(evidence, self._detectors, keep_answers=is_main_search)
        if is_main_search and (hypothesis is None or hypothesis.kind == "noise"):
            hypothesis = self._find_slight_cause(evidence) or hypothesis
        if hypothesis is not None:
            self._accept(hypothesis, evidence)
        if hypothesis is None or _needs_a_place(hypothesis):
            place = location.detect(evidence)
            if isinstance(place, Hypothesis):
                self._accept(place, evidence)
                return True
        if hypothesis is None:
            return False
        if _is_partial_fill(hypothesis) and len(self._accepted) < _MAX_CAUSES:
            rest = evidence.without(hypothesis.explained)
            if rest.failing.size >= MIN_MISMATCHES:
                self._explain(rest)
        return True

    def _find_slight_cause(self, evidence: Evidence) -> Hypothesis | None:
        """Return a cause that changes the passing elements too, though within the tolerance."""
        needed = _MIN_DIFFERING_RATIO * evidence.mismatch_count
        if evidence.count_differing() < needed:
            return None
        differing = evidence.with_zero_tolerance()
        if differing.mismatch_count < needed or differing.failing.size < MIN_ERRORS_FOR_PATTERN:
            return None
        detectors = [detector for detector in self._detectors if detector.finds_slight_errors]
        hypothesis = self._find_best(differing, detectors)
        if hypothesis is None or hypothesis.is_local:
            return None
        explained = hypothesis.holds(evidence.failing)
        return hypothesis._replace(explained=explained) if share(explained) >= NEARLY_ALL else None

    def _find_best(
        self, evidence: Evidence, detectors: Iterable[Detector], *, keep_answers: bool = False
    ) -> Hypothesis | None:
        """Return the first hypothesis that holds throughout the tensor.

        Failing that, return a fill of some mismatches, a local hypothesis, or one from a detector
        that `is_vague`. With `keep_answers`, each answer is recorded for the list of what was ruled
        out.
        """
        partial_fill = local = vague = None
        for detector in detectors:
            if local is not None and (detector.is_vague or local.kind == detector.redundant_after):
                continue
            answer = _run_detector(detector, evidence)
            if keep_answers:
                self._answers[detector] = answer
            if not isinstance(answer, Hypothesis):
                continue
            if detector.is_vague:
                vague = vague or answer
            elif _is_partial_fill(answer):
                partial_fill = partial_fill or answer
            elif not answer.is_local:
                return _prefer_complete_rival(answer, detector, evidence)
            elif local is None and find_place(evidence) is not None:
                # A rule that holds only for scattered elements describes them, but is no cause.
                local = answer
        return partial_fill or local or vague


def _run_detector(detector: Detector, evidence: Evidence) -> Answer:
    try:
        if detector.precondition is not None:
            answer = evidence.cached(detector.precondition)
            if answer is not None:
                return answer
        return detector.detect(evidence)
    except OverBudgetError:
        return Untested.TOO_COSTLY


def _prefer_complete_rival(
    hypothesis: Hypothesis, detector: Detector, evidence: Evidence
) -> Hypothesis:
    """Return the hypothesis of `detector.yields_to` if only that one explains every mismatch."""
    if detector.yields_to is None or hypothesis.explained.all():
        return hypothesis
    rival = _run_detector(detector.yields_to, evidence)
    return rival if isinstance(rival, Hypothesis) and rival.explained.all() else hypothesis


def _needs_a_place(hypothesis: Hypothesis) -> bool:
    """Return whether a hypothesis leaves open where the mismatches are."""
    explanation = hypothesis.explanation
    return hypothesis.is_local or (isinstance(explanation, Shuffle) and explanation.formula is None)


def _is_partial_fill(hypothesis: Hypothesis) -> bool:
    """Return whether a fill explains only some mismatches, so that the rest need a second cause."""
    return hypothesis.kind == "unwritten" and share(hypothesis.explained) < fill.SOLID
