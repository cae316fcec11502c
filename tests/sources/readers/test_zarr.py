import numcodecs
import pytest
import zarr
from file_support import NUMBERS, assert_refused
from support import assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(tmp_path, version):
    zarr.open_group(tmp_path / "g", mode="w", zarr_format=version).create_array("a/x", data=NUMBERS)
    assert_reads_like(tp.load(tmp_path / "g")["a/x"], NUMBERS)
    assert_reads_like(tp.load(tmp_path / "g/a/x"), NUMBERS)


def test_zarr_never_unpickles(tmp_path):
    zarr.create_array(tmp_path / "p", data=NUMBERS, zarr_format=2, filters=[numcodecs.Pickle()])
    assert_refused("pickle", tmp_path / "p")


def test_zipped_zarr_and_crossed_chunks(tmp_path, small_blocks, rng):
    values = rng.normal(size=(40, 50))
    with zarr.storage.ZipStore(tmp_path / "a.zarr.zip", mode="w") as store:
        group = zarr.open_group(store, mode="w")
        group.create_array("rows", data=values, chunks=(1, 50))
        group.create_array("columns", data=values + (values > 2), chunks=(40, 1))
    archive = tp.load(tmp_path / "a.zarr.zip")
    assert (
        tp.compare(archive["rows"], archive["columns"], diagnose=False).mismatches
        == (values > 2).sum()
    )
