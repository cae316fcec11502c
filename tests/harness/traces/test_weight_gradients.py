"""Which gradients of weights have to agree, in ports that fold, fuse or tie their weights."""

import copy

import pytest
import torch
from port_support import Apply, said
from torch import nn

from benchmarks.small_ports import PORTS
from tensorprint.harness import check_port

pytestmark = pytest.mark.framework


def differentiated(name, edit=lambda port: None):
    reference = PORTS[name].make_reference()
    port = PORTS[name].make_port(reference, None)
    edit(port)
    return check_port(port, reference, PORTS[name].make_inputs(), backward=True)


@pytest.mark.parametrize("name", ["baichuan", "densenet", "electra", "gat", "neox"])
def test_derived_and_reordered_weights_are_not_blamed(name):
    differentiated(name).assert_ok()


@pytest.mark.parametrize(
    ("name", "path"), [("electra", "steps.2.mix.fused"), ("neox", "blk.2.attn.wv")]
)
def test_the_gradient_of_a_fused_or_split_weight_is_still_checked(name, path):
    def spoil(port):
        port.get_submodule(path).weight.register_hook(lambda gradient: gradient * 1.01)

    assert differentiated(name, spoil).culprit == path


def test_a_transposed_gradient_of_a_square_weight_fails():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))
    port = copy.deepcopy(reference)
    port[2].weight.register_hook(lambda gradient: gradient.T.contiguous())
    assert check_port(port, reference, [torch.randn(24, 64)], backward=True).culprit == "2"


def test_a_weight_that_is_tied_in_the_reference_alone_is_named_as_such():
    result = differentiated("gpt2")
    assert result.culprit == "tokens"
    assert "tied in one model only" in said(result)


def test_a_transposed_gradient_of_a_square_input_fails():
    class TransposeGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient.T * 2)

    torch.manual_seed(0)
    reference = nn.Sequential(Apply(lambda x: x * 2), nn.Linear(64, 64), nn.Tanh())
    port = copy.deepcopy(reference)
    port[0] = Apply(TransposeGradient.apply)
    assert check_port(port, reference, [torch.randn(64, 64)], backward=True).culprit == "0"


def test_a_pass_names_the_weights_whose_gradients_were_not_compared():
    assert "were not compared" in said(differentiated("resnet"))
    reference = PORTS["resnet"].make_reference()
    inputs = PORTS["resnet"].make_inputs()
    words = said(check_port(copy.deepcopy(reference), reference, inputs, backward=True))
    assert "The gradients agree too" in words and "were not compared" not in words


def test_the_gradient_of_a_small_fused_bias_is_checked():
    def spoil(port):
        port.get_submodule("steps.2.mix.fused").bias.register_hook(lambda gradient: gradient * 1.01)

    assert differentiated("electra", spoil).culprit == "steps.2.mix.fused"


def test_the_gradient_of_a_small_split_bias_is_checked():
    def spoil(port):
        port.get_submodule("trunk.2.value").bias.register_hook(lambda gradient: gradient * 1.01)

    differentiated("cait").assert_ok()
    assert differentiated("cait", spoil).culprit == "trunk.2.value"


def test_a_reordered_gradient_of_an_input_in_another_layout_fails():
    class ReverseGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.T * 2)
        backward = staticmethod(lambda context, gradient: gradient.T.flip(1) * 2)

    torch.manual_seed(0)
    reference = nn.Sequential(Apply(lambda x: x * 2), nn.Linear(64, 64), nn.Tanh())
    port, x = copy.deepcopy(reference), torch.randn(24, 64)
    options = {"port_inputs": [x.T.contiguous()], "backward": True}
    port[0] = Apply(lambda x: x.T * 2)
    check_port(port, reference, [x], **options).assert_ok()
    port[0] = Apply(ReverseGradient.apply)
    assert check_port(port, reference, [x], **options).culprit == "0"


@pytest.mark.parametrize("spoil", [None, torch.t, lambda gradient: gradient.roll(32, 1)])
def test_a_gradient_has_the_layout_of_its_weight(spoil):
    class Transposed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.weight = nn.Parameter(layer.weight.data.T.contiguous())

        def forward(self, x):
            return x @ self.weight

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh())
    port = nn.Sequential(Transposed(reference[0]), nn.Tanh())
    if spoil:
        port[0].weight.register_hook(lambda gradient: spoil(gradient).contiguous())
    result = check_port(port, reference, [torch.randn(24, 64)], backward=True)
    assert (result.ok, result.culprit) == ((False, "0") if spoil else (True, None))
