"""An ECAPA-TDNN whose port keeps channels last, folds norms and splits the pooling's context."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    gain_and_shift,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

MELS, WIDTH, SCALE, SQUEEZED, JOINED, ATTENTION, EMBEDDING = 40, 64, 4, 32, 128, 32, 48
DILATIONS, EPS = (2, 3, 4), 1e-12


class TimeDelayBlock(nn.Module):
    def __init__(self, inputs, outputs, kernel=1, dilation=1):
        super().__init__()
        self.conv = nn.Conv1d(
            inputs,
            outputs,
            kernel,
            padding=dilation * (kernel // 2),
            dilation=dilation,
            padding_mode="reflect",
        )
        self.activation, self.norm = nn.ReLU(), nn.BatchNorm1d(outputs)

    def forward(self, x):
        return self.norm(self.activation(self.conv(x)))


class Res2NetBlock(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.blocks = nn.ModuleList(
            TimeDelayBlock(WIDTH // SCALE, WIDTH // SCALE, 3, dilation) for _ in range(SCALE - 1)
        )

    def forward(self, x):
        first, *rest = x.chunk(SCALE, 1)
        outputs = [first]
        for index, (block, part) in enumerate(zip(self.blocks, rest, strict=True)):
            outputs.append(block(part + outputs[-1] if index else part))
        return torch.cat(outputs, 1)


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.relu = nn.Conv1d(WIDTH, SQUEEZED, 1), nn.ReLU()
        self.conv2, self.sigmoid = nn.Conv1d(SQUEEZED, WIDTH, 1), nn.Sigmoid()

    def forward(self, x):
        return x * self.sigmoid(self.conv2(self.relu(self.conv1(x.mean(2, keepdim=True)))))


class Block(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.tdnn1, self.res2net_block = TimeDelayBlock(WIDTH, WIDTH), Res2NetBlock(dilation)
        self.tdnn2, self.se_block = TimeDelayBlock(WIDTH, WIDTH), SqueezeExcite()

    def forward(self, x):
        return self.se_block(self.tdnn2(self.res2net_block(self.tdnn1(x)))) + x


def statistics(x, weights):
    mean = (weights * x).sum(2, keepdim=True)
    return mean, (weights * (x - mean).square()).sum(2, keepdim=True).clamp(EPS).sqrt()


class AttentiveStatisticsPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.tdnn, self.tanh = TimeDelayBlock(3 * JOINED, ATTENTION), nn.Tanh()
        self.conv = nn.Conv1d(ATTENTION, JOINED, 1)

    def forward(self, x):
        context = [part.expand_as(x) for part in statistics(x, 1 / x.shape[2])]
        weights = self.conv(self.tanh(self.tdnn(torch.cat([x, *context], 1)))).softmax(2)
        return torch.cat(statistics(x, weights), 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            [TimeDelayBlock(MELS, WIDTH, 5), *(Block(dilation) for dilation in DILATIONS)]
        )
        self.mfa = TimeDelayBlock(len(DILATIONS) * WIDTH, JOINED)
        self.asp, self.asp_bn = AttentiveStatisticsPooling(), nn.BatchNorm1d(2 * JOINED)
        self.fc = nn.Conv1d(2 * JOINED, EMBEDDING, 1)

    def forward(self, features):
        x, outputs = features.mT, []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return self.fc(self.asp_bn(self.asp(self.mfa(torch.cat(outputs[1:], 1))))).mT


@torch.no_grad()
def make_reference():
    """The seeded model, with realistic gains and statistics in its one-dimensional norms."""
    model, random = seeded(Reference, 2008), generator(2009)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=random)
            module.running_mean.uniform_(0.1, 0.7, generator=random)
            module.running_var.uniform_(0.3, 1.2, generator=random)
    return model


def pointwise(layer):
    return linear(layer.weight[..., 0], layer.bias)


class Frames(nn.Module):
    """A linear layer over spliced frames, then ReLU and a precomputed norm."""

    def __init__(self, source):
        super().__init__()
        layer = source.conv
        self.dense = linear(layer.weight.flatten(1), layer.bias)
        self.gain, self.shift = map(own, gain_and_shift(source.norm))
        self.reach, self.gap, self.border = layer.padding[0], layer.dilation[0], "reflect"

    def forward(self, x):
        if self.reach:
            x = functional.pad(x, (0, 0, self.reach, self.reach), self.border)
            x = x.unfold(1, 2 * self.reach + 1, 1)[..., :: self.gap].flatten(2)
        return self.dense(x).relu() * self.gain + self.shift


class Cascade(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.bands, self.carry_first = nn.ModuleList(map(Frames, source.blocks)), False

    def forward(self, x):
        parts = list(x.chunk(SCALE, -1))
        carry = parts[0] if self.carry_first else 0
        for index, band in enumerate(self.bands, 1):
            parts[index] = carry = band(parts[index] + carry)
        return torch.cat(parts, -1)


class Gate(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.down, self.up = pointwise(source.conv1), pointwise(source.conv2)

    def forward(self, x):
        return self.up(self.down(x.mean(1)).relu()).sigmoid()


class Unit(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.body = nn.Sequential(
            Frames(source.tdnn1), Cascade(source.res2net_block), Frames(source.tdnn2)
        )
        self.gate = Gate(source.se_block)

    def forward(self, x):
        update = self.body(x)
        return torch.addcmul(x, update, self.gate(update)[:, None])


class Pool(nn.Module):
    """Attentive statistics; the utterance's context is projected once, not for each frame."""

    def __init__(self, source, bug):
        super().__init__()
        local, overall = source.tdnn.conv.weight[..., 0].split([JOINED, 2 * JOINED], 1)
        self.local, self.overall = linear(local), linear(overall, source.tdnn.conv.bias)
        self.gain, self.shift = map(own, gain_and_shift(source.tdnn.norm))
        self.score = pointwise(source.conv)
        self.axis = -1 if bug == "softmax_over_channels" else 1

    def forward(self, x):
        variance, mean = torch.var_mean(x, 1, correction=0)
        context = self.overall(torch.cat([mean, variance.clamp(EPS).sqrt()], -1))
        hidden = (self.local(x) + context[:, None]).relu() * self.gain + self.shift
        weights = self.score(hidden.tanh()).softmax(self.axis)
        mean = torch.einsum("btc,btc->bc", weights, x)
        variance = torch.einsum("btc,btc->bc", weights, (x - mean[:, None]).square())
        return torch.cat([mean, variance.clamp(EPS).sqrt()], -1)


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.front = Frames(reference.blocks[0])
        self.units = nn.ModuleList(map(Unit, reference.blocks[1:]))
        self.join, self.pool = Frames(reference.mfa), Pool(reference.asp, bug)
        (gain, shift), weight = gain_and_shift(reference.asp_bn), reference.fc.weight[..., 0]
        self.embed = linear(weight * gain, reference.fc.bias + weight @ shift)
        self.kept = slice(-1) if bug == "wrong_layers_joined" else slice(1, None)

    def forward(self, features):
        history = [self.front(features)]
        for unit in self.units:
            history.append(unit(history[-1]))
        return self.embed(self.pool(self.join(torch.cat(history[self.kept], -1))))[:, None]


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "zero_padding":
        port.front.border = "constant"
    if bug == "first_band_carried":
        port.units[0].body[1].carry_first = True
    if bug == "bias_not_loaded":
        port.units[1].gate.up.bias = None
    if bug == "dilation_ignored":
        for band in port.units[2].body[1].bands:
            band.reach = band.gap = 1
    if bug == "one_percent":
        scale_output(port.units[1].body[0].dense, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[2].body[2].dense, 45, 0.7)
    return port.eval()


PORT = Port(
    "ecapa",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 50, MELS, generator=generator(3008))],
    {
        "zero_padding": Bug("front", "It pads with zeros, not by reflection."),
        "first_band_carried": Bug("units.0.body.1", "The first band is added to the second."),
        "one_percent": Bug("units.1.body.0.dense", "The output is 1% too large."),
        "bias_not_loaded": Bug("units.1.gate.up", "The bias is missing."),
        "dilation_ignored": Bug("units.2.body.1.bands.0", "The dilation is one, not four."),
        "one_channel": Bug("units.2.body.2.dense", "Output channel 45 is 30% too small."),
        "wrong_layers_joined": Bug("", "It joins the front's output and drops the last unit's."),
        "softmax_over_channels": Bug("pool", "The softmax runs over channels, not time."),
    },
)
