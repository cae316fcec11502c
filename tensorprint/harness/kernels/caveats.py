"""What weakens a trial's reference, and whether that leaves the kernel's result open."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.tensors import differing, to_float64
from tensorprint.reports.harness import kernel_findings as words


class Caveats(NamedTuple):
    remarks: tuple[str, ...]
    is_undecided: bool


def find_caveats(trial: Trial) -> Caveats:
    baseline, fails = trial.baseline, bool(trial.failing)
    remarks, is_undecided = [], False
    if baseline.narrow_reason is not None:
        remarks.append(words.narrow_reference(baseline.narrow_reason))
        is_undecided = fails and trial.is_alike
    for side, own, other in (
        ("kernel", trial.actual, trial.truth),
        ("reference", trial.truth, trial.actual),
    ):
        remarks += [words.missing_output(side, name) for name in other if name not in own]
    for name, actual in trial.actual.items() if trial.is_alike else ():
        stored = baseline.stored[name]
        if actual.dtype != stored.dtype and stored.dtype != np.float64:
            remarks.append(
                words.other_dtype(name, *(dtypes.info(x.dtype).name for x in (actual, stored)))
            )
        if (tied := trial.ties.get(name)) and tied.is_excused:
            remarks.append(words.excused_ties(name, tied))
        if name not in trial.noise:
            continue
        if trial.noise[name].is_another_formula:
            remarks.append(words.another_formula(name, name in trial.matches_only_float64))
            is_undecided |= name in trial.matches_only_float64 and not fails
        truth = to_float64(trial.truth[name])
        if (undefined := np.isnan(truth)).any() or (truth.size and not np.isfinite(truth).any()):
            odd = ~np.isfinite(truth)
            unlike = int(np.count_nonzero(differing(actual, truth) & undefined))
            remarks.append(words.not_finite(name, int(np.count_nonzero(odd)), unlike))
            is_undecided |= not fails and (unlike > 0 or bool(undefined.all()))
    return Caveats(tuple(remarks), is_undecided)
