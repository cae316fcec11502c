"""`check_port` on ports whose weights have no rounded twin in the reference."""

import copy

import numpy as np
import pytest
import torch
from port_support import judged, said
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_linear_bn_eval

from benchmarks.small_ports import PORTS
from benchmarks.small_ports.weights import generator, linear, scale_output, seeded
from tensorprint.harness import check_port
from tensorprint.harness.quantised_weights import estimate_quantisation_error
from tensorprint.harness.traces import trace
from tensorprint.harness.traces.difference import WORST_CHANNEL, measure_difference

pytestmark = pytest.mark.framework

WIDTH = 64
X = torch.randn(48, WIDTH, generator=generator(1))


def network(depth):
    """Layers with batch norms, whose gains make each layer magnify the errors of those before."""

    def build():
        blocks = [(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU()) for _ in range(depth)]
        return nn.Sequential(*(nn.Sequential(*block) for block in blocks))

    model = seeded(build, 0)
    for block in model:
        block[1].momentum = None
        block[1].weight.data.uniform_(0.6, 1.4, generator=generator(2))
    model.train()(X)
    return model.eval()


def folded(reference):
    blocks = [(fuse_linear_bn_eval(layer, norm), nn.GELU()) for layer, norm, _ in reference]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks)).eval()


def test_a_deep_port_gets_a_verdict_as_sharp_as_one_layer():
    reference = network(24)
    result = check_port(folded(reference).bfloat16(), reference, [X])
    assert result.ok and result.sensitivity < 0.03 < result.pairs[-1].error


@pytest.mark.parametrize("factor", [0.993, 1.01, 1.1])
def test_a_slight_gain_is_located_under_far_larger_rounding(factor):
    reference = network(24)
    port = folded(reference)
    scale_output(port[20][0], factor)
    assert check_port(port.bfloat16(), reference, [X]).culprit == "20.0"


def test_a_step_with_no_weights_is_judged_as_in_float32():
    class SlightlyOff(nn.Module):
        def forward(self, x):
            return F.gelu(x) + 1e-3 * torch.sin(3 * x)

    reference = network(3)
    port = folded(reference)
    port[1][1] = SlightlyOff()
    result = check_port(port.bfloat16(), reference, [X])
    assert result.culprit == "1.1"
    assert "leave out what the rounding of its weights adds" in said(result)


@pytest.mark.parametrize(
    ("name", "path"),
    [("pspnet", "trunk.2.reduce"), ("efficientnet", "body.0.shrink"), ("repvgg", "body.2.merged")],
)
def test_an_error_of_one_percent_in_a_folded_layer_fails_though_it_is_no_gain(name, path):
    reference = PORTS[name].make_reference()
    port = PORTS[name].make_port(reference, None).bfloat16()
    port.get_submodule(path).register_forward_hook(
        lambda _, args, y: y + 0.014 * y.std() * torch.sin(3 * y / y.std())
    )
    assert check_port(port, reference, PORTS[name].make_inputs()).culprit == path


@pytest.mark.parametrize("size", [1e-3, 3e-3, 5e-3, 7e-3, 1e-2, 2e-2, 0.1])
def test_an_offset_that_a_norm_removes_is_no_fault(size):
    reference = network(6)
    port = folded(reference)
    for model in (port, reference):
        model[4][-1] = nn.LayerNorm(WIDTH)
    port[4][0].bias.data += size
    check_port(port.bfloat16(), reference, [X]).assert_ok()


def test_folding_in_16_bits_is_no_fault():
    reference = network(8)
    check_port(folded(copy.deepcopy(reference).bfloat16()), reference, [X]).assert_ok()


class BiasThenGelu(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.bias = nn.Parameter(bias)

    def forward(self, x):
        return F.gelu(x + self.bias)


@pytest.mark.parametrize("size", [1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1])
def test_a_bias_that_the_next_step_adds_is_no_fault(size):
    reference = network(4)
    port = folded(reference)
    moved = size * torch.randn(WIDTH, generator=generator(4))
    port[2] = nn.Sequential(linear(port[2][0].weight, port[2][0].bias - moved), BiasThenGelu(moved))
    check_port(port.bfloat16(), reference, [X]).assert_ok()


@pytest.mark.parametrize("name", ["tacotron", "gemma", "pointnet"])
def test_the_reference_may_be_the_side_that_folds(name):
    original = PORTS[name].make_reference()
    reference = PORTS[name].make_port(original, None)
    check_port(original.bfloat16(), reference, PORTS[name].make_inputs()).assert_ok()


def test_a_constant_may_round_to_a_simple_number():
    reference = PORTS["siglip"].make_reference()  # It holds log(20), which rounds to 3.
    port = PORTS["siglip"].make_port(reference, None)
    check_port(port.bfloat16(), reference.bfloat16(), PORTS["siglip"].make_inputs()).assert_ok()


def test_resets_write_to_nothing_that_the_caller_owns():
    class Table(nn.Module):
        def __init__(self, values, factor):
            super().__init__()
            self.values, self.factor = nn.Parameter(values), factor

        def forward(self):
            values = self.values if self.factor == 1 else self.values * self.factor
            return values.expand(2, -1, -1)

    class Model(nn.Module):
        def __init__(self, table, body):
            super().__init__()
            self.table, self.body = table, body

        @torch.inference_mode()
        def forward(self, x):
            return self.body(x + self.table()[0])

    reference = Model(Table(X / 3, 0.3), network(2))
    port = Model(Table(X / 3 * 0.3, 1), folded(reference.body)).bfloat16()
    states = [copy.deepcopy(model.state_dict()) for model in (port, reference)]
    x = X.clone()
    check_port(port, reference, [x]).assert_ok()
    assert torch.equal(x, X)
    for model, state in zip((port, reference), states, strict=True):
        assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())


def test_gradients_are_still_compared():
    class WrongGradient(nn.Module):
        def forward(self, x):
            return F.gelu(2 * x - x.detach())

    reference = network(3)
    port = folded(reference)
    assert "gradients agree" in str(check_port(port.bfloat16(), reference, [X], backward=True))
    port[1][1] = WrongGradient()
    assert check_port(port, reference, [X], backward=True).culprit == "1.1"


def test_a_layer_that_keeps_its_name_is_compared_with_the_norm_that_it_absorbed():
    reference = network(3)
    port = copy.deepcopy(reference)
    for block in port:
        block[0], block[1] = fuse_linear_bn_eval(block[0], block[1]), nn.Identity()
    scale_output(port[1][0], 1.01)
    assert "1% off the reference's module 1.1 (BatchNorm1d)" in str(
        check_port(port, reference, [X])
    )


def test_tensors_that_both_sides_keep_in_float32_cost_no_sensitivity():
    class Waves(nn.Module):
        def __init__(self):
            super().__init__()
            self.frequencies = nn.Parameter(1e4 ** -torch.linspace(0, 1, WIDTH))
            self.unused_copy = nn.Buffer(self.frequencies.detach().clone())

        def forward(self, x):
            return x * (torch.arange(len(x))[:, None] * self.frequencies).cos().to(x.dtype)

    reference = nn.Sequential(Waves(), network(1))
    port = copy.deepcopy(reference).bfloat16()
    port[0].frequencies = copy.deepcopy(reference[0].frequencies)
    result = check_port(port, reference, [X])
    assert result.ok and result.sensitivity < 1e-4


def test_one_large_weight_may_coarsen_its_row_of_int8_codes():
    class Int8Linear(nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.steps = nn.Buffer(weight.detach().abs().amax(1, keepdim=True) / 127)
            self.codes = nn.Buffer((weight.detach() / self.steps).round().to(torch.int8))

        def forward(self, x):
            return F.linear(x, self.codes * self.steps)

    weight = torch.randn(WIDTH, WIDTH, generator=generator(5))
    weight[3, 0] = 100
    x = X.index_fill(1, torch.tensor(0), 0)
    check_port(nn.Sequential(Int8Linear(weight)), nn.Sequential(linear(weight)), [x]).assert_ok()


def test_a_loss_and_traces_in_files(monkeypatch):
    class Loss(nn.Module):
        def forward(self, x):
            return x.square().mean()

    monkeypatch.setattr(trace, "MAX_BYTES_IN_MEMORY", 0)
    reference = network(2)
    port = folded(reference).append(Loss())
    reference.append(Loss())
    check_port(port.bfloat16(), reference, [X]).assert_ok()
    scale_output(port[1][0], 1.02)
    assert check_port(port, reference, [X]).culprit == "1.0"


def test_an_empty_channel_of_a_sparse_map_is_measured_against_the_full_ones():
    expected = np.zeros((1, 400, 4, 4))
    expected[0, :4] = 1
    actual = expected.copy()
    actual[0, 9, 0, 0] = 0.02  # A ReLU has let through one value that was near 0.
    assert measure_difference(actual, expected).errors[WORST_CHANNEL] < 0.1


def test_a_checkpoint_saved_in_16_bits_is_judged_exactly_in_float32():
    reference = nn.Sequential(
        *network(3), linear(torch.randn(WIDTH, WIDTH, generator=generator(3)))
    )
    reference = reference.bfloat16().float().eval()
    port = nn.Sequential(*folded(reference[:3]), copy.deepcopy(reference[3]))
    assert check_port(port, reference, [X]).sensitivity < 1e-4
    scale_output(port[1][0], 1.001)
    assert check_port(port, reference, [X]).culprit == "1.0"


def test_a_port_may_have_more_digits_than_an_upcast_reference():
    port = folded(network(3))
    check_port(port, network(3).bfloat16().float(), [X]).assert_ok()


@pytest.mark.parametrize("largest_code", [7, 127])
def test_dequantised_weights_are_recognised_in_bfloat16(largest_code):
    weight = torch.randn(WIDTH, 4 * WIDTH, generator=generator(4))
    step = weight.abs().amax(1, keepdim=True) / largest_code
    dequantised = ((weight / step).round() * step).bfloat16()
    error = (dequantised - weight).norm() / weight.norm()
    assert estimate_quantisation_error(dequantised) == pytest.approx(error.item(), rel=0.3)
    assert estimate_quantisation_error(weight.bfloat16()) == 0


def test_an_output_that_errs_by_itself_never_passes_for_the_noise_before_it():
    assert not judged(check_port, "xlstm", "logits_not_capped", torch.bfloat16).ok
