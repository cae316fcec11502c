"""The probes: experiments on a failing kernel, each of which looks for one kind of cause.

A probe takes a `FailingOutput`, and returns a finding that it has verified, or None. It may raise
CannotRunError or OutOfBudgetError, which count as None. `run_probes.py` has their order, and
`reports/harness/kernels/` has the findings and their sentences.
"""
