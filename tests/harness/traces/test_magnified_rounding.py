"""Correct steps that magnify rounding, as those of trained models do, and real faults beside them."""

import copy

import pytest
import torch
from port_support import Apply, Net, judged, said
from torch import nn
from torch.nn import functional as F

from benchmarks.ports import recorded
from benchmarks.small_ports.weights import generator, scale_output
from tensorprint.harness import check_port, compare_traces, record
from tensorprint.harness.traces.difference import MEDIAN_ROW, measure_difference

pytestmark = pytest.mark.framework

X = torch.randn(48, 64, generator=generator(1))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def sparse_network(threshold):
    """Its second ReLU keeps only the small excess of a few large values, as those of T5 do."""
    torch.manual_seed(0)
    blocks = [
        Residual(nn.Linear(64, 256), nn.Identity(), nn.Linear(256, 64, bias=False))
        for _ in range(4)
    ]
    for index, block in enumerate(blocks):
        block[1] = Apply(lambda x, cut=threshold * (index == 1): F.relu(x - cut))
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("threshold", [1.6, 2])
def test_check_port_passes_a_step_that_magnifies_what_it_is_given(threshold, dtype):
    reference = sparse_network(threshold)
    result = check_port(copy.deepcopy(reference).to(dtype), reference, [X])
    assert result.ok and "moves the output by" in said(result)


def test_recordings_neither_blame_nor_pass_such_a_step():
    reference = sparse_network(1.6)
    result = recorded(copy.deepcopy(reference).bfloat16(), reference, [X])
    assert (result.ok, result.culprit) == (False, None)
    assert "the runs part at 1.1, which is either slightly wrong" in said(result)


def test_recordings_find_a_clear_fault_after_such_a_step():
    reference = sparse_network(1.6)
    port = copy.deepcopy(reference)
    scale_output(port[3][0], 1.5)
    assert recorded(port.bfloat16(), reference, [X]).culprit == "3.0"


def test_check_port_finds_a_stray_cast_after_such_a_step():
    reference = sparse_network(1.75)
    port = copy.deepcopy(reference).half()
    # Adding 64 leaves four bits after the point, in float16 alone.
    port[3][1] = Apply(lambda x: F.relu(x + 64 - 64))
    result = check_port(port, reference, [X])
    assert result.culprit == "3.1" and "right in float32, wrong in float16" in said(result)


def test_a_clamp_to_the_range_of_float16_is_not_called_wrong_in_any_precision():
    def clamp(x):
        return x.clamp(-65504, 65504) if x.dtype == torch.float16 else x

    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 64), Apply(lambda x: clamp(x * 5e4)), nn.LayerNorm(64))
    result = check_port(copy.deepcopy(reference).half(), reference, [X])
    assert result.culprit == "1" and "clamped to the range of float16" in said(result)
    assert "any precision" not in said(result)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(64, 64)

    def forward(self, x, mask):
        return self.out(F.scaled_dot_product_attention(x, x, x, mask))


class Masked(nn.Module):
    """Attention whose mask is passed in a form that `encode` chooses."""

    def __init__(self, encode, reach=0):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.encode, self.reach = nn.Linear(64, 64), encode, reach
        self.attend = Attention()

    def forward(self, x):
        x = self.project(x)[None]
        return self.attend(x, self.encode(torch.ones(48, 48).tril(self.reach).bool(), x.dtype))


MASK_FORMS = {
    "boolean": lambda keep, dtype: keep,
    "lowest": lambda keep, dtype: torch.where(keep, 0, torch.finfo(dtype).min).to(dtype),
    "-1e4": lambda keep, dtype: torch.where(keep, 0, -1e4).to(dtype),
}


@pytest.mark.parametrize("forms", [("lowest", "boolean"), ("boolean", "-1e4"), ("-1e4", "lowest")])
def test_a_mask_may_have_another_form_but_not_other_positions(forms):
    ours, theirs = (MASK_FORMS[form] for form in forms)
    recorded(Masked(ours).bfloat16(), Masked(theirs), [X]).assert_ok()
    assert recorded(Masked(ours, reach=1), Masked(theirs), [X]).culprit == ""


def tied_network(offset):
    """One value before its ReLU is `offset`, so that its sign decides a gradient."""

    def set_one(x):
        shift = torch.zeros_like(x)
        shift[3, 5] = offset - x[3, 5].item()
        return x + shift

    torch.manual_seed(0)
    layers = [nn.Linear(64, 96), Apply(set_one), nn.ReLU(), nn.Linear(96, 64)]
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), *layers)


def test_a_relu_that_flips_in_float32_is_not_blamed_for_its_gradient():
    port, reference = tied_network(3e-7), tied_network(-3e-7)
    assert "The gradients agree too" in said(check_port(port, reference, [X], backward=True))
    traces = []
    for model in (port, reference):
        with record(model) as trace:
            (model(X) * X).sum().backward()
        traces.append(trace)
    result = compare_traces(*traces)
    assert (result.ok, result.culprit) == (False, None) and "near tie" in said(result)


def test_a_slightly_wrong_gradient_is_found_beyond_a_flip():
    port, reference = tied_network(3e-7), tied_network(-3e-7)
    port[1] = Apply(lambda x: torch.tanh(x) + 1e-3 * (x - x.detach()))
    assert check_port(port, reference, [X], backward=True).culprit == "1"


class Waves(nn.Module):
    """Multiplies each token by the cosines of its position's angles."""

    def __init__(self, dtype_of_angles):
        super().__init__()
        torch.manual_seed(0)
        frequencies = 1e4 ** -torch.linspace(0, 1, 64)
        self.angles = Apply(
            lambda x: (torch.arange(len(x))[:, None] * frequencies).to(dtype_of_angles(x))
        )
        self.cosine, self.layer = Apply(torch.cos), nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x * self.cosine(self.angles(x)).to(x))


@pytest.mark.parametrize("head", [nn.Identity(), Apply(lambda x: x.argmax(-1))])
def test_a_cast_is_blamed_where_a_later_step_magnifies_it(head):
    x = torch.randn(1024, 64, generator=generator(1))
    reference = nn.Sequential(Waves(lambda x: torch.float32), head)
    assert check_port(copy.deepcopy(reference).bfloat16(), reference, [x]).ok
    result = check_port(nn.Sequential(Waves(lambda x: x.dtype), head).bfloat16(), reference, [x])
    assert result.culprit == "0.angles"
    assert "wrong in bfloat16: that is the effect of rounding the tensor 0.angles" in said(result)
    assert "some of its rows" not in said(result)


def test_rounding_that_builds_up_in_the_output_is_no_pass():
    reference = nn.Sequential(*(Apply(lambda x: torch.sin(3 * x)) for _ in range(12)))
    reference.insert(0, nn.Linear(64, 64))
    result = check_port(copy.deepcopy(reference).bfloat16(), reference, [X])
    assert (result.ok, result.culprit) == (False, None)
    assert "right in float32, but far off in bfloat16" in said(result)


def test_near_ties_that_reorder_the_output_get_no_culprit():
    pick = Apply(lambda x: x[x[:, 0].sigmoid().argsort(descending=True)[:256]])
    reference = Net(lambda net, x: net.pick(net.body(x)), pick=pick)
    x = torch.randn(2048, 64, generator=generator(1))
    result = check_port(copy.deepcopy(reference).bfloat16(), reference, [x])
    assert (result.ok, result.culprit) == (False, None)


def test_a_count_that_is_rounded_is_no_pass():
    reference = Net(lambda net, x: (net.body(x), torch.ones_like(x[..., 0]).sum(1).long()))
    port = copy.deepcopy(reference).bfloat16()
    assert check_port(port, reference, [X[None]]).ok
    assert not check_port(port, reference, [torch.randn(2, 301, 64)]).ok


@pytest.mark.parametrize("make", [torch.tensor, torch.as_tensor])
def test_constants_that_forward_makes_in_16_bits_are_widened(make):
    def forward(net, x):
        scaled = (x - make([0.485] * 64, dtype=x.dtype)) / x.new_tensor(0.229)
        return net.second(net.act(net.first(scaled)))

    reference = Net(forward, act=nn.GELU())
    port = copy.deepcopy(reference).bfloat16()
    check_port(port, reference, [X]).assert_ok()
    port.act = nn.GELU("tanh")
    assert check_port(port, reference, [X]).culprit == "act"


def test_a_sum_that_cancels_gets_no_culprit():
    reference = Net(lambda net, x: (net.body(x), F.layer_norm(net.first(x), (64,)).mean()))
    assert check_port(copy.deepcopy(reference).bfloat16(), reference, [X]).culprit is None


def test_padded_rows_do_not_lower_the_median_error():
    expected = X.double().numpy() * (torch.arange(48) < 12).numpy()[:, None]
    assert measure_difference(expected * 1.01, expected).errors[MEDIAN_ROW] == pytest.approx(0.01)


@pytest.mark.parametrize(("tokens", "culprit"), [(2, None), (48, "1")])
def test_a_slight_factor_may_be_chance_in_a_few_tokens(tokens, culprit):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(64, 512), Apply(torch.sin))
    port = nn.Sequential(copy.deepcopy(reference[0]), Apply(lambda x: x.sin() * 1.002))
    result = recorded(port.half(), reference, [X[:tokens]])
    assert (result.ok, result.culprit) == (False, culprit)


def test_the_weights_of_a_float16_port_are_recognised():
    assert judged(recorded, "gpt2", "missing_final_norm", torch.float16).culprit == ""


@pytest.mark.parametrize("extra", [lambda y: y.argmax(-1), lambda y: F.layer_norm(y, (64,)).mean()])
def test_neither_a_ranking_nor_a_sum_that_cancels_hides_a_stray_cast(extra):
    def forward(net, x):
        return extra(net.first(x)), net.second(net.first(x) + 64 - 64)

    result = check_port(Net(forward).half(), Net(forward), [X])
    assert result.culprit == "" and "wrong in float16" in said(result)


def test_a_constant_that_both_models_round_alike():
    reference = Net(lambda net, x: net.body(x) * torch.tensor(3072**0.5, dtype=x.dtype))
    port = Net(lambda net, x: net.body(x) * 55.5)
    check_port(port.bfloat16(), reference.bfloat16(), [X]).assert_ok()
