import numpy as np
import pytest
import scipy.sparse
from support import assert_reads_like, peak_bytes

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7.0).reshape(3, 20, 30)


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


def test_a_summary_of_a_vast_sparse_array_costs_only_its_entries():
    vast = scipy.sparse.coo_array(([2.0], ([5], [7])), shape=(10**9, 10**9))
    assert peak_bytes(lambda: tp.summarize(vast)) < 64e6
    assert (tp.summarize(vast).max, tp.summarize(vast).zeros) == (2, 10**18 - 1)
