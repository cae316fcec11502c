"""What a call leaves beside its outputs: the tensors that it writes to, and a returned cache."""

import copy
import types

import pytest
import torch
from port_support import Apply, Net, said
from torch import nn

from benchmarks.small_ports.weights import generator
from tensorprint.harness import check_port, record

pytestmark = [pytest.mark.framework, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

X = torch.randn(2, 16, 64, generator=generator(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_running_statistics_of_a_batch_norm(dtype):
    reference = Net(lambda net, x: net.norm(net.body(x) + 1), norm=nn.BatchNorm1d(16))
    port = copy.deepcopy(reference).to(dtype)
    assert "buffer" not in said(check_port(port, reference, [X]))
    port.norm.momentum = 0.9  # Flax means the share that is kept, and torch the share that is new.
    result = check_port(port, reference, [X])
    assert result.culprit == "norm" and "its buffer norm.running_mean" in said(result)
    assert not port.norm.running_mean.any()


def writing(start, arrange=lambda keys: keys):
    def forward(net, x, cache):
        cache[:, start : start + 16] = arrange(net.first(x))
        return net.body(x)

    return Net(forward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_that_is_passed_in(dtype):
    inputs = [X, torch.zeros(2, 32, 64)]
    check_port(writing(0).to(dtype), writing(0), inputs).assert_ok()
    reordered = check_port(writing(0, lambda keys: keys.flip(-1)).to(dtype), writing(0), inputs)
    assert (reordered.ok, reordered.culprit) == (False, None)
    result = check_port(writing(1).to(dtype), writing(0), inputs)
    assert result.culprit == "" and "other values in its argument input 1" in said(result)
    assert not inputs[1].any()


def test_the_unused_slots_of_a_cache_may_hold_anything():
    zeros, stale = torch.zeros(2, 32, 64), torch.full((2, 32, 64), torch.nan)
    check_port(writing(0), writing(0), [X, zeros], port_inputs=[X, stale]).assert_ok()


def test_state_that_is_replaced_in_an_argument():
    def keeping(frame):
        def forward(net, x, state):
            state["frame"] = net.first(x)[:, frame]
            return net.body(x)

        return Net(forward)

    check_port(keeping(-1), keeping(-1), [X, {}]).assert_ok()
    assert check_port(keeping(0), keeping(-1), [X, {}]).culprit == ""


class Streaming(nn.Module):
    def __init__(self, frame, name):
        super().__init__()
        self.frame, self.name, self.memory = frame, name, {}

    def forward(self, x):
        y = x.sin() + self.memory.get(self.name, 0)
        self.memory[self.name] = y[:, self.frame, None]
        return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_a_model_remembers_is_judged_by_a_second_call(dtype):
    def build(stream):
        return Net(lambda net, x: net.second(net.stream(net.first(x))), stream=stream)

    reference = build(Streaming(-1, "last"))
    check_port(build(Streaming(-1, "kept")).to(dtype), reference, [X]).assert_ok()
    result = check_port(build(Streaming(0, "kept")).to(dtype), reference, [X])
    assert result.culprit == "stream" and "its call 2" in said(result)
    forgetful = check_port(build(Apply(torch.sin)).to(dtype), reference, [X])
    assert forgetful.ok and "Only the reference gives another result" in said(forgetful)


def test_a_port_that_spoils_its_own_weights():
    port = Net(lambda net, x: x @ net.first.weight.mul_(2))
    result = check_port(port, Net(lambda net, x: x @ (net.first.weight * 2)), [X])
    assert not result.ok and "overwrites a weight" in said(result)


def test_a_pass_names_an_input_that_only_one_model_writes_to():
    in_place, pure = Net(lambda net, x: x.add_(net.body(x))), Net(lambda net, x: x + net.body(x))
    assert "The port writes to its argument input 0" in said(check_port(in_place, pure, [X]))
    assert "The reference writes to its argument" in said(check_port(pure, in_place, [X]))


@pytest.mark.parametrize(("words", "is_right"), [("key value", True), ("value key", False)])
def test_an_export_returns_the_tensors_of_a_cache(words, is_right, tmp_path):
    def with_cache(net, x):
        layer = types.SimpleNamespace(keys=net.first(x), values=net.second(x))
        return {"logits": net.body(x), "cache": types.SimpleNamespace(layers=[layer])}

    flat, path = Net(lambda net, x: (net.body(x), net.first(x), net.second(x))), tmp_path / "m.onnx"
    names = ["logits", *(f"present.0.{word}" for word in words.split())]
    torch.onnx.export(nn.Sequential(flat), (X,), path, dynamo=False, output_names=names)
    assert check_port(path, Net(with_cache), [X]).ok == is_right
    assert check_port(Net(with_cache), path, [X]).ok == is_right


def test_state_that_the_reference_sets_to_zero():
    def resetting(rows):
        def forward(net, x, state):
            state.add_(1)[rows] = 0
            return net.body(x)

        return Net(forward)

    assert not check_port(resetting([]), resetting([0]), [X, X.clone()]).ok


def test_a_written_position_has_to_be_equal():
    def advancing(steps):
        return Net(lambda net, x, position: (position.add_(steps), net.body(x))[1])

    assert not check_port(advancing(17), advancing(16), [X, torch.tensor([200_000])]).ok


def test_a_second_call_that_gives_other_integers_or_raises():
    def build(stream):
        return Net(lambda net, x: net.body(net.stream(x)).argmax(-1), stream=stream)

    reference = build(Streaming(-1, "last"))
    assert check_port(build(Streaming(0, "last")), reference, [X]).culprit == "stream"
    result = check_port(build(Streaming(slice(3), "last")), reference, [X])
    assert not result.ok and "raises an error when it is called again" in said(result)


def test_a_returned_object_beside_text_or_with_weights_in_it():
    def forward(net, x):
        return "label", types.SimpleNamespace(scores=net.body(x))

    check_port(Net(forward), Net(forward), [X]).assert_ok()
    model = Net(lambda net, x: (x, types.SimpleNamespace(layer=net.first, lazy=x.to("meta"))))
    with record(model) as trace:
        model(X)
    assert list(trace) == ["(root):in0", "(root)[0]"]
