"""The probe for a kernel that lets an input's NaN or inf into its output, where the reference does not."""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import to_float64
from tensorprint.harness.kernels.probes.failing_output import FailingOutput
from tensorprint.harness.kernels.probes.slices import locate_elements
from tensorprint.reports.harness.kernels.dependence_findings import PropagatesNonfinite


def probe(output: FailingOutput) -> PropagatesNonfinite | None:
    """Report an input whose NaN or inf elements, when set to 0, make the output finite."""
    if not output.is_wrongly_nonfinite.any():
        return None
    under_test = output.under_test
    for name, array in under_test.float_arrays.items():
        values = to_float64(array)
        is_suspect = ~np.isfinite(values) & ~under_test.poisoned.get(name, np.False_)
        if not is_suspect.any():
            continue
        changes = {name: np.where(is_suspect, 0, values)}
        rerun = to_float64(output.rerun_kernel(changes))
        if not np.isfinite(rerun[output.is_wrongly_nonfinite]).all():
            continue
        reference_changes = output.mask_changed(output.wide, output.rerun_reference(changes))
        return PropagatesNonfinite(
            output.reported_as,
            locate_elements(name, is_suspect),
            has_nan=bool(np.isnan(values[is_suspect]).any()),
            is_used_by_reference=bool(reference_changes.any()),
        )
    return None
