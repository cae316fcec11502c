"""Correct pairs that the frameworks' makers wrote, and references in the styles that people write."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch._refs.nn.functional as refs
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

from tensorprint.harness import check_kernel

pytestmark = pytest.mark.framework


def attention(backend):
    def run(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return run


def gradients(function):
    def run(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*inputs), inputs, inputs[0].detach().cos())

    return run


def upcast_norm(x):
    return (x.float() * x.float().pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)


FUSED, MATH = attention(SDPBackend.FLASH_ATTENTION), attention(SDPBackend.MATH)
PAIRS = {
    "attention": (FUSED, MATH, 3),
    "attention backward": (gradients(FUSED), gradients(MATH), 3),
    "layer norm": (lambda x: F.layer_norm(x, [32]), lambda x: refs.layer_norm(x, [32]), 1),
    "gelu": (F.gelu, refs.gelu, 1),
    "rounding inside": (lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(), upcast_norm, 1),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", PAIRS)
def test_torch(name, dtype):
    kernel, reference, count = PAIRS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 48, 32).to(dtype) for _ in range(count)]
    result = check_kernel(kernel, reference, inputs)
    assert result.ok and "cannot" not in str(result)
    assert (
        check_kernel(
            lambda x, *rest: kernel(x.roll(1, -2), *rest), reference, inputs, probe=False
        ).verdict
        == "wrong"
    )


def test_a_reference_that_calls_float_or_holds_weights_stays_in_float64():
    layer, x = torch.nn.Linear(64, 8), torch.randn(64, 16).T
    result = check_kernel(layer, lambda x: layer(x.float()), [x])
    assert result.ok and result.comparison.to_dict()["expected"]["dtype"] == "float64"
    assert result.comparison.max_abs_error > 0 and layer.weight.dtype == torch.float32


def test_jax_stays_in_32_bits_afterwards():
    def softmax(x):
        return jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True))

    x = jax.random.normal(jax.random.key(0), (16, 64), jnp.bfloat16)
    assert check_kernel(jax.jit(jax.nn.softmax), softmax, [x]).ok
    assert (
        check_kernel(lambda x: jax.nn.softmax(x, 0), softmax, [x], probe=False).verdict == "wrong"
    )
    assert jnp.ones(1).dtype == jnp.float32


def kept(x, count, is_kept=torch.ge):
    return torch.where(is_kept(x, x.topk(count).values[:, -1:]), x, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (torch.zeros_like, lambda x: torch.where(x == x.amax(-1, True), x, 0)),
        (torch.zeros_like, lambda x: torch.where(x.float() == x.float().amax(-1, True), x, 0)),
        (lambda x: kept(x, 8, torch.gt), lambda x: kept(x, 8)),
        (lambda x: kept(x, 7).sum(-1), lambda x: kept(x, 8).sum(-1)),
    ],
)
def test_a_comparison_with_a_selected_value_is_no_noise(kernel, reference, dtype):
    x = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert check_kernel(reference, reference, [x]).ok
    assert not check_kernel(kernel, reference, [x], probe=False).ok


def test_a_reference_may_work_on_bits():
    def truncated(x):
        return (x.view(torch.int32) & -8192).view(torch.float32)

    result = check_kernel(truncated, truncated, [torch.linspace(1, 2, 64)])
    assert result.ok
    assert not check_kernel(lambda x: x, truncated, [torch.linspace(1, 2, 64)]).ok


def test_flex_attention_as_the_reference():
    def reference(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: torch.where(i >= j, score, -1e9))

    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 48, 32).bfloat16() for _ in range(3)]
    result = check_kernel(FUSED, reference, inputs)
    assert result.ok and result.comparison.to_dict()["expected"]["dtype"] == "float64"
    assert not check_kernel(F.scaled_dot_product_attention, reference, inputs, probe=False).ok


def test_a_reference_in_inference_mode_stays_in_float64():
    @torch.inference_mode()
    def reference(x):
        return x.exp().T.contiguous().float().log()

    x = torch.randn(16, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert check_kernel(lambda x: x.T.float(), reference, [x]).comparison.max_abs_error < 1e-12


def test_a_partial_is_called_by_its_functions_name():
    x = torch.linspace(-1, 1, 64)
    result = check_kernel(functools.partial(F.softmax, dim=0), lambda x: x.softmax(0), [x])
    assert str(result).startswith("Correct: softmax")


def test_work_on_bits_in_place_is_no_kernel_outside_torch():
    def truncated(x):
        tripled = x * 3
        tripled.view(torch.int32).bitwise_and_(-8192)
        return tripled

    result = check_kernel(lambda x: x * 2, truncated, [torch.linspace(1, 2, 64)], probe=False)
    assert result.verdict == "wrong" and "outside torch" not in str(result)
