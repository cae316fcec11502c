"""Whether the kernel's NaN comes from a NaN or an inf in an input, which the reference keeps out."""

from __future__ import annotations

import numpy as np

from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.parts import located
from tensorprint.harness.tensors import to_float64
from tensorprint.reports.harness.kernels import Finding


def probe(output: FailingOutput) -> Finding | None:
    under_test = output.under_test
    for name in under_test.floats if output.broken.any() else ():
        values = to_float64(under_test.tensors[name])
        odd = ~np.isfinite(values) & ~under_test.poisoned.get(name, np.False_)
        if not odd.any():
            continue
        changes = {name: np.where(odd, 0, values)}
        if not np.isfinite(to_float64(output.from_kernel(changes))[output.broken]).all():
            continue
        kind = "NaN" if np.isnan(values[odd]).any() else "inf"
        statement = f"the {kind} in {located(name, odd)} reaches its {output.title}."
        if output.moved(output.wide, output.from_reference(changes)).any():
            statement += " The reference's result stays finite."
        else:
            statement += f" The reference does not use those elements; 0 times {kind} is NaN."
        return Finding("nonfinite input", statement, (name,), facts={"output": output.name})
    return None
