"""A ShuffleNet V2 whose port keeps channels last and folds batch norms into the convolutions."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

STEM, FIRST, SECOND, LAST = 16, 40, 80, 96


def pointwise(inputs, outputs):
    return [nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def depthwise(width, stride):
    return [nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False), nn.BatchNorm2d(width)]


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.stride, half = stride, outputs // 2
        if stride > 1:
            self.branch1 = nn.Sequential(*depthwise(inputs, stride), *pointwise(inputs, half))
        self.branch2 = nn.Sequential(
            *pointwise(inputs if stride > 1 else half, half),
            *depthwise(half, stride),
            *pointwise(half, half),
        )

    def forward(self, x):
        if self.stride == 1:
            kept, changed = x.chunk(2, 1)
            x = torch.cat([kept, self.branch2(changed)], 1)
        else:
            x = torch.cat([self.branch1(x), self.branch2(x)], 1)
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def stage(inputs, outputs):
    return nn.Sequential(
        InvertedResidual(inputs, outputs, 2), InvertedResidual(outputs, outputs, 1)
    )


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Sequential(
            nn.Conv2d(3, STEM, 3, 2, 1, bias=False), nn.BatchNorm2d(STEM), nn.ReLU()
        )
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.stage2 = stage(STEM, FIRST)
        self.stage3 = stage(FIRST, SECOND)
        self.conv5 = nn.Sequential(*pointwise(SECOND, LAST))
        self.fc = nn.Linear(LAST, 30)

    def forward(self, images):
        x = self.stage3(self.stage2(self.maxpool(self.conv1(images))))
        return self.fc(self.conv5(x).mean((2, 3)))


def fold(convolution, norm, eps=1e-5):
    """The weight and bias of a convolution followed by a batch norm."""
    gain = norm.weight * (norm.running_var + eps).rsqrt()
    return convolution.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


def folded_linear(convolution, norm, eps=1e-5):
    weight, bias = fold(convolution, norm, eps)
    return linear(weight.flatten(1), bias)


class Filter(nn.Module):
    """A folded 3x3 convolution on channels-last images."""

    def __init__(self, convolution, norm):
        super().__init__()
        self.weight, self.bias = map(own, fold(convolution, norm))
        self.stride, self.groups = convolution.stride, convolution.groups
        self.padding = (1, 1, 1, 1)

    def forward(self, x):
        x = functional.pad(x.permute(0, 3, 1, 2), self.padding)
        x = functional.conv2d(x, self.weight, self.bias, self.stride, groups=self.groups)
        return x.permute(0, 2, 3, 1)


class Entry(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.filter = Filter(source[0], source[1])

    def forward(self, images):
        x = self.filter(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return functional.max_pool2d(x, 3, 2, 1).permute(0, 2, 3, 1).relu()


class Bottleneck(nn.Module):
    def __init__(self, source, extra_relu):
        super().__init__()
        self.before = folded_linear(source[0], source[1])
        self.filter = Filter(source[3], source[4])
        self.after = folded_linear(source[5], source[6])
        self.extra_relu = extra_relu

    def forward(self, x):
        x = self.filter(self.before(x).relu())
        return self.after(x.relu() if self.extra_relu else x).relu()


class Weave(nn.Module):
    """Joins two halves and shuffles their channels in one step."""

    def __init__(self, inverse):
        super().__init__()
        self.inverse = inverse

    def forward(self, left, right):
        if self.inverse:
            return torch.cat([left, right], -1).unflatten(-1, (-1, 2)).mT.flatten(-2)
        return torch.stack([left, right], -1).flatten(-2)


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.side = None
        if source.stride > 1:
            side = source.branch1
            self.side = nn.Sequential(
                Filter(side[0], side[1]), folded_linear(side[2], side[3]), nn.ReLU()
            )
        self.main = Bottleneck(source.branch2, bug == "relu_after_depthwise" and index == 2)
        self.weave = Weave(bug == "inverse_shuffle" and index == 1)
        self.swapped = bug == "halves_swapped" and index == 3

    def forward(self, x):
        if self.side is not None:
            return self.weave(self.side(x), self.main(x))
        left, right = x.chunk(2, -1)
        if self.swapped:
            left, right = right, left
        return self.weave(left, self.main(right))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks = [*reference.stage2, *reference.stage3]
        self.entry = Entry(reference.conv1)
        self.units = nn.Sequential(*(Unit(s, i, bug) for i, s in enumerate(blocks)))
        eps = 1e-3 if bug == "folding_epsilon" else 1e-5
        self.widen = folded_linear(reference.conv5[0], reference.conv5[1], eps)
        self.classes = copy_linear(reference.fc)

    def forward(self, images):
        return self.classes(self.widen(self.units(self.entry(images))).relu().mean((1, 2)))


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "same_padding":
        port.units[0].side[0].padding = (0, 1, 0, 1)
    if bug == "kernel_transposed":
        port.units[3].main.filter.weight = own(port.units[3].main.filter.weight.mT)
    if bug == "one_percent":
        scale_output(port.units[2].side[1], 1.01)
    if bug == "one_channel":
        scale_channel(port.units[1].main.filter, 6, 1.3)
    return port.eval()


PORT = Port(
    "shufflenet",
    lambda: seeded(Reference, 203),
    make_port,
    lambda: [torch.randn(2, 3, 64, 64, generator=generator(303))],
    {
        "same_padding": Bug("units.0.side.0", "It pads only below and right, as TensorFlow does."),
        "one_channel": Bug("units.1.main.filter", "Output channel 6 is 30% too large."),
        "inverse_shuffle": Bug("units.1.weave", "The shuffle's two axes are exchanged."),
        "one_percent": Bug("units.2.side.1", "The output is 1% too large."),
        "relu_after_depthwise": Bug("units.2.main", "A ReLU follows the depthwise convolution."),
        "halves_swapped": Bug("units.3", "The wrong half of the channels enters the branch."),
        "kernel_transposed": Bug("units.3.main.filter", "The kernel's two axes are exchanged."),
        "folding_epsilon": Bug("widen", "The norm is folded with epsilon 1e-3, not 1e-5."),
    },
)
