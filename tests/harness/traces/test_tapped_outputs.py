"""Taps against a recorded model, each of whose outputs has to be accounted for."""

import pytest
import torch
from torch import nn

from tensorprint.harness import compare_traces, record
from tests.port_support import Net, said

X = torch.randn(4, 12, 64, generator=torch.Generator().manual_seed(1))


def detect(net, x):
    hidden = net.body(x)
    return {"boxes": net.box(hidden).sigmoid(), "logits": net.classes(hidden)}


@pytest.fixture(scope="module")
def model():
    net = Net(detect, box=nn.Linear(64, 4), classes=nn.Linear(64, 40))
    with torch.no_grad(), record(net) as trace:
        net(X)
    return trace


def both_ways(taps, model):
    return compare_traces(taps, model), compare_traces(model, taps)


@pytest.mark.parametrize("names", [("boxes", "logits"), ("a", "b")])
@pytest.mark.parametrize("step", [1, -1])
def test_only_right_outputs_pass_in_any_order_and_under_any_names(model, names, step):
    def judge(boxes):
        outputs = list(zip(names, (boxes, model["classes"]), strict=True))[::step]
        return [x.ok for x in both_ways({"hidden": model["second"], **dict(outputs)}, model)]

    right = model["(root).boxes"]
    assert judge(right) == [True, True]
    assert judge(model["box"]) == judge(right[..., ::-1]) == judge(1.01 * right) == [False, False]


def test_a_tap_with_an_outputs_name_is_blamed_for_lacking_its_last_step(model):
    taps = {"hidden": model["second"], "boxes": model["box"], "logits": model["classes"]}
    assert compare_traces(taps, model).culprit == "boxes"
    assert compare_traces(taps | {"finished": model["(root).boxes"]}, model).ok


def test_outputs_that_are_tapped_under_each_others_names_fail():
    net = Net(lambda net, x: {"start": net.first(x), "end": net.second(x)})
    with torch.no_grad(), record(net) as model:
        net(X)
    assert compare_traces({"start": model["first"], "end": model["second"]}, model).ok
    assert compare_traces({"end": model["first"], "start": model["second"]}, model).culprit


def test_an_output_with_no_tap_of_its_size_is_named_in_a_pass(model):
    result = compare_traces({"hidden": model["second"], "logits": model["classes"]}, model)
    assert result.ok and "(root).boxes has no counterpart" in said(result)


def test_dumps_that_end_one_step_apart_in_the_same_size_get_no_verdict():
    dumps = [X, X.tanh(), X.tanh().cumsum(1), X.tanh().cumsum(1).softmax(-1)]
    for result in both_ways(dumps[:-1], dumps):
        assert (result.ok, result.culprit) == (False, None)
        assert "end in different tensors" in said(result)
