"""The sentences of a diagnosis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorprint.diagnosis.findings import PLACE_KINDS, Cause, Diagnosis
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, folded
from tensorprint.reports.comparison.records import Vocabulary

_LONGEST = 350  # characters, so that three findings leave room for the rest of the report
_NEARLY_ALL = 0.95


class Wording:
    """Fills in the templates of a tensor's causes."""

    def __init__(
        self,
        rank: int,
        vocabulary: Vocabulary,
        separator: str = "'",
        names: Sequence[str | None] = (),
    ) -> None:
        named = {axis: text.escaped(name) for axis, name in enumerate(names) if name}
        last = ["element"] if rank == 1 else ["row", "column"][: 2 * (rank > 1)]
        nouns = [f"axis-{axis} slice" for axis in range(rank - len(last))] + last
        self._separator, self.vocabulary = separator, vocabulary
        self._terms = {
            "noun": [named.get(axis, noun) for axis, noun in enumerate(nouns)],
            "nouns": [named.get(axis, f"{noun}s") for axis, noun in enumerate(nouns)],
            "axis": [named.get(axis, axis) for axis in range(rank)],
            "equal_nan": vocabulary.equal_nan,
        }

    def filled(self, template: str) -> str:
        return template.format_map(self._terms)

    def sentences(self, cause: Cause, size: int) -> str:
        """Its spaces are firm where a line must not be folded."""
        statement = cause.statement
        if cause.kind in PLACE_KINDS:
            is_most = cause.explained >= _NEARLY_ALL * cause.mismatches
            verb = (
                "recur in"
                if cause.kind == "periodic"
                else "are confined to"
                if is_most
                else "lie in"
            )
            statement = (
                f"{'the mismatches' if is_most else 'the largest errors'} {verb} {statement}"
            )
        elif cause.is_local:
            statement = f"where they differ, {statement}"
        code = f": {text.unbroken(cause.expression)}" if cause.expression else ""
        parts = [
            f"{self.filled(statement)}{code}.",
            self.filled(cause.advice),
            self._extent(cause, size),
        ]
        return " ".join(filter(None, parts))

    def details(self, cause: Cause) -> dict[str, Any]:
        """Return the facts of a cause under the keys that `Finding.details` documents."""
        details = {
            **cause.facts,
            "explained": cause.explained,
            "sampled": cause.is_sampled,
            "local": cause.is_local,
        }
        if cause.expression:
            details.setdefault("expression", cause.expression)
        if cause.holds_for is not None:
            details["holds_for"] = cause.holds_for
        return details

    def _extent(self, cause: Cause, size: int) -> str:
        def of(part: int, total: int, noun: str) -> str:
            whole = text.counted(total, noun, self._separator)
            if part < total:
                return f"{text.count(part, self._separator)} of the {whole}"
            return f"all {whole}" if total > 1 else f"the one {noun}"

        if cause.kind == "permuted" and cause.holds_for is not None:  # The shapes differ.
            sample = f"a sample of {text.count(cause.holds_for, self._separator)} elements"
            return f"Checked on {sample if cause.is_sampled else of(size, size, 'element')}."
        extent = of(cause.explained, cause.mismatches, "mismatch")
        if cause.is_sampled:
            extent = f"{text.percent(cause.explained, cause.mismatches)} of the mismatches, judged on a sample"
        elif cause.holds_for is not None and cause.mismatches < _NEARLY_ALL * cause.holds_for:
            extent += f", and holds for {of(cause.holds_for, size, 'element')}"
        return f"This {'covers' if cause.kind in PLACE_KINDS else 'explains'} {extent}."


def diagnosis_lines(
    diagnosis: Diagnosis, wording: Wording, size: int, width: int, *, long: bool = True
) -> list[Line]:
    lines, has_cause = [], False
    for cause in diagnosis.causes:
        label = "Also:" if has_cause else "Likely cause:"
        if cause.kind in PLACE_KINDS:
            label = "Location:"
        elif cause.kind == "noise" and not cause.facts["within_dtype"]:
            label = "Noise or a bug:"
        has_cause |= cause.kind not in PLACE_KINDS
        lines += folded(
            label, text.shortened(wording.sentences(cause, size), _LONGEST), width, "cause"
        )
    sentences = ["No cause found."] * bool(diagnosis.ruled_out or diagnosis.untested)
    sentences += [wording.filled(diagnosis.remark)] * bool(diagnosis.remark)
    if long and diagnosis.ruled_out:
        sentences.append(f"Ruled out: {', '.join(diagnosis.ruled_out)}.")
    if long and diagnosis.untested:
        sentences.append(f"Left open: {', '.join(diagnosis.untested)}.")
    is_noisy = any(c.kind == "noise" and not c.facts["within_dtype"] for c in diagnosis.causes)
    if (is_noisy or "noise" in diagnosis.untested) and (call := wording.vocabulary.check_kernel):
        sentences.append(f"Given the kernel and its reference, {call} tells rounding from a bug.")
    return lines + (folded("", " ".join(sentences), width) if sentences else [])
