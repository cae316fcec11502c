import numpy as np
import pytest
from support import NARROW_FLOATS, assert_reads_like, every_code

import tensorprint as tp

INTEGERS = np.arange(5 * 30 * 40).reshape(5, 30, 40)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "array",
    [
        INTEGERS,
        np.asfortranarray(INTEGERS),
        INTEGERS.astype(">f4"),
        np.array(2.5),
        np.zeros((0, 3)),
        np.array(["a", "é"]),
        INTEGERS * 1j,
    ],
)
def test_as_numpy_saves_them(tmp_path, save, array, small_blocks):
    path = tmp_path / ("x.npy" if save is np.save else "x.npz")
    save(path, array)
    loaded = tp.load(path) if save is np.save else tp.load(path)["arr_0"]
    assert_reads_like(loaded, array)
    assert np.array_equal(np.asarray(loaded), array)


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_narrow_types_keep_their_bits(tmp_path, dtype):
    np.save(tmp_path / "x.npy", every_code(dtype))
    np.savez(tmp_path / "x.npz", x=every_code(dtype), other=np.int16([1]))
    archive = tp.load(tmp_path / "x.npz", dtype=dtype)
    assert archive["other"].dtype == np.int16
    for loaded in (tp.load(tmp_path / "x.npy", dtype=dtype), archive["x"]):
        assert loaded.dtype == dtype
        assert np.asarray(loaded).tobytes() == every_code(dtype).tobytes()


def test_arrays_that_were_appended_are_compared(cli):
    for name, last in (("a.npy", 1), ("b.npy", 2)):
        with open(name, "wb") as file:
            np.save(file, np.zeros(2))
            np.save(file, np.full(2, last))
    status, out, _ = cli("diff", "a.npy", "b.npy")
    assert status == 1 and "First difference: arr_1" in out
