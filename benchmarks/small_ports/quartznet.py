"""A QuartzNet whose port keeps channels last and folds batch norms into linear layers."""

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

MELS, LETTERS, EPS = 32, 29, 1e-3


class MaskedConv(nn.Module):
    def __init__(self, inputs, outputs, kernel=1, stride=1, dilation=1, groups=1):
        super().__init__()
        padding = dilation * (kernel // 2)
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, padding, dilation, groups, False)

    def forward(self, x, lengths):
        beyond = torch.arange(x.shape[2]) >= lengths[:, None]
        return self.conv(x.masked_fill(beyond[:, None], 0)), (lengths - 1) // self.conv.stride[
            0
        ] + 1


def run_layers(layers, x, lengths):
    for layer in layers:
        if isinstance(layer, MaskedConv):
            x, lengths = layer(x, lengths)
        else:
            x = layer(x)
    return x, lengths


class JasperBlock(nn.Module):
    def __init__(self, inputs, outputs, kernel, repeat=1, stride=1, dilation=1):
        super().__init__()
        self.mconv, self.res = nn.ModuleList(), None
        for index in range(repeat):
            width = outputs if index else inputs
            if index:
                self.mconv.append(nn.ReLU())
            if kernel > 1:
                self.mconv.append(MaskedConv(width, width, kernel, stride, dilation, width))
            self.mconv.extend([MaskedConv(width, outputs), nn.BatchNorm1d(outputs, EPS)])
        if repeat > 1:
            self.res = nn.ModuleList([MaskedConv(inputs, outputs), nn.BatchNorm1d(outputs, EPS)])
        self.mout = nn.ReLU()

    def forward(self, x, lengths):
        out, new_lengths = run_layers(self.mconv, x, lengths)
        if self.res is not None:
            out = out + run_layers(self.res, x, lengths)[0]
        return self.mout(out), new_lengths


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(
            [
                JasperBlock(MELS, 48, 5, stride=2),
                JasperBlock(48, 48, 5, repeat=2),
                JasperBlock(48, 48, 7, repeat=2),
                JasperBlock(48, 64, 9, repeat=2),
                JasperBlock(64, 64, 9, dilation=2),
                JasperBlock(64, 96, 1),
            ]
        )
        self.decoder = nn.Conv1d(96, LETTERS, 1)

    def forward(self, features, lengths):
        x = features
        for block in self.encoder:
            x, lengths = block(x, lengths)
        return self.decoder(x).transpose(1, 2).log_softmax(-1)


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 704), generator(2704)
    for module in reference.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=random)
            module.running_mean.normal_(0, 0.2, generator=random)
            module.running_var.uniform_(0.3, 1.2, generator=random)
    return reference


def folded(pointwise, norm, eps=EPS):
    gain = norm.weight / (norm.running_var + eps).sqrt()
    weight = pointwise.conv.weight[..., 0] * gain[:, None]
    return linear(weight, norm.bias - norm.running_mean * gain)


class TimeFilter(nn.Module):
    """A depthwise convolution over the middle axis, as a weighted sum of windows."""

    def __init__(self, source):
        super().__init__()
        self.taps = own(source.conv.weight[:, 0])
        self.stride, self.dilation = source.conv.stride[0], source.conv.dilation[0]

    def forward(self, x):
        reach = self.dilation * (self.taps.shape[1] // 2)
        windows = functional.pad(x, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, self.stride)
        return torch.einsum("btck,ck->btc", windows[..., :: self.dilation], self.taps)


class Separable(nn.Module):
    def __init__(self, depthwise, pointwise, norm):
        super().__init__()
        self.time = TimeFilter(depthwise)
        self.channels = folded(pointwise, norm)
        self.masked = True

    def forward(self, x, keep_in, keep_out):
        return self.channels(self.time(x * keep_in if self.masked else x) * keep_out)


class Residual(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        layers = list(source.mconv)
        self.first, self.second = Separable(*layers[:3]), Separable(*layers[4:])
        self.shortcut = folded(*source.res)
        self.early_relu = bug == "relu_before_sum" and index == 1

    def forward(self, x, keep):
        out = self.second(self.first(x, keep, keep).relu(), keep, keep)
        skip = self.shortcut(x * keep)
        return out.relu() + skip if self.early_relu else (out + skip).relu()


class Recogniser(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        opening, *middle, dilated, closing = reference.encoder
        self.opening = Separable(*opening.mconv)
        self.middle = nn.ModuleList(
            Residual(block, index, bug) for index, block in enumerate(middle)
        )
        self.dilated = Separable(*dilated.mconv)
        self.letters = nn.Sequential(
            folded(*closing.mconv),
            nn.ReLU(),
            linear(reference.decoder.weight[..., 0], reference.decoder.bias),
        )
        self.round_up = 0 if bug == "length_rounded_down" else 1

    def forward(self, features, lengths):
        steps = torch.arange(features.shape[2])[:, None]
        full = steps < lengths[:, None, None]
        keep = steps[: (len(steps) + 1) // 2] < (lengths[:, None, None] + self.round_up) // 2
        x = self.opening(features.mT, full, keep).relu()
        for block in self.middle:
            x = block(x, keep)
        return self.letters(self.dilated(x, keep, keep).relu() * keep).log_softmax(-1)


def make_port(reference, bug):
    port = Recogniser(reference, bug)
    if bug == "taps_reversed":
        port.middle[0].second.time.taps = own(port.middle[0].second.time.taps.flip(1))
    if bug == "default_epsilon":
        port.middle[1].shortcut = folded(*reference.encoder[2].res, eps=1e-5)
    if bug == "padding_not_masked":
        port.middle[2].second.masked = False
    if bug == "dilation_dropped":
        port.dilated.time.dilation = 1
    if bug == "one_percent":
        scale_output(port.middle[0].first.channels, 1.01)
    if bug == "one_channel":
        scale_channel(port.middle[2].shortcut, 40, 0.7)
    return port.eval()


PORT = Port(
    "quartznet",
    make_reference,
    make_port,
    lambda: [torch.randn(2, MELS, 44, generator=generator(1704)), torch.tensor([44, 35])],
    {
        "length_rounded_down": Bug("", "Lengths are halved rounding down, not up."),
        "one_percent": Bug("middle.0.first.channels", "The output is 1% too large."),
        "taps_reversed": Bug("middle.0.second.time", "The kernel is reversed in time."),
        "default_epsilon": Bug("middle.1.shortcut", "The norm is folded with 1e-5, not 1e-3."),
        "relu_before_sum": Bug("middle.1", "The ReLU comes before the residual sum."),
        "padding_not_masked": Bug("middle.2.second", "Padded frames reach the time filter."),
        "one_channel": Bug("middle.2.shortcut", "Output channel 40 is 30% too small."),
        "dilation_dropped": Bug("dilated.time", "The dilation is 1, not 2."),
    },
)
