"""A conditioned WaveNet whose port is channels-last and projects all skips at once."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

LEVELS, WIDTH, GATE, SKIP, BANDS, HOP, DILATIONS = 64, 32, 48, 56, 10, 4, (1, 2, 4, 8)


class CausalConv(nn.Conv1d):
    def forward(self, x):
        reach = (self.kernel_size[0] - 1) * self.dilation[0]
        return super().forward(functional.pad(x, (reach, 0)))


class ResidualLayer(nn.Module):
    def __init__(self, dilation, last):
        super().__init__()
        self.filter_conv = CausalConv(WIDTH, GATE, 2, dilation=dilation)
        self.gate_conv = CausalConv(WIDTH, GATE, 2, dilation=dilation)
        self.filter_condition = nn.Conv1d(BANDS, GATE, 1, bias=False)
        self.gate_condition = nn.Conv1d(BANDS, GATE, 1, bias=False)
        self.skip_conv = nn.Conv1d(GATE, SKIP, 1)
        self.residual_conv = None if last else nn.Conv1d(GATE, WIDTH, 1)

    def forward(self, x, condition):
        signal = torch.tanh(self.filter_conv(x) + self.filter_condition(condition))
        gated = signal * torch.sigmoid(self.gate_conv(x) + self.gate_condition(condition))
        if self.residual_conv is not None:
            x = (x + self.residual_conv(gated)) * 0.5**0.5
        return x, self.skip_conv(gated)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_conv = nn.Conv1d(LEVELS, WIDTH, 1)
        self.upsample = nn.ConvTranspose1d(BANDS, BANDS, HOP, HOP)
        self.conv_layers = nn.ModuleList(
            ResidualLayer(dilation, dilation == DILATIONS[-1]) for dilation in DILATIONS
        )
        self.last_conv_layers = nn.Sequential(
            nn.ReLU(), nn.Conv1d(SKIP, SKIP, 1), nn.ReLU(), nn.Conv1d(SKIP, LEVELS, 1)
        )

    def forward(self, samples, spectrum):
        x = self.first_conv(functional.one_hot(samples, LEVELS).mT.to(spectrum.dtype))
        condition, skips = self.upsample(spectrum), 0
        for layer in self.conv_layers:
            x, skip = layer(x, condition)
            skips = skips + skip
        return self.last_conv_layers(skips * len(DILATIONS) ** -0.5)


def dense(source):
    return linear(source.weight.squeeze(-1), source.bias)


class Stretch(nn.Module):
    """Turns each spectrum frame into `HOP` steps."""

    def __init__(self, source, bug):
        super().__init__()
        self.project = linear(source.weight.permute(2, 1, 0).flatten(0, 1), source.bias.repeat(HOP))
        self.phase_first = bug == "phases_not_interleaved"

    def forward(self, frames):
        steps = self.project(frames).unflatten(-1, (HOP, BANDS))
        return (steps.transpose(1, 2) if self.phase_first else steps).flatten(1, 2)


class Delay(nn.Module):
    def __init__(self, steps, wrap):
        super().__init__()
        self.steps, self.wrap = steps, wrap

    def forward(self, x):
        if self.wrap:
            return x.roll(self.steps, 1)
        return functional.pad(x, (0, 0, self.steps, 0))[:, : x.shape[1]]


class Cell(nn.Module):
    """Computes filter and gate from the past, the present and the condition in one product."""

    def __init__(self, source, index, bug):
        super().__init__()
        steps = 2 * index if bug == "linear_dilation" and index else DILATIONS[index]
        self.delay = Delay(steps, bug == "delay_wraps" and index == 1)
        past, now = torch.cat([source.filter_conv.weight, source.gate_conv.weight]).unbind(-1)
        if bug == "taps_reversed" and index == 2:
            past, now = now, past
        side = torch.cat([source.filter_condition.weight, source.gate_condition.weight])
        self.taps = linear(
            torch.cat([past, now, side.squeeze(-1)], 1),
            torch.cat([source.filter_conv.bias, source.gate_conv.bias]),
        )
        self.swapped = bug == "filter_and_gate_swapped" and index == 0

    def forward(self, x, condition):
        halves = self.taps(torch.cat([self.delay(x), x, condition], -1)).chunk(2, -1)
        signal, gate = reversed(halves) if self.swapped else halves
        return signal.tanh() * gate.sigmoid()


class Carry(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.project = dense(source)

    def forward(self, x, gated):
        return (x + self.project(gated)) / 2**0.5


class Readout(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        skips = [layer.skip_conv for layer in reference.conv_layers]
        weight = torch.cat([skip.weight.squeeze(-1) for skip in skips], 1)
        biases = torch.stack([skip.bias for skip in skips])
        bias = biases[-1] if bug == "skip_biases_not_summed" else biases.sum(0)
        self.collect = linear(weight / len(skips) ** 0.5, bias / len(skips) ** 0.5)
        self.hidden = dense(reference.last_conv_layers[1])
        self.levels = dense(reference.last_conv_layers[3])

    def forward(self, gated):
        return self.levels(self.hidden(self.collect(gated).relu()).relu())


class Vocoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        first, layers = reference.first_conv, reference.conv_layers
        table = own(first.weight.squeeze(-1).T + first.bias)
        self.lookup = nn.Embedding.from_pretrained(table, freeze=False)
        self.stretch = Stretch(reference.upsample, bug)
        self.cells = nn.ModuleList(Cell(layer, index, bug) for index, layer in enumerate(layers))
        self.carries = nn.ModuleList(Carry(layer.residual_conv) for layer in layers[:-1])
        self.readout = Readout(reference, bug)

    def forward(self, samples, spectrum):
        x, condition = self.lookup(samples), self.stretch(spectrum.mT)
        gated = [self.cells[0](x, condition)]
        for carry, cell in zip(self.carries, self.cells[1:], strict=True):
            x = carry(x, gated[-1])
            gated.append(cell(x, condition))
        return self.readout(torch.cat(gated, -1)).mT


def make_port(reference, bug):
    port = Vocoder(reference, bug)
    if bug == "one_percent":
        scale_output(port.carries[1].project, 1.01)
    if bug == "one_channel":
        scale_channel(port.cells[3].taps, 17, 0.7)
    return port.eval()


def make_inputs():
    source = generator(904)
    samples = torch.randint(LEVELS, (2, 6 * HOP), generator=source)
    return [samples, torch.randn(2, BANDS, 6, generator=source)]


PORT = Port(
    "wavenet",
    lambda: seeded(Reference, 804),
    make_port,
    make_inputs,
    {
        "phases_not_interleaved": Bug("stretch", "Steps are ordered by phase, not by frame."),
        "filter_and_gate_swapped": Bug("cells.0", "Tanh and sigmoid act on the wrong halves."),
        "delay_wraps": Bug("cells.1.delay", "The first steps see the end of the clip, not zeros."),
        "one_percent": Bug("carries.1.project", "The output is 1% too large."),
        "taps_reversed": Bug("cells.2.taps", "The past and present taps change places."),
        "linear_dilation": Bug("cells.3.delay", "The dilations are 1, 2, 4, 6, not 1, 2, 4, 8."),
        "one_channel": Bug("cells.3.taps", "Output channel 17 is 30% too small."),
        "skip_biases_not_summed": Bug("readout.collect", "Only the last skip's bias is kept."),
    },
)
