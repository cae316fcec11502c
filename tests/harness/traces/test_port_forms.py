"""Ports that hold the reference's values in other forms: folded, fused or reordered."""

import copy

import numpy as np
import pytest
import torch
from port_support import judged, said
from torch import nn

from benchmarks.ports import recorded
from benchmarks.small_ports import PORTS
from tensorprint.harness import check_port, record
from tensorprint.harness.traces.activation import Activation
from tensorprint.harness.traces.gains import measure_gain
from tensorprint.harness.traces.search import Pair
from tensorprint.sources.base import ArraySource

pytestmark = pytest.mark.framework


# Recordings in bfloat16 give these no verdict. The mixtures send some tokens to other experts, and
# swinv2 adds a bias at another point than its reference.
UNDECIDED = ["deepseek", "olmoe", "switch", "swinv2"]


@pytest.mark.parametrize("name", [name for name in PORTS if name not in UNDECIDED])
def test_correct_ports_pass_in_bfloat16(name):
    judged(recorded, name, None, torch.bfloat16).assert_ok()


@pytest.mark.parametrize("name", [*UNDECIDED, "jamba"])
def test_an_unsteady_port_gets_no_culprit_from_recordings_and_passes_check_port(name):
    assert judged(recorded, name, None, torch.bfloat16).culprit is None
    judged(check_port, name, None, torch.bfloat16).assert_ok()


@pytest.mark.parametrize(
    ("name", "bug"),
    [
        pytest.param("falcon", "key_rows_not_paired", id="another order than the layer before"),
        pytest.param("densenet", "concatenation_order", id="parts joined in a wrong order"),
        pytest.param("squeezenet", "branches_swapped", id="a wrong order that is passed on"),
        pytest.param("detr", "columns_before_rows", id="channels moved with no weights"),
        pytest.param("qwen3", "one_channel", id="a fused layer whose other parts match"),
        pytest.param("shufflenet", "relu_after_depthwise", id="a step that the reference lacks"),
        pytest.param("perceiver", "norm_before_mean", id="a layer that runs at another point"),
        pytest.param("longformer", "one_percent", id="after a table with another folded in"),
        pytest.param("hifigan", "kernel_not_flipped", id="an input with no counterpart"),
        pytest.param("clip", "not_causal", id="where only the layer before matches"),
        pytest.param("mobilevit", "fusion_order", id="feature maps joined in a wrong order"),
        pytest.param("fpn", "relu_before_sum", id="after a branch that holds all the weights"),
        pytest.param("poolformer", "norm_per_pixel", id="after a block of about the same size"),
        pytest.param("fastspeech", "one_channel", id="beside a mask that resembles a later tensor"),
        pytest.param(
            "fastspeech", "boundaries_off_by_one", id="a slight error with no counterpart"
        ),
        pytest.param("esm", "output_bias_dropped", id="a last layer that stops halfway"),
        pytest.param("mnasnet", "missing_skip", id="a block that stops short of the earlier ones"),
        pytest.param("encodec", "activation_in_place", id="a weight-normed layer's input"),
        pytest.param("rwkv", "decay_one_step_early", id="against the result of a single op"),
    ],
)
def test_a_bug_is_located(name, bug):
    assert judged(check_port, name, bug, torch.float32).culprit == PORTS[name].bugs[bug].culprit


@pytest.mark.parametrize(
    ("name", "bug"),
    [
        ("phi3", "norm_epsilon"),
        ("wav2vec2", "unbiased_variance"),
        ("efficientnet", "relu_in_gate"),
        ("shufflenet", "one_percent"),
        ("clip", "one_percent"),
        ("yolo", "one_percent"),
        ("efficientnet", "kernel_axes_swapped"),
        ("shufflenet", "one_channel"),
        ("beit", "one_percent"),
        ("encodec", "one_percent"),
        pytest.param("siglip", "quick_gelu", id="exact weights before folded ones"),
        pytest.param("poolformer", "quick_gelu", id="an error just above its tolerance"),
    ],
)
def test_the_rounding_of_folded_weights_does_not_hide_an_earlier_error(name, bug):
    assert judged(check_port, name, bug, torch.bfloat16).culprit == PORTS[name].bugs[bug].culprit


def test_right_values_in_a_wrong_order_are_not_diagnosed_as_rounding():
    result = judged(check_port, "phi3", "whole_head_permuted", torch.float32)
    assert "or another order" in said(result)
    assert [finding.kind for finding in result.findings] == ["step"]


def test_the_maker_of_a_table_with_no_counterpart_is_listed_as_unchecked():
    result = judged(check_port, "mpt", "plain_geometric_slopes", torch.float32)
    assert result.findings[-1].details["unchecked"] == ["penalty"]


def test_a_parametrized_weight_is_not_recorded():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    with record(layer) as trace:
        layer(torch.ones(2, 8))
    assert list(trace) == ["(root):in0", "(root)"]


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.detach().abs().amax(1, keepdim=True) / 127
        self.codes = nn.Buffer((linear.weight.detach() / scale).round().to(torch.int8))
        self.scale, self.bias = nn.Buffer(scale), linear.bias

    @property
    def weight(self):
        return self.codes * self.scale

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("judge", [check_port, recorded])
@pytest.mark.parametrize("name", ["albert", "bloom", "opt", "regnet", "unet"])
def test_correct_ports_pass_with_int8_layers(name, judge):
    reference = PORTS[name].make_reference()
    port = PORTS[name].make_port(reference, None)
    for path, module in list(port.named_modules()):
        if type(module) is nn.Linear:
            port.set_submodule(path, Int8Linear(module))
    judge(port, reference, PORTS[name].make_inputs()).assert_ok()


@pytest.mark.parametrize(("tokens", "gain"), [(slice(1), 0), (slice(None), 0.01)])
def test_a_massive_token_does_not_speak_for_the_gain_of_a_layer(tokens, gain):
    expected = np.random.default_rng(0).standard_normal((24, 64))
    expected[0] *= 1000
    actual = expected.copy()
    actual[tokens] *= 1.01
    pair = Pair(*(Activation("", ArraySource(x), None) for x in (actual, expected)))
    assert measure_gain(pair)[0] == pytest.approx(gain, abs=0.001)


def test_check_port_does_not_advise_itself():
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(10)))
    port = copy.deepcopy(reference)
    for layer in port:  # With five bits per weight, the error soon passes for anything.
        step = layer.weight.data.abs().amax(1, keepdim=True) / 15
        layer.weight.data = (layer.weight.data / step).round() * step
    result = check_port(port, reference, [torch.randn(24, 64)])
    assert (result.ok, result.culprit) == (False, None)
    assert "Run the port with unrounded weights." in said(result)
