"""A NumPy array whose 16-bit sums accumulate in float32, as those of torch and JAX do."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorprint import dtypes


class WideSumArray(np.ndarray[Any, Any]):
    """An array that sums in float32, and whose results do so too.

    NumPy's own sum of 4096 bfloat16 ones is 256. If a reference has such an error, it must not
    widen the kernel's tolerance.
    """

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        first, *others = map(_unwrap, inputs)
        if "out" in options:
            options["out"] = tuple(map(_unwrap, options["out"]))
        function = getattr(ufunc, method)
        is_sum = ufunc is np.add and method in ("reduce", "accumulate", "reduceat")
        has_chosen_dtype = options.get("dtype") is not None or "out" in options
        if is_sum and not has_chosen_dtype and _is_narrow_float(first):
            result = function(first.astype(np.float32), *others, **options).astype(first.dtype)
        else:
            result = function(first, *others, **options)
        return result.view(WideSumArray) if type(result) is np.ndarray else result


def _is_narrow_float(values: Any) -> bool:
    fmt = dtypes.info(values.dtype).format
    return fmt is not None and fmt.bits <= 16


def _unwrap(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, WideSumArray) else value
