import numpy as np
import pytest
import zarr
from support import assert_reads_like

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


def test_zarr(small_blocks):
    assert_reads_like(zarr.array(NUMBERS[:, :8, :12], chunks=(2, 7, 8)), NUMBERS[:, :8, :12])
