"""Whether the output changes with memory that is no input: a buffer's old contents, or a guard band."""

from __future__ import annotations

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.parts import located
from tensorprint.harness.tensors import differing, to_float64
from tensorprint.reports.harness.kernels import Finding

_FILLED = " Any NaN there is what the check filled it with."


def probe_new_memory(output: FailingOutput) -> Finding | None:
    """What `np.empty` and `torch.empty` gave it."""
    with_nan, with_zeros, again = (
        output.picked(output.under_test.run_kernel(empty=fill).outputs)
        for fill in ("nan", "zeros", "zeros")
    )
    moved = output.moved(with_zeros, with_nan)
    if not moved.any() or output.moved(with_zeros, again).any():
        return None
    place = located(output.name, moved)
    if not to_float64(with_zeros)[moved].any():
        statement = f"it never writes {place}, which keeps what its new memory held."
    else:
        statement = f"it reads new memory before writing it, and that reaches {place}."
        if output.passes(with_zeros):
            statement += " With zeros there, it passes."
    return Finding("unwritten", statement + _FILLED, facts={"output": output.name})


def probe_buffers(output: FailingOutput) -> Finding | None:
    """The arguments that the reference overwrites without reading."""
    under_test = output.under_test
    for name, mask in under_test.poisoned.items():

        def run_with(fill: int, name: str = name, mask: Array = mask) -> Array:
            before = under_test.tensors[name]
            return output.from_kernel({name: np.where(mask, np.array(fill, before.dtype), before)})

        with_zeros, with_ones = run_with(0), run_with(1)
        moved = output.moved(with_zeros, with_ones) | output.moved(with_zeros, output.actual)
        if not moved.any():
            continue
        place, gain = (
            located(output.name, moved),
            (to_float64(with_ones) - to_float64(with_zeros))[moved],
        )
        if name == output.name and not to_float64(with_zeros)[moved].any() and (gain == 1).all():
            statement = f"it never writes {place}."
        elif name == output.name and np.median(gain) == 1:
            statement = f"it adds to what {place} held, where the reference overwrites it."
        else:
            statement = (
                f"{place} depends on what {name} held before the call; the reference's does not."
            )
        if output.passes(with_zeros):
            statement += f" It passes if {name} starts as zeros."
        return Finding("unwritten", statement + _FILLED, (name,), facts={"output": output.name})
    return None


def probe_places(output: FailingOutput) -> Finding | None:
    """For an argument that is written in part, whether the kernel writes other elements of it."""
    before = output.under_test.tensors.get(output.name)
    if before is None or before.shape != output.actual.shape:
        return None
    is_wrong = output.moved(output.truth, output.actual)
    extra, missed = (is_wrong & ~differing(side, before) for side in (output.wide, output.actual))
    if not is_wrong.any() or (is_wrong & ~extra & ~missed).any():
        return None
    clauses = []
    if extra.any():
        clauses.append(
            f"changes {located(output.name, extra)}, which the reference leaves as it is"
        )
    if missed.any():
        clauses.append(
            f"leaves {located(output.name, missed)} as it was, which the reference changes"
        )
    return Finding(
        "writes", f"it {'; and '.join(clauses)}.", (output.name,), facts={"where": "inside"}
    )


def probe_guard_bands(output: FailingOutput) -> Finding | None:
    def run_with_zeros_around(names: list[str]) -> Array:
        return output.picked(
            output.under_test.run_kernel(bands=dict.fromkeys(names, "zeros")).outputs
        )

    floats = output.under_test.floats
    if not output.moved(output.actual, with_zeros := run_with_zeros_around(floats)).any():
        return None
    names = [
        n for n in floats if output.moved(output.actual, run_with_zeros_around([n])).any()
    ] or floats
    statement = (
        f"it reads outside {' and '.join(names)}: its {output.title} changes with the memory"
        " between and around the elements."
    )
    if output.passes(with_zeros):
        statement += " With zeros there, it passes."
    return Finding("outside", statement, tuple(names), facts={"output": output.name})
