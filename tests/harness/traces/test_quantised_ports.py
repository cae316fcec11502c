"""Ports that were quantised by the libraries that people use."""

import copy

import bitsandbytes
import pytest
import torch
from port_support import Apply, said
from torch import nn
from torchao import quantization

from benchmarks.ports import recorded
from tensorprint.harness import check_port
from tensorprint.harness.quantised_weights import estimate_quantisation_error

pytestmark = pytest.mark.framework

X = torch.randn(24, 128, generator=torch.Generator().manual_seed(1))
WITH_OUTLIER = X.clone()
WITH_OUTLIER[0, 0] = 40


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), nn.LayerNorm(128)]
    return nn.Sequential(*layers, nn.Linear(128, 128)).eval()


def with_torchao(config, dtype=torch.float32):
    def quantise(model):
        quantization.quantize_(model.to(dtype), config)

    return quantise


def with_bitsandbytes(make_layer):
    def quantise(model):
        for index in (0, 2, 4):
            layer = make_layer(model[index].in_features, model[index].out_features)
            layer.load_state_dict(model[index].state_dict())
            model[index] = layer.to("cpu").eval()

    return quantise


def with_torchs_own(model):
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


INT8_WEIGHTS = quantization.Int8WeightOnlyConfig()
WEIGHTS_ONLY = {
    "int8": with_torchao(INT8_WEIGHTS),
    "int8 in bfloat16": with_torchao(INT8_WEIGHTS, torch.bfloat16),
    "fp8": with_torchao(quantization.Float8WeightOnlyConfig()),
    "int4 stored as int8": with_torchao(quantization.IntxWeightOnlyConfig(torch.int4)),
    "nf4": with_bitsandbytes(lambda *sizes: bitsandbytes.nn.Linear4bit(*sizes, quant_type="nf4")),
}
WITH_INPUTS = {
    "int8 by token": with_torchao(quantization.Int8DynamicActivationInt8WeightConfig()),
    "int8 by tensor": with_torchs_own,
    "LLM.int8": with_bitsandbytes(
        lambda *sizes: bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
    ),
}
QUANTISERS = WEIGHTS_ONLY | WITH_INPUTS


def quantised(name, edit=lambda port: None):
    port = network()
    edit(port)
    QUANTISERS[name](port)
    return port


@pytest.mark.parametrize("x", [X, WITH_OUTLIER], ids=["normal", "outlier"])
@pytest.mark.parametrize("judge", [check_port, recorded])
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_correct_port_gets_no_culprit(name, judge, x):
    result = judge(quantised(name), network(), [x])
    assert result.culprit is None, str(result)
    assert result.ok or name not in ("int8", "int8 in bfloat16")


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_port_computes_the_same_after_it_was_checked(name):
    port, untouched = quantised(name), quantised(name)
    check_port(port, network(), [X])
    x = X.to(port[3].weight.dtype)
    with torch.no_grad():
        assert torch.equal(port(x), untouched(x))


@pytest.mark.parametrize("name", WEIGHTS_ONLY)
def test_a_slight_bug_between_quantised_layers_is_located(name):
    def quick_gelu(x):
        return x * torch.sigmoid(1.702 * x)

    port = quantised(name, lambda port: port.set_submodule("1", Apply(quick_gelu)))
    assert check_port(port, network(), [X]).culprit == "1"


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_wrong_scale_in_a_quantised_layer_is_located(name):
    port = quantised(name, lambda port: port[0].weight.data.mul_(1.5))
    result = check_port(port, network(), [X])
    # With 4 bits, the norm may leave too little of the error to tell it from rounding.
    assert result.culprit == "0" or (name == "int4 stored as int8" and "No verdict" in said(result))


def test_an_error_that_a_quantised_input_would_explain_never_passes():
    def add_noise(port):
        port[0].weight.data += 0.1 * port[0].weight.std() * torch.randn(256, 128)

    for judge in (check_port, recorded):
        assert not judge(quantised("int8", add_noise), network(), [WITH_OUTLIER]).ok
    result = check_port(quantised("int8 by tensor"), network(), [WITH_OUTLIER])
    assert "the runs part at 0" in said(result) and "if it quantises its input" in said(result)


@pytest.mark.parametrize("name", ["int8", "fp8", "int4 stored as int8"])
def test_the_estimate_of_a_weights_error_is_near_the_real_one(name):
    weight, original = quantised(name)[0].weight, network()[0].weight
    error = (weight.dequantize() - original).norm() / original.norm()
    assert 0.8 < estimate_quantisation_error(weight) / error.item() < 2.1


def test_one_noisy_layer_among_exact_ones_has_no_excuse():
    class Residual(nn.Linear):
        def forward(self, x):
            return x + super().forward(x)

    torch.manual_seed(0)
    reference = nn.Sequential(*(Residual(128, 128) for _ in range(24)))
    port = copy.deepcopy(reference)
    port[20].weight.data += 0.12 * port[20].weight.std() * torch.randn(128, 128)
    WEIGHTS_ONLY["int8"](port)
    assert check_port(port, reference, [WITH_OUTLIER]).culprit == "20"
