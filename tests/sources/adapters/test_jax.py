import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_reads_like, cells

import tensorprint as tp

pytestmark = pytest.mark.framework

NUMBERS = np.arange(4 * 12 * 16, dtype=np.float32).reshape(4, 12, 16)


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"]
)
def test_narrow_types(name):
    values = (NUMBERS % 3).astype(getattr(ml_dtypes, name))
    assert_reads_like(jnp.asarray(values), values)


def test_subnormals_are_not_flushed():
    assert tp.summarize(jnp.asarray(np.float32([1e-40]))).zeros == 0


@pytest.mark.parametrize("spec", [("x", "y"), (None, None, "x"), (None, ("x", "y")), ()])
def test_sharded(spec):
    sharded = jax.device_put(
        NUMBERS, NamedSharding(jax.make_mesh((2, 2), ("x", "y")), PartitionSpec(*spec))
    )
    assert_reads_like(sharded, NUMBERS)
    assert "4 cpu devices" in tp.format_summary(sharded)


def test_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    assert_reads_like(keys, np.asarray(jax.random.key_data(keys)))


def test_arrays_without_data_say_why():
    deleted = jnp.ones(2)
    deleted.delete()
    assert "float32, no values: the array was deleted" in tp.format_tensor(deleted)
    assert "has no data" in tp.format_summary(jax.eval_shape(jnp.sin, 1.0))
    assert cells(jax.grad(lambda n: 1.0, allow_int=True)(jnp.arange(2))) == ["(b'',)"] * 2


def test_inside_jit(capsys):
    outer = jnp.arange(2)

    @jax.jit
    def kernel(x):
        tp.print_tensor(x)
        tp.print_tensor(outer)
        jax.debug.callback(tp.print_tensor, x + 1)

    kernel(jnp.ones(1))
    jax.effects_barrier()
    lines = capsys.readouterr().out.split("\n")
    assert "a tracer" in lines[1]
    assert (lines[3], lines[5]) == ("  0 1", "  2.000")
