"""Running a torch reference in float64 although it calls `.float()`, and with rounding after each op."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_MANTISSAS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}
_WIDER = dict.fromkeys(_MANTISSAS, torch.float64) | {torch.complex64: torch.complex128}
_BY_BITS = (torch.ops.aten.view.dtype,)
# These pick values and compute none. Rounding their results would break `x == x.amax()`.
_SELECTING = re.compile(
    r"a?m(ax|in)(imum|max)?|topk|sort|kthvalue|median|cumm(ax|in)|max_pool.*|gather|index(_select)?"
    r"|take|where|masked_(fill|select)|clamp.*|relu|abs|neg|clone|cat|stack|flip|roll|repeat|tri[ul]"
    r"|_to_copy"
)


class InFloat64(TorchDispatchMode):  # type: ignore[misc]
    """Casts to 8 bits stay, since those are part of a formula.

    With `stored`, the mantissa bits of the inputs, each result is rounded as eager code in those types
    would round it: to the finest type among the operands that come from an input.
    """

    def __init__(self, stored: Iterable[tuple[Any, int]] | None = None) -> None:
        super().__init__()
        self._rounds = stored is not None
        self._bits: Any = weakref.WeakKeyDictionary()  # by storage, which views share
        for tensor, bits in stored or ():
            self._bits[tensor.untyped_storage()] = bits

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _BY_BITS and args[0].dtype == torch.float64:
            raise TypeError("it takes the bits of a float")
        if op.is_view or op in _BY_BITS:
            return op(*args, **(kwargs or {}))
        operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        cast = (kwargs or {}).get("dtype") if op is torch.ops.aten._to_copy.default else None
        wide_args, wide_kwargs = tree_map_only(
            (torch.Tensor, torch.dtype), _widened, (args, kwargs or {})
        )
        if op._schema.is_mutable:  # What it writes to has to stay itself.
            is_out = "out" in wide_kwargs
            wide_args = wide_args if is_out else (args[0], *wide_args[1:])
            wide_kwargs |= {"out": kwargs["out"]} if is_out else {}
        results = op(*wide_args, **wide_kwargs)
        if not operands and not op._schema.is_mutable:  # A factory, which gives the default type.
            results = tree_map_only(torch.Tensor, _widened, results)
        if self._rounds:
            is_exact = bool(_SELECTING.fullmatch(op.overloadpacket.__name__))
            self._round(results, operands, cast, is_exact)
        return results

    def _round(self, results: Any, operands: Sequence[Any], cast: Any, is_exact: bool) -> None:
        known = [
            self._bits.get(each.untyped_storage())
            for each in operands
            if each.layout == torch.strided
        ]
        bits = max(filter(None, known), default=None)
        if cast in (torch.bfloat16, torch.float16):
            bits, is_exact = _MANTISSAS[cast], False
        for result in tree_leaves(results):
            if (
                isinstance(result, torch.Tensor)
                and result.dtype == torch.float64
                and result.layout == torch.strided
            ):
                self._bits[result.untyped_storage()] = bits
                if (is_exact and bits) or 0 in result.stride():
                    continue
                # Veltkamp's splitting, which keeps float64's range.
                spread = result * (2.0 ** (52 - (bits or _MANTISSAS[torch.float32])) + 1)
                result.copy_(torch.where(spread.isfinite(), spread - (spread - result), result))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
