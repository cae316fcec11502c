"""How often diagnosis names the planted cause, and what it adds to the time of a failure."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

import tensorprint as tp
from benchmarks import planted, unseen_bugs
from benchmarks.timing import failing, report, seconds

SHAPES = [(16,), (256, 256), (1024, 1024), (2**12, 2**13)]
RTOL, ATOL = 1.3e-6, 1e-5


def print_scores() -> None:
    score = planted.score(itertools.chain(planted.cases(0), planted.cases(1, [(512, 640)])))
    print(f"planted kind named first: {score.planted - len(score.missed)} of {score.planted}")
    print(f"no wrong finding:         {score.total - len(score.wrong)} of {score.total}")
    unseen_bugs.main()


def make_failures(expected: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    unrelated = np.random.default_rng(1).standard_normal(expected.shape, np.float32)
    yield "a zeroed tail", planted.replaced(expected, np.s_[..., -4:], 0)
    yield "a factor", 2 * expected
    yield "noise", expected + np.float32(1e-4) * unrelated
    yield "unrelated values", unrelated


def time_failure(case: str, actual: np.ndarray, expected: np.ndarray) -> None:
    """Time a failing assertion with its cause and its text, beside the peers and no diagnosis."""
    tensors = torch.from_numpy(actual), torch.from_numpy(expected)
    peers = {
        "numpy": lambda: np.testing.assert_allclose(actual, expected, RTOL, ATOL),
        "torch": lambda: torch.testing.assert_close(*tensors, rtol=RTOL, atol=ATOL),
        "undiagnosed": lambda: tp.assert_close(
            actual, expected, rtol=RTOL, atol=ATOL, diagnose=False
        ),
    }
    if expected.size > 2**20:
        del peers["numpy"]  # It takes seconds and gigabytes there.
    ours = seconds(failing(lambda: tp.assert_close(actual, expected, rtol=RTOL, atol=ATOL)))
    report(case, ours, **{name: seconds(failing(work)) for name, work in peers.items()})


def print_times(shapes: list[tuple[int, ...]] = SHAPES) -> None:
    for shape in shapes:
        expected = np.random.default_rng(0).standard_normal(shape, np.float32)
        for name, actual in make_failures(expected):
            time_failure(f"fail, {list(shape)}, {name}", actual, expected)


def main() -> None:
    print_scores()
    print_times()
