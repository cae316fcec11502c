"""The record of comparing two traces, and its report."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import numbers, text
from tensorprint.formatting.axes import fitting
from tensorprint.formatting.styles import Line, Role, Span, folded, paragraphs, stripped
from tensorprint.reports.comparison import failure
from tensorprint.reports.comparison.records import Leaf, Vocabulary

_HEIGHT = 50
_PLOT_ROWS, _PLOT_COLUMNS = 3, 80
_WORTH_ADVICE = 1e-3  # A wrong epsilon or GELU does less.
_LISTED = 3
_LEVELS = " ▁▂▃▄▅▆▇█"


class Pairing(NamedTuple):
    """A tensor of actual, and what it was found to be in expected."""

    actual: str
    expected: str  # the parts of a fused tensor are joined by " | "
    error: float  # the relative L2 error
    ok: bool  # whether rounding explains that


class Named(NamedTuple):
    """A step by its path, or a tensor by its name."""

    name: str
    kind: str = ""  # the step's class


class Culprit(NamedTuple):
    step: Named
    number: int
    call: int = 1  # among those of its path
    pairing: Pairing | None = None  # of its first wrong tensor
    counterpart: Named | None = None
    tensor: str = ""  # that tensor's name
    is_output: bool = True  # and whether it is the step's output
    usual_error: float = 0  # of the median row
    given: tuple[float, Named] | None = None  # the error of its input, and what that matches
    after: Named | None = None  # For a fault in its own code: its children on either side.
    before: Named | None = None
    misordered: tuple[range, ...] | None = None  # the parts that lie at the wrong place
    wanted: Named | None = None  # the input that the next step has in the reference
    unchecked: tuple[Named, ...] = ()  # other steps that could be to blame


class OutputNote(NamedTuple):
    """How an output differs from the reference's, other than in its values."""

    kind: Literal[
        "missing",
        "surplus",
        "shape",
        "transposed",
        "swapped",
        "slice",
        "last token",
        "stops early",
        "goes on",
    ]
    actual: str
    expected: str
    shapes: Sequence[tuple[int, ...]] = ()
    holds: str = ""  # the tensor of the reference whose values it has


class Doubt(NamedTuple):
    """Why there is no verdict. `first` and `second` are the names or counts that its sentence needs."""

    kind: Literal[
        "empty",
        "calls",
        "inputs",
        "unpaired",
        "near tie",
        "all NaN",
        "too few",
        "ends",
        "insensitive",
        "random",
    ]
    first: Any = None
    second: Any = None


class Experiment(NamedTuple):
    """What `check_port` ran."""

    dtype: str  # the narrowest type in which the port works
    found_by: Literal["widening", "running as it is", "jittering a buffer"] = "widening"
    unwidened: tuple[tuple[str, str], ...] = ()  # a side, and what in it could not be widened
    buffers: tuple[str, ...] = ()  # that are to blame
    is_unsure_as_it_is: bool = False


class TraceRun(NamedTuple):
    steps: int
    tensors: int
    pairs: tuple[Pairing, ...]
    precision: str  # of the coarser side
    culprit: Culprit | None = None
    doubt: Doubt | None = None
    output_faults: tuple[OutputNote, ...] = ()
    remarks: tuple[OutputNote, ...] = ()
    sensitivity: float | None = None
    nans: int = 0  # that both runs' outputs have at the same places
    is_padded: bool = False  # whether an attention_mask set positions aside
    gradients: Literal["agree", "wrong", "cut", "one side"] | None = None
    experiment: Experiment | None = None
    leaf: Leaf | None = None  # the comparison of the culprit's tensor

    @property
    def ok(self) -> bool:
        return self.culprit is None and self.doubt is None


_NOTES = {
    "missing": "The port lacks the reference's output {expected}.",
    "surplus": "The port's output {actual} is nothing that the reference has.",
    "shape": "The port's output {actual} has the shape {own}, where the reference's has {other}.",
    "transposed": "The port's output {actual} has the reference's values with their axes in"
    " another order: it is"
    " {own}, and the reference's {other}.",
    "swapped": "The port's output {actual} holds the reference's {holds}, in place of {expected}.",
    "slice": "The port's output {actual} is the slice {holds} of the reference's: neither all of it, nor"
    " the last token.",
    "last token": "Of the reference's output, only {expected} was compared.",
    "stops early": "The reference's result {expected} has no counterpart, and was not compared.",
    "goes on": "The port's result {actual} comes after the reference's last tensor, and was not compared.",
}
_DOUBTS = {
    "empty": "{0} holds no tensor as a result. Was the model called inside `with record(...)`?",
    "calls": "the port was called {0} times and the reference {1}. Record the same calls of both; decoding with"
    " a cache does not line up with one full pass.",
    "inputs": "the two runs were given different inputs: the port's {0} is not the reference's {1}.",
    "unpaired": "no tensor could be paired. Either the first step is wrong, or the two runs had different"
    " inputs; record the input too, to tell which.",
    "near tie": "the runs part at {0}, where rounding may have broken a near tie, as in a"
    " router. Try check_port,"
    " or run the port in float32.",
    "all NaN": "the output {0} is all NaN in both runs. tp.show(trace) names the step where that begins.",
    "too few": "only {0} of {1} tensors could be paired, too few to vouch for the port.",
    "ends": "the runs end in different tensors: the port's {0} is not the reference's result {1}. Record the"
    " same part of both.",
    "insensitive": "the error grows step by step, until a gross one would pass for rounding."
    " Try check_port, or run"
    " the port in float32.",
    "random": "the {0} draws random numbers, as dropout does, and the outputs differ. Call .eval() on it.",
}


def report(run: TraceRun, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    width = failure.report_width(config)
    label, *sentences = map(text.escaped, verdict_sentences(run))
    lines = folded(label, sentences[0], width, "good" if run.ok else "bad")
    lines += [line for sentence in sentences[1:] for line in folded("", sentence, width)]
    sections = [lines, _plot(run, min(width - 12, _PLOT_COLUMNS))]
    if run.leaf is not None:
        own = fitting(config, run.leaf.outcome.actual.shape)
        sections.append(
            failure.report(run.leaf, own, words, _HEIGHT - len(paragraphs(sections)) - 1)
        )
    return paragraphs(sections)


def verdict_sentences(run: TraceRun) -> list[str]:
    """The first is the start of the second, and is set in colour."""
    if run.culprit is not None:
        subject = "The port's gradient" if run.gradients in ("wrong", "cut") else "The port"
        sentences = [f"{subject} goes wrong", *_fault_sentences(run, run.culprit)]
    elif run.doubt is not None:
        sentences = [
            "No verdict:",
            _DOUBTS[run.doubt.kind].format(run.doubt.first, run.doubt.second),
        ]
    else:
        sentences = ["The port agrees:", *_pass_sentences(run)]
    if run.experiment is not None:
        sentences += _experiment_sentences(run, run.experiment)
    return sentences


def _pass_sentences(run: TraceRun) -> list[str]:
    largest = max((pair.error for pair in run.pairs), default=0)
    verb = "has a counterpart" if len(run.pairs) == 1 else "have counterparts"
    agreement = f"within {run.precision} rounding" if largest else "exactly"
    sentences = [
        f"{len(run.pairs)} of its {text.counted(run.tensors, 'tensor')} {verb}, and all agree {agreement}."
    ]
    if largest:
        name = next(pair.actual for pair in run.pairs if pair.error == largest)
        sentences.append(f"The largest error is {share(largest)}, in {_title(Named(name))}.")
    if run.sensitivity:
        advice = (
            " check_port sees finer."
            if run.sensitivity > _WORTH_ADVICE and not run.experiment
            else ""
        )
        sentences.append(
            f"An output that was {share(run.sensitivity)} off would have failed.{advice}"
        )
    sentences += map(_note_text, run.remarks)
    if run.is_padded:
        sentences.append("The padding that attention_mask marks was set aside.")
    if run.nans:
        sentences.append(
            f"The outputs of both runs are NaN in the same {text.counted(run.nans, 'element')}."
        )
    if run.gradients:
        is_checked = run.gradients == "agree"
        sentences.append(
            "The gradients agree too."
            if is_checked
            else "Only one run has gradients, so none was compared."
        )
    return sentences


def _fault_sentences(run: TraceRun, culprit: Culprit) -> list[str]:
    call = f"its call {culprit.call}" if culprit.call > 1 else ""
    place = "in " + _title(culprit.step, call, f"step {culprit.number} of {run.steps}")
    if culprit.after and culprit.before:
        place += f", in its own code, between {culprit.after.name} and {culprit.before.name}"
    elif neighbour := culprit.after or culprit.before:
        place += f", in its own code, {'after' if culprit.after else 'before'} {_title(neighbour)}"
    sentences = [f"{place}.", *map(_note_text, run.output_faults[:_LISTED])]
    if run.gradients == "cut":
        return [*sentences, "It passes no gradient on to its input, where the reference does."]
    if culprit.unchecked:
        others = text.listed(map(_title, culprit.unchecked), _LISTED)
        sentences.append(f"It may instead lie in what no counterpart vouches for: {others}.")
    is_backward = run.gradients == "wrong"
    if culprit.given is not None:
        error, partner = culprit.given
        how = f"to {share(error)}" if error else "exactly"
        subject = "The gradient that it is given" if is_backward else "Its input"
        sentences.append(f"{subject} agrees {how} with the reference's {_title(partner)}.")
    if culprit.wanted and culprit.before:
        sentences.append(
            f"The reference gives the step that matches {_title(culprit.before)} another"
            f" input: {_title(culprit.wanted)}."
        )
    subject = (
        "Its output" if culprit.is_output and not is_backward else f"The tensor {culprit.tensor}"
    )
    if culprit.pairing and culprit.counterpart:
        sentences.append(
            f"{subject} {_difference_text(culprit, culprit.pairing, culprit.counterpart)}."
        )
    elif not run.output_faults:
        sentences.append(f"{subject} has no counterpart, and the run does not agree again.")
    return sentences


def _difference_text(culprit: Culprit, pair: Pairing, counterpart: Named) -> str:
    other = f"the reference's {_title(counterpart)}"
    if culprit.misordered:
        runs = " and ".join(f"{run.start}:{run.stop}" for run in culprit.misordered)
        how = "out of order" if culprit.misordered[2:] else "swapped"
        return f"holds {other}, but columns {runs} are {how}"
    if culprit.misordered is not None:
        return f"holds {other}, where the earlier layers' holds other values, or lays them out otherwise"
    if pair.error == math.inf:
        return f"has NaN or inf, unlike {other}"
    is_uneven = culprit.usual_error < pair.error / 4
    return f"is {share(pair.error)} off {other}{', in some of its rows' if is_uneven else ''}"


def _experiment_sentences(run: TraceRun, experiment: Experiment) -> list[str]:
    sentences = [
        f"The {side} cannot be widened ({why}), so it was judged as it is."
        for side, why in experiment.unwidened
    ]
    is_widened = (
        all(side != "port" for side, _ in experiment.unwidened) or experiment.dtype == "float32"
    )
    if run.culprit and experiment.found_by == "jittering a buffer":
        buffers = text.listed(experiment.buffers, _LISTED)
        sentences.append(
            f"It is right in float32, wrong in {experiment.dtype}: that is the effect of rounding the"
            f" buffer {buffers}, and far more than its other rounding. Keep that in float32."
        )
    elif run.culprit and experiment.found_by == "running as it is":
        kind = (
            f"right in float32, wrong in {experiment.dtype}"
            if experiment.dtype != "float32"
            else "right op by op, and wrong as it runs"
        )
        sentences.append(f"It is {kind}. The reference here is the port's own run in float32.")
    elif run.culprit and is_widened:
        sentences.append("It is wrong in any precision.")
    elif run.ok and experiment.is_unsure_as_it_is:
        sentences.append(
            f"That is in float32. In {experiment.dtype} it stays finite, and near ties or"
            f" growing errors hide the rest."
        )
    elif run.ok and is_widened and experiment.dtype != "float32":
        sentences.append(
            f"That is in float32. In {experiment.dtype}, no step errs by more than rounding."
        )
    return sentences


def _note_text(note: OutputNote) -> str:
    own, other = [text.bracketed(shape) for shape in note.shapes] or ["", ""]
    return _NOTES[note.kind].format(**note._asdict(), own=own, other=other)


def _title(named: Named, *details: str) -> str:
    """As `blocks.0.act (SiLU)`. A path that is a number needs a noun: `module 1 (GELU)`."""
    name = named.name or "the root module"
    if re.fullmatch(r"[\d.#]+", name):
        name = f"{'module' if named.kind else 'step'} {name}"
    inside = ", ".join(filter(None, [named.kind, *details]))
    return f"{name} ({inside})" if inside else name


def nonfinite_origin(steps: Sequence[Any], step: Any, name: str, is_backward: bool) -> str:
    """For the first tensor of a trace that holds NaN or inf, and the first step that has it."""
    owner = step if name in step.outputs or step.parent is None else steps[step.parent]
    start = f"NaN or inf first arises in {owner.path or 'the root module'}"
    start += f" ({owner.kind})" if owner.kind else ""
    if name not in step.outputs and step.parent is None:
        return f"NaN or inf is already in {name}."
    if is_backward:
        return f"{start}, in the backward pass: in {name}."
    if owner is not step:
        return f"{start}, in its own code, before {step.path}."
    if step.broken_weight:
        weight = ".".join(filter(None, [step.path, step.broken_weight]))
        return f"{start}, whose weight {weight} already holds it."
    return f"{start}{', from finite inputs' if step.inputs else ''}."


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
