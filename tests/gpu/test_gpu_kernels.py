"""`check_kernel` on Triton, cuBLAS, cuDNN and fused attention."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensorprint.harness import check_kernel

pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ATTENTION = [(1, 2, 100, 32)] * 3
REFERENCES = {
    "softmax": (lambda x: x.softmax(-1), [(32, 100)]),
    "matmul": (lambda a, b: a @ b, [(48, 2000), (2000, 40)]),
    "causal_attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        ATTENTION,
    ),
    "silu": (lambda x, out: out.copy_(F.silu(x)), [(1000,), (1000,)]),
    "column_sums": (lambda x: x.sum(0), [(2048, 100)]),
}


def draw(shapes, dtype):
    torch.manual_seed(0)
    return [torch.randn(shape).to("cuda", dtype) for shape in shapes]


def check_triton(name, bug, dtype, **options):
    import triton_kernels  # Triton comes only with torch's builds for a GPU.

    reference, shapes = REFERENCES[name]
    kernel = functools.partial(getattr(triton_kernels, name), bug=bug)
    return check_kernel(kernel, reference, draw(shapes, dtype), **options)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[(name, dtype) for name in ("softmax", "matmul") for dtype in (F32, F16, BF16)],
        ("causal_attention", F16),
        ("causal_attention", BF16),
        ("column_sums", F32),
    ],
)
def test_a_correct_triton_kernel_passes_in_every_layout_and_range(name, dtype):
    check_triton(name, "", dtype, explore=True).assert_ok()


@pytest.mark.parametrize(
    ("name", "bug", "dtype", "verdict", "cause"),
    [
        ("softmax", "pads with 0", F16, "wrong", "altered"),
        ("softmax", "last column unwritten", F16, "wrong", "unwritten"),
        ("softmax", "no maximum", F32, "wrong", "trigger"),
        ("softmax", "assumes contiguous", F32, "wrong", "trigger"),
        ("matmul", "drops the tail", F16, "wrong", "ignores"),
        ("matmul", "tf32", F32, "imprecise", "altered"),
        ("matmul", "narrow accumulator", F16, "imprecise", "precision"),
        ("causal_attention", "sees the next token", F16, "wrong", "depends"),
        ("causal_attention", "no rescaling", BF16, "wrong", None),
        ("causal_attention", "scale 3% off", F16, "wrong", "altered"),
        ("silu", "no mask", F16, "wrong", "writes"),
        ("column_sums", "race", F32, "wrong", "unstable"),
        ("column_sums", "not zeroed", F32, "wrong", "unwritten"),
    ],
)
def test_a_bug_in_a_triton_kernel_is_found(name, bug, dtype, verdict, cause):
    result = check_triton(name, bug, dtype, explore=cause == "trigger")
    assert result.verdict == verdict and "raised" not in str(result), str(result)
    assert cause is None or cause in [finding.kind for finding in result.findings], str(result)


def test_a_launch_needs_no_wrapper():
    from triton_kernels import silu_into

    def reference(x, out, *_):
        out.copy_(F.silu(x))

    tensors = draw([(1000,)] * 2, F16)
    check_kernel(silu_into[(4,)], reference, [*tensors, 1000, 256, ""]).assert_ok()
    assert check_kernel(silu_into[(3,)], reference, [*tensors, 1000, 256, ""]).verdict == "wrong"


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_and_its_gradients(backend, dtype):
    def fused(q, k, v, scale=None):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)

    def plain(q, k, v):
        is_seen = torch.ones(128, 128, dtype=torch.bool, device=q.device).tril()
        return (q @ k.mT / 8).masked_fill(~is_seen, -torch.inf).softmax(-1) @ v

    inputs = draw([(1, 2, 128, 64)] * 3, dtype)
    check_kernel(fused, plain, inputs, grad=True).assert_ok()
    check_kernel(plain, fused, inputs, grad=True).assert_ok()
    assert not check_kernel(lambda *x: fused(*x, 0.135), plain, inputs, probe=False).ok


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_cudnn_as_the_reference(dtype):
    def unfolded(x, w):
        return (w.flatten(1) @ F.unfold(x, 3)).unflatten(-1, (14, 14))

    inputs = draw([(2, 64, 16, 16), (64, 64, 3, 3)], dtype)
    check_kernel(unfolded, F.conv2d, inputs, grad=True).assert_ok()
    assert not check_kernel(lambda x, w: unfolded(x, w) * 1.02, F.conv2d, inputs, probe=False).ok


@pytest.mark.parametrize("dtype", [F32, F16])
def test_a_cudnn_rnn_as_the_reference(dtype):
    lstm = nn.LSTM(32, 32).to("cuda", dtype)

    def by_steps(x):
        hidden = cell = torch.zeros_like(x[0]).float()
        weights = [weight.detach().float() for weight in lstm.parameters()]
        for token in x.float():
            hidden, cell = torch.lstm_cell(token, (hidden, cell), *weights)
        return hidden.to(dtype)

    inputs = draw([(12, 8, 32)], dtype)
    check_kernel(by_steps, lambda x: lstm(x)[0][-1], inputs).assert_ok()
    assert not check_kernel(by_steps, lambda x: lstm(x)[0][-2], inputs, probe=False).ok


def test_an_fp8_product():
    def kernel(a, b):
        one = torch.ones((), device=a.device)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=BF16)

    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    inputs = draw([(64, 256)] * 2, torch.float8_e4m3fn)
    check_kernel(kernel, lambda a, b: (a.float() @ b.float().T).to(BF16), inputs).assert_ok()


def test_a_reference_with_atomics_is_not_taken_for_random():
    def reference(x, index):
        return x.new_zeros(8, 64).index_add(0, index, x)

    inputs = [*draw([(4096, 64)], F32), torch.randint(8, (4096,)).to("cuda")]
    check_kernel(lambda x, index: F.one_hot(index, 8).T.float() @ x, reference, inputs).assert_ok()


def test_a_compiled_kernel():
    def norm(x):
        return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype)

    check_kernel(torch.compile(norm), norm, draw([(64, 256)], BF16), grad=True).assert_ok()
