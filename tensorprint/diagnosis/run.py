"""Running the detectors in the order that leads to the bug, and keeping what is worth saying."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tensorprint import dtypes
from tensorprint.comparison.criteria import Job
from tensorprint.comparison.measure import Measurement
from tensorprint.comparison.outcome import Outcome
from tensorprint.diagnosis import (
    hints,
    noise,
    nonfinite,
    offset,
    permuted,
    places,
    reordered,
    repeated,
    reshaped,
    rounded,
    saturated,
    scaled,
    shifted,
    unwritten,
    wrapped,
)
from tensorprint.diagnosis import reversed as flipped
from tensorprint.diagnosis.evidence import Claim, Evidence, OverBudgetError, share
from tensorprint.diagnosis.findings import Diagnosis, Finding
from tensorprint.errors import first_line
from tensorprint.formatting import text

Detector = Callable[[Evidence], Claim | None]

# Where two would both hold, the earlier is the more telling: a flush or a clamp also leaves one
# value, a wrap is also an offset, and a flip is also a reordering.
_CAUSES: tuple[tuple[str, Detector], ...] = (
    ("rounding", rounded.detect),
    ("clamping", saturated.detect),
    ("wrap-round", wrapped.detect),
    ("one fill value", unwritten.detect),
    ("a scale", scaled.detect),
    ("an offset", offset.detect),
    ("a repeated slice", repeated.detect),
    ("a flip", flipped.detect),
    ("a shift", shifted.detect),
    ("a transpose", permuted.detect),
    ("a reordering", reordered.detect),
    ("a scale", scaled.detect_indexed),
    ("an offset", offset.detect_indexed),
    ("a scale", scaled.detect_with_offset),
    ("noise", noise.detect),
)
# Those that go by the stored values, for differences that are finer than float64.
_EXACT_DETECTORS = (offset.detect, flipped.detect, shifted.detect, permuted.detect)
_MOST_FINDINGS = 3
_FEWEST_MISMATCHES = 3


def find_causes(job: Job, outcome: Outcome, measurement: Measurement) -> Diagnosis:
    """Never raises: a failure here must not hide the verdict."""
    try:
        with np.errstate(all="ignore"):
            if outcome.actual.masked or outcome.expected.masked:
                return Diagnosis()
            if job.shapes_differ:
                return reshaped.diagnose(job)
            is_text = any(dtypes.info(side.dtype).kind == "text" for side in job.sources)
            if is_text or not outcome.mismatches:
                return Diagnosis()
            return _Inquiry(Evidence(job, outcome, measurement)).diagnosis()
    except OverBudgetError:
        return Diagnosis(
            remark="No cause was looked for: that would read the tensors many times over."
        )
    except Exception as error:
        return Diagnosis(remark=text.escaped(f"The search for a cause failed: {first_line(error)}"))


class _Inquiry:
    def __init__(self, evidence: Evidence) -> None:
        self._all = evidence
        self._findings: list[Finding] = []
        self._unchecked: set[str] = set()
        is_blurred = share(evidence.wrong.a == evidence.wrong.e) > 0.1
        self._causes = [each for each in _CAUSES if not is_blurred or each[1] in _EXACT_DETECTORS]

    def diagnosis(self) -> Diagnosis:
        evidence = self._all
        outcome = evidence.outcome
        if outcome.strictness == "bitwise" and not (outcome.hard or outcome.max_abs_error):
            return Diagnosis(remark="The values are equal: they differ in zeros of opposite sign.")
        if (claim := nonfinite.detect(evidence)) is not None:
            evidence = self._explain_nonfinite(evidence, claim)
        if evidence.wrong.size >= _FEWEST_MISMATCHES:
            self._explain_with_noise(evidence)
        if self._findings:
            return Diagnosis(tuple(self._findings[:_MOST_FINDINGS]))
        if evidence.wrong.size <= _FEWEST_MISMATCHES:
            return Diagnosis(
                remark="No cause named: too few mismatches to tell a pattern from chance."
            )
        ruled_out = [name for name in dict(self._causes) if name not in self._unchecked]
        sentences = [f"No cause found. Ruled out: {', '.join(ruled_out)}, a region, a period."]
        if self._unchecked:
            sentences.append(f"Too costly to check here: {', '.join(sorted(self._unchecked))}.")
        return Diagnosis(remark=" ".join([*sentences, hints.hint(evidence)]).rstrip())

    def _explain_nonfinite(self, evidence: Evidence, claim: Claim) -> Evidence:
        """NaN and inf come first, unless they are a fill, or were only moved with everything else."""
        profiles = evidence.outcome.actual, evidence.outcome.expected
        on_both_sides = all(each.nans or each.infs for each in profiles)
        odd = evidence.wrong.subset(claim.explained)
        have_not_moved = share(np.isnan(odd.a) & np.isnan(odd.e)) > 0.9
        could_be_other = not have_not_moved and (on_both_sides or share(claim.explained) > 0.9)
        if evidence.wrong.size >= _FEWEST_MISMATCHES and could_be_other:
            other = self._first_cause(evidence) if on_both_sides else unwritten.detect(evidence)
            if (
                other is not None
                and not other.is_local
                and claim.explained.any()
                and share(other.explained[claim.explained]) > 0.9
            ):
                self._record(other, evidence)
                return evidence.without(other.explained | (share(other.explained) > 0.3))
        self._record(claim, evidence)
        return evidence.without(claim.explained) if claim.explained.any() else evidence

    def _explain(self, evidence: Evidence) -> bool:
        """Record a cause, or failing that a place. Whether there was either."""
        claim = self._first_cause(evidence)
        if claim is not None:
            self._record(claim, evidence)
        if (claim is None or claim.is_local) and (place := places.detect(evidence)) is not None:
            self._record(place, evidence)
            return True
        if claim is not None and claim.kind == "unwritten" and share(claim.explained) < 0.9:
            rest = evidence.without(claim.explained)
            if rest.wrong.size >= _FEWEST_MISMATCHES and len(self._findings) < _MOST_FINDINGS:
                self._explain(rest)
        return claim is not None

    def _explain_with_noise(self, evidence: Evidence) -> None:
        """A tolerance that the noise itself fails can bury a real bug among slight mismatches."""
        split = noise.set_aside(evidence)
        if split is None:
            self._explain(evidence)
            return
        gross, slight = split
        # Slight mismatches among the gross ones are more likely the same bug, on small values.
        place = places.find_place(gross) if gross.noise_level else None
        are_apart = place is not None and share(place.contains(slight.wrong)) < 0.5
        if not are_apart and self._explain(evidence):
            return
        if self._explain(gross) and slight.total > 0.05 * evidence.total:
            claim = noise.detect(slight, beside_bug=True)
            if claim is not None:
                self._record(claim, slight)

    def _first_cause(self, evidence: Evidence) -> Claim | None:
        local = partial = None
        for claim in self._claims(evidence, self._causes):
            if claim.kind == "unwritten" and share(claim.explained) < 0.9:
                partial = claim  # A later cause may explain these too, and the rest.
            elif not claim.is_local:
                if claim.kind == "offset" and not claim.explained.all():
                    # A ramp that was rolled is also offset, but for its end.
                    shifts = self._claims(evidence, [("a shift", shifted.detect)])
                    claim = next((each for each in shifts if each.explained.all()), claim)
                # What holds in one place says more than a factor for each index, most of them 1.
                return local if local is not None and local.kind == claim.kind else claim
            # A rule that holds only for scattered elements describes them, but is no cause.
            elif local is None and places.find_place(evidence) is not None:
                local = claim
        return partial or local

    def _claims(
        self, evidence: Evidence, causes: Iterable[tuple[str, Detector]]
    ) -> Iterator[Claim]:
        for name, detect in causes:
            try:
                if (claim := detect(evidence)) is not None:
                    yield claim
            except OverBudgetError:
                self._unchecked.add(name)

    def _record(self, claim: Claim, evidence: Evidence) -> None:
        total = self._all.outcome.mismatches
        statement = f"where they differ, {claim.statement}" if claim.is_local else claim.statement
        is_exact = claim.exact_count is not None or (
            evidence.is_exhaustive and not claim.is_sampled
        )
        explained = claim.exact_count or int(np.count_nonzero(claim.explained))
        if is_exact:
            extent = f"{text.count(explained)} of the {text.counted(total, 'mismatch')}"
            if explained == total:
                extent = (
                    f"all {text.counted(total, 'mismatch')}" if total > 1 else "the one mismatch"
                )
        else:
            extent = f"{text.percent(explained, self._all.wrong.size)} of the mismatches, judged on a sample"
        sentences = [
            f"{statement}.",
            claim.advice,
            f"This {'covers' if claim.kind in ('region', 'periodic') else 'explains'} {extent}.",
        ]
        self._findings.append(Finding(claim.kind, " ".join(filter(None, sentences))))
