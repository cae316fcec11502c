"""A SqueezeNet whose port keeps channels last and uses linear layers for 1x1 convolutions."""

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


class Fire(nn.Module):
    def __init__(self, inputs, squeezed, expanded):
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, squeezed, 1)
        self.squeeze_activation = nn.ReLU(inplace=True)
        self.expand1x1 = nn.Conv2d(squeezed, expanded, 1)
        self.expand1x1_activation = nn.ReLU(inplace=True)
        self.expand3x3 = nn.Conv2d(squeezed, expanded, 3, padding=1)
        self.expand3x3_activation = nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.squeeze_activation(self.squeeze(x))
        narrow = self.expand1x1_activation(self.expand1x1(x))
        return torch.cat([narrow, self.expand3x3_activation(self.expand3x3(x))], 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 32, 3, 2),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            Fire(32, 12, 24),
            Fire(48, 12, 24),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            Fire(48, 20, 40),
            Fire(80, 20, 40),
        )
        self.classifier = nn.Sequential(
            nn.Dropout(0.5), nn.Conv2d(80, 30, 1), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)
        )

    def forward(self, images):
        return self.classifier(self.features(images)).flatten(1)


def pointwise(source):
    return linear(source.weight.flatten(1), source.bias)


class Spatial(nn.Module):
    """A convolution with channels last and a kernel of rows, columns, inputs and outputs."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight.permute(2, 3, 1, 0)), own(source.bias)
        self.stride, self.border, self.fill = source.stride, source.padding[0], "constant"

    def forward(self, x):
        x = functional.pad(x.permute(0, 3, 1, 2), (self.border,) * 4, self.fill)
        x = functional.conv2d(x, self.weight.permute(3, 2, 0, 1), self.bias, self.stride)
        return x.permute(0, 2, 3, 1)


class Shrink(nn.Module):
    """Max pooling of non-negative maps, padded at the end so that no row or column is lost."""

    def __init__(self, rounds_down=False):
        super().__init__()
        self.rounds_down = rounds_down

    def forward(self, x):
        if not self.rounds_down:
            x = functional.pad(x, (0, 0, 0, 1 - x.shape[2] % 2, 0, 1 - x.shape[1] % 2))
        return x.unfold(1, 3, 2).unfold(2, 3, 2).amax((-2, -1))


class Burst(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.reduce = pointwise(source.squeeze)
        self.point = pointwise(source.expand1x1)
        self.area = Spatial(source.expand3x3)
        self.area_first = bug == "branches_swapped" and index == 4

    def forward(self, x):
        x = self.reduce(x).relu()
        branches = [self.point(x), self.area(x)]
        return torch.cat(branches[::-1] if self.area_first else branches, -1).relu()


class Vote(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.classes = pointwise(source)
        self.pools_first = bug == "pooled_before_relu"

    def forward(self, x):
        x = self.classes(x)
        return x.mean((1, 2)).relu() if self.pools_first else x.relu().mean((1, 2))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layers = reference.features
        self.entry = Spatial(layers[0])
        self.fine = nn.Sequential(Shrink(), *(Burst(layers[at], at, bug) for at in (3, 4)))
        self.coarse = nn.Sequential(
            Shrink(bug == "pool_rounds_down"), *(Burst(layers[at], at, bug) for at in (6, 7))
        )
        self.vote = Vote(reference.classifier[1], bug)

    def forward(self, images):
        return self.vote(self.coarse(self.fine(self.entry(images.permute(0, 2, 3, 1)).relu())))


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "colours_reversed":
        port.entry.weight = own(port.entry.weight.flip(2))
    if bug == "kernel_axes_swapped":
        port.coarse[1].area.weight = own(port.coarse[1].area.weight.transpose(0, 1))
    if bug == "edge_padding":
        port.coarse[2].area.fill = "replicate"
    if bug == "one_percent":
        scale_output(port.fine[2].reduce, 1.01)
    if bug == "one_channel":
        scale_channel(port.fine[1].area, 5, 1.3, axis=3)
    return port.eval()


PORT = Port(
    "squeezenet",
    lambda: seeded(Reference, 404),
    make_port,
    lambda: [torch.randn(2, 3, 42, 42, generator=generator(504))],
    {
        "colours_reversed": Bug("entry", "The kernel expects blue, green and red in that order."),
        "one_channel": Bug("fine.1.area", "Output channel 5 is 30% too large."),
        "one_percent": Bug("fine.2.reduce", "The output is 1% too large."),
        "branches_swapped": Bug("fine.2", "The branches are joined in the wrong order."),
        "pool_rounds_down": Bug("coarse.0", "The pooled size is rounded down, not up."),
        "kernel_axes_swapped": Bug("coarse.1.area", "The kernel's rows and columns are swapped."),
        "edge_padding": Bug("coarse.2.area", "The border repeats the edge instead of being zero."),
        "pooled_before_relu": Bug("vote", "The mean is taken before the ReLU, not after it."),
    },
)
