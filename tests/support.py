"""Data and small helpers that several test files use."""

import re
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import tensorprint as tp

NARROW_FLOATS = [np.float16] + [getattr(ml_dtypes, n) for n in dir(ml_dtypes) if "float" in n]
NARROW_INTS = [getattr(ml_dtypes, n) for n in dir(ml_dtypes) if re.fullmatch(r"u?int\d", n)]
NUMPY_INTS = [np.dtype(f"{sign}{size}").type for sign in "iu" for size in (1, 2, 4, 8)]
BF16 = ml_dtypes.bfloat16


def every_code(dtype):
    bits = ml_dtypes.finfo(dtype).bits
    return np.arange(2**bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)


def as_floats(values):
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def cells(tensor, **options):
    """The texts of all cells of a tensor of rank 2 at most."""
    body = tp.format_tensor(tensor, tp.TensorPrintConfig.unlimited(**options)).split("\n")[1:]
    return " ".join(body).split()


def without_color(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_reads_like(tensor, array):
    """Every way of reading `tensor` gives what `array` gives."""
    windows = [{}, {"col_limit": 3, "row_limit": 2, "slice_limit": 3}]
    if array.ndim and array.size:
        windows += [
            {"at": np.s_[..., 1::3]},
            {"at": np.s_[::-2]},
            {"around": [n // 2 for n in array.shape]},
        ]
    for window in windows:
        assert tp.format_tensor(tensor, **window) == tp.format_tensor(array, **window)
    found, wanted = tp.summarize(tensor).to_dict(), tp.summarize(array).to_dict()
    for field in ("shape", "min", "max", "zeros", "nans", "infs", "masked", "first_nonfinite"):
        assert found[field] == wanted[field], field


shapes = st.lists(st.integers(0, 6), max_size=4).map(tuple)
filled_shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


@st.composite
def relaid(draw, array):
    """The same values with other strides: permuted, padded or reversed."""
    if not array.ndim:
        return array
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in order]
    store = np.zeros(
        [array.shape[k] * abs(s) for k, s in zip(order, steps, strict=True)], array.dtype
    )
    view = store[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


def write_two_folders(**files):
    """Write the folders "1" and "2", each with the same tensor and with these text files.

    A `#` in a file's text becomes the name of its folder.
    """
    for side in "12":
        Path(side).mkdir()
        np.save(f"{side}/x.npy", np.ones(3))
        for name, content in files.items():
            Path(side, name).write_text(content.replace("#", side))
