import os

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import BF16, assert_reads_like

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = (np.arange(3 * 20 * 30) % 7).reshape(3, 20, 30)


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as local, Client(local) as client:
        yield client


def stays_on_workers(array):
    """The same array, with chunks that refuse to arrive in this process."""
    client_process = os.getpid()

    class Homebound(np.ndarray):
        def __reduce_ex__(self, protocol):
            return arrive, (np.asarray(self),)

    def arrive(chunk):
        assert os.getpid() != client_process, "a chunk was sent to the client"
        return chunk

    return array.map_blocks(lambda chunk: chunk.view(Homebound), meta=array._meta)


@pytest.mark.parametrize("dtype", [np.float32, BF16, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_on_a_cluster(cluster, dtype):
    lazy = da.from_array(NUMBERS, chunks=(2, 7, 16)).map_blocks(
        lambda chunk: chunk.astype(dtype), dtype=dtype
    )
    assert_reads_like(lazy, NUMBERS.astype(dtype))


def test_a_summary_is_reduced_on_the_workers(cluster):
    ones = stays_on_workers(da.ones((3000, 400), dtype=BF16, chunks=(100, 400)))
    assert tp.summarize(ones).mean == 1


def test_printing_reads_only_the_corners():
    class Counting:
        shape, dtype, ndim, reads = (1000, 1000), np.dtype("f4"), 2, []

        def __getitem__(self, index):
            self.reads.append((piece := np.ones(self.shape, self.dtype)[index]).size)
            return piece

    with dask.config.set(scheduler="synchronous"):
        tp.format_tensor(da.from_array(Counting(), chunks=100))
    assert sum(Counting.reads) == 100


def test_unknown_chunk_sizes():
    numbers = da.arange(10, chunks=3)
    odd = numbers[numbers % 2 == 1]
    assert "shape = [?]" in tp.format_tensor(odd)
    assert tp.summarize(odd).shape == (5,)
    assert np.isnan(odd.shape[0])


def test_a_wrongly_declared_dtype_does_not_change_the_values():
    halves = da.ones(2, dtype=int).map_blocks(lambda chunk: chunk / 2, dtype=int)
    assert tp.format_tensor(halves).endswith("0.500 0.500")
    assert tp.summarize(halves).max == 0.5


def test_a_failing_graph_does_not_crash_a_print():
    failing = da.ones(2).map_blocks(lambda chunk: 1 // 0, dtype=float)
    assert "by zero" in tp.format_tensor(failing)
    assert "by zero" in tp.format_summary(failing)


@pytest.mark.parametrize("dtype", [np.float32, BF16, ml_dtypes.float8_e5m2])
def test_a_comparison_on_a_cluster_is_that_of_the_arrays(cluster, dtype, rng):
    expected = rng.standard_normal((60, 50))
    actual = np.roll(expected, 3, 1)
    lazy = [
        da.from_array(side, chunks=chunks).map_blocks(
            lambda chunk: chunk.astype(dtype), dtype=dtype
        )
        for side, chunks in ((actual, (25, 50)), (expected, (60, 16)))
    ]
    wanted = tp.compare(actual.astype(dtype), expected.astype(dtype))
    assert wanted.findings[0].kind == "shifted"
    assert tp.compare(*lazy) == tp.compare(lazy[0], expected.astype(dtype)) == wanted
    tp.assert_close(lazy[1], expected.astype(dtype))


def test_chunks_are_compared_on_the_workers(cluster):
    expected = da.random.default_rng(0).standard_normal((3000, 400), chunks=(500, 400))
    actual = da.where(da.arange(400) < 396, expected, 0)
    tp.assert_close(stays_on_workers(expected + 0), stays_on_workers(expected))
    comparison = tp.compare(stays_on_workers(actual), stays_on_workers(expected))
    assert (comparison.mismatches, comparison.findings[0].kind) == (12000, "unwritten")


def by_hand(value, name):
    graph = {("load", 0): (np.full, 6, value), (name, 0): (np.copy, ("load", 0))}
    return da.Array(graph, name, ((6,),), float)


@pytest.mark.parametrize("scheduler", ["threads", "cluster"])
@pytest.mark.parametrize(
    "make",
    [
        lambda v: da.from_array(np.full(6, v), chunks=2, name="logits"),
        lambda v: da.from_array(np.full(6, v), chunks=int(2 * v), name="logits"),
        lambda v: da.from_array(np.full(6, v), chunks=2, name="logits")[::-1] + 0,
        lambda v: da.ones(6, chunks=2).map_blocks(lambda x: x * v, name="logits"),
        lambda v: da.from_delayed(dask.delayed(np.full(6, v), name="logits"), (6,), float),
        lambda v: by_hand(v, f"array {v}"),
    ],
)
def test_arrays_whose_keys_clash_keep_their_own_values(cluster, scheduler, make):
    with dask.config.set(scheduler=cluster if scheduler == "cluster" else scheduler):
        result = tp.compare(make(1.0), make(2.0))
        assert (result.mismatches, result.max_abs_error) == (6, 1)
        assert (result.worst.actual, result.worst.expected) == (1, 2)
        tp.assert_equal(make(3.0), make(3.0))


def test_a_persisted_array_against_its_own_recipe(cluster):
    recipe = da.arange(12, chunks=4) + 1
    tp.assert_equal(recipe, recipe.persist())
    tp.assert_equal(recipe.persist(), recipe)
    tp.assert_equal(recipe.persist(), recipe.persist())


def test_a_common_ancestor_is_computed_once():
    calls = []
    whole = dask.delayed(lambda: calls.append(1) or np.ones(6))()
    base = da.from_delayed(whole, (6,), float).rechunk(2)
    with dask.config.set(scheduler="threads"):
        tp.assert_equal(base + 1, base * 2)
    assert len(calls) == 1
