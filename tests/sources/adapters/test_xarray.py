import numpy as np
import pytest
import xarray
from support import assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


def test_xarray_stays_lazy(tmp_path):
    labelled = xarray.DataArray(NUMBERS, dims=("t", "y", "x"), name="v")
    assert_reads_like(labelled, NUMBERS)
    assert_reads_like(labelled.chunk(y=7), NUMBERS)
    labelled.to_netcdf(tmp_path / "x.nc", engine="scipy")
    with xarray.open_dataset(tmp_path / "x.nc") as opened:
        assert_reads_like(opened["v"], NUMBERS)
        assert "1 tensor," in tp.format_summary(opened)
        assert not opened["v"].variable._in_memory
