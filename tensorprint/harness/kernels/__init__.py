"""`check_kernel`: rounding or a bug, and if a bug, which. `docs/kernels.md` has the method."""
