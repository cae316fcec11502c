"""Put a diagnosis into sentences, in a long form and in a short one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorprint.diagnosis.explanations.moves import Move, Reshape
from tensorprint.diagnosis.explanations.places import Place
from tensorprint.diagnosis.explanations.values import Noise
from tensorprint.diagnosis.findings import PLACE_KINDS, Cause, Diagnosis, Remark
from tensorprint.diagnosis.thresholds import NEARLY_ALL
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, wrap_sentence
from tensorprint.reports.causes.moves import describe_move
from tensorprint.reports.causes.phrases import Axes, Description
from tensorprint.reports.causes.places import describe_place
from tensorprint.reports.causes.remarks import describe_remark, list_suspects
from tensorprint.reports.causes.values import describe_value_change
from tensorprint.reports.comparison.records import Vocabulary

_MAX_LENGTH = 350  # characters, so that three causes leave room for the rest of the report


class Wording:
    """Turns the causes found in one pair of tensors into sentences.

    `vocabulary` spells the options, `separator` groups thousands, and `names` name the axes. The
    sentences have no-break spaces where a line must not be wrapped, as inside an expression.
    """

    def __init__(
        self,
        rank: int,
        vocabulary: Vocabulary,
        separator: str = "'",
        names: Sequence[str | None] = (),
    ) -> None:
        self.vocabulary = vocabulary
        self._rank = rank
        self._separator = separator
        self._names = names

    def sentences(self, cause: Cause, size: int) -> str:
        """Return all there is to say of a cause in a tensor of `size` elements."""
        description = self._describe(cause)
        statement = _introduce(cause, description.statement)
        if description.expression:
            statement += f": {text.protect_spaces(description.expression)}"
        parts = [
            f"{statement}.",
            description.advice,
            self._reach(cause, size),
            self.leftover(cause),
        ]
        return " ".join(filter(None, parts))

    def summary(self, cause: Cause, room: int = 0) -> str:
        """Return a cause in one short sentence.

        The NumPy expression and the advice are added as long as the text stays within `room` columns.
        """
        description = self._describe(cause)
        sentence = _introduce(cause, description.summary or description.statement)
        ending = "."
        if cause.is_sampled and cause.kind != "noise":  # Noise is a statistical claim anyway.
            ending = " (on a sample)."
        expression = text.protect_spaces(description.expression)
        if expression and expression not in sentence:
            longer = f"{_introduce(cause, description.statement)}: {expression}"
            if text.display_width(longer + ending) <= room:
                sentence = longer
        advice = description.advice
        is_new_advice = advice and advice.removesuffix(".") not in sentence
        if is_new_advice and text.display_width(f"{sentence}{ending} {advice}") <= room:
            ending += f" {advice}"
        return sentence + ending

    def leftover(self, cause: Cause) -> str:
        """Return a sentence that counts and locates the unexplained mismatches; "" if there are none."""
        if cause.leftover is None:
            return ""
        number, accuracy, index = cause.leftover
        subject = text.format_count_of(number, "mismatch", self._separator)
        which = "at" if number == 1 else "the largest at"
        if accuracy != "exact":
            subject = f"{'About' if accuracy == 'estimate' else 'At least'} {subject}"
            which = "one at"
        if cause.kind in PLACE_KINDS:
            predicate = "lies elsewhere" if number == 1 else "lie elsewhere"
        else:
            predicate = "is left unexplained" if number == 1 else "are left unexplained"
        return (
            f"{subject} {predicate}, {which} {text.protect_spaces(text.format_short_index(index))}."
        )

    def details(self, cause: Cause) -> dict[str, Any]:
        """Return the facts of a cause under the keys that `Finding.details` documents."""
        description = self._describe(cause)
        details = {
            **description.details,
            "explained": cause.explained,
            "sampled": cause.is_sampled,
            "local": cause.is_local,
        }
        if description.expression:
            details.setdefault("expression", description.expression)
        if cause.holds_for is not None:
            details["holds_for"] = cause.holds_for
        if cause.leftover is not None:
            details["unexplained"] = cause.leftover.number
            details["unexplained_at"] = cause.leftover.worst_index
        return details

    def remark(self, remark: Remark) -> str:
        """Return the sentence of a remark."""
        return describe_remark(remark, Axes((0,) * self._rank, self._names))

    def _describe(self, cause: Cause) -> Description:
        axes, explanation = Axes(cause.shape, self._names), cause.explanation
        if isinstance(explanation, Place):
            return describe_place(explanation, axes)
        if isinstance(explanation, Move):
            return describe_move(explanation, axes)
        return describe_value_change(explanation, axes, self.vocabulary.equal_nan)

    def _reach(self, cause: Cause, size: int) -> str:
        """Return a sentence on how many mismatches a cause explains."""
        if isinstance(cause.explanation, Reshape):
            if cause.is_sampled:
                sample = text.format_count_of(cause.holds_for or 0, "element", self._separator)
                return f"Checked on a sample of {sample}."
            return f"Checked on {self._part_of(size, size, 'element')}."
        verb = "covers" if cause.kind in PLACE_KINDS else "explains"
        if cause.is_sampled and cause.explained == cause.mismatches:
            return f"This {verb} every mismatch in a sample; the others were not checked."
        if cause.is_sampled:
            percent = text.format_percent(cause.explained, cause.mismatches)
            return f"This {verb} {percent} of the mismatches, judged on a sample."
        reach = self._part_of(cause.explained, cause.mismatches, "mismatch")
        if cause.holds_for is not None and cause.mismatches < NEARLY_ALL * cause.holds_for:
            reach += f", and holds for {self._part_of(cause.holds_for, size, 'element')}"
        return f"This {verb} {reach}."

    def _part_of(self, part: int, total: int, noun: str) -> str:
        """Return "3 of the 8 rows", "all 8 rows" or "the one row"."""
        whole = text.format_count_of(total, noun, self._separator)
        if part < total:
            return f"{text.format_count(part, self._separator)} of the {whole}"
        return f"all {whole}" if total > 1 else f"the one {noun}"


def diagnosis_lines(
    diagnosis: Diagnosis, wording: Wording, size: int, width: int, *, long: bool = True
) -> list[Line]:
    """Return the lines of a diagnosis. The short form has about one line for each cause."""
    lines = []
    is_first_cause = True
    for cause in diagnosis.causes:
        label = _choose_label(cause, is_first_cause)
        if cause.kind not in PLACE_KINDS:
            is_first_cause = False
        if long:
            sentences = wording.sentences(cause, size)
        else:
            sentences = wording.summary(cause, room=width - len(label) - 1)
        lines += wrap_sentence(label, text.shorten(sentences, _MAX_LENGTH), width, "cause")
    list_closing = _list_long_closing if long else _list_short_closing
    if closing := list_closing(diagnosis, wording):
        lines += wrap_sentence("", " ".join(closing), width)
    return lines


def _introduce(cause: Cause, statement: str) -> str:
    """Return a statement with the words that must come before it for a place or a local cause."""
    if cause.kind not in PLACE_KINDS:
        return f"where they differ, {statement}" if cause.is_local else statement
    holds_nearly_all = cause.explained >= NEARLY_ALL * cause.mismatches
    subject = "the mismatches" if holds_nearly_all else "the largest errors"
    if cause.kind == "periodic":
        return f"{subject} recur in {statement}"
    return f"{subject} {'are confined to' if holds_nearly_all else 'lie in'} {statement}"


def _is_unexplained_noise(cause: Cause) -> bool:
    """Return whether a cause is noise that is too large for the tensors' own dtype."""
    return isinstance(cause.explanation, Noise) and not cause.explanation.is_within_dtype


def _choose_label(cause: Cause, is_first_cause: bool) -> str:
    if cause.kind in PLACE_KINDS:
        return "Location:"
    if _is_unexplained_noise(cause):
        return "Noise or a bug:"
    if cause.kind == "noise":
        return "Noise:"
    return "Likely cause:" if is_first_cause else "Also:"


def _list_short_closing(diagnosis: Diagnosis, wording: Wording) -> list[str]:
    """Return the sentences that follow the causes in the short report."""
    sentences = [wording.leftover(cause) for cause in diagnosis.causes if cause.leftover]
    if not diagnosis.causes and (diagnosis.ruled_out or diagnosis.untested):
        sentences.append("No cause found.")
    if diagnosis.remark is not None and diagnosis.remark.topic != "too_few_mismatches":
        sentences.append(wording.remark(diagnosis.remark))
    if any(map(_is_unexplained_noise, diagnosis.causes)):
        sentences += _recommend_check_kernel(wording)
    return sentences


def _list_long_closing(diagnosis: Diagnosis, wording: Wording) -> list[str]:
    """Return the sentences that follow the causes in the long report."""
    sentences = []
    if diagnosis.ruled_out or diagnosis.untested:
        sentences.append("No cause found.")
    if diagnosis.remark is not None:
        sentences.append(wording.remark(diagnosis.remark))
    if diagnosis.ruled_out:
        sentences.append(f"Ruled out: {list_suspects(diagnosis.ruled_out)}.")
    if diagnosis.untested:
        sentences.append(f"Left open: {list_suspects(diagnosis.untested)}.")
    if "noise" in diagnosis.untested or any(map(_is_unexplained_noise, diagnosis.causes)):
        sentences += _recommend_check_kernel(wording)
    return sentences


def _recommend_check_kernel(wording: Wording) -> list[str]:
    """Return a sentence that points to `check_kernel`, if the reader can call it."""
    if not (call := wording.vocabulary.check_kernel):
        return []
    return [f"Given the kernel and its reference, {call} tells rounding from a bug."]
