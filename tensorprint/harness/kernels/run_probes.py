"""Running the probes on a failure, and ordering their findings by how directly they show the bug.

A probe is an experiment that tests for one kind of bug, usually by running the kernel or the
reference again on changed inputs. An error ratio is an error divided by its tolerance.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorprint.api.results import Comparison
from tensorprint.harness.kernels.budget import OutOfBudgetError
from tensorprint.harness.kernels.comparison import compare_outputs
from tensorprint.harness.kernels.evaluation import Evaluation
from tensorprint.harness.kernels.probes import (
    dependencies,
    determinism,
    formula,
    ignored_inputs,
    layout,
    magnitudes,
    memory,
    mutated_inputs,
    nonfinite,
    precision,
)
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.precision import NEAR_MISS_RATIO
from tensorprint.harness.kernels.probes.sizes import SizeSweep
from tensorprint.harness.kernels.under_test import CannotRunError
from tensorprint.reports.comparison.records import Record, Tree
from tensorprint.reports.harness.kernels.dependence_findings import IgnoresParts
from tensorprint.reports.harness.kernels.findings import DiagnosedCause, KernelFinding
from tensorprint.reports.harness.kernels.memory_findings import ChangesInput, WritesOutOfBounds
from tensorprint.reports.harness.kernels.numeric_findings import BreaksTiesDifferently
from tensorprint.reports.harness.kernels.size_findings import FailsAtSizes
from tensorprint.reports.harness.problems import ChangedInput, Problem, WroteOutside

_FRACTION_KEPT_FOR_SIZES = 0.45  # of the budget, which the other probes leave to the size sweep
_MAX_APPROXIMATION_RATIO = 10  # A fast approximation of a function stays below this error ratio.
# Findings of these kinds show a bug even if the errors look like rounding.
_KINDS_THAT_PROVE_A_BUG = (
    "unstable",
    "ignores",
    "depends",
    "altered",
    "unwritten",
    "outside",
    "ties",
    "writes",
)


class Explanation(NamedTuple):
    """What the probes found out about a failure."""

    findings: list[KernelFinding]  # the most direct first
    is_bug: bool  # False if the kernel is only imprecise.


class _Findings(NamedTuple):
    """Findings in three ranks, which the report shows in this order."""

    causes: Sequence[KernelFinding]
    locations: Sequence[KernelFinding] = ()  # These say where the errors are, but not why.
    fits: Sequence[KernelFinding] = ()  # These have a free parameter, so they may be coincidences.


def explain_failure(
    evaluation: Evaluation, comparison: Record, sweep: SizeSweep | None, *, probe: bool
) -> Explanation:
    """Return the findings on a failure, and whether it is a bug.

    With `probe=False` the kernel is not called again. `sweep` is None if the inputs have no sizes.
    """
    findings = _explain_writes(evaluation.problems)
    if not evaluation.failing_outputs or not evaluation.shapes_match:
        return Explanation([*findings, *_list_diagnosed_causes(evaluation, comparison)], True)
    output = FailingOutput(evaluation)
    ties = evaluation.ties.get(output.name)
    if ties is not None and not ties.is_excused:
        return Explanation([*findings, BreaksTiesDifferently(ties)], True)

    # Test whether one rounding to a narrower dtype explains the errors. This probe calls only the
    # reference, and the verdict depends on it, so it always runs.
    narrow_step = _run_probe(precision.probe_narrow_step, output)
    if narrow_step is not None:
        findings.append(narrow_step)
        looks_like_rounding = narrow_step.shows_imprecision
    else:
        looks_like_rounding = precision.looks_like_rounding(evaluation)

    if not probe:
        findings += _list_diagnosed_causes(evaluation, comparison)
    elif narrow_step is not None:
        diagnosed = _list_diagnosed_causes(evaluation, comparison)
        findings += [cause for cause in diagnosed if cause.is_location]
    else:
        findings += _run_all_probes(output, comparison, sweep)
        if looks_like_rounding and all(map(_is_only_a_smaller_failure, findings)):
            findings = _drop_none(precision.measure_precision(output), *findings)

    has_proof = any(_proves_a_bug(finding, evaluation.error_ratio) for finding in findings)
    return Explanation(findings, bool(evaluation.problems) or has_proof or not looks_like_rounding)


def _explain_writes(problems: Sequence[Problem]) -> list[KernelFinding]:
    """Return a finding for each forbidden write of a kernel call."""
    findings: list[KernelFinding] = []
    for problem in problems:
        if isinstance(problem, WroteOutside):
            findings.append(WritesOutOfBounds(problem))
        elif isinstance(problem, ChangedInput):
            findings.append(ChangesInput(problem.name))
    return findings


def _run_all_probes(
    output: FailingOutput, comparison: Record, sweep: SizeSweep | None
) -> list[KernelFinding]:
    """Probe determinism first, because the other probes rely on it, and the sizes last."""
    uninitialized = _run_probe(memory.probe_uninitialized_memory, output)
    if uninitialized is None:
        nondeterministic = _run_probe(determinism.probe, output)
        if nondeterministic is not None:
            return [nondeterministic]
    with output.under_test.budget.reserve(_FRACTION_KEPT_FOR_SIZES if sweep else 0):
        causes, locations, fits = _probe_memory_then_logic(output, comparison, uninitialized)
    sizes = sweep.probe() if sweep else None
    if sizes is not None and sizes.conditions:
        return [*causes, sizes, *locations, *fits]
    return _drop_none(*causes, *locations, *fits, sizes)


def _probe_memory_then_logic(
    output: FailingOutput, comparison: Record, uninitialized: KernelFinding | None
) -> _Findings:
    """Test whether the inputs' strides, or memory that holds no input, cause the failure.

    If neither does, probe what the kernel computes, using contiguous inputs where possible.
    """
    stale_memory = (
        uninitialized
        or _run_probe(memory.probe_output_buffers, output)
        or _run_probe(memory.probe_guard_bands, output)
    )
    wrong_layout, on_contiguous_inputs = None, None
    with suppress(CannotRunError, OutOfBudgetError):
        wrong_layout, on_contiguous_inputs = layout.probe(output.evaluation)
    if wrong_layout or stale_memory:
        return _Findings(_drop_none(wrong_layout, stale_memory))
    if on_contiguous_inputs is not None and on_contiguous_inputs.shapes_match:
        output = FailingOutput(on_contiguous_inputs)
        comparison = compare_outputs(on_contiguous_inputs, diagnose=True)
    return _probe_logic(output, comparison)


def _probe_logic(output: FailingOutput, comparison: Record) -> _Findings:
    """Look for a bug in what the kernel computes, and stop at a finding that fully explains it."""
    diagnosed = _list_diagnosed_causes(output.evaluation, comparison)
    locations = [cause for cause in diagnosed if cause.is_location]
    propagated = _run_probe(nonfinite.probe, output)
    if propagated is not None:
        return _Findings([propagated], locations)

    ignored = _run_probe(ignored_inputs.probe, output)
    misplaced = _run_probe(memory.probe_written_elements, output)
    if misplaced is not None:
        # That the kernel ignores a part of the written argument would only repeat this finding.
        if ignored is not None and output.name not in ignored.blamed_inputs:
            return _Findings([misplaced, ignored])
        return _Findings([misplaced])
    if isinstance(ignored, IgnoresParts) and ignored.reproducing_fill is not None:
        return _Findings([ignored], locations)

    # A mutation is a change to the inputs under which the reference gives the kernel's output.
    mutation = _run_probe(mutated_inputs.probe_common_mutations, output)
    if mutation is not None:
        # If the kernel seems to ignore a part of another input, that follows from the mutation.
        if ignored is not None and set(ignored.blamed_inputs) <= set(mutation.blamed_inputs):
            return _Findings([mutation, ignored], locations)
        return _Findings([mutation], locations)
    return _probe_weaker_evidence(output, diagnosed, ignored)


def _probe_weaker_evidence(
    output: FailingOutput, diagnosed: list[DiagnosedCause], ignored: KernelFinding | None
) -> _Findings:
    """Collect the best remaining clues when no probe has reproduced the kernel's output."""
    locations = [cause for cause in diagnosed if cause.is_location]
    nonfinite_values = [cause for cause in diagnosed if cause.kind == "nonfinite"]
    symptoms = [cause for cause in diagnosed if not cause.is_location and cause.kind != "nonfinite"]
    fit = _run_probe(mutated_inputs.probe_scale_factors, output)
    cause = _run_probe(magnitudes.probe, output) or ignored
    if not (cause or fit) and output.error_ratio > NEAR_MISS_RATIO:
        cause = _run_probe(dependencies.probe, output)
    if not (cause or fit or symptoms or nonfinite_values):
        cause = _run_probe(formula.probe, output)
    return _Findings(_drop_none(cause, *symptoms), nonfinite_values + locations, _drop_none(fit))


def _run_probe(
    probe: Callable[[FailingOutput], KernelFinding | None], output: FailingOutput
) -> KernelFinding | None:
    """Return a probe's finding, or None if it found nothing or could not finish."""
    with suppress(CannotRunError, OutOfBudgetError):
        return probe(output)
    return None


def _list_diagnosed_causes(evaluation: Evaluation, comparison: Record) -> list[DiagnosedCause]:
    """Return the causes that the comparison of the worst output found from the two tensors alone."""
    record: Record | None = comparison
    if isinstance(comparison, Tree):
        record = comparison.leaves.get(evaluation.worst_output)
    if record is None:
        return []
    return [
        DiagnosedCause(finding.kind, finding.message, finding.details)
        for finding in Comparison._of(record).findings
        # The diagnosis guesses at rounding, but the check has measured it.
        if finding.kind != "noise"
    ]


def _is_only_a_smaller_failure(finding: KernelFinding) -> bool:
    """Return whether a finding only names smaller sizes that fail too, with no rule for which."""
    return isinstance(finding, FailsAtSizes) and not finding.conditions


def _proves_a_bug(finding: KernelFinding, error_ratio: float) -> bool:
    """Return whether a finding shows a bug, even if the errors look like rounding."""
    if finding.kind in _KINDS_THAT_PROVE_A_BUG:
        return not finding.shows_imprecision
    if finding.kind == "formula":
        return error_ratio > _MAX_APPROXIMATION_RATIO
    follows_tiles = isinstance(finding, FailsAtSizes) and finding.follows_tiles
    return (follows_tiles or finding.kind == "layout") and error_ratio > NEAR_MISS_RATIO


def _drop_none(*findings: KernelFinding | None) -> list[KernelFinding]:
    return [finding for finding in findings if finding is not None]
