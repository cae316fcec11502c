"""run_and_compare on the pairs that users bring."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tensorprint.harness import TensorSpec, run_and_compare

pytestmark = pytest.mark.framework

SPECS = [TensorSpec("x", "FP32", [16, 32]), TensorSpec("w", "FP32", [32, 8])]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jit_against_eager_jax(dtype):
    def layer(x, w):
        return {"y": jax.nn.softmax(jnp.dot(x, w))}

    specs = [TensorSpec(each.name, dtype, each.shape) for each in SPECS]
    run_and_compare(jax.jit(layer), layer, specs, layouts="all").assert_ok()


def test_a_donated_input_is_not_the_callers():
    mine = jnp.arange(4.0)
    run_and_compare(jax.jit(jnp.sin, donate_argnums=0), jnp.sin, [mine]).assert_ok()
    assert not mine.is_deleted()


def test_torch_against_numpy():
    def product(x, w):
        return torch.from_numpy(x) @ torch.from_numpy(w)

    run_and_compare(product, np.matmul, SPECS, layouts="all").assert_ok()
    result = run_and_compare(lambda x: torch.from_numpy(x).var(1), lambda x: x.var(1), SPECS[:1])
    assert "times 1.032" in str(result)  # torch divides by n - 1.


def test_compiled_against_eager_torch():
    def layer(x, bias):
        return torch.nn.functional.gelu(x + bias).sum(-1)

    inputs = [
        torch.randn(8, 16, generator=torch.manual_seed(0)),
        torch.ones(16, requires_grad=True),
    ]
    run_and_compare(torch.compile(layer), layer, inputs).assert_ok()


def test_torch_inputs_get_layouts_and_are_watched():
    x = torch.arange(24.0).reshape(2, 3, 4).bfloat16()
    result = run_and_compare(lambda x: x.view(-1), torch.flatten, [x], layouts="all")
    assert "With column-major inputs:\nThe test function raised RuntimeError" in str(result)
    assert "changed its input 'input 0'" in str(run_and_compare(torch.neg_, torch.neg, [x]))
    assert x.min() == 0
