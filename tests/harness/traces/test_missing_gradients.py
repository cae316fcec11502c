"""Gradients that only one of the models has, or that vanish in 16 bits."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from port_support import Apply, Net, judged, said
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional as F

from benchmarks.small_ports import PORTS
from benchmarks.small_ports.weights import generator
from tensorprint.harness import check_port, compare_traces, record

pytestmark = pytest.mark.framework

X, Y = torch.randn(2, 2, 16, 64, generator=generator(1))


class Gain(nn.Module):
    """Multiplies by a weight, whose gradient goes through `spoil`."""

    def __init__(self, spoil=lambda gradient: gradient):
        super().__init__()
        self.weight, self.spoil = nn.Parameter(torch.ones(64)), spoil

    def forward(self, x):
        class Multiply(torch.autograd.Function):
            forward = staticmethod(lambda context, x, weight: x * weight)
            backward = staticmethod(
                lambda context, grad: (grad * self.weight, self.spoil((grad * x).sum((0, 1))))
            )

        return Multiply.apply(x, self.weight)


def differentiated(port, reference, inputs=(X,)):
    return check_port(port, reference, list(inputs), backward=True)


def recorded_backward(port, reference):
    traces = []
    for model in (port, reference):
        with record(model) as trace:
            model(X).square().sum().backward()
        traces.append(trace)
    return compare_traces(*traces)


@pytest.mark.parametrize("judge", [differentiated, recorded_backward])
@pytest.mark.parametrize("spoil", [lambda gradient: None, torch.zeros_like])
def test_a_backward_that_gives_a_weight_nothing(spoil, judge):
    def build(gain):
        return Net(lambda net, x: net.second(net.gain(net.first(x).tanh())), gain=gain)

    judge(build(Gain()), build(Gain())).assert_ok()
    result = judge(build(Gain(spoil)), build(Gain()))
    assert result.culprit == "gain" and "gets no gradient" in said(result)


def test_a_model_whose_only_weight_gets_no_gradient():
    assert differentiated(Gain(lambda gradient: None), Gain()).culprit == ""


def test_a_layer_that_is_frozen_in_one_model():
    trained = Net(Net.body)
    frozen = copy.deepcopy(trained)
    frozen.second.requires_grad_(False)
    differentiated(frozen, copy.deepcopy(frozen)).assert_ok()
    assert differentiated(frozen, trained).culprit == "second"
    result = differentiated(trained, frozen)
    assert result.culprit == "second" and "where the reference's gets none" in said(result)


def test_weights_that_are_read_past_autograd():
    port = Net(lambda net, x: F.linear(net.first(x), net.second.weight.data, net.second.bias.data))
    assert differentiated(port, Net(lambda net, x: net.second(net.first(x)))).culprit == ""


def test_a_weight_that_only_the_port_has_and_never_uses():
    differentiated(Net(Net.body, unused=nn.Linear(4, 4)), Net(Net.body)).assert_ok()


@pytest.mark.parametrize(
    "wrong",
    [
        lambda net, x, y: net.body(x.detach()) * y,
        lambda net, x, y: net.body(x) * y.detach(),
        lambda net, x, y: net.body(x) * (2 * y - y.detach()),
    ],
)
def test_the_gradient_of_every_input(wrong):
    right = Net(lambda net, x, y: net.body(x) * y)
    assert differentiated(Net(wrong), right, [X, Y]).culprit == ""
    assert differentiated(right, Net(wrong), [X, Y]).culprit == ""


def test_a_backward_that_overflows_to_zero_in_float16():
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return F.rms_norm(x.float(), (64,), eps=0).to(x)

        @staticmethod
        def backward(context, grad):
            (x,) = context.saved_tensors
            factor = x.square().mean(-1, keepdim=True).rsqrt()
            return factor * (grad - x * factor * (grad * x * factor).mean(-1, keepdim=True))

    reference = Net(lambda net, x: net.second(net.norm(net.first(x))), norm=Apply(Norm.apply))
    port = copy.deepcopy(reference).half()
    differentiated(port, reference).assert_ok()
    result = differentiated(port, reference, [X * 400])
    assert result.culprit == "norm" and "right in float32, wrong in float16" in said(result)


def test_the_backward_pass_of_a_compiled_port():
    def swap_op(graph, _):
        for node in graph.graph.nodes:
            if "tanh_backward" in str(node.target):
                node.target = torch.ops.aten.sigmoid_backward.default
        graph.recompile()
        return make_boxed_func(graph.forward)

    def compiled(compiler):
        backend = aot_autograd(fw_compiler=keep, bw_compiler=compiler)
        return torch.compile(Net(Net.body), backend=backend)

    def keep(graph, _):
        return make_boxed_func(graph.forward)

    differentiated(compiled(keep), Net(Net.body)).assert_ok()
    assert "gradient goes wrong" in said(differentiated(compiled(swap_op), Net(Net.body)))


def test_every_scalar_and_each_imaginary_part_gets_an_upstream_gradient():
    def losses(last):
        return Net(lambda net, x: [*net.first(x)[0, 0, :7], last(net.second(x).sum())])

    def doubled(x):
        return 2 * x - x.detach()

    assert not differentiated(losses(doubled), losses(torch.clone)).ok
    port, reference = (
        Net(lambda net, x, f=f: torch.complex(net.first(x), f(net.second(x))))
        for f in (doubled, torch.clone)
    )
    assert not differentiated(port, reference).ok


def test_a_model_that_changes_its_input_in_place_or_sets_requires_grad_on_it():
    pure, in_place = (Net(lambda net, x, f=f: net.body(f(x))) for f in (torch.relu, torch.relu_))
    differentiated(pure, in_place).assert_ok()
    assert not differentiated(Net(lambda net, x: net.body(x.detach().relu())), in_place).ok

    def forward(net, x):
        view = x[None]
        view.requires_grad = True
        return net.body(view)

    differentiated(Net(forward), Net(forward)).assert_ok()


def test_an_unused_weight_beside_weights_that_only_one_model_fuses():
    split = Net(lambda net, x: x @ net.first.weight + x @ net.second.weight)
    fused = Net(lambda net, x: torch.cat([x, x], -1) @ net.both)
    fused.both = nn.Parameter(torch.cat([split.first.weight.data, split.second.weight.data]))
    del fused.first.weight, fused.second.weight
    differentiated(fused, split).assert_ok()
    differentiated(split, fused).assert_ok()


@pytest.mark.parametrize("act", [torch.sin, torch.clone])
def test_the_step_that_cuts_the_gradient_is_blamed_and_not_those_beside_it(act):
    def build(cut):
        return nn.Sequential(nn.Linear(64, 64), Apply(cut), nn.Tanh(), nn.Linear(64, 64))

    torch.manual_seed(0)
    reference, port = build(act), build(lambda x: act(x.detach()))
    port.load_state_dict(reference.state_dict())
    assert differentiated(port, reference).culprit == "1"


@pytest.mark.parametrize(("name", "frozen"), [("xglm", "words"), ("marian", "source_embed.words")])
def test_a_frozen_embedding_is_blamed_whatever_follows_it(name, frozen):
    result = judged(functools.partial(check_port, backward=True), name, None)
    assert result.culprit == frozen and "frozen" in said(result)


@pytest.mark.parametrize("prepare", [torch.clone, torch.detach])
@pytest.mark.parametrize("extra", [(), ("hidden",)])
def test_each_output_gets_the_upstream_gradient_of_its_namesake(prepare, extra):
    def run(net, x):
        hidden = net.first(x)
        own = dict.fromkeys(extra, hidden)
        return own | {"spread": prepare(net.second(x)), "mean": hidden.tanh()}

    port = Net(run)
    reference = Net(lambda net, x: {"mean": net.first(x).tanh(), "spread": net.second(x)})
    result = check_port(port, reference, [X], backward=True)
    assert result.ok if prepare is torch.clone else result.culprit is not None


@pytest.mark.parametrize("bug", [None, "frozen", "doubled"])
def test_the_weights_of_an_rnn_that_is_called_step_by_step(bug):
    def step(net, x):
        state, outputs = None, []
        for token in x.split(1, 1):
            output, state = net.rnn(token, state)
            outputs.append(output)
        return torch.cat(outputs, 1)

    torch.manual_seed(0)
    rnn = nn.GRU(64, 16, batch_first=True)
    port = Net(step, rnn=copy.deepcopy(rnn))
    if bug == "frozen":
        port.rnn.weight_hh_l0.requires_grad_(False)
    if bug == "doubled":
        port.rnn.weight_hh_l0.register_hook(lambda gradient: 2 * gradient)
    result = check_port(port, Net(lambda net, x: net.rnn(x)[0], rnn=rnn), [X], backward=True)
    assert (result.ok, result.culprit) == (bug is None, bug and "rnn")


LOSSES = {
    "right": lambda loss: loss,
    "a gradient 25% off": lambda loss: 1.25 * loss - 0.25 * loss.detach(),
    "detached": torch.detach,
    "a number": torch.Tensor.item,
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_of_a_loss_is_not_lost_beside_that_of_the_logits(name):
    def model(finish):
        def run(net, x):
            logits = net.body(x)
            return {"loss": finish(1e-4 * logits.square().mean()), "logits": logits}

        return Net(run)

    result = check_port(model(LOSSES[name]), model(LOSSES["right"]), [X], backward=True)
    assert result.ok == (name == "right")
    assert ("Is it detached?" in said(result)) == (name in ("detached", "a number"))


@pytest.mark.parametrize("is_alone", [False, True])
def test_the_tensors_of_a_returned_object_get_gradients(is_alone):
    def encoder(prepare):
        def run(net, x):
            hidden = net.first(x)
            posterior = SimpleNamespace(mean=hidden.tanh(), std=prepare(hidden).exp())
            return posterior if is_alone else (net.second(hidden), posterior)

        return Net(run)

    assert check_port(encoder(torch.clone), encoder(torch.clone), [X], backward=True).ok
    assert not check_port(encoder(torch.detach), encoder(torch.clone), [X], backward=True).ok


@pytest.mark.parametrize("name", ["jamba", "mobilebert", "squeezebert", "tabnet", "wavenet"])
def test_a_weight_that_is_copied_and_also_folded_or_regrouped_is_not_blamed(name):
    reference = PORTS[name].make_reference()
    port = PORTS[name].make_port(reference, None)
    assert check_port(port, reference, PORTS[name].make_inputs(), backward=True).ok
