"""Putting the probes to a failing kernel, and ordering what they find by how directly it leads to the bug."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorprint.api.results import Comparison
from tensorprint.diagnosis.findings import PLACE_KINDS
from tensorprint.formatting import numbers
from tensorprint.harness.kernels.probes import (
    altered,
    depends,
    formula,
    ignores,
    layout,
    nonfinite,
    stale,
    unstable,
    values,
)
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.sizes import Sweep
from tensorprint.harness.kernels.scores import errors
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.kernels.under_test import CannotRunError, OutOfBudgetError
from tensorprint.harness.kernels.verdict import NEAR_MISS, compare_outputs, looks_like_rounding
from tensorprint.harness.tensors import to_float64
from tensorprint.reports.comparison.records import Record, Tree
from tensorprint.reports.harness import kernel_findings
from tensorprint.reports.harness.kernels import Finding

_SIZES_SHARE = 0.45  # of the kernel calls that are kept for the sweep
_FEWEST_SPREAD = 16  # errors, for their spread to say anything
_FAR_OFF = 10  # times the allowance: a fast approximation of a function stays below
# These show a bug, even if the errors look like rounding.
_PROOFS = ("unstable", "ignores", "depends", "altered", "unwritten", "outside", "ties", "writes")


class Explanation(NamedTuple):
    findings: list[Finding]
    is_bug: bool  # and not imprecision


class _Probed(NamedTuple):
    causes: list[Finding]
    places: list[Finding]  # which say where, and not why
    fits: list[Finding]


def explain(trial: Trial, record: Record, sweep: Sweep | None, *, probe: bool) -> Explanation:
    problems = trial.call.problems
    findings = [kernel_findings.of_problem(problem) for problem in problems]
    if not (trial.failing and trial.is_alike):
        return Explanation([*findings, *_from_the_outputs(trial, record)], True)
    output = FailingOutput(trial)
    tied = trial.ties.get(output.name)
    if tied and not tied.is_excused:
        return Explanation([*findings, kernel_findings.of_ties(output.name, tied)], True)
    rounding = _asked(altered.probe_rounding, output)
    is_noise = rounding.is_rounding if rounding else looks_like_rounding(trial)
    if not probe:
        findings += filter(None, [rounding, *_from_the_outputs(trial, record)])
    elif rounding:
        findings += [
            rounding,
            *(f for f in _from_the_outputs(trial, record) if f.kind in PLACE_KINDS),
        ]
    else:
        findings += _probed(output, record, sweep)
        if is_noise and not any(f.kind != "sizes" or f.sizes for f in findings):
            findings[:0] = filter(None, [_precision(output)])
    is_bug = bool(problems) or not is_noise or any(_proves_a_bug(f, trial.ratio) for f in findings)
    return Explanation(findings, is_bug)


def _probed(output: FailingOutput, record: Record, sweep: Sweep | None) -> list[Finding]:
    unwritten = _asked(stale.probe_new_memory, output)
    if not unwritten and (unsteady := _asked(unstable.probe, output)):
        return [unsteady]
    with output.under_test.budget.share(1 - _SIZES_SHARE if sweep else 1):
        causes, places, fits = _of_layout_or_logic(output, record, unwritten)
    sizes = sweep.probe() if sweep else None
    if sizes is None:
        return [*causes, *places, *fits]
    return [*causes, sizes, *places, *fits] if sizes.sizes else [*causes, *places, *fits, sizes]


def _of_layout_or_logic(
    output: FailingOutput, record: Record, unwritten: Finding | None
) -> _Probed:
    of_memory = (
        unwritten or _asked(stale.probe_buffers, output) or _asked(stale.probe_guard_bands, output)
    )
    on_plain_inputs: Finding | Trial = output.trial
    with suppress(CannotRunError, OutOfBudgetError):
        on_plain_inputs = layout.probe(output.trial)
    if isinstance(on_plain_inputs, Finding):
        return _Probed([on_plain_inputs, of_memory] if of_memory else [on_plain_inputs], [], [])
    if of_memory:
        return _Probed([of_memory], [], [])
    if on_plain_inputs is not output.trial and on_plain_inputs.is_alike:
        return _of_logic(
            FailingOutput(on_plain_inputs), compare_outputs(on_plain_inputs, diagnose=True)
        )
    return _of_logic(output, record)


def _of_logic(output: FailingOutput, record: Record) -> _Probed:
    seen = _from_the_outputs(output.trial, record)
    places = [finding for finding in seen if finding.kind in PLACE_KINDS]
    if passed_on := _asked(nonfinite.probe, output):
        return _Probed([passed_on], places, [])
    ignored = _asked(ignores.probe, output)
    if misplaced := _asked(stale.probe_places, output):
        is_related = ignored and output.name not in ignored.inputs
        return _Probed([misplaced, ignored] if ignored and is_related else [misplaced], [], [])
    if ignored and ignored.facts["reproduced"]:
        return _Probed([ignored], places, [])
    # The causes from two tensors describe only the symptom of what a probe has reproduced.
    if mutation := _asked(altered.probe, output):
        # What else it ignores follows from the mutation of another input.
        is_related = ignored and set(ignored.inputs) <= set(mutation.inputs)
        return _Probed([mutation, ignored] if ignored and is_related else [mutation], places, [])
    symptoms = [f for f in seen if f.kind not in (*PLACE_KINDS, "nonfinite")]
    broken = [finding for finding in seen if finding.kind == "nonfinite"]
    fit = _asked(altered.probe_factors, output)
    cause = _asked(values.probe, output) or ignored
    if not (cause or fit) and output.ratio > NEAR_MISS:
        cause = _asked(depends.probe, output)
    if not (cause or fit or symptoms or broken):
        cause = _asked(formula.probe, output)
    return _Probed([cause, *symptoms] if cause else symptoms, broken + places, [fit] if fit else [])


def _asked(
    probe: Callable[[FailingOutput], Finding | None], output: FailingOutput
) -> Finding | None:
    with suppress(CannotRunError, OutOfBudgetError):
        return probe(output)
    return None


def _from_the_outputs(trial: Trial, record: Record) -> list[Finding]:
    leaf = record.leaves.get(trial.worst) if isinstance(record, Tree) and trial.scores else record
    return [
        Finding(finding.kind, finding.message, facts=finding.details)
        for finding in (() if leaf is None else Comparison._of(leaf).findings)
        if finding.kind != "noise"  # The noise is known, so that is no guess worth making.
    ]


def _precision(output: FailingOutput) -> Finding | None:
    """What was measured of errors that look like rounding."""
    if output.noise is None or output.noise.computed.sum() < _FEWEST_SPREAD:
        return None
    error, truth = errors(output.actual, output.truth), to_float64(output.truth)
    relative = float(np.linalg.norm(error) / np.linalg.norm(truth[output.noise.computed]))
    bits = max(round(-math.log2(relative) - 1), 1)
    statement = (
        f"the errors are spread as those of rounding are. They are {numbers.significant(relative, 2)}"
        f" of the values, as from keeping {bits} bits where its type has"
        f" {output.noise.format.mantissa_bits + 1}."
    )
    return Finding("precision", statement, facts={"relative_error": relative}, is_rounding=True)


def _proves_a_bug(finding: Finding, ratio: float) -> bool:
    return (
        (finding.kind in _PROOFS and not finding.is_rounding)
        or (finding.kind == "formula" and ratio > _FAR_OFF)
        or ((finding.facts.get("follows_tiles") or finding.kind == "layout") and ratio > NEAR_MISS)
    )
