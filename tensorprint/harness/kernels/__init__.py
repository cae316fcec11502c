"""`check_kernel`, which tells a kernel's rounding errors from its bugs. `check.py` has the steps.

These words have one meaning each in this package:

- native: the reference's run in its inputs' own dtypes.
- wide: the reference's run in float64, or in the widest type that it supports.
- expected: the values that the kernel is held to. They are the wide ones, with a few exceptions.
- noise: the estimated standard deviation of an output element's rounding error.
- tolerance: the error that passes, which is a multiple of the noise.
- error ratio: an error divided by its tolerance. Up to `slack`, which is 1 by default, passes.
- variant: other inputs on which `explore` tries a kernel that has passed.
- probe: a further experiment on a kernel that has failed, to find the cause.
"""
