"""The results that arise inside one of torch's fused ops, such as a norm before its gain.

An exported graph writes such an op out node by node, and each node needs a result to compare with.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FUSED_OPS = (
    "addcmul",
    "addmm",
    "baddbmm",
    "gelu",
    "glu",
    "hardswish",
    "mish",
    "native_layer_norm",
    "silu",
)


def _normalise_groups(x: Any, gain: Any, bias: Any, *sizes: Any) -> Any:
    """Apply the gain after the norm, as exporters do. torch's own decomposition merges the two."""
    normalised = torch.native_group_norm(x, None, None, *sizes)[0]
    return normalised if gain is None else normalised * gain.view(-1, *[1] * (x.ndim - 2))


DECOMPOSITIONS = get_decompositions([getattr(torch.ops.aten, name) for name in _FUSED_OPS])
DECOMPOSITIONS[torch.ops.aten.native_group_norm.default] = _normalise_groups


class ReportResults(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that calls `report` with each op's name and each of its results."""

    def __init__(self, report: Callable[[str, Any], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        for result in [] if op.is_view else tree_leaves(results):
            self._report(op.overloadpacket.__name__, result)
        return results
