"""The probe for a kernel that gives different results on the same inputs."""

from __future__ import annotations

from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.slices import locate_elements
from tensorprint.reports.harness.kernels.memory_findings import Nondeterministic

_RERUNS = 3  # A race need not show in every call.


def probe(output: FailingOutput) -> Nondeterministic | None:
    """Call the kernel again, and report if the output changes by more than rounding."""
    for _ in range(_RERUNS):
        is_changed = output.mask_changed(output.actual, output.rerun_kernel({}))
        if is_changed.any():
            return Nondeterministic(locate_elements(output.name, is_changed), int(is_changed.sum()))
    return None
