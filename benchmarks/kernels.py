"""`check_kernel`'s verdicts on planted bugs and correct kernels, beside the usual rules."""

import collections

import numpy as np
import torch

from benchmarks import (
    edge_kernel_bugs,
    hidden_kernel_bugs,
    more_kernel_bugs,
    range_kernel_bugs,
    torch_pairs,
    value_kernel_bugs,
    wild_kernels,
)
from tensorprint import compare
from tensorprint.harness import check_kernel


def as_torch(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def torch_passes(actual, expected, **tolerances):
    try:
        torch.testing.assert_close(as_torch(actual), as_torch(expected), **tolerances)
    except AssertionError:
        return False
    return True


def apply_each_rule(case, kernel):
    """Return whether the kernel passes, by the name of each rule."""
    actual, expected = kernel(**case.inputs), case.reference(**case.inputs)
    exact = case.reference(
        **{n: x if x.dtype.kind in "iu" else x.astype("f8") for n, x in case.inputs.items()}
    )
    ours, theirs = (
        compare(x, exact, check_dtype=False, diagnose=False) for x in (actual, expected)
    )
    is_finite = np.isfinite(actual.astype("f8")).all()
    return {
        "check_kernel": check_kernel(kernel, case.reference, case.inputs, probe=False).ok,
        "torch.testing, defaults": torch_passes(actual, expected),
        "torch.testing, 2e-2": torch_passes(actual, expected, rtol=2e-2, atol=2e-2),
        "twice the reference's error": is_finite and ours.max_abs_error <= 2 * theirs.max_abs_error,
    }


def score_hidden(title, cases):
    """Print how many bugs `explore=True` catches, and how many of their fixed twins pass."""
    caught, totals, passed = collections.Counter(), collections.Counter(), collections.Counter()
    for case in cases:

        def is_ok(kernel, explore, case=case):
            options = {"sizes": case.sizes, "explore": explore, "probe": False}
            return check_kernel(kernel, case.reference, case.make_inputs, **options).ok

        totals[case.family] += 1
        caught[case.family] += not is_ok(case.kernel, True)
        for explore in (False, True):
            passed[explore] += is_ok(case.fixed, explore)
    families = ", ".join(f"{name} {caught[name]} of {count}" for name, count in totals.items())
    print(f"{title}: catches {families}")
    print(
        f"  of {len(cases)} correct kernels, passes {passed[False]}, and {passed[True]} with explore"
    )


def main() -> None:
    score_hidden("hidden_kernel_bugs", hidden_kernel_bugs.cases())
    score_hidden("more_kernel_bugs", more_kernel_bugs.cases())
    score_hidden("value_kernel_bugs", value_kernel_bugs.cases())
    score_hidden("edge_kernel_bugs", edge_kernel_bugs.cases())
    score_hidden("range_kernel_bugs", range_kernel_bugs.cases())
    pairs = [check_kernel(*pair[1:], probe=False).ok for pair in torch_pairs.pairs()]
    print(f"torch's ops against torch._refs: passes {sum(pairs)} of {len(pairs)}")
    passed, totals = collections.defaultdict(collections.Counter), collections.Counter()
    for case in (case for seed in range(4) for case in wild_kernels.cases(seed)):
        kernels = [(case.is_bug, case.kernel)]
        if case.is_bug:
            kernels.append((False, case.fixed))
        for is_bug, kernel in kernels:
            totals[is_bug] += 1
            for rule, is_ok in apply_each_rule(case, kernel).items():
                passed[rule][is_bug] += is_ok
    for rule, counts in passed.items():
        print(
            f"{rule:<30} catches {totals[True] - counts[True]} of {totals[True]} bugs, passes"
            f" {counts[False]} of {totals[False]} correct kernels"
        )
