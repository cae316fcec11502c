"""Which gradients of weights have to agree, in ports that fold, fuse or tie their weights."""

import copy

import pytest
import torch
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
    assert "tied in one model only" in " ".join(str(result).split())
