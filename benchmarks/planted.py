"""Planted bugs for measuring diagnosis: each bug on many kinds of data, shapes and dtypes.

The labels are model-labelled. A case's `must` is the kind that was planted, and `may` the kinds
that are also true of such a pair.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

import tensorprint as tp

PLACES = "region periodic"
SHAPES = [(1536,), (48, 64), (6, 20, 32), (2, 6, 12, 16), (2, 3, 4, 8, 16)]
DATA = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: np.exp(rng.standard_normal(shape)),
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.25),
    "outlier channels": lambda rng, shape: (
        rng.standard_normal(shape) * np.where(rng.random(shape[-1]) < 0.1, 20, 1)
    ),
    "smooth": lambda rng, shape: rng.standard_normal(shape).cumsum(-1) / 4,
}
# dtype -> the rule, and the noise that lies over every result
DTYPES = {
    np.float32: (tp.Tolerance(1e-4, 1e-4), 1e-6),
    np.float16: (tp.Tolerance(2e-3, 2e-3), 2e-4),
    ml_dtypes.bfloat16: (tp.Tolerance(1.6e-2, 1e-2), 1e-3),
    np.int32: (tp.Tolerance(0, 0), 0),
}


class Case(NamedTuple):
    name: str
    actual: np.ndarray
    expected: np.ndarray
    rule: tp.Tolerance
    must: str
    may: set[str]


class Bug(NamedTuple):
    must: str
    may: str
    plant: Callable
    least_rank: int = 1
    dtypes: tuple = tuple(DTYPES)


def replaced(x, index, values):
    out = x.copy()
    out[index] = values[index] if np.ndim(values) else values
    return out


def junk(x, rng):
    return rng.standard_normal(x.shape) * x.std()


def swapped_tiles(x):
    tiles = x.reshape(*x.shape[:-2], -1, 4, x.shape[-1] // 4, 4)
    return tiles.swapaxes(-1, -3).reshape(x.shape)


FLOATS = tuple(DTYPES)[:3]
BUGS = {
    "axes reversed": Bug("permuted", "", lambda x, r: x.T.reshape(x.shape), 2),
    "read column-major": Bug("permuted", "", lambda x, r: x.reshape(x.shape[::-1]).T, 2),
    "4 x 4 tiles transposed": Bug("permuted", "periodic", lambda x, r: swapped_tiles(x), 2),
    "rolled": Bug("shifted", "", lambda x, r: np.roll(x, -5, -1)),
    "flat shift": Bug(
        "shifted", "", lambda x, r: np.r_[x.ravel()[7:], np.zeros(7)].reshape(x.shape)
    ),
    "diagonal shift": Bug("shifted", "", lambda x, r: np.roll(x, (1, 1), (-2, -1)), 2),
    "flipped": Bug("reversed", "", lambda x, r: x[..., ::-1]),
    "de-interleaved": Bug(
        "reordered", "permuted", lambda x, r: np.concatenate([x[..., ::2], x[..., 1::2]], -1)
    ),
    "rows shuffled": Bug(
        "reordered", PLACES, lambda x, r: x[..., r.permutation(x.shape[-2]), :], 2
    ),
    "two columns swapped": Bug(
        "reordered", PLACES, lambda x, r: x[..., np.r_[0, 9, 2:9, 1, 10 : x.shape[-1]]], 2
    ),
    "times root of length": Bug("scaled", "", lambda x, r: x * x.shape[-1] ** 0.5),
    "scale for each row": Bug(
        "scaled", "", lambda x, r: x * r.uniform(1.5, 4, (*x.shape[:-1], 1)), 2
    ),
    "tail doubled": Bug("scaled", PLACES, lambda x, r: replaced(x, np.s_[..., -8:], 2 * x), 2),
    "plus a constant": Bug("offset", "", lambda x, r: x + np.round(x.std() + 1)),
    "bias for each column": Bug(
        "offset", "region", lambda x, r: x + np.round(r.uniform(1, 9, x.shape[-1]) * x.std()), 2
    ),
    "tail left 0": Bug(
        "unwritten", "region", lambda x, r: replaced(x, np.s_[..., -x.shape[-1] // 8 :], 0)
    ),
    "odd lanes left -77": Bug("unwritten", PLACES, lambda x, r: replaced(x, np.s_[..., 1::2], -77)),
    "junk in a box": Bug(
        "region", "", lambda x, r: replaced(x, np.s_[..., 2:6, 4:12], junk(x, r)), 2
    ),
    "junk in a run": Bug(
        "region",
        "",
        lambda x, r: replaced(x.ravel(), np.s_[700:900], junk(x, r).ravel()).reshape(x.shape),
    ),
    "junk in a triangle": Bug(
        "region", "", lambda x, r: np.where(np.tri(*x.shape[-2:], dtype=bool), x, junk(x, r)), 2
    ),
    "junk in every 4th": Bug(
        "periodic", "region", lambda x, r: replaced(x, np.s_[..., 2::4], junk(x, r))
    ),
    "last row everywhere": Bug(
        "repeated", "region", lambda x, r: np.broadcast_to(x[..., -1:, :], x.shape), 2
    ),
    "through fp8": Bug(
        "rounded", "noise", lambda x, r: x.astype(ml_dtypes.float8_e5m2).astype(float), 1, FLOATS
    ),
    "clamped": Bug("saturated", "unwritten", lambda x, r: x.clip(None, np.round(x.max() / 2))),
    "wrapped to int8": Bug(
        "wrapped", "offset", lambda x, r: x.astype(np.int32).astype(np.int8), 1, (np.int32,)
    ),
    "a few NaN": Bug(
        "nonfinite", "", lambda x, r: replaced(x, r.random(x.shape) < 0.01, np.nan), 1, FLOATS
    ),
    "bf16-sized noise": Bug(
        "noise", "", lambda x, r: x * (1 + 3e-3 * r.standard_normal(x.shape)), 1, (np.float32,)
    ),
    "shuffled": Bug("reordered", "", lambda x, r: r.permutation(x.ravel()).reshape(x.shape)),
    "unrelated values": Bug("", "", junk),
    "scattered junk": Bug("", "", lambda x, r: replaced(x, r.random(x.shape) < 0.02, junk(x, r))),
    "wrong activation": Bug("", "", lambda x, r: x * np.tanh(np.abs(x) / x.std()), 1, FLOATS),
}


def cases(seed: int = 0, shapes: list[tuple[int, ...]] = SHAPES) -> Iterator[Case]:
    for (bug_name, bug), data, shape, dtype in itertools.product(
        BUGS.items(), DATA, shapes, DTYPES
    ):
        if len(shape) < bug.least_rank or dtype not in bug.dtypes:
            continue
        name = f"{bug_name}, {data}, {np.dtype(dtype).name}{list(shape)}"
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        rule, noise = DTYPES[dtype]
        exact = DATA[data](rng, shape)
        exact = np.round(exact * 200) if dtype is np.int32 else exact
        actual = bug.plant(exact * (1 + noise * rng.standard_normal(shape)), rng)
        actual = np.round(actual) if dtype is np.int32 else actual
        yield Case(
            name, actual.astype(dtype), exact.astype(dtype), rule, bug.must, set(bug.may.split())
        )


class Score(NamedTuple):
    missed: list[str]  # the planted kind is not the first finding
    wrong: list[str]  # a finding is neither planted nor allowed
    planted: int
    total: int


def score(all_cases: Iterator[Case]) -> Score:
    missed, wrong, planted, total = [], [], 0, 0
    for case in all_cases:
        kinds = [each.kind for each in tp.compare(case.actual, case.expected, case.rule).findings]
        planted, total = planted + bool(case.must), total + 1
        if case.must and kinds[:1] != [case.must]:
            missed.append(f"{case.name}: {kinds}")
        if not set(kinds) <= {case.must, *case.may}:
            wrong.append(f"{case.name}: {kinds}")
    return Score(missed, wrong, planted, total)
