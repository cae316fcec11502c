"""A NumPy array whose 16-bit sums accumulate in float32, as those of torch and JAX do."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorprint import dtypes


class WideSums(np.ndarray[Any, Any]):
    """NumPy's own sum of 4096 bfloat16 ones is 256. No kernel is allowed such an error."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(map(_plain, inputs))
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        function, first = getattr(ufunc, method), inputs[0]
        is_sum = ufunc is np.add and method in ("reduce", "accumulate", "reduceat")
        fmt = dtypes.info(first.dtype).format if is_sum else None
        if fmt and fmt.bits <= 16 and options.get("dtype") is None and "out" not in options:
            result = function(first.astype(np.float32), *inputs[1:], **options).astype(first.dtype)
        else:
            result = function(*inputs, **options)
        return result.view(WideSums) if type(result) is np.ndarray else result


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, WideSums) else value
