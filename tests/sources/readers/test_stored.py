import math
import os

import numpy as np
import pytest
from support import peak_bytes

import tensorprint as tp

INTEGERS = np.arange(5 * 30 * 40).reshape(5, 30, 40)


@pytest.mark.parametrize("fortran_order", [False, True])
def test_a_huge_file_costs_what_is_shown(tmp_path, fortran_order):
    shape = (10**5, 10**5)
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": fortran_order, "shape": shape}
        )
        file.truncate(file.tell() + 4 * math.prod(shape))
    loaded = tp.load(tmp_path / "x.npy")
    assert peak_bytes(lambda: tp.format_tensor(loaded)) < 2e6


def test_a_file_that_shrinks_is_an_error_not_a_crash(tmp_path):
    np.save(tmp_path / "x.npy", INTEGERS)
    loaded = tp.load(tmp_path / "x.npy")
    os.truncate(tmp_path / "x.npy", 200)
    with pytest.raises(tp.TensorPrintError, match="shorter"):
        tp.format_tensor(loaded)


@pytest.mark.parametrize("again", [np.arange(20, dtype="f4"), np.arange(6)])
def test_a_file_that_was_written_again_is_not_read_by_its_old_header(tmp_path, again):
    np.save(tmp_path / "x.npy", np.arange(6.0))
    before = tp.load(tmp_path / "x.npy")
    np.save(tmp_path / "x.npy", again)
    with pytest.raises(tp.TensorPrintError, match="load it again"):
        np.asarray(before)
