"""Whether two runs on the same inputs differ by more than rounding. That would void every other probe."""

from __future__ import annotations

import math

import numpy as np

from tensorprint.formatting import text
from tensorprint.harness.kernels.probes.parts import subscripted
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.reports.kernels import Probed

_RUNS = 3


def probe(trial: KernelTrial) -> Probed | None:
    for _ in range(_RUNS):
        again = trial.subject.kernel({})
        for name in trial.actual:
            if (moved := trial.moved(name, trial.actual, again)).any():
                box = [
                    range(along.min(), along.max() + 1)
                    for along in np.nonzero(np.atleast_1d(moved))
                ]
                where = f", within {subscripted(name, dict(enumerate(box)), moved.shape)}" * (
                    math.prod(map(len, box)) < moved.size
                )
                count = int(moved.sum())
                return Probed(
                    "unstable",
                    "two runs on the same inputs differ by more than rounding, in"
                    f" {text.counted(count, 'element')}{where}."
                    " That is a race, or memory that was never written.",
                    facts={"output": name, "differing": count},
                )
    return None
