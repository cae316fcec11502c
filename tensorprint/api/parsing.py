"""`parse`, which reads a tensor from text."""

from __future__ import annotations

import os

from tensorprint import dtypes
from tensorprint.api.calls import ignore_caller_settings
from tensorprint.dtypes import Array
from tensorprint.errors import BadTypeError
from tensorprint.sources.text import parsing


@ignore_caller_settings
def parse(text: str | bytes, *, dtype: object = None) -> Array:
    """Read the one tensor in a text: a printed array, an MLIR or XLA literal, or rows of numbers.

    Its dtype is the one that the text names, or `dtype`. With neither, a wide type such as float64
    or int64 is used, and comparisons with the result do not check the dtype.

    >>> parse("tensor([[1.5000, -inf]], device='cuda:0', dtype=torch.float16)")
    array([[ 1.5, -inf]], dtype=float16)
    >>> tp.compare(parse("0.5, 2"), np.float32([0.5, 2])).ok
    True
    """
    if not isinstance(text, str | bytes):
        advice = "; open a file with tp.load" if isinstance(text, os.PathLike) else ""
        raise BadTypeError(f"parse takes text, not {type(text).__name__}{advice}")
    named = None if dtype is None else dtypes.native_dtype(dtypes.parse_dtype(dtype))
    if isinstance(text, bytes):
        parsing.check_size(len(text))
        text = parsing.decode(text)
    return parsing.parse_tensor(text, named).array
