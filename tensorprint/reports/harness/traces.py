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

_OUTPUT_NOTES = {
    "missing": "The port lacks the reference's output {expected}.",
    "surplus": "The port's output {actual} is nothing that the reference has.",
    "shape": (
        "The port's output {actual} has the shape {actual_shape}, where the reference's has"
        " {expected_shape}."
    ),
    "transposed": (
        "The port's output {actual} has the reference's values with their axes in another order:"
        " it is {actual_shape}, and the reference's {expected_shape}."
    ),
    "swapped": "The port's output {actual} holds the reference's {holds}, in place of {expected}.",
    "slice": (
        "The port's output {actual} is the slice {holds} of the reference's: neither all of it,"
        " nor the last token."
    ),
    "differs": "The port's output {actual} differs from the reference's {expected}.",
    "left wrong": "The port leaves other values in its {actual} than the reference does.",
    "unwritten": (
        "The reference writes to its {expected}, and the port has no such result to compare."
    ),
    "overwritten": "The port writes to its {actual}, which the reference leaves as it is.",
    "held": "The port does not return {expected} in the reference's form, so that was not compared.",
    "remembers": "Only the {actual} gives another result when it is called again.",
    "raises": "Only the {actual} raises an error when it is called again.",
    "no input gradients": (
        "A model sets requires_grad on its input, so the inputs' gradients were not compared."
    ),
    "extra": "The port also returns {actual}, which holds the reference's {expected}.",
    "padding": "The port's output {actual} differs from the reference's at padded tokens.",
    "part": "The port's {actual} is only a part of the reference's.",
    "unmatched": "Nothing in the reference matches {actual}, so that was not compared.",
    "no root": "The port's outputs were not recorded, so they were not compared.",
    "packed": "Only one model's output has rows for the padded tokens.",
    "last token": "Of the reference's output, only {expected} was compared.",
    "stops early": "The reference's result {expected} has no counterpart, and was not compared.",
    "goes on": (
        "The port's result {actual} comes after the reference's last tensor, and was not compared."
    ),
}
_INCONCLUSIVE_REASONS = {
    "empty": "the {0}'s run holds no tensor. Was the model called inside `with record(...)`?",
    "no output": "the {0} returns no tensor, or only empty ones.",
    "small channel": (
        "channel {1} of the output {0} is far off, but so much smaller than the others that"
        " rounding could explain it. {advice}"
    ),
    "models": (
        "the runs hold different numbers of models, and the output {0} has no counterpart. Record"
        " the same models."
    ),
    "reordered": (
        "the port has the values of the reference's {0}, but in other places. Check a later call"
        " that reads them."
    ),
    "raises": (
        "the first call agrees, but the port raises an error when it is called again, where the"
        " reference goes on from its state."
    ),
    "overwrites": (
        "the first call agrees, but the port overwrites a weight or a buffer, so that its second"
        " call gives another result. The reference's does not."
    ),
    "sizes": "the port's {0} has another size than the reference's, and matches no part of it.",
    "unrepeatable": (
        "the {0} gives another result each time that it runs. Does it keep state in a global, a"
        " closure or `__slots__`, where that cannot be restored?"
    ),
    "calls": (
        "the port was called {0} times and the reference {1}. Record the same calls of both;"
        " decoding with a cache does not line up with one full pass."
    ),
    "inputs": "the two runs were given different inputs: the port's {0} is not the reference's {1}.",
    "unpaired": (
        "no tensor could be paired. Either the first step is wrong, or the two runs had different"
        " inputs; record the input too, to tell which."
    ),
    "near tie": (
        "the runs part at {0}, where rounding may have broken a near tie, as in a router. {advice}"
    ),
    "all NaN": (
        "the output {0} is all NaN in both runs. tp.show(trace) names the step where that begins."
    ),
    "all zero": (
        "the output {0} is all zeros in both runs, which shows nothing. Does the last layer still"
        " have its initial weights?"
    ),
    "too few": "only {0} of {1} tensors could be paired, too few to vouch for the port.",
    "ends": (
        "the runs end in different tensors: the port's {0} is not the reference's result {1}."
        " Record the same part of both, up to the output."
    ),
    "insensitive": (
        "the error grows step by step, until a gross one would pass for rounding. {advice}"
    ),
    "magnified": (
        "the runs part at {0}, which is either slightly wrong or magnifies rounding errors, as"
        " sharp attention does. {advice}"
    ),
    "imprecise": (
        "the port is right in float32, but far off in {0}, and no one step is to blame. Rounding may"
        " build up, or break near ties. Run more of it in float32."
    ),
    "quantised input": (
        "the runs part at {0}, which errs by more than its quantised weights explain. That is to be"
        " expected if it quantises its input too. Run the port with unquantised activations."
    ),
    "codes": (
        "the port quantises its activations at {0}, and does not agree again within what its weights"
        " explain. Run the port with unquantised activations."
    ),
    "TF32": (
        "the runs part at {0}, but by no more than TF32 explains, in which a GPU may multiply"
        " float32. Try check_port, or record with TF32 off, or allow it with noise={1}."
    ),
    "lucky draw": (
        "the outputs agree, but only the {0}'s depend on random numbers, as when a layer is skipped"
        " now and then. Call .eval() on it."
    ),
    "padding": (
        "the output {0} differs where attention_mask marks padding, but {1} and {2} both fit that"
        " mask. If the output's tokens are not the masked ones, give the two different lengths."
    ),
    "own mask": (
        "the output {0} differs where the port's attention_mask marks padding, but the reference"
        " was given no mask, so those tokens may be used. Give both the mask, or neither."
    ),
    "last padding": (
        "the port's output {0} is the reference's {1}, but in some sequences that position is"
        " padding. Take each one's last real token, or pad on the left."
    ),
    "padded NaN": (
        "the port's output {0} is NaN or inf at padded tokens, and the reference's is not. Multiplying it"
        " by the mask will not clear that. Is a row of its attention wholly masked?"
    ),
    "lost fill": (
        "the reference's output {1} masks its padded tokens with a large negative value, and the"
        " port's does not. A softmax or an argmax over the tokens would differ."
    ),
    "rivals": (
        "the port's {0} and the reference's {1} have the same size and place, and match nothing."
        " If they are one result, the port is wrong. If not, leave one of them out."
    ),
    "own form": (
        "the outputs agree, and {0} is off, but the port may hold it in a form of its own. Check"
        " that step by itself, or use check_port."
    ),
    "unordered": (
        "the port goes wrong after the reference's {0}. Its tensors are sorted by name, so the first"
        " wrong one is not known. Number them in the order of the run, or use tap."
    ),
    "random": (
        "the {0} draws random numbers, as dropout does, and the outputs differ. Call .eval() on it,"
        " or pass the noise in as an input."
    ),
}
_GRADIENT_GAPS = {
    "cut": "It passes no gradient on to its input, where the reference does.",
    "uncut": "It passes a gradient on to its input, where the reference passes none.",
    "lost": (
        "A weight of it gets no gradient, or only zeros, where the reference's gets one. Is it"
        " frozen or detached?"
    ),
    "surplus": (
        "A weight of it gets a gradient, where the reference's gets none. Does the reference freeze"
        " it, or detach its result?"
    ),
}

_NONFINITE_ORIGINS = {
    "model input": "NaN or inf is already in {name}.",
    "gradient": "NaN or inf first arises in {step}, in the backward pass: in {name}.",
    "own code": "NaN or inf first arises in {step}, in its own code, before {name}.",
    "weight": "NaN or inf first arises in {step}, whose weight {name} already holds it.",
    "finite inputs": "NaN or inf first arises in {step}, from finite inputs.",
    "no inputs": "NaN or inf first arises in {step}.",
}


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
        reason = _INCONCLUSIVE_REASONS[run.inconclusive.kind].format(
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
    return _NONFINITE_ORIGINS[origin.kind].format(step=step, name=origin.name)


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
    if run.gradients in _GRADIENT_GAPS:
        return [*sentences, _GRADIENT_GAPS[run.gradients]]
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
    if culprit.pairing and culprit.counterpart:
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
    return _OUTPUT_NOTES[note.kind].format(
        **note._asdict(), actual_shape=actual_shape, expected_shape=expected_shape
    )


def _format_label(label: Label, *details: str) -> str:
    """Return text such as `blocks.0.act (SiLU)`. A bare number gets a noun: `module 1 (GELU)`."""
    name = label.name or "the root module"
    if re.fullmatch(r"[\d.#]+", name):
        name = f"{'module' if label.kind else 'step'} {name}"
    in_brackets = ", ".join(filter(None, [label.kind, *details]))
    return f"{name} ({in_brackets})" if in_brackets else name
