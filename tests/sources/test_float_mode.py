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

import tensorprint as tp
from tensorprint.sources import float_mode

pytestmark = pytest.mark.framework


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
