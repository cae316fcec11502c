"""Whether two runs on the same inputs differ by more than rounding. That voids the other probes."""

from __future__ import annotations

from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.parts import located
from tensorprint.reports.harness.kernels import Finding

_RUNS = 3


def probe(output: FailingOutput) -> Finding | None:
    for _ in range(_RUNS):
        if (moved := output.moved(output.actual, output.from_kernel({}))).any():
            return Finding(
                "unstable",
                "two runs on the same inputs differ by more than rounding, in"
                f" {located(output.name, moved)}. That takes a race, a random draw, or memory that"
                " it does not reset.",
                facts={"output": output.name, "differing": int(moved.sum())},
            )
    return None
