"""Faults that no single pair of tensors shows, each in the smallest model that has it."""

import copy

import pytest
import torch
from port_support import judged, said
from torch import nn

from benchmarks.ports import recorded
from benchmarks.small_ports import PORTS
from tensorprint.harness import check_port, compare_traces, record

pytestmark = pytest.mark.framework


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def traced(model, x):
    with torch.no_grad(), record(model) as trace:
        model(x.to(next(model.parameters()).dtype))
    return trace


def compared(port, reference, x):
    return compare_traces(traced(port, x), traced(reference, x))


class Block(nn.Module):
    def __init__(self, spoil=lambda x: x):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 96), nn.Linear(96, 64)
        self.spoil = [spoil]  # In a list, a module is not recorded.

    def forward(self, x):
        return x + self.down(self.spoil[0](torch.tanh(self.up(self.norm(x)))))


def stack():
    return nn.Sequential(nn.Sequential(*(Block() for _ in range(4))), nn.LayerNorm(64))


def test_a_port_that_lacks_its_last_layer():
    reference = nn.ModuleDict({"layers": stack()[0], "norm": nn.LayerNorm(64)})
    nn.init.normal_(reference.norm.weight, 1, 0.2)
    reference.forward = lambda x: reference.norm(reference.layers(x))
    port = nn.ModuleDict({"h": nn.ModuleList(reference.layers[:3]), "ln": reference.norm})
    port.forward = lambda x: port.ln(port.h[2](port.h[1](port.h[0](x))))
    result = compared(port, reference, torch.randn(20, 64))
    assert result.culprit == "" and "another input: layers.3" in said(result)


def test_a_wrong_mask_is_not_excused_by_the_residual_that_dilutes_it():
    reference, x = stack(), 4 * torch.randn(20, 64)
    port = copy.deepcopy(reference).bfloat16()
    assert compared(port, reference, x).ok
    port[0][2].spoil = [lambda x: torch.cat([x[:16], x[16:] * 1.05])]
    assert compared(port, reference, x).culprit == "0.2"


def test_what_has_no_counterpart_is_named_beside_the_culprit():
    reference = stack()
    port = copy.deepcopy(reference)
    block = port[0][1]
    block.table = nn.Linear(64, 7)
    block.spoil = [lambda x: x + block.table(torch.randn(20, 64)).sum(-1, keepdim=True)]
    result = compared(port, reference, torch.randn(20, 64))
    assert (result.culprit, result.findings[-1].details["unchecked"]) == ("0.1", ["0.1.table"])


def convolutions():
    layers = [layer for _ in range(6) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 40))


def test_pooling_does_not_vouch_for_what_it_averages():
    reference = convolutions()
    for layer in reference[:12:2]:
        nn.init.kaiming_normal_(layer.weight)
    port, x = nn.Sequential(copy.deepcopy(reference).bfloat16()), torch.randn(4, 8, 32, 32)
    assert compared(port, reference, x).ok
    first = port[0][0]
    first.forward = lambda x: nn.Conv2d.forward(first, x).roll(1, -1)
    assert compared(port, reference, x).culprit == "0.0"


def test_a_sparse_feature_map_is_not_judged_by_its_emptiest_rows():
    reference = nn.Sequential(nn.Conv2d(3, 32, 1), nn.ReLU())
    x = torch.randn(1, 3, 1, 1).expand(1, 3, 48, 48) + 1e-3 * torch.randn(1, 3, 48, 48)
    # Most channels lie at the ReLU's edge, as on the flat background of an image.
    reference[0].bias.data[4:] -= reference[0](x).mean((0, 2, 3))[4:].detach()
    reference[0].bias.data[:4] += 5
    assert compared(copy.deepcopy(reference).bfloat16(), reference, x).ok


def test_an_error_that_swells_step_by_step_gets_no_verdict():
    x = torch.randn(12, 20, 64)
    noise = torch.randn_like(x) * 0.002 * 1.6 ** torch.arange(12.0)[:, None, None]
    result = compare_traces(list((x + noise).bfloat16()), list(x))
    assert (result.ok, result.culprit) == (False, None) and "grows step by step" in str(result)


def test_taps_of_a_fused_tensor_in_another_order_than_earlier_layers():
    actual, expected = {}, {}
    for n, (q, k, out) in enumerate(torch.randn(3, 3, 20, 64)):
        expected |= {f"l{n}.q": q, f"l{n}.k": k, f"l{n}.out": out}
        actual[f"b{n}.qk"] = torch.cat([k, q] if n == 2 else [q, k], -1)
        actual[f"b{n}.o"] = out + (n == 2) * torch.randn(20, 64) / 2
    assert compare_traces(actual, expected).culprit == "b2.qk"


class Ending(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, [end]

    def forward(self, x):
        return self.end[0](self.body(x), x)


@pytest.mark.parametrize(
    "end",
    [
        lambda y, x: y,
        lambda y, x: x,
        lambda y, x: (y + x).softmax(-1),
        lambda y, x: (y + x)[:-1],
        lambda y, x: (y + x)[:, :32],
        lambda y, x: y[:, :32],
    ],
)
def test_a_port_that_ends_otherwise_never_passes(end):
    body, x = Block(), torch.randn(20, 64)
    result = compared(Ending(body, end), Ending(body, torch.add), x)
    assert (result.ok, result.culprit, result.sensitivity) == (False, "", None)
    assert result.findings[-1].details["after"] == "body"


def test_a_last_module_that_one_side_lacks():
    short, x = stack(), torch.randn(20, 64)
    for last in (nn.Linear(64, 99), nn.Softmax(-1)):
        long = nn.Sequential(*short, last)
        assert not compared(short, long, x).ok and not compared(long, short, x).ok


def test_a_pass_says_what_it_left_out():
    body, x = Block(), torch.randn(20, 64)
    result = compared(Ending(body, lambda y, x: (y + x)[-1]), Ending(body, torch.add), x)
    assert result.ok and "only (root)[19:20] was compared" in str(result)
    reference = traced(model := stack(), x)
    with record(model, only="0.[01]*") as partial:
        model(x)
    result = compare_traces(partial, reference)
    assert result.ok and "was not compared" in str(result)
    assert not compare_traces(dict(partial), reference).ok  # As dumps, of a run that stopped.


def test_an_error_that_fades_is_still_an_error():
    x, noise = torch.randn(2, 16, 20, 64)
    sizes = torch.tensor([0, 0, 0.15, 0.12, 0.1, 0, 0.08, 0.06, 0.05, *[0] * 7])[:, None, None]
    actual = {f"tap{n}": values for n, values in enumerate((x + sizes * noise).bfloat16())}
    assert compare_traces(actual, list(x)).culprit == "tap2"


@pytest.mark.parametrize("factor", [0.99, 1.01])
def test_a_gain_as_small_as_bfloat16_rounding(factor):
    reference, x = stack(), torch.randn(20, 64)
    port = copy.deepcopy(reference)
    for weight in port[0][3].down.parameters():
        weight.data *= factor
    assert compared(port.bfloat16(), reference, x).culprit == "0.3.down"


def test_one_scaled_channel_that_the_residual_dilutes():
    reference, x = stack(), 8 * torch.randn(20, 64)
    port = copy.deepcopy(reference)
    for weight in port[0][3].up.parameters():
        weight.data[7] *= 1.12
    assert compared(port.bfloat16(), reference, x).culprit == "0.3.up"


def halved_and_doubled(reference):
    """Return a correct port that folds a half into each `down` layer, and doubles its input."""
    port = copy.deepcopy(reference)
    for block in port[0]:
        block.down.weight.data *= 0.5
        block.spoil = [lambda x: 2 * x]
    return port


def test_a_factor_that_is_folded_in_on_purpose_is_no_gain():
    reference, x = stack(), torch.randn(20, 64)
    assert compared(halved_and_doubled(reference).bfloat16(), reference, x).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_one_layer_that_lacks_a_folded_factor(dtype):
    reference, x = stack(), torch.randn(20, 64)
    port = halved_and_doubled(reference)
    port[0][2].down.weight.data *= 2
    result = compared(port.to(dtype), reference, x)
    assert result.culprit == "0.2.down" and "Its weights do not follow" in str(result)


class Shuffled(nn.Module):
    """A `Block` that works on its tokens in another order, as a window or an expert does."""

    def __init__(self, block):
        super().__init__()
        self.norm, self.widen, self.narrow = copy.deepcopy([block.norm, block.up, block.down])
        self.order, self.activation = torch.randperm(20), torch.tanh

    def forward(self, x):
        update = self.narrow(self.activation(self.widen(self.norm(x)[self.order])))
        return x + update[self.order.argsort()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bug_among_reordered_tokens(dtype):
    reference, x = nn.Sequential(Block()), torch.randn(20, 64)
    port = nn.Sequential(Shuffled(reference[0])).to(dtype)
    assert compared(port, reference, x).ok
    port[0].narrow.weight.data *= 1.2
    result = compared(port, reference, x)
    assert result.culprit == "0.narrow"
    assert "once that is put in the port's order" in said(result)


def test_an_omitted_norm_before_a_tied_head():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.norm = stack()[0], nn.LayerNorm(64)
            self.table = nn.Parameter(torch.randn(30, 64))
            nn.init.normal_(self.norm.weight, 1, 0.2)

        def forward(self, x):
            return self.norm(self.body(x)) @ self.table.T

    reference, head = Head(), nn.Linear(64, 30, bias=False)
    head.weight = reference.table
    assert (
        compared(nn.Sequential(reference.body, head), reference, torch.randn(20, 64)).culprit == ""
    )


def test_the_report_fits_a_narrow_terminal():
    reference = stack()
    port = copy.deepcopy(reference)
    port[0][1].spoil = [torch.relu]
    report = compared(port, reference, torch.randn(20, 64)).format(line_width=60, color=False)
    assert "Error along the run" in report and max(map(len, report.splitlines())) <= 60


@pytest.mark.parametrize(
    ("name", "bug", "dtype"),
    [
        ("hrnet", "relu_before_sum", torch.float32),  # one folded row equals the reference's
        ("tacotron", "tanh_after_last_filter", torch.float32),  # equal sizes, other shapes
        ("jamba", "one_percent", torch.float32),  # a bare norm feeds a layer that is right
        ("exaone", "window_one_too_wide", torch.float32),  # one module turns queries and keys
        ("focalnet", "levels_in_parallel", torch.float32),  # a block's input is right for one child
        ("fastspeech", "causal_padding", torch.float32),  # a right layer is given wrong patches
        ("tcn_forecaster", "head_weight_order", torch.bfloat16),  # its block adds a layer's bias
        ("levit", "odd_queries", torch.bfloat16),  # the next layer's tolerance hides the error
    ],
)
def test_a_right_step_near_the_fault_is_not_blamed(name, bug, dtype):
    assert judged(recorded, name, bug, dtype).culprit == PORTS[name].bugs[bug].culprit


class WithAdapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer, self.down, self.up = layer, nn.Linear(64, 4), nn.Linear(4, 64)

    def forward(self, x):
        return self.base_layer(x) + self.up(self.down(x)) / 20


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.value(x)


@pytest.mark.parametrize("judge", [check_port, recorded])
def test_layers_that_lack_their_adapters(judge):
    port = Gate()
    reference = copy.deepcopy(port)
    reference.gate, reference.value = WithAdapter(reference.gate), WithAdapter(reference.value)
    for wrapped in (reference, nn.Sequential(reference)):
        assert judge(port, wrapped, [torch.randn(24, 64)]).culprit == "gate"


def test_a_layer_that_stops_before_its_bias():
    assert judged(check_port, "convbert", "tap_bias_dropped").culprit == "blocks.2.near.taps"
