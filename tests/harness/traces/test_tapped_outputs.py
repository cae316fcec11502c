"""Taps against a recorded model, each of whose outputs has to be accounted for."""

import jax
import numpy as np
import pytest
import torch
from torch import nn

from tensorprint.harness import compare_traces, record, tap
from tests.port_support import Net, said

pytestmark = pytest.mark.framework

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
    assert compare_traces({"too early": model["(root).boxes"]} | taps, model).culprit == "boxes"


def test_outputs_that_are_tapped_under_each_others_names_fail():
    net = Net(lambda net, x: {"start": net.first(x), "end": net.second(x)})
    with torch.no_grad(), record(net) as model:
        net(X)
    assert compare_traces({"start": model["first"], "end": model["second"]}, model).ok
    assert compare_traces({"end": model["first"], "start": model["second"]}, model).culprit


def test_an_output_with_no_tap_of_its_size_is_named_in_a_pass(model):
    result = compare_traces({"hidden": model["second"], "logits": model["classes"]}, model)
    assert result.ok and "(root).boxes has no counterpart" in said(result)


def test_an_output_that_feeds_a_right_tap_needs_none_of_its_own():
    net = Net(lambda net, x: (net.head(y := net.body(x)), y), head=nn.Linear(64, 40))
    with torch.no_grad(), record(net) as model:
        net(X)
    assert compare_traces({"a": model["first"], "own": X.flip(1), "b": model["head"]}, model).ok


def test_dumps_that_end_one_step_apart_in_the_same_size_get_no_verdict():
    dumps = [X, X.tanh(), X.tanh().cumsum(1), X.tanh().cumsum(1).softmax(-1)]
    for result in both_ways(dumps[:-1], dumps):
        assert (result.ok, result.culprit) == (False, None)
        assert "end in different tensors" in said(result)


def test_the_keys_of_a_tapped_dict_name_the_outputs(model):
    taps = {"hidden": model["second"], "out": {"boxes": model["box"], "logits": model["classes"]}}
    assert compare_traces(taps, model).culprit == "out.boxes"


def test_taps_may_repeat_an_output_or_go_on_to_something_of_another_size(model):
    taps = {"boxes": model["(root).boxes"], "head": model["classes"], "output": model["classes"]}
    assert all(result.ok for result in both_ways(taps, model))
    result = compare_traces(taps | {"labels": model["classes"].argmax(-1)}, model)
    assert result.ok and "labels comes after" in said(result)


def test_dumps_that_are_sorted_by_name_get_no_culprit_by_that_order():
    def dump(scale):
        gate = X.flip(1).tanh()
        down = scale * gate.cumsum(1)
        return {"embed": X, "attend": gate, "project": down, "merge": down + X}

    result = compare_traces(dict(sorted(dump(1.1).items())), list(dump(1).values()))
    assert not result.ok and result.culprit is None and "sorted by name" in said(result)
    assert compare_traces(dump(1.1), list(dump(1).values())).culprit == "project"


def test_a_layer_that_the_references_taps_leave_out_is_only_listed_as_unchecked():
    net = nn.Sequential(nn.Linear(64, 96), nn.SiLU(), nn.Linear(96, 64))
    with torch.no_grad(), record(net) as port:
        net(X)
        act = nn.functional.gelu(torch.tensor(port["0"]))
    result = compare_traces(port, {"x": X, "act": act, "out": net[2](act).detach()})
    assert result.culprit == "1" and result.findings[-1].details["unchecked"] == ["0"]


@pytest.mark.parametrize("wrap", [jax.vmap, lambda f: jax.jit(jax.vmap(jax.vmap(jax.grad(f))))])
def test_a_tap_under_vmap_keeps_the_whole_batch(wrap):
    with record() as trace:
        wrap(lambda x: tap("doubled", (2 * x, "text"))[0].sum())(X.numpy())
    assert list(trace) == ["doubled[0]", "doubled[1]"]
    np.testing.assert_array_equal(trace["doubled[0]"], 2 * X.numpy())


def test_a_wrong_result_among_dumps_with_other_names_does_not_pass(model):
    theirs = {"x": model["second"], "boxes": model["(root).boxes"], "logits": model["classes"]}
    ours = {"hidden": model["second"], "corners": model["box"], "scores": model["classes"]}
    assert "corners and the reference's boxes" in said(compare_traces(ours, theirs))
    assert compare_traces(ours | {"corners": theirs["boxes"]}, theirs).ok


def test_a_form_that_every_layer_has_still_passes():
    def dump(name, scale):
        steps = [X.roll(layer, 0).cumsum(1) for layer in range(3)]
        pairs = [{f"{name}_q{i}": scale * x.sin(), f"{name}_y{i}": x} for i, x in enumerate(steps)]
        return {key: value for pair in pairs for key, value in pair.items()}

    assert compare_traces(dump("ours", 0.125), dump("theirs", 1)).ok


def test_a_tap_in_a_form_of_its_own_gets_no_culprit_if_the_output_agrees():
    theirs = {f"layer{i}": X.roll(i, 0).cumsum(1) for i in range(6)}
    ours = {f"block{i}": x for i, x in enumerate(theirs.values())}
    ours = {"extra": X.flatten()[:100]} | ours | {"block2": 1.5 * ours["block2"]}
    result = compare_traces(ours, theirs)
    assert (result.ok, result.culprit) == (False, None) and "block2 is off" in said(result)


def test_a_tap_that_resembles_nothing_shares_the_blame_with_the_next_wrong_one(model):
    taps = {"first": model["first"], "own": X.flip(0), "hidden": 1.1 * model["second"]}
    result = compare_traces(taps | {"logits": 1.1 * model["classes"]}, model)
    assert {result.culprit, *result.findings[-1].details["unchecked"]} == {"own", "hidden"}


def run(net, finish, name, only=()):
    with torch.no_grad(), record(net, only=only) as trace:
        tap(name, finish(net(X)))
    return trace


def test_taps_after_two_recorded_models_are_compared():
    expected = run(Net(Net.body), lambda y: y / 2 + 0.5, "image")
    assert compare_traces(run(Net(Net.body), lambda y: y / 2 + 0.5, "pixels"), expected).ok
    assert not compare_traces(run(Net(Net.body), lambda y: y, "pixels"), expected).ok
    assert not compare_traces(run(Net(Net.body), lambda y: y / 2, "pixels"), expected).ok


def test_a_wrong_module_that_only_selects_does_not_pass():
    def make(scale):
        net = Net(lambda net, x: (net.first(x), net.second(x)))
        net.first.weight.data *= scale
        return run(net, id, "left out", only=["first", "second"])

    assert compare_traces(make(1), make(1)).ok and not compare_traces(make(-1), make(1)).ok


@pytest.mark.parametrize("scale", [1, 2])
def test_every_call_of_a_model_has_to_agree_with_its_tap(scale):
    net, scales = Net(lambda net, x, scale: scale * net.body(x).sin()), (1, scale, 1, 1)
    with torch.no_grad():
        with record(net) as port:
            for step, own in enumerate(scales):
                net(X + step, own)
        taps = [y for step in range(4) for y in (net.first(X + step), net(X + step, 1))]
    assert compare_traces(port, taps).ok == (scale == 1)
