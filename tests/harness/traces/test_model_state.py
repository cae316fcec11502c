"""`check_port` leaves a model as it was, wherever the model keeps its state."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

import tensorprint as tp
from tensorprint.harness import check_port

pytestmark = pytest.mark.framework

X = torch.randn(24, 64, generator=torch.Generator().manual_seed(1))


class Stateful(nn.Module):
    """A layer whose output is scaled by what `advance` makes of its state."""

    def __init__(self, state, advance):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.state, self.advance = nn.Linear(64, 64), state, advance

    def forward(self, x):
        return self.layer(x) * float(self.advance(self.state))


class Cache:
    def __init__(self):
        self.layers = [{"keys": torch.ones(1)}]


def grow(items):
    items.append(0)
    return len(items)


@pytest.mark.parametrize(
    ("make_state", "advance"),
    [
        (lambda: {"keys": []}, lambda state: grow(state["keys"])),
        (lambda: types.SimpleNamespace(keys=[]), lambda state: grow(state.keys)),
        (collections.deque, grow),
        (Cache, lambda state: state.layers[0]["keys"].add_(1)),
        (lambda: (torch.ones(1),), lambda state: state[0].add_(1)),
        (lambda: np.ones(1), lambda state: np.add(state, 1, out=state)[0]),
        (lambda: torch.Generator().manual_seed(0), lambda state: torch.rand(1, generator=state)),
    ],
)
def test_state_inside_other_objects(make_state, advance):
    port, reference = Stateful(make_state(), advance).bfloat16(), Stateful(make_state(), advance)
    check_port(port, reference, [X]).assert_ok()
    assert advance(port.state) == advance(reference.state) == advance(make_state())


def test_a_frozen_config_is_left_alone():
    class Frozen(collections.OrderedDict):
        """Like a diffusers config, it can be cleared, but not filled again."""

        is_frozen = False

        def __setitem__(self, key, value):
            assert not self.is_frozen
            super().__setitem__(key, value)

    port = Stateful(Frozen(width=64), len)
    port.state.is_frozen = True
    check_port(port, Stateful([0], len), [X]).assert_ok()
    assert port.state == {"width": 64}


def test_a_layer_that_casts_itself_keeps_its_dtype():
    port = Stateful([0], len).bfloat16()
    port.layer.register_forward_pre_hook(lambda layer, args: layer.float() and None)
    check_port(port, Stateful([0], len), [X]).assert_ok()
    assert port.layer.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("make_layer", "x"),
    [
        (lambda: nn.Embedding(50, 64, max_norm=1), torch.arange(24)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), X),
    ],
)
def test_a_weight_that_a_run_overwrites_is_rounded_only_once(make_layer, x):
    torch.manual_seed(0)
    reference = make_layer()
    before = copy.deepcopy(reference.state_dict())
    result = check_port(copy.deepcopy(reference).bfloat16(), reference, [x])
    assert result.ok and result.sensitivity < 1e-4
    tp.assert_equal(reference.state_dict(), before)


def test_a_lazy_model():
    reference = nn.Sequential(nn.Linear(64, 32), nn.Tanh())
    port = nn.Sequential(nn.LazyLinear(32), nn.Tanh())
    with pytest.raises(ValueError, match=r"the lazy weight 0\.weight has no values"):
        check_port(port, reference, [X])
    port.load_state_dict(reference.state_dict())
    check_port(port, reference, [X]).assert_ok()
    assert torch.equal(port(X), reference(X))


def test_state_that_is_out_of_reach_gets_no_culprit():
    def build():
        calls = []
        return Stateful(None, lambda state: grow(calls))

    result = check_port(build().bfloat16(), build(), [X])
    assert (result.ok, result.culprit) == (False, None) and "another result" in str(result)


@pytest.mark.filterwarnings("ignore")
def test_observers_that_resize_their_buffers():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(64, 32), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    reference = quantization.prepare_qat(model)
    port, before = copy.deepcopy(reference), copy.deepcopy(reference.state_dict())
    check_port(port, reference, [X]).assert_ok()
    tp.assert_equal(port.state_dict(), before)


class OwnParameter(nn.Parameter):
    """A subclass that holds its values itself, as those of bitsandbytes do."""


class PacksAtFirstCall(nn.Linear):
    def __init__(self, kind, pack, unpack):
        torch.manual_seed(0)
        super().__init__(64, 64)
        self.weight = kind(self.weight.detach(), requires_grad=False)
        self.pack, self.unpack, self.is_packed = pack, unpack, False

    def forward(self, x):
        if not self.is_packed:
            self.pack(self.weight)
            self.is_packed = True
        return nn.functional.linear(x, self.unpack(self.weight), self.bias)


def assigning(change):
    return lambda weight: setattr(weight, "data", change(weight.data))


PACKINGS = {
    "new memory": (assigning(torch.neg), torch.neg),
    "in place": (lambda weight: weight.neg_(), torch.neg),
    "in place, through data": (lambda weight: weight.data.neg_(), torch.neg),
    "other strides": (assigning(torch.t), torch.t),
    "other dtype": (assigning(lambda x: x.view(torch.int32)), lambda x: x.view(torch.float32)),
}


@pytest.mark.parametrize("kind", [nn.Parameter, OwnParameter])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_weight_that_is_packed_at_the_first_call(packing, kind):
    port, reference, untouched = (PacksAtFirstCall(kind, *PACKINGS[packing]) for _ in range(3))
    check_port(port, reference, [X]).assert_ok()
    for model in (port, reference):
        assert not model.is_packed and type(model.weight) is kind
        tp.assert_equal(model.state_dict(), untouched.state_dict())


def test_a_held_tensor_whose_class_refuses_every_function():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_function__(cls, call, types, args=(), kwargs=None):
            return NotImplemented

    port = Stateful([torch.ones(3).as_subclass(Opaque)], len)
    check_port(port, Stateful([0], len), [X]).assert_ok()
