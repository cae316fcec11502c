"""Whether a failure goes away once the inputs are contiguous and share no memory."""

from __future__ import annotations

from tensorprint.harness import layouts, memory
from tensorprint.harness.kernels.trial import Trial
from tensorprint.harness.kernels.under_test import KernelUnderTest
from tensorprint.reports.harness.kernels import Finding


def probe(trial: Trial) -> Finding | Trial:
    """The layout that is to blame, or else the failure as it is on plain inputs."""
    under_test = trial.under_test
    shared = [name for group in under_test.aliases for name in group]
    odd = [
        name
        for name, tensor in under_test.originals.items()
        if memory.has_strides(tensor)
        and 0 not in tensor.shape
        and (name in shared or not layouts.is_plain(tensor))
    ]
    if not odd:
        return trial

    def run_with_plain(names: list[str]) -> Trial:
        placements = {n: layouts.placement_in("contiguous", under_test.originals[n]) for n in names}
        return Trial.run(under_test.with_inputs({}, placements), trial.slack)

    plain = run_with_plain(odd)
    if plain.failing:
        return plain
    blamed = [
        name
        for name in odd
        if odd == [name] or run_with_plain([n for n in odd if n != name]).failing
    ]
    if blamed or not shared:
        reasons = [f"{name} {_described(under_test, name)}" for name in blamed or odd]
        statement = f"it fails as {' and '.join(reasons)}. On contiguous copies it passes."
    else:
        groups = "; ".join(" and ".join(group) for group in under_test.aliases)
        statement = f"it fails as {groups} share memory. On separate copies it passes."
    return Finding("layout", statement, tuple(blamed or odd))


def _described(under_test: KernelUnderTest, name: str) -> str:
    tensor = under_test.originals[name]
    own, dense = memory.placement_of(tensor), layouts.placement_in("contiguous", tensor)
    if own.strides != dense.strides:
        strides = [tuple(step // tensor.itemsize for step in p.strides) for p in (own, dense)]
        return f"has the strides {strides[0]}, not {strides[1]}"
    if own.storage_offset:
        return f"has a storage offset of {own.storage_offset // tensor.itemsize}"
    return f"starts {own.address % 16} bytes past a 16-byte boundary"
