"""Arithmetic on blocks of tensors: whether all is close, the figures of a difference, and the
figures of one tensor.

Each of the three operations can run on three paths, which give the same verdicts, counts and
extremes, and sums that agree to rounding:

- `native` calls the compiled core in `core/`;
- `portable` is written against the array API, for devices and for an install with no compiler;
- `exact` takes whatever float64 cannot hold, masked arrays, and rules that are written in Python.

`host` chooses the path for each block in memory, and `driver` runs a pass over whole tensors.
"""
