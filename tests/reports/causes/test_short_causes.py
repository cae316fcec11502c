"""The short form of each cause."""

import numpy as np
import pytest

import tensorprint as tp
from benchmarks import planted
from tensorprint.reports.comparison.causes import Wording, diagnosis_lines
from tensorprint.reports.comparison.records import KEYWORDS

X = np.random.default_rng(0).standard_normal((48, 100), np.float32)


def short_lines(actual, expected, rule=None, width=100):
    diagnosis = tp.compare(actual, expected, rule)._record.diagnosis
    wording = Wording(expected.ndim, KEYWORDS)
    lines = diagnosis_lines(diagnosis, wording, expected.size, width, long=False)
    return ["".join(span.text for span in line) for line in lines]


@pytest.mark.parametrize(
    ("actual", "width", "line"),
    [
        (X / 2, 100, "actual is expected times 0.5: actual ≈ 0.5 * expected."),
        (X / 2, 50, "actual is expected times 0.5."),
        (X + 3, 100, "actual is off by a constant: actual ≈ expected + 3."),
        (X.clip(-1, 1), 60, "actual is expected clamped to [-1, 1]."),
        (
            np.where(np.arange(100) < 96, X, 0),
            100,
            "actual is 0 in columns 96:100, the tail of 100 = 3 x 32 + 4.",
        ),
    ],
)
def test_the_expression_is_added_only_if_it_fits(actual, width, line):
    assert short_lines(actual, X, width=width) == [f"Likely cause: {line}"]


def test_every_planted_cause_fits_one_line():
    causes = 0
    for case in planted.cases(0, [(48, 64)]):
        if "normal, float32" in case.name:
            for cause in tp.compare(case.actual, case.expected, case.rule)._record.diagnosis.causes:
                assert len(Wording(2, KEYWORDS).summary(cause)) <= 110
                causes += 1
    assert causes >= 28


def test_the_way_out_of_shared_nans_is_never_dropped():
    with_nan = np.where(X > 2, np.nan, X)
    assert "equal_nan=True" in " ".join(short_lines(with_nan, with_nan, width=40))
