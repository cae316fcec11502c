"""What the caller has set in JAX, torch or the processor changes no result, and stays set."""

import contextlib
import io
import re
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import jax
import numpy as np
import pytest
import torch
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding

import tensorprint as tp
from tensorprint.sources import float_mode

pytestmark = pytest.mark.framework

VALUES = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
WRONG = np.where(np.arange(128) < 124, VALUES, np.float32(np.nan))
SETTINGS = {
    "debug_nans": lambda: jax.debug_nans(True),
    "debug_infs": lambda: jax.debug_infs(True),
    "transfer_guard": lambda: jax.transfer_guard("disallow_explicit"),
    "dtype_promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "rank_promotion": lambda: jax.numpy_rank_promotion("raise"),
    "no_tracing": lambda: jax.no_tracing(True),
    "disable_jit": jax.disable_jit,
    "mesh": lambda: jax.set_mesh(jax.make_mesh((2,), ("x",))),
}


@pytest.fixture
def off_the_host(monkeypatch):
    monkeypatch.setattr("tensorprint.sources.adapters.jax._on_host", lambda array: False)


def assert_as_on_the_host(actual, expected):
    found, wanted = tp.compare(actual, expected), tp.compare(WRONG, VALUES)
    assert (found.mismatches, found.findings) == (wanted.mismatches, wanted.findings)
    tp.assert_close(expected, VALUES)
    assert tp.summarize(actual).nans == 512
    assert tp.format_tensor(actual) == tp.format_tensor(WRONG)
    tp.show(actual, file=(shown := io.StringIO()), color=True)
    assert "nan" in shown.getvalue()


@pytest.mark.parametrize("setting", SETTINGS)
def test_jax_settings(off_the_host, setting):
    sides, key = [jax.numpy.asarray(side) for side in (WRONG, VALUES)], jax.random.key(7)
    with SETTINGS[setting]():
        assert_as_on_the_host(*sides)
        assert tp.summarize(key).max == 7


def test_a_transfer_guard_on_the_host():
    sides = [jax.numpy.asarray(side) for side in (WRONG, VALUES)]
    with SETTINGS["transfer_guard"]():
        assert_as_on_the_host(*sides)


def test_a_mesh_inside_jit_stays_set(off_the_host):
    sides = [jax.numpy.asarray(side) for side in (WRONG, VALUES)]

    def traced(x):
        assert_as_on_the_host(*sides)
        assert jax.sharding.get_abstract_mesh().axis_names == ("x",)
        return x

    with SETTINGS["mesh"]():
        jax.jit(traced)(1.0)
        assert jax.sharding.get_mesh().axis_names == ("x",)


@pytest.mark.parametrize("place", ["pinned_host", "a mesh of 1", "a mesh of 2"])
def test_jax_placements(off_the_host, place):
    if place == "pinned_host":
        sharding = SingleDeviceSharding(jax.devices()[0], memory_kind=place)
    else:
        sharding = NamedSharding(jax.make_mesh((int(place[-1]),), ("x",)), PartitionSpec("x"))
    sides = jax.device_put(WRONG, sharding), jax.numpy.asarray(VALUES)
    with SETTINGS["transfer_guard"]():
        assert_as_on_the_host(*sides)


@contextlib.contextmanager
def flushing():
    assert torch.set_flush_denormal(True)
    try:
        yield
        assert not float_mode.is_standard()
    finally:
        torch.set_flush_denormal(False)


def everything_about(tiny):
    zeros = np.zeros(tiny.shape, tiny.dtype)
    with pytest.raises(tp.MismatchError) as failure:
        tp.assert_equal(tiny, zeros)
    tp.show("x", tiny, file=(shown := io.StringIO()))
    result = tp.compare(tiny, zeros, rtol=0, atol=0)
    texts = failure.value, shown.getvalue(), result, tp.format_tensor(tiny), tp.format_summary(tiny)
    texts += (tp.summarize(tiny), re.findall(r"1(?:\.0+)?e-\d+", result.to_html()))
    return [*map(str, texts), tp.format_mismatches(tiny, zeros, atol=0, limit=2)]


@pytest.mark.parametrize("size", [3, 2**21])
@pytest.mark.parametrize("value", [np.float32(1e-40), np.float64(1e-310)])
def test_flush_to_zero_changes_no_verdict_and_no_digit(value, size):
    tiny = np.full(size, value)
    wanted = everything_about(tiny)
    with flushing():
        assert everything_about(tiny) == wanted


def test_in_a_jax_callback():
    tiny, found = np.full(3, 1e-40, "f4"), []
    jax.jit(lambda x: jax.debug.callback(lambda y: found.extend(everything_about(y)), x))(tiny)
    jax.effects_barrier()
    assert found == everything_about(tiny)


def test_dask_workers_that_flush():
    tiny = da.from_array(np.full(40, 1e-310), chunks=2)
    pool = ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=[True])
    with pool, dask.config.set(pool=pool):
        result = tp.compare(tiny, np.zeros(40), rtol=0, atol=0)
    assert (result.mismatches, result.max_abs_error) == (40, 1e-310)


def test_a_mode_that_cannot_be_reset_is_refused(monkeypatch):
    monkeypatch.setattr(float_mode, "_reset", lambda: lambda: None)
    with flushing(), pytest.raises(tp.TensorPrintError, match="flushes subnormals"):
        tp.assert_equal(np.ones(3), np.ones(3))
