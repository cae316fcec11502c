import h5py
import numpy as np
import pytest
from support import assert_reads_like, cells

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


def test_h5py(tmp_path, small_blocks):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        chunked = file.create_dataset("x", data=NUMBERS.astype(">f4"), chunks=(1, 8, 8))
        assert_reads_like(chunked, NUMBERS)
        assert_reads_like(file.create_dataset("scalar", data=2.5), np.array(2.5))
        assert cells(file.create_dataset("words", data=["é"])) == ["é"]
        assert "null" in tp.format_tensor(file.create_dataset("null", dtype="f4"))
    assert "closed" in tp.format_tensor(chunked)
