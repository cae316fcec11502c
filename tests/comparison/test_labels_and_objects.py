"""Labels count, objects are trees, chunks are as declared, and no input is changed."""

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray as xr
from jax.sharding import PartitionSpec

import tensorprint as tp
from tensorprint import harness

pytestmark = pytest.mark.framework

GRID = np.arange(16.0).reshape(4, 4)


@pytest.mark.parametrize(
    "use",
    [
        tp.format_tensor,
        tp.format_descriptor,
        tp.summarize,
        tp.view,
        lambda x: tp.assert_close(x, x),
        lambda x: tp.compare(x, x + 1).to_html(),
        lambda x: tp.format_mismatches(x, x + 1),
        lambda x: np.asarray(tp.dequantize(x, x)),
        lambda x: harness.run_and_compare(torch.neg, torch.neg, [x]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_are_left_as_they_were(use, dtype):
    tensor = torch.arange(100, dtype=dtype)
    kept = use(tensor)
    assert tensor._version == 0 and torch.equal(tensor, torch.arange(100, dtype=dtype))
    assert tensor.resize_(1000).shape == (1000,), kept


def test_a_lazy_view_of_a_tensor_survives_its_resizing():
    tensor = torch.ones(100)
    lazy = tp.dequantize(tensor, torch.tensor(2.0))
    tensor.resize_(10**6)
    assert set(np.asarray(lazy)) == {2.0}


@pytest.mark.parametrize(
    ("actual", "expected", "why"),
    [
        (
            xr.DataArray(GRID, dims=("y", "x")),
            xr.DataArray(GRID, dims=("x", "y")),
            "dims (y, x) are not the expected (x, y)",
        ),
        (
            xr.DataArray([1, 1], {"t": [0, 1]}),
            xr.DataArray([1, 1], {"t": [0, 2]}),
            "labels of t differ, first 1 against 2",
        ),
        (
            pd.DataFrame(GRID, columns=list("abcd")),
            pd.DataFrame(GRID, columns=list("abdc")),
            "labels of axis 1",
        ),
        (pd.Series([1, 1], ["a", "b"]), pd.Series([1, 1], ["b", "a"]), "labels of axis 0"),
    ],
)
def test_labels_count_where_both_sides_have_them(actual, expected, why):
    with pytest.raises(tp.MismatchError) as raised:
        tp.assert_close(actual, expected)
    assert why in " ".join(str(raised.value).split())
    tp.assert_close(actual, actual.copy())
    tp.assert_close(actual, np.asarray(expected))


def test_a_mixed_frame_goes_column_by_column():
    left, right = (
        pd.DataFrame({"value": [v], "name": ["x"], "id": [10**9]}) for v in (1.0, 1 + 1e-12)
    )
    assert tp.compare(left, right).ok and not tp.compare(left, right, rtol=0).ok
    assert not tp.compare(left, right.assign(id=10**9 + 1)).ok
    assert not tp.compare(left, right.set_axis([7])).ok
    assert "(1, 2)" in tp.format_tensor(pd.MultiIndex.from_tuples([(1, 2), (3, 4)]))


@pytest.mark.parametrize(
    "change",
    [lambda block: block[:3], lambda block: block + np.float64(1e-9)],
)
def test_dask_chunks_that_are_not_as_declared_are_refused(change):
    lazy = da.arange(20, chunks=5, dtype="f4").map_blocks(change, dtype="f4")
    with pytest.raises(tp.TensorPrintError, match="not the declared"):
        tp.compare(lazy, np.arange(20, dtype="f4"))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_sparse_oddities():
    tp.assert_close(
        da.from_array(np.eye(4), chunks=2).map_blocks(scipy.sparse.csr_matrix), np.eye(4)
    )
    sparse = torch.ones(4, 6, dtype=torch.complex32).to_sparse()
    assert tp.compare(sparse, np.zeros((4, 6), complex), check_dtype=False).mismatches == 24


def test_partial_sums_say_that_they_have_no_values():
    with jax.set_mesh(jax.make_mesh((2,), ("a",))):
        x = jax.device_put(np.ones((2, 4)), PartitionSpec(None, "a"))
        y = jax.device_put(np.ones((4, 2)), PartitionSpec("a"))
        partial = jax.numpy.einsum(
            "ij,jk->ik", x, y, out_sharding=PartitionSpec(None, None, unreduced={"a"})
        )
        assert "partial sums" in tp.format_tensor(partial)


def test_outputs_of_transformers_with_their_caches():
    import transformers

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    actual, expected = (model(torch.tensor([[1, 2, 3]])) for _ in range(2))
    tp.assert_close(actual, expected)
    actual.past_key_values.layers[1].keys = actual.past_key_values.layers[1].keys + 1
    assert ".layers[1].keys  48 of 48" in str(tp.compare(actual, expected))


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_registered_nodes_are_walked_with_their_static_data(library):
    class Node:
        def __init__(self, value, mode):
            self.parts = lambda: ([value], mode)

    register = (torch.utils._pytree if library == "torch" else jax.tree_util).register_pytree_node
    register(Node, lambda node: node.parts(), lambda *_: None)
    assert tp.compare(Node(GRID, "a"), Node(GRID, "a")).ok
    assert not tp.compare(Node(GRID, "a"), Node(GRID, "b")).ok
    assert tp.compare(Node(GRID, "a"), Node(GRID + 1, "a")).mismatches == 16
