"""The time and the size of pages, and what their pictures add to `compare`."""

import numpy as np

import tensorprint as tp
from benchmarks.timing import failing, report, seconds


def main() -> None:
    rng = np.random.default_rng(0)
    for side in (256, 1024, 2048):
        expected = rng.standard_normal((side, side), np.float32)
        report_pair(f"{side} x {side}", -expected, expected)

    weight = rng.standard_normal((128, 128), np.float32)
    tree = {f"layers.{number}.weight": weight for number in range(1000)}
    negated = dict.fromkeys(tree, -weight)
    report("page of 1000 differing tensors", seconds(lambda: tp.compare(negated, tree).to_html()))
    print(f"  its size: {len(tp.compare(negated, tree).to_html().encode()) / 1e6:.1f} MB")


def report_pair(case: str, actual: np.ndarray, expected: np.ndarray) -> None:
    report(
        f"compare, with pictures, {case}",
        seconds(lambda: str(tp.compare(actual, expected))),
        assert_close_without=seconds(failing(lambda: tp.assert_close(actual, expected))),
    )
    report(
        f"view, {case}",
        seconds(lambda: tp.view(expected)),
        summarize=seconds(lambda: tp.summarize(expected)),
    )
