"""A TCN on PatchTST's patches whose port folds weight norms and convolves by linear layers."""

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

SERIES, HISTORY, HORIZON, PATCH, STRIDE, KERNEL, EPS = 5, 64, 24, 8, 4, 3, 1e-5
WIDTHS, PATCHES = (32, 48, 48, 48), (HISTORY - PATCH) // STRIDE + 2


class ReversibleNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.affine_weight = nn.Parameter(torch.ones(SERIES))
        self.affine_bias = nn.Parameter(torch.zeros(SERIES))

    def forward(self, x, mean, deviation, mode):
        if mode == "norm":
            return (x - mean) / deviation * self.affine_weight + self.affine_bias
        return (x - self.affine_bias) / self.affine_weight * deviation + mean


class NormedConv(nn.Module):
    """A convolution with weight normalization, padded at both ends."""

    def __init__(self, inputs, outputs, dilation):
        super().__init__()
        self.weight_g = nn.Parameter(torch.ones(outputs, 1, 1))
        self.weight_v = nn.Parameter(torch.ones(outputs, inputs, KERNEL))
        self.bias, self.dilation = nn.Parameter(torch.zeros(outputs)), dilation

    def forward(self, x):
        weight = self.weight_g * self.weight_v / self.weight_v.norm(dim=(1, 2), keepdim=True)
        return functional.conv1d(
            x, weight, self.bias, padding=(KERNEL - 1) * self.dilation, dilation=self.dilation
        )


class Chomp(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[..., : -self.size].contiguous()


class TemporalBlock(nn.Module):
    def __init__(self, inputs, outputs, dilation):
        super().__init__()
        extra = (KERNEL - 1) * dilation
        self.net = nn.Sequential(
            NormedConv(inputs, outputs, dilation),
            Chomp(extra),
            nn.ReLU(),
            NormedConv(outputs, outputs, dilation),
            Chomp(extra),
            nn.ReLU(),
        )
        self.downsample = None if inputs == outputs else nn.Conv1d(inputs, outputs, 1)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.net(x) + (x if self.downsample is None else self.downsample(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.revin_layer = ReversibleNorm()
        self.padding_patch_layer = nn.ReplicationPad1d((0, STRIDE))
        self.W_P = nn.Linear(PATCH, WIDTHS[0])
        self.W_pos = nn.Parameter(torch.zeros(PATCHES, WIDTHS[0]))
        self.network = nn.Sequential(
            *(TemporalBlock(*WIDTHS[index : index + 2], 2**index) for index in range(3))
        )
        self.head = nn.Sequential(nn.Flatten(-2), nn.Linear(WIDTHS[-1] * PATCHES, HORIZON))

    def forward(self, history):
        mean = history.mean(1, keepdim=True)
        deviation = (history.var(1, keepdim=True, unbiased=False) + EPS).sqrt()
        x = self.revin_layer(history, mean, deviation, "norm").mT
        x = self.W_P(self.padding_patch_layer(x).unfold(-1, PATCH, STRIDE)) + self.W_pos
        x = self.network(x.flatten(0, 1).mT).unflatten(0, (-1, SERIES))
        return self.revin_layer(self.head(x).mT, mean, deviation, "denorm")


@torch.no_grad()
def make_reference():
    """The seeded model, with its gains near one."""
    model = seeded(Reference, 2007)
    for name, weight in model.named_parameters():
        if name.endswith(("weight_g", "affine_weight")):
            weight.tanh_().mul_(0.4).add_(1)
    return model


class Standardize(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gain, self.shift = own(source.affine_weight), own(source.affine_bias)
        self.correction = int(bug == "unbiased_variance")

    def forward(self, history):
        variance, level = torch.var_mean(history, 1, keepdim=True, correction=self.correction)
        spread = (variance + EPS).sqrt()
        return torch.addcmul(self.shift, history - level, self.gain / spread), level, spread


class Restore(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gain = own(1 / source.affine_weight)
        self.shift = own(
            -source.affine_bias * (1 if bug == "inverse_in_wrong_order" else self.gain)
        )

    def forward(self, x, level, spread):
        return level + spread * (x * self.gain + self.shift)


class Tokenize(nn.Module):
    """Cuts each series into patches; the result is batch, patches, series, channels."""

    def __init__(self, reference, bug):
        super().__init__()
        self.project = linear(reference.W_P.weight)
        self.places = own((reference.W_pos + reference.W_P.bias)[:, None])
        self.zeros = bug == "zero_padding"

    def forward(self, x):
        tail = x[:, -1:].expand(-1, STRIDE, -1)
        x = torch.cat([x, torch.zeros_like(tail) if self.zeros else tail], 1)
        return self.project(x.unfold(1, PATCH, STRIDE)) + self.places


class Delayed(nn.Module):
    """A causal convolution and ReLU, as one linear layer over delayed copies."""

    def __init__(self, source, axes=(1, 2)):
        super().__init__()
        weight = source.weight_g * functional.normalize(source.weight_v, dim=axes)
        self.dense = linear(weight.mT.flatten(1), source.bias)
        self.gap = source.dilation

    def forward(self, x):
        padded = functional.pad(x, (0, 0, 0, 0, (KERNEL - 1) * self.gap, 0))
        copies = [padded.narrow(1, tap * self.gap, x.shape[1]) for tap in range(KERNEL)]
        return self.dense(torch.cat(copies, -1)).relu()


class Step(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        axes = (0, 1) if (bug, index) == ("weight_norm_axis", 1) else (1, 2)
        self.first, self.second = Delayed(source.net[0], axes), Delayed(source.net[3])
        match = source.downsample
        self.bypass = nn.Identity() if match is None else linear(match.weight[..., 0], match.bias)

    def forward(self, x):
        return (self.bypass(x) + self.second(self.first(x))).relu()


class TimeMajor(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.standardize = Standardize(reference.revin_layer, bug)
        self.tokenize = Tokenize(reference, bug)
        self.steps = nn.Sequential(
            *(Step(source, index, bug) for index, source in enumerate(reference.network))
        )
        weight = reference.head[1].weight
        if bug != "head_weight_order":
            weight = weight.unflatten(1, (-1, PATCHES)).mT.flatten(1)
        self.forecast = linear(weight, reference.head[1].bias)
        self.restore = Restore(reference.revin_layer, bug)

    def forward(self, history):
        x, level, spread = self.standardize(history)
        x = self.steps(self.tokenize(x))
        return self.restore(self.forecast(x.transpose(1, 2).flatten(2)).mT, level, spread)


def make_port(reference, bug):
    port = TimeMajor(reference, bug)
    if bug == "dilation_grows_linearly":
        for index, step in enumerate(port.steps):
            step.first.gap = step.second.gap = index + 1
    if bug == "one_percent":
        scale_output(port.steps[0].bypass, 1.01)
    if bug == "one_channel":
        scale_channel(port.steps[1].second.dense, 13, 1.3)
    return port.eval()


def make_inputs():
    noise = torch.randn(2, HISTORY, SERIES, generator=generator(3007))
    seasons = (torch.arange(HISTORY)[:, None] / torch.arange(2, SERIES + 2)).sin()
    return [0.15 * noise.cumsum(1) + 0.2 * noise + seasons + torch.linspace(-1, 2, SERIES)]


PORT = Port(
    "tcn_forecaster",
    make_reference,
    make_port,
    make_inputs,
    {
        "unbiased_variance": Bug("standardize", "The variance is the unbiased one."),
        "zero_padding": Bug("tokenize", "The end is padded with zeros, not the last value."),
        "one_percent": Bug("steps.0.bypass", "The output is 1% too large."),
        "weight_norm_axis": Bug("steps.1.first.dense", "Weights are normed by tap, not by output."),
        "one_channel": Bug("steps.1.second.dense", "Output channel 13 is 30% too large."),
        "dilation_grows_linearly": Bug("steps.2.first", "The dilation is three, not four."),
        "head_weight_order": Bug("forecast", "The weight expects channels before patches."),
        "inverse_in_wrong_order": Bug(
            "restore", "The shift is removed after the gain, not before."
        ),
    },
)
