"""`check_port` and `record` on models that run on a GPU."""

import copy

import numpy as np
import pytest
import torch
from port_support import Apply, said
from torch import nn

import tensorprint as tp
from benchmarks.ports import recorded
from tensorprint.harness import check_port, compare_traces, record, tap

pytestmark = [
    pytest.mark.framework,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.GELU(), nn.Conv2d(64, 64, 3)]
    return nn.Sequential(*layers).eval(), torch.randn(4, 64, 16, 16)


def recurrent():
    torch.manual_seed(0)
    layers = [nn.LSTM(64, 64, 2), Apply(lambda x: 20 * x[0]), nn.GELU(), nn.Linear(64, 64)]
    return nn.Sequential(*layers).eval(), torch.randn(12, 8, 64)


def transformer():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    layers = [block, nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)]
    return nn.Sequential(*layers).eval(), torch.randn(4, 24, 64)


NETWORKS = [convolutional, recurrent, transformer]


def on_gpu(reference, dtype=torch.float32, activation=None):
    port = copy.deepcopy(reference).to("cuda", dtype)
    port[2] = activation or port[2]
    return port


@pytest.fixture(params=["highest", "high"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield
    assert torch.get_float32_matmul_precision() == request.param
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("reference_device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("network", NETWORKS)
def test_tf32_neither_fails_a_port_nor_hides_a_slight_bug(
    network, dtype, reference_device, matmul_precision
):
    reference, x = network()
    reference.to(reference_device)
    result = check_port(on_gpu(reference, dtype), reference, [x], backward=True)
    result.assert_ok()
    assert result.sensitivity < 1e-4
    assert check_port(on_gpu(reference, dtype, nn.GELU("tanh")), reference, [x]).culprit == "2"


@pytest.mark.parametrize("network", NETWORKS)
def test_recordings_blame_no_step_for_tf32(network, matmul_precision):
    reference, x = network()
    assert recorded(on_gpu(reference), reference, [x]).culprit is None
    assert not recorded(on_gpu(reference, activation=nn.GELU("tanh")), reference, [x]).ok
    assert recorded(on_gpu(reference, activation=nn.SiLU()), reference, [x]).culprit == "2"


def test_recordings_stay_sharp_where_tf32_is_not_used():
    reference, x = transformer()
    assert recorded(on_gpu(reference), reference, [x]).ok
    assert recorded(on_gpu(reference, activation=nn.GELU("tanh")), reference, [x]).culprit == "2"


def test_the_advice_on_tf32_works():
    reference, x = convolutional()
    port = on_gpu(reference)
    with record(reference) as expected:
        reference(x)
    with record(port) as actual:
        port(x.to("cuda"))
    assert "allow it with noise=0.0004" in said(compare_traces(actual, expected))
    compare_traces(actual, expected, noise=0.0004).assert_ok()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        recorded(port, reference, [x]).assert_ok()


def test_jax_multiplies_in_tf32_by_default():
    import jax

    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a GPU")
    x, w = np.random.default_rng(0).normal(size=(2, 256, 256)).astype(np.float32)

    def judge(scale):
        def run(x, w, scale):
            return tap("out", tap("hidden", tap("x", x) @ w) * scale)

        with record() as expected:
            run(x, w, 2)
        with record() as actual:
            jax.jit(lambda x, w: run(x, w, scale))(x, w)
        return compare_traces(actual, expected)

    assert "no more than TF32 explains" in said(judge(2))
    assert judge(2.1).culprit == "out"
    with jax.default_matmul_precision("highest"):
        judge(2).assert_ok()
        assert judge(2.001).culprit == "out"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, lambda x: x])
def test_a_triton_kernel_in_a_port(allocate, dtype):
    from triton_kernels import silu

    reference, x = transformer()
    reference[2] = nn.SiLU()
    for bug, culprit in (("", None), ("quick GELU", "2")):
        activation = Apply(lambda x, bug=bug: silu(x, allocate(x), bug))
        result = check_port(on_gpu(reference, dtype, activation), reference, [x])
        assert (result.ok, result.culprit) == (not bug, culprit), str(result)


class Autocast(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x)


@pytest.mark.parametrize("network", [convolutional, transformer])
def test_autocast(network):
    reference, x = network()
    check_port(Autocast(*on_gpu(reference)), reference, [x], backward=True).assert_ok()
    wrong = Autocast(*on_gpu(reference, activation=nn.GELU("tanh")))
    assert check_port(wrong, reference, [x]).culprit == "2"


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_port(mode):
    reference, x = convolutional()
    port = torch.compile(on_gpu(reference, torch.bfloat16), mode=mode)
    check_port(port, reference, [x]).assert_ok()


def test_a_port_with_layers_on_two_devices():
    reference, x = transformer()
    port = on_gpu(reference, torch.bfloat16, Apply(lambda x: nn.functional.gelu(x).cpu()))
    port[3].cpu()
    check_port(port, reference, [x]).assert_ok()


def test_models_and_generators_are_left_as_they_were():
    reference, x = convolutional()
    port = on_gpu(reference.train(), torch.bfloat16, nn.Dropout())
    weights, generator = copy.deepcopy(port.state_dict()), torch.cuda.get_rng_state()
    assert "draws random numbers" in said(check_port(port, reference, [x], backward=True))
    tp.assert_equal(port.state_dict(), weights)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    assert torch.backends.cudnn.enabled


def test_the_default_device_may_be_the_gpu():
    reference, x = convolutional()
    with torch.device("cuda"):
        check_port(on_gpu(reference, torch.bfloat16), reference, [x], backward=True).assert_ok()
        assert (
            check_port(on_gpu(reference, torch.float16, nn.SiLU()), reference, [x]).culprit == "2"
        )


def test_recording_is_refused_during_a_capture():
    model, x = nn.ReLU(), torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
        with pytest.raises(tp.TensorPrintError, match="CUDA graph"), record(model):
            model(x)
        with pytest.raises(tp.TensorPrintError, match="CUDA graph"), record():
            tap("x", x)
    graph.replay()
    tp.assert_equal(doubled, x * 2)
