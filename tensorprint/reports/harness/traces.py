"""The report of `compare_traces` and `check_port`."""

from __future__ import annotations

import math
import re

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.axes import drop_unfit_axis_options
from tensorprint.formatting.styles import Line, join_paragraphs, wrap_sentence
from tensorprint.reports.comparison import failure
from tensorprint.reports.comparison.records import Vocabulary
from tensorprint.reports.harness.trace_messages import (
    GRADIENT_GAPS,
    INCONCLUSIVE_REASONS,
    NONFINITE_ORIGINS,
    OUTPUT_NOTES,
)
from tensorprint.reports.harness.trace_plot import format_relative_error, plot_errors
from tensorprint.reports.harness.trace_records import (
    Culprit,
    Experiment,
    Label,
    NonfiniteOrigin,
    OutputNote,
    TraceRun,
)

_HEIGHT = 50  # lines: one screen
_MAX_LISTED = 3
# A wrong epsilon or GELU errs by less than this, so a less sensitive pass recommends check_port.
_ADVICE_SENSITIVITY = 1e-3
# If the median row errs this many times less than the whole tensor, only some rows are wrong.
_UNEVEN_RATIO = 4


def report(run: TraceRun, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    """Return the verdict, the plot of the errors, and the report on the culprit's tensor."""
    width = failure.report_width(config)
    headline, rest_of_headline, *sentences = map(text.escape_unprintable, describe_verdict(run))
    verdict = wrap_sentence(headline, rest_of_headline, width, "good" if run.ok else "bad")
    for sentence in sentences:
        verdict += wrap_sentence("", sentence, width)
    sections = [verdict, plot_errors(run, width)]
    if run.leaf is not None:
        tensor_config = drop_unfit_axis_options(config, run.leaf.result.actual.shape)
        lines_left = _HEIGHT - len(join_paragraphs(sections)) - 1
        sections.append(failure.report(run.leaf, tensor_config, words, lines_left))
    return join_paragraphs(sections)


def describe_verdict(run: TraceRun) -> list[str]:
    """Return the verdict's sentences. The first is split in two, so its start can be coloured."""
    if run.culprit is not None:
        subject = "The port's gradient" if run.has_wrong_gradients else "The port"
        sentences = [f"{subject} goes wrong", *_describe_fault(run, run.culprit)]
    elif run.inconclusive is not None:
        advice = "Run" if run.experiment else "Try check_port, or run"
        is_due_to_weights = run.precision in ("quantised", "its weights'")
        how = "with unrounded weights" if is_due_to_weights else "in float32"
        reason = INCONCLUSIVE_REASONS[run.inconclusive.kind].format(
            *run.inconclusive.details, advice=f"{advice} the port {how}."
        )
        sentences = ["No verdict:", reason]
    else:
        sentences = ["The port agrees:", *_describe_pass(run)]
    if run.experiment is not None:
        sentences += _describe_experiment(run, run.experiment)
    return sentences


def describe_nonfinite_origin(origin: NonfiniteOrigin) -> str:
    """Return the sentence that `tp.show` adds to a trace that holds NaN or inf."""
    step = origin.step.name or "the root module"
    if origin.step.kind:
        step += f" ({origin.step.kind})"
    return NONFINITE_ORIGINS[origin.kind].format(step=step, name=origin.name)


def _describe_pass(run: TraceRun) -> list[str]:
    """Return the sentences on how well the runs agree, and on what was not compared."""
    largest_error = max((pair.error for pair in run.pairs), default=0)
    tensors = text.format_count_of(run.tensors, "tensor")
    verb = "has a counterpart" if len(run.pairs) == 1 else "have counterparts"
    agreement = f"within {run.precision} rounding" if largest_error else "exactly"
    sentences = [f"{len(run.pairs)} of its {tensors} {verb}, and all agree {agreement}."]
    if largest_error:
        worst = next(pair for pair in run.pairs if pair.error == largest_error)
        sentences.append(
            f"The largest error is {format_relative_error(largest_error)},"
            f" in {_format_label(Label(worst.actual))}."
        )
    if run.sensitivity:
        error = format_relative_error(run.sensitivity)
        sentence = f"An output that was {error} off would have failed."
        if run.sensitivity > _ADVICE_SENSITIVITY and not run.experiment:
            sentence += " check_port sees finer."
        sentences.append(sentence)
    sentences += map(_describe_output, run.remarks)
    if run.is_padded:
        sentences.append("The padding that attention_mask marks was set aside.")
    if run.nans:
        elements = text.format_count_of(run.nans, "element")
        sentences.append(f"The outputs of both runs are NaN in the same {elements}.")
    if run.gradients == "agree":
        sentences.append("The gradients agree too.")
        if run.unchecked_gradients:
            labels = (_format_label(Label(path)) for path in run.unchecked_gradients)
            sentences.append(
                f"Those of the weights of {text.join_items(labels, _MAX_LISTED)} were not compared:"
                " the other model does not hold them in that form."
            )
    elif run.gradients == "one side":
        sentences.append("Only one run has gradients, so none was compared.")
    return sentences


def _describe_fault(run: TraceRun, culprit: Culprit) -> list[str]:
    """Return the sentences on where the culprit is, what it was given and what it produced."""
    sentences = [_describe_place(culprit, run.steps)]
    sentences += map(_describe_output, run.output_faults[:_MAX_LISTED])
    if run.gradients in GRADIENT_GAPS:
        return [*sentences, GRADIENT_GAPS[run.gradients]]
    if culprit.unchecked:
        others = text.join_items(map(_format_label, culprit.unchecked), _MAX_LISTED)
        sentences.append(f"The cause may also be a step that could not be checked: {others}.")
    is_backward = run.gradients == "wrong"
    if culprit.matched_input is not None:
        error, counterpart = culprit.matched_input
        subject = "The gradient that it is given" if is_backward else "Its input"
        how = f"to {format_relative_error(error)}" if error else "exactly"
        sentences.append(
            f"{subject} agrees {how} with the reference's {_format_label(counterpart)}."
        )
    if culprit.has_odd_weights:
        sentences.append(
            "Its weights do not follow the reference's as those of the other layers do."
        )
    if culprit.is_weight_shared:
        sentences.append("Another module has the same weight. Is it tied in one model only?")
    if culprit.expected_input:
        taker = culprit.next_child or culprit.step
        sentences.append(
            f"The reference gives the step that matches {_format_label(taker)}"
            f" another input: {_format_label(culprit.expected_input)}."
        )
    subject = f"The tensor {culprit.tensor}"
    if culprit.is_output and not is_backward:
        subject = "Its output"
    # An output that is only misplaced holds some tensor exactly, as has been said above.
    is_misplaced = run.output_faults and culprit.pairing and not culprit.pairing.error
    if culprit.pairing and culprit.counterpart and not is_misplaced:
        difference = _describe_difference(culprit, culprit.pairing.error, culprit.counterpart)
        sentences.append(f"{subject} {difference}.")
        if culprit.is_repaired:
            sentences.append("With that in its place, the steps that follow agree again.")
    elif not (run.output_faults or culprit.has_odd_weights):
        sentences.append(f"{subject} has no counterpart, and the run does not agree again.")
    return sentences


def _describe_place(culprit: Culprit, step_count: int) -> str:
    """Return the end of the sentence that starts with "The port goes wrong"."""
    call = f"its call {culprit.call}" if culprit.call > 1 else ""
    place = "in " + _format_label(culprit.step, call, f"step {culprit.number} of {step_count}")
    previous, following = culprit.previous_child, culprit.next_child
    if previous and following:
        return f"{place}, in its own code, between {previous.name} and {following.name}."
    if previous:
        return f"{place}, in its own code, after {_format_label(previous)}."
    if following:
        return f"{place}, in its own code, before {_format_label(following)}."
    return f"{place}."


def _describe_difference(culprit: Culprit, error: float, counterpart: Label) -> str:
    """Return how the culprit's tensor differs from its counterpart, as a predicate."""
    expected = f"the reference's {_format_label(counterpart)}"
    if columns := culprit.misordered_columns:
        ranges = " and ".join(f"{part.start}:{part.stop}" for part in columns)
        how = "out of order" if len(columns) > 2 else "swapped"
        return f"holds {expected}, but columns {ranges} are {how}"
    if columns is not None:
        return f"holds {expected}, but a later step needs other values, or another order"
    if error == math.inf:
        return f"has NaN or inf, unlike {expected}"
    difference = f"is {format_relative_error(error)} off {expected}"
    if culprit.reordered:
        difference += ", once that is put in the port's order"
    if culprit.median_row_error < error / _UNEVEN_RATIO:
        difference += ", in some of its rows"
    return difference


def _describe_experiment(run: TraceRun, experiment: Experiment) -> list[str]:
    """Return the sentences on the precisions in which `check_port`'s verdict holds."""
    sentences = [
        f"The {side} cannot be widened ({reason}), so it was judged as it is."
        for side, reason in experiment.unwidened
    ]
    dtype = experiment.dtype
    port_ran_in_float32 = dtype == "float32" or "port" not in dict(experiment.unwidened)
    if experiment.rounded:
        noun = "buffer" if experiment.found_by == "jittering a buffer" else "tensor"
        names = text.join_items(experiment.rounded, _MAX_LISTED)
        sentences.append(
            f"It is right in float32, wrong in {dtype}: that is the effect of rounding the {noun}"
            f" {names}, and far more than its other rounding. Keep that in float32."
        )
    elif run.culprit and experiment.found_by == "running as it is":
        contrast = f"right in float32, wrong in {dtype}"
        if dtype == "float32":
            contrast = "right op by op, and wrong as it runs"
        sentences.append(f"It is {contrast}. The reference here is the port's own run in float32.")
    elif experiment.found_by == "rounded integers":
        sentences.append(
            f"It is right in float32, wrong in {dtype}: those integers have passed through {dtype},"
            " which is too coarse for them."
        )
    elif run.culprit and experiment.found_by == "a clamp":
        sentences.append(f"It is clamped to the range of {dtype}. Use bfloat16 or float32 there.")
    elif run.culprit and port_ran_in_float32:
        sentences.append("It is wrong in any precision.")
        if run.is_corrected:
            sentences.append("These errors leave out what the rounding of its weights adds.")
    elif run.ok and experiment.is_narrow_run_inconclusive:
        sentences.append(
            f"That is in float32. In {dtype} it stays finite, and near ties or growing errors hide"
            " the rest."
        )
    elif run.ok and port_ran_in_float32 and dtype != "float32":
        sentences.append(f"That is in float32. In {dtype}, no step errs by more than rounding.")
    if run.ok and run.gradients == "agree" and dtype != "float32":
        sentences.append(f"In {dtype}, gradients are checked only for gross errors.")
    if run.ok and experiment.has_rounded_weights:
        sentences.append(
            "The port's weights or inputs have been rounded to 16 bits, so the reference's were too."
        )
    if experiment.narrow_error and dtype != "float32":
        error = format_relative_error(experiment.narrow_error)
        sentences.append(f"Rounding to {dtype} moves the output by {error}.")
    return sentences


def _describe_output(note: OutputNote) -> str:
    actual_shape, expected_shape = [text.format_bracketed(shape) for shape in note.shapes] or [
        "",
        "",
    ]
    return OUTPUT_NOTES[note.kind].format(
        **note._asdict(), actual_shape=actual_shape, expected_shape=expected_shape
    )


def _format_label(label: Label, *details: str) -> str:
    """Return text such as `blocks.0.act (SiLU)`. A bare number gets a noun: `module 1 (GELU)`."""
    name = label.name or "the root module"
    if re.fullmatch(r"[\d.#]+", name):
        name = f"{'module' if label.kind else 'step'} {name}"
    in_brackets = ", ".join(filter(None, [label.kind, *details]))
    return f"{name} ({in_brackets})" if in_brackets else name
