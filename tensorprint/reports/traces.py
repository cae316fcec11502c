"""The record of comparing two traces, and its report."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.axes import fitting
from tensorprint.formatting.styles import Line, Role, Span, folded, paragraphs, stripped
from tensorprint.reports import failure
from tensorprint.reports.records import Leaf, Vocabulary

_HEIGHT = 50
_PLOT_ROWS, _PLOT_COLUMNS = 3, 80
_WORTH_A_WARNING = 1e-3  # A wrong epsilon or GELU does less.
_LISTED = 3
_SAME = 0.1  # Parts that are this near are the right ones.
_LEVELS = " ▁▂▃▄▅▆▇█"


class Pairing(NamedTuple):
    """A tensor of actual, and what it was found to be in expected."""

    actual: str
    expected: str  # the parts of a fused tensor are joined by " | "
    error: float  # the relative L2 error
    ok: bool  # whether rounding explains that


class Culprit(NamedTuple):
    path: str
    number: int
    pairing: Pairing | None  # of its first wrong tensor
    tensor: str  # what that is to it, as a sentence starts: "Its output"
    usual_error: float = 0  # of the median row
    given: Pairing | None = None  # its input
    after: str | None = None  # For a fault in its own code: its children on either side.
    before: str | None = None
    swapped: str = ""  # the parts that are out of order
    wanted: str = ""  # the input that the next step has in the reference
    call: int = 1  # among those of its path
    unchecked: tuple[str, ...] = ()  # other steps that could be to blame


class TraceRun(NamedTuple):
    steps: int
    tensors: int
    pairs: tuple[Pairing, ...]
    precision: str  # of the coarser side
    culprit: Culprit | None = None
    doubt: str = ""  # why it is no pass, though no step is to blame
    uncompared: str = ""  # a sentence on what a pass leaves out
    rerouted: int = 0
    unseen: float = 0  # what the usual step was allowed
    leaf: Leaf | None = None  # the comparison of the culprit's tensor

    @property
    def ok(self) -> bool:
        return self.culprit is None and not self.doubt


def report(run: TraceRun, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    width = failure.report_width(config)
    label, *sentences = map(text.escaped, _sentences(run))
    lines = folded(label, sentences[0], width, "good" if run.ok else "bad")
    lines += [line for sentence in sentences[1:] for line in folded("", sentence, width)]
    sections = [lines, _plot(run, min(width - 12, _PLOT_COLUMNS))]
    if run.leaf is not None:
        own = fitting(config, run.leaf.outcome.actual.shape)
        sections.append(
            failure.report(run.leaf, own, words, _HEIGHT - len(paragraphs(sections)) - 1)
        )
    return paragraphs(sections)


def _sentences(run: TraceRun) -> list[str]:
    sound = [pair for pair in run.pairs if pair.ok]
    if run.culprit is not None:
        return ["The port goes wrong", *fault_sentences(run, run.culprit)]
    if run.doubt:
        return ["No verdict:", run.doubt]
    largest = max(sound, key=lambda pair: pair.error)
    verb = "has a counterpart" if len(sound) == 1 else "have counterparts"
    count = f"{len(sound)} of its {text.counted(run.tensors, 'tensor')} {verb}"
    agreement = f"within {run.precision} rounding" if largest.error else "exactly"
    sentences = ["The port agrees:", f"{count}, and all agree {agreement}."]
    sentences += [f"The largest error is {share(largest.error)}, in {largest.actual}."] * bool(
        largest.error
    )
    sentences += filter(None, [run.uncompared])
    if largest.error and run.unseen > _WORTH_A_WARNING:
        sentences.append(
            f"A bug that moves a step by less than about {share(run.unseen)} would not show."
            " In float32 it would."
        )
    if run.rerouted:
        sentences.append(
            "A few tokens differ where a router has a near tie, so later steps are judged loosely."
        )
    return sentences


def fault_sentences(run: TraceRun, culprit: Culprit) -> list[str]:
    call = f"its call {culprit.call}, " * (culprit.call > 1)
    place = f"in {culprit.path or 'the root module'} ({call}step {culprit.number} of {run.steps})"
    sides = (
        culprit.after and f"after {culprit.after}",
        culprit.before and f"before {culprit.before}",
    )
    between = (
        f"between {culprit.after} and {culprit.before}"
        if all(sides)
        else "".join(filter(None, sides))
    )
    sentences = [place + f", in its own code, {between}" * bool(between) + "."]
    if culprit.unchecked:
        others = text.listed((path or "the root module" for path in culprit.unchecked), _LISTED)
        sentences.append(f"It may instead lie in what no counterpart vouches for: {others}.")
    if (given := culprit.given) is not None:
        how = (
            f"to {share(given.error)}, which is {run.precision} rounding"
            if given.error
            else "exactly"
        )
        sentences.append(f"Its input agrees with {given.expected} {how}.")
    if culprit.wanted:
        sentences.append(
            f"The reference gives the step that matches {culprit.before} another input: {culprit.wanted}."
        )
    if (pair := culprit.pairing) is None:
        return [
            *sentences,
            f"{culprit.tensor} has no counterpart, and the run does not agree again.",
        ]
    off = "has NaN or inf, unlike" if pair.error == math.inf else f"is {share(pair.error)} off"
    off = "holds the values of" if culprit.swapped and pair.error < _SAME else off
    in_rows = ", in some of its rows" * (
        culprit.usual_error < pair.error / 4 < math.inf and not culprit.swapped
    )
    return [
        *sentences,
        f"{culprit.tensor} {off} {pair.expected}{in_rows}{f': {culprit.swapped}' * bool(culprit.swapped)}.",
    ]


def share(error: float) -> str:
    return (
        f"{numbers.significant(100 * error, 2)}%"
        if error >= 1e-4
        else numbers.significant(error, 2)
    )


def _plot(run: TraceRun, width: int) -> list[Line]:
    """The error along the run, on a logarithmic scale. A column shows the largest of its tensors'."""
    errors = [pair.error for pair in run.pairs if 0 < pair.error < math.inf]
    if len(run.pairs) < 3 or not errors:
        return []
    low, high = math.floor(math.log10(min(errors)) - 0.01), math.ceil(math.log10(max(errors)))
    step = -(-len(run.pairs) // width)
    columns = [run.pairs[start : start + step] for start in range(0, len(run.pairs), step)]
    tops = [max(pair.error for pair in column) for column in columns]
    heights = [
        math.ceil(8 * _PLOT_ROWS * (math.log10(min(top, 10**high)) - low) / (high - low))
        if top
        else 0
        for top in tops
    ]
    roles: list[Role] = [
        "plain" if all(pair.ok for pair in column) else "bad" for column in columns
    ]
    lines = [[Span("Error along the run", "heading")]]
    for row in range(_PLOT_ROWS)[::-1]:
        label = {0: share(10.0**low), _PLOT_ROWS - 1: share(10.0**high)}.get(row, "")
        bars = (
            Span(_LEVELS[min(max(height - 8 * row, 0), 8)], role)
            for height, role in zip(heights, roles, strict=True)
        )
        lines.append(stripped([Span(f"{label:>8} │", "faint"), *bars]))
    if run.culprit and run.culprit.pairing in run.pairs:
        lines.append([Span(" " * (10 + run.pairs.index(run.culprit.pairing) // step) + "^", "bad")])
    return lines
