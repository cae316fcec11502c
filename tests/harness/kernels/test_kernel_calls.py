"""Gradients, writes and layouts of torch and JAX kernels, and references that go by their dtype."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks import hidden_kernel_bugs
from tensorprint.harness import check_kernel

pytestmark = pytest.mark.framework

HIDDEN = {case.name: case for case in hidden_kernel_bugs.cases(1)}


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def counted(function, calls):
    return lambda *inputs: calls.append(1) or function(*inputs)


@pytest.mark.parametrize("case", HIDDEN.values(), ids=HIDDEN)
def test_hidden_bugs_fail_and_their_fixed_twins_pass(case):
    options = {"sizes": case.sizes, "explore": True, "probe": False}
    result = check_kernel(case.kernel, case.reference, case.make_inputs, **options)
    assert result.verdict == "wrong"
    assert not check_kernel(case.kernel, case.reference, result.inputs, probe=False).ok
    assert check_kernel(case.fixed, case.reference, case.make_inputs, **options).ok
    ours, theirs, passes = [], [], 2 if case.family == "backward" else 1
    inputs = case.make_inputs(**case.sizes)
    assert check_kernel(counted(case.fixed, ours), counted(case.reference, theirs), inputs).ok
    assert len(ours) <= 3 * passes and len(theirs) <= 35 * passes


def square_with(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return backward(*ctx.saved_tensors, dy)

    return Square


def test_an_autograd_function_needs_no_wrapper():
    right, wrong = square_with(lambda x, dy: 2 * x * dy), square_with(lambda x, dy: x * dy)
    x = randn(8, 8).requires_grad_()
    for inputs in ([x], {"x": x}):
        result = check_kernel(right.apply, torch.square, inputs)
        assert result.ok and "Checked: out, grad of x." in str(result)
        assert result.to_dict()["gradients_checked"]
        assert str(check_kernel(wrong, torch.square, inputs)).startswith(
            "Wrong: grad of x of Square"
        )
    assert "gradients (grad=False)" in str(check_kernel(wrong, torch.square, [x], grad=False))
    assert "no input requires grad" in str(check_kernel(wrong, torch.square, [x.detach()]))
    assert not check_kernel(wrong, torch.square, [x.detach()], grad=True).ok
    assert not check_kernel(square_with(lambda x, dy: None), torch.square, [x]).ok
    assert x.grad is None


def test_a_kernel_with_no_backward_says_so():
    x = randn(8, 8).requires_grad_()
    result = check_kernel(lambda x: x.detach() ** 2, torch.square, [x])
    assert result.ok and "the kernel's output has no grad_fn" in str(result)
    assert not check_kernel(lambda x: x.detach() ** 2, torch.square, [x], grad=True).ok


def test_a_backward_may_not_overwrite_its_upstream_gradient_unless_that_is_scratch():
    kernel, x = square_with(lambda x, dy: dy.mul_(2 * x)), randn(8, 8).requires_grad_()
    assert "changes upstream grad" in check_kernel(kernel, torch.square, [x]).findings[0].message
    assert check_kernel(kernel, torch.square, [x], scratch=["upstream grad"]).ok


def test_an_op_in_place_has_its_gradient_checked():
    x = randn(8, 8).requires_grad_() * 1
    result = check_kernel(lambda x: x.mul_(3), lambda x: x.add_(x, alpha=2), [x])
    assert result.ok and "grad of x" in str(result)
    assert not check_kernel(lambda x: x.add_(2 * x.detach()), lambda x: x.mul_(3), [x]).ok


def test_jax_gradients_are_checked_when_asked_for():
    def sine_with(factor):
        sine = jax.custom_vjp(lambda x, n: jnp.sin(x) * 2)
        sine.defvjp(
            lambda x, n: (jnp.sin(x) * 2, x), lambda x, dy: (factor * jnp.cos(x) * dy, None)
        )
        return sine

    def reference(x, n):
        return jnp.sin(x) * 2

    inputs = [jax.random.normal(jax.random.key(0), (16, 32)), jnp.arange(3)]
    assert "gradients (grad=True)" in str(check_kernel(sine_with(1), reference, inputs))
    assert check_kernel(sine_with(2), reference, inputs, grad=True, explore=True).ok
    assert "Wrong: grad of x" in str(check_kernel(sine_with(1), reference, inputs, grad=True))


BASE = randn(12, 24)


@pytest.mark.parametrize(
    "view", [BASE, BASE.T, BASE[2:, 3:7], BASE[1].expand(5, 24), BASE.unfold(1, 4, 2)]
)
def test_a_torch_kernel_gets_the_layout_that_was_given(view):
    def described(x, y):
        return x.stride(), x.storage_offset(), x.data_ptr() % 256, x.data_ptr() - y.data_ptr()

    seen = set()
    assert check_kernel(
        lambda x, y: seen.add(described(x, y)) or x * 2, lambda x, y: x * 2, [view, BASE]
    ).ok
    assert seen == {described(view, BASE)}


def test_new_torch_memory_never_holds_the_right_result():
    def kernel(x):
        out = torch.empty_like(x)
        out[:16] = 2 * x[:16]
        return out

    result = check_kernel(kernel, lambda x: 2 * x, [randn(21)])
    assert "never writes out[16:21]" in result.findings[0].message
    assert not torch.are_deterministic_algorithms_enabled()


def test_modules_with_fused_or_compiled_forms_run_in_float64():
    lstm, compiled = nn.LSTM(8, 8), torch.compile(F.silu, backend="aot_eager")
    for function in (lambda x: lstm(x)[0], lambda x: compiled(x), lambda x: x.sum().item()):
        result = check_kernel(function, function, [randn(5, 2, 8).requires_grad_()])
        assert result.ok and "float64" not in str(result) and result.comparison.ok
        assert (
            check_kernel(
                lambda x, f=function: f(x * 1.001), function, [randn(5, 2, 8)], probe=False
            ).verdict
            != "correct"
        )
    assert torch.backends.mkldnn.enabled


def test_a_random_module_decides_nothing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1))
    assert check_kernel(torch.zeros_like, model, [randn(64, 32)]).verdict == "undecided"
    assert check_kernel(model[0], model.eval(), [randn(64, 32)]).ok


def seeded_dropout(x):
    return x * (
        torch.rand(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype) > 0.5
    )


@torch.autocast("cpu", torch.bfloat16)
def under_autocast(x):
    return x @ x.T


@pytest.mark.parametrize(
    ("reference", "wrong"),
    [
        (nn.RMSNorm(64), lambda x: x * x.square().mean(-1, keepdim=True).rsqrt()),
        (lambda x: x / (x.abs() + torch.finfo(x.dtype).eps), torch.sign),
        (lambda x: (1 / x.relu()).nan_to_num(), lambda x: 1 / x.relu()),
        (seeded_dropout, lambda x: seeded_dropout(x.double()).float()),
        (under_autocast, lambda x: under_autocast(x) * 1.03),
    ],
)
def test_the_float64_run_is_the_same_formula(reference, wrong):
    x = randn(32, 64) * 1e-4
    result = check_kernel(
        lambda x: torch.nextafter(reference(x), reference(x) * 0), reference, [x], slack=4
    )
    assert result.ok and "float64" not in str(result)
    assert check_kernel(wrong, reference, [x], probe=False).verdict == "wrong"


def test_a_float32_result_follows_the_precision_of_its_reference():
    a, b = randn(32, 256, dtype=torch.bfloat16), randn(256, 32, dtype=torch.bfloat16, seed=1)
    exact, rounded = (lambda a, b: a.float() @ b.float()), (lambda a, b: (a @ b).float())
    assert check_kernel(rounded, exact, [a, b]).verdict == "imprecise"
    assert check_kernel(exact, rounded, [a, b]).ok


def test_indices_among_equal_values():
    def top(x):
        values, ids = x.sort(descending=True, stable=True)
        return values[:, :8], ids[:, :8]

    x = randn(64, 256, dtype=torch.bfloat16)
    result = check_kernel(top, lambda x: tuple(x.topk(8)), [x], explore=True)
    assert result.ok and "ties" in str(result)
    result = check_kernel(lambda x: tuple(x.topk(8)), top, [x])
    assert not result.ok and result.findings[0].kind == "ties"

    def repeats_an_index(x):
        values, ids = top(x)
        return values, torch.where(values == values.roll(1, 1), ids.roll(1, 1), ids)

    assert not check_kernel(repeats_an_index, lambda x: tuple(x.topk(8)), [x]).ok


def test_a_rule_for_ties_is_named():
    x = (32 * randn(64, 64)).bfloat16().clamp(-127, 127)
    result = check_kernel(
        lambda x: (x.float() + x.sign() / 2).trunc().to(torch.int8),
        lambda x: x.float().round().to(torch.int8),
        [x],
    )
    assert result.findings[0].kind == "ties" and "overflow" not in str(result)
    assert "actual rounds them away from zero" in result.comparison.findings[0].message


@pytest.mark.parametrize("seed", range(3))
def test_the_backward_of_flash_attention_is_correct_on_peaked_attention(seed):
    def rounded(x):
        return x.bfloat16().float()

    def kernel(q, k, v, dy):
        q, k, v, dy, scale = q.float(), k.float(), v.float(), dy.float(), 32**-0.5
        scores = (q @ k.mT * scale).masked_fill(~torch.ones(64, 64).bool().tril(), -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        out = rounded(rounded(weights) @ v / weights.sum(-1, keepdim=True))
        ds = rounded(scores.softmax(-1) * (dy @ v.mT - (dy * out).sum(-1, keepdim=True)))
        return (ds @ k * scale).bfloat16()

    def reference(q, k, v, dy):
        out = F.scaled_dot_product_attention(q.requires_grad_(), k, v, is_causal=True)
        return torch.autograd.grad(out, q, dy)[0]

    inputs = [
        (randn(2, 64, 32, seed=4 * seed + n) * (3 if n < 2 else 1)).bfloat16() for n in range(4)
    ]
    assert check_kernel(kernel, reference, inputs).ok
    assert not check_kernel(lambda *all: kernel(*all) * 1.1, reference, inputs, probe=False).ok
