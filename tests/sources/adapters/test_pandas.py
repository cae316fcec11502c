import numpy as np
import pandas as pd
import pytest
from support import assert_reads_like, cells

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


def test_pandas():
    big = 2**53 + 1
    assert_reads_like(pd.DataFrame(NUMBERS[0]), NUMBERS[0])
    mixed = pd.DataFrame({"n": [big], "x": [0.5]})
    assert cells(mixed) == [str(big), "0.5"]
    assert int(tp.summarize(mixed).max) == big
    assert cells(pd.Series([big, None], dtype="Int64")) == [str(big), "--"]
    assert cells(pd.Index(["a", "b"])) == cells(pd.Categorical(["a", "b"])) == ["a", "b"]
    assert cells(pd.Series(pd.to_datetime(["2020-01-02"], utc=True))) == [
        "2020-01-02",
        "00:00:00+00:00",
    ]
