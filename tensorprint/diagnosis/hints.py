"""Structure in the errors that is no cause by itself. It rules out noise, and points a way."""

from __future__ import annotations

import numpy as np

from tensorprint import nditer
from tensorprint.diagnosis.evidence import Evidence, OverBudgetError
from tensorprint.dtypes import Array

_LEAST_SIDE, _MOST_SIDE = 24, 64
_HIGHEST_RANK = 8


def hint(evidence: Evidence) -> str:
    if any(each.kind != "float" for each in evidence.types):
        return ""
    if _is_smooth(evidence):
        return (
            "The error is a smooth function of the expected value: another activation, or another"
            " approximation of it?"
        )
    if rank := low_rank(evidence):
        terms = "one term" if rank == 1 else "a few terms"
        return f"The error is nearly a matrix of rank {rank}: {terms} of a product's sum missing or wrong?"
    return ""


def _is_smooth(evidence: Evidence) -> bool:
    some = evidence.finite_spread
    order = np.unique(some.e, return_index=True)[1]
    if order.size < 128 or evidence.total < 0.2 * evidence.size:
        return False
    actual, errors = some.a[order], (some.a - some.e)[order]
    steps = np.abs(np.diff(errors))
    # Beside actual's spread too, or tiny junk in place of large values would pass.
    return bool(np.quantile(steps, 0.8) * 8 < min(errors.std(), actual.std()))


def low_rank(evidence: Evidence) -> int | None:
    """The rank of the errors in a sample of rows and columns, if it is low and expected's is not."""
    if "rank" not in evidence.memo:
        try:
            evidence.memo["rank"] = _low_rank(evidence)
        except OverBudgetError:
            evidence.memo["rank"] = None
    rank: int | None = evidence.memo["rank"]
    return rank


def _low_rank(evidence: Evidence) -> int | None:
    length = evidence.shape[evidence.long_axes[-1]]
    rows, columns = (nditer.scattered(n, _MOST_SIDE) for n in (evidence.size // length, length))
    side = min(rows.size, columns.size)
    if side < _LEAST_SIDE:
        return None
    cloud = evidence.cloud((rows[:, None] * length + columns).ravel())
    errors, expected = (x.real.reshape(rows.size, -1) for x in (cloud.a - cloud.e, cloud.e))
    if not np.isfinite(errors).all() or np.count_nonzero(errors) < errors.size / 2:
        return None
    rank = int(np.searchsorted(_energy(errors), 0.85)) + 1
    if rank > _HIGHEST_RANK or _energy(expected)[rank - 1] > 0.7:
        return None
    # A few large channels would give the same, but would not show in the signs. By chance, each
    # direction holds up to 4 / side of those.
    return rank if _energy(np.sign(errors))[rank - 1] > 0.2 + 4 * rank / side else None


def _energy(matrix: Array) -> Array:
    """The share of the sum of squares that the first 1, 2, ... singular values hold."""
    matrix = matrix / (np.abs(matrix).max() or 1)
    squares = np.cumsum(np.linalg.eigvalsh(matrix.T @ matrix)[::-1].clip(0))
    shares: Array = squares / (squares[-1] or 1)
    return shares
