"""Putting the probes to a failing kernel, and ordering what they find by how directly it leads to the bug."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from tensorprint.api.results import Comparison
from tensorprint.diagnosis.findings import PLACE_KINDS
from tensorprint.harness.kernels.probes import altered, depends, formula, ignores, unstable, values
from tensorprint.harness.kernels.probes.sizes import Sweep
from tensorprint.harness.kernels.subject import CannotRunError, OutOfBudgetError
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.harness.kernels.verdict import NEAR_MISS
from tensorprint.reports.kernels import Probed
from tensorprint.reports.records import Record, Tree

_SIZES_SHARE = 0.45  # of the kernel calls that are kept for the sweep
_FEWEST_SPREAD = 16  # errors, for their spread to say anything


def findings(
    trial: KernelTrial,
    record: Record,
    rounding: Probed | None,
    sweep: Sweep | None,
    *,
    probe: bool,
    is_noise: bool,
) -> list[Probed]:
    seen = _from_the_outputs(trial, record)
    if not (probe and trial.is_alike):
        return [*filter(None, [rounding]), *seen]
    if unsteady := _asked(unstable.probe, trial):
        return [unsteady]
    budget = trial.subject.budget
    kept = budget.kernel_calls * _SIZES_SHARE if sweep else 0
    budget.kernel_calls -= kept
    ignored = None if rounding else _asked(ignores.probe, trial)
    is_settled = rounding or (ignored and ignored.facts["reproduced"])
    alteration = rounding or (None if is_settled else _asked(altered.probe, trial))
    places = [each for each in seen if each.kind in PLACE_KINDS]
    causes = [each for each in seen if each.kind not in PLACE_KINDS]
    found = [alteration]
    if not (is_settled or alteration):
        found = [_asked(values.probe, trial)]
    # What else it ignores follows from an alteration of another input, or from an overflow.
    if ignored and (
        found[0] is None or (alteration and set(ignored.inputs) <= set(alteration.inputs))
    ):
        found.append(ignored)
    if not any(found) and trial.ratio > NEAR_MISS:
        found.append(_asked(depends.probe, trial))
    if not any(found) and not causes:
        found.append(_asked(formula.probe, trial))
    budget.kernel_calls += kept
    sizes = sweep.probe() if sweep and not rounding else None
    # The causes from two tensors describe the symptom of whatever a probe has reproduced.
    symptoms = (
        [] if is_settled or alteration else [each for each in causes if each.kind != "nonfinite"]
    )
    broken = [each for each in causes if each.kind == "nonfinite"]
    ruled = sizes if sizes and sizes.sizes else None
    found += [*symptoms, ruled, *broken, *places]
    has_spread = trial.actual[trial.worst].size >= _FEWEST_SPREAD
    if is_noise and has_spread and not rounding and not any(found):
        found.append(_imprecision(trial))
    return [*filter(None, found), *([sizes] if sizes and not ruled else [])]


def _asked(probe: Callable[[KernelTrial], Probed | None], trial: KernelTrial) -> Probed | None:
    with suppress(CannotRunError, OutOfBudgetError):
        return probe(trial)
    return None


def _from_the_outputs(trial: KernelTrial, record: Record) -> list[Probed]:
    leaf = record.leaves.get(trial.worst) if isinstance(record, Tree) else record
    found = []
    for each in () if leaf is None else Comparison._of(leaf).findings:
        if each.kind != "noise":  # The noise is known, so that is no guess worth making.
            found.append(Probed(each.kind, each.message, facts=each.details))
    return found


def _imprecision(trial: KernelTrial) -> Probed:
    fmt = trial.noise[trial.worst].format
    place = (
        "16 bits or tf32, or a formula that cancels,"
        if fmt.bits >= 32
        else "16 bits, such as an accumulator or a constant,"
    )
    statement = f"the errors are spread as those of rounding are. A step in {place} would leave such errors."
    return Probed("precision", statement, is_rounding=True)
