import array
import dataclasses

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr
from support import assert_reads_like, cells, peak_bytes

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


def test_zarr(small_blocks):
    assert_reads_like(zarr.array(NUMBERS[:, :8, :12], chunks=(2, 7, 8)), NUMBERS[:, :8, :12])


def test_h5py(tmp_path, small_blocks):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        chunked = file.create_dataset("x", data=NUMBERS.astype(">f4"), chunks=(1, 8, 8))
        assert_reads_like(chunked, NUMBERS)
        assert_reads_like(file.create_dataset("scalar", data=2.5), np.array(2.5))
        assert cells(file.create_dataset("words", data=["é"])) == ["é"]
        assert "null" in tp.format_tensor(file.create_dataset("null", dtype="f4"))
    assert "closed" in tp.format_tensor(chunked)


def test_xarray_stays_lazy(tmp_path):
    labelled = xarray.DataArray(NUMBERS, dims=("t", "y", "x"), name="v")
    assert_reads_like(labelled, NUMBERS)
    assert_reads_like(labelled.chunk(y=7), NUMBERS)
    labelled.to_netcdf(tmp_path / "x.nc", engine="scipy")
    with xarray.open_dataset(tmp_path / "x.nc") as opened:
        assert_reads_like(opened["v"], NUMBERS)
        assert "1 tensor," in tp.format_summary(opened)
        assert not opened["v"].variable._in_memory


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


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_scipy_sparse(layout, kind):
    dense = NUMBERS[0] // 6
    assert_reads_like(getattr(scipy.sparse, f"{layout}_{kind}")(dense), dense)


def test_sparse_duplicates_are_summed_but_not_in_place():
    matrix = scipy.sparse.coo_matrix(([1, 2], ([0, 0], [0, 0])), shape=(10**6, 10**6))
    assert tp.format_tensor(matrix).split("\n")[1].split()[0] == "3"
    assert tp.summarize(matrix).max == 3
    assert "The values are reduced" in tp.view(matrix)._repr_html_()
    assert matrix.nnz == 2


def test_protocols():
    class OnlyDlpack:
        def __dlpack__(self, **options):
            return NUMBERS.__dlpack__(**options)

        def __dlpack_device__(self):
            return NUMBERS.__dlpack_device__()

    class Broken:
        def __array__(self, dtype=None, copy=None):
            raise RuntimeError("not today")

    assert_reads_like(OnlyDlpack(), NUMBERS)
    assert cells(array.array("i", [1, 2])) == cells(memoryview(b"\1\2")) == ["1", "2"]
    assert "not today" in tp.format_tensor(Broken())


def test_register_adapter():
    Mine = dataclasses.make_dataclass("Mine", ["values", "note"])
    tp.register_adapter(Mine, lambda mine: mine.values)
    assert_reads_like(type("Derived", (Mine,), {})(NUMBERS, ""), NUMBERS)
    assert "1 tensor," in tp.format_summary([Mine(NUMBERS, "")])
    tp.register_adapter(Mine, lambda mine: mine)
    with pytest.raises(TypeError, match="back to itself"):
        tp.format_tensor(Mine(1, ""))


def test_a_summary_of_a_vast_sparse_array_costs_only_its_entries():
    vast = scipy.sparse.coo_array(([2.0], ([5], [7])), shape=(10**9, 10**9))
    assert peak_bytes(lambda: tp.summarize(vast)) < 64e6
    assert (tp.summarize(vast).max, tp.summarize(vast).zeros) == (2, 10**18 - 1)
