"""The probe for a kernel that passes once its inputs are contiguous and share no memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorprint.harness import layouts, memory
from tensorprint.harness.kernels.evaluation import Evaluation, evaluate_cheaply
from tensorprint.reports.harness.kernels.memory_findings import (
    FailsOnAliasing,
    FailsOnLayout,
    UnusualLayout,
)


class LayoutProbeResult(NamedTuple):
    """Either a finding that blames the layout, or the failure that remains on contiguous copies.

    Neither field is set if all inputs already have the default layout.
    """

    finding: FailsOnLayout | FailsOnAliasing | None = None
    failure_on_contiguous_inputs: Evaluation | None = None


def probe(evaluation: Evaluation) -> LayoutProbeResult:
    """Run the kernel on contiguous copies. If it passes, find out which inputs had to be copied."""
    under_test = evaluation.under_test
    aliased = under_test.aliased_inputs
    suspects = [
        name
        for name, tensor in under_test.tensors.items()
        if memory.is_placeable(tensor)
        and (name in aliased or not layouts.has_default_layout(tensor))
    ]
    if not suspects:
        return LayoutProbeResult()

    def evaluate_with_contiguous(names: list[str]) -> Evaluation:
        placements = {
            name: layouts.place_in_layout(under_test.tensors[name], "contiguous") for name in names
        }
        return evaluate_cheaply(under_test.with_changes(placements=placements), evaluation.slack)

    def fails_when_only_this_is_kept(name: str) -> bool:
        others = [other for other in suspects if other != name]
        return not others or bool(evaluate_with_contiguous(others).failing_outputs)

    all_contiguous = evaluate_with_contiguous(suspects)
    if all_contiguous.failing_outputs:
        return LayoutProbeResult(failure_on_contiguous_inputs=all_contiguous)
    blamed = [name for name in suspects if fails_when_only_this_is_kept(name)]
    if aliased and not blamed:
        groups = tuple(map(tuple, under_test.alias_groups))
        return LayoutProbeResult(FailsOnAliasing(groups, tuple(suspects)))
    unusual = tuple(_record_layout(name, under_test.tensors[name]) for name in blamed or suspects)
    return LayoutProbeResult(FailsOnLayout(unusual))


def _record_layout(name: str, tensor: Any) -> UnusualLayout:
    placement = memory.get_placement(tensor)
    contiguous = layouts.place_in_layout(tensor, "contiguous")
    return UnusualLayout(
        name,
        strides=tuple(stride // tensor.itemsize for stride in placement.strides),
        contiguous_strides=tuple(stride // tensor.itemsize for stride in contiguous.strides),
        storage_offset=placement.storage_offset // tensor.itemsize,
        misalignment=placement.address % layouts.VECTOR_BYTES,
    )
