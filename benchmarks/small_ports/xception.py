"""An Xception whose port folds batch norms and writes 1x1 convolutions as products."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_linear,
    filled,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

EPS = 1e-3


class SeparableConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs, bias=False)
        self.pointwise = nn.Conv2d(inputs, outputs, 1, bias=False)

    def forward(self, x):
        return self.pointwise(self.conv1(x))


class Block(nn.Module):
    def __init__(self, widths, stride, start_with_relu=True):
        super().__init__()
        layers = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.ReLU(), SeparableConv(inputs, outputs), nn.BatchNorm2d(outputs, EPS)]
        self.rep = nn.Sequential(*(layers if start_with_relu else layers[1:]))
        self.skip = None
        if stride > 1:
            self.rep.append(nn.MaxPool2d(3, stride, 1))
            self.skip = nn.Conv2d(widths[0], widths[-1], 1, stride, bias=False)
            self.skipbn = nn.BatchNorm2d(widths[-1], EPS)

    def forward(self, x):
        return self.rep(x) + (x if self.skip is None else self.skipbn(self.skip(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, 2, bias=False)
        self.bn1 = nn.BatchNorm2d(16, EPS)
        self.act1 = nn.ReLU()
        self.conv2 = nn.Conv2d(16, 32, 3, bias=False)
        self.bn2 = nn.BatchNorm2d(32, EPS)
        self.act2 = nn.ReLU()
        self.block1 = Block((32, 48, 48), 2, start_with_relu=False)
        self.block2 = Block((48, 48, 48, 48), 1)
        self.block3 = Block((48, 48, 48, 48), 1)
        self.block4 = Block((48, 48, 64), 2)
        self.conv3 = SeparableConv(64, 80)
        self.bn3 = nn.BatchNorm2d(80, EPS)
        self.act3 = nn.ReLU()
        self.conv4 = SeparableConv(80, 96)
        self.bn4 = nn.BatchNorm2d(96, EPS)
        self.act4 = nn.ReLU()
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(96, 20)

    def forward(self, images):
        x = self.act1(self.bn1(self.conv1(images)))
        x = self.act2(self.bn2(self.conv2(x)))
        x = self.block4(self.block3(self.block2(self.block1(x))))
        x = self.act3(self.bn3(self.conv3(x)))
        x = self.act4(self.bn4(self.conv4(x)))
        return self.fc(self.global_pool(x).flatten(1))


def fold(source, norm, eps=EPS):
    """The weight and bias of a convolution followed by a batch norm."""
    gain = norm.weight * torch.rsqrt(norm.running_var + eps)
    return source.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


class Pointwise(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = own(weight.flatten(1).T), own(bias)

    def forward(self, x):
        return torch.einsum("bihw,io->bohw", x, self.weight) + self.bias[:, None, None]


class Split(nn.Module):
    """A depthwise convolution, then a pointwise one that includes the batch norm."""

    def __init__(self, source, norm, inner_relu=False):
        super().__init__()
        kernel = source.conv1.weight
        self.space = filled(
            nn.Conv2d(len(kernel), len(kernel), 3, padding=1, groups=len(kernel), device="meta"),
            kernel,
            None,
        )
        self.colour = Pointwise(*fold(source.pointwise, norm))
        self.inner_relu = inner_relu

    def forward(self, x):
        x = self.space(x)
        return self.colour(x.relu() if self.inner_relu else x)


def splits(block):
    return nn.ModuleList(
        Split(layer, following)
        for layer, following in pairwise(block.rep)
        if isinstance(layer, SeparableConv)
    )


class Halve(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill = fill

    def forward(self, x):
        return functional.max_pool2d(functional.pad(x, (1, 1, 1, 1), value=self.fill), 3, 2)


class Descend(nn.Module):
    def __init__(self, block, zero_padding=False, averaged_skip=False):
        super().__init__()
        self.first, self.second = splits(block)
        self.halve = Halve(0.0 if zero_padding else -torch.inf)
        self.bypass = Pointwise(*fold(block.skip, block.skipbn))
        self.rectify, self.averaged_skip = isinstance(block.rep[0], nn.ReLU), averaged_skip

    def forward(self, x):
        main = self.halve(self.second(self.first(x.relu() if self.rectify else x).relu()))
        small = functional.avg_pool2d(x, 2) if self.averaged_skip else x[:, :, ::2, ::2]
        return main + self.bypass(small)


class Level(nn.Module):
    def __init__(self, block, rectified_skip=False):
        super().__init__()
        self.units, self.rectified_skip = splits(block), rectified_skip

    def forward(self, x):
        skip = x.relu() if self.rectified_skip else x
        for unit in self.units:
            x = unit(x.relu())
        return x + skip


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        eps = 1e-5 if bug == "default_eps" else EPS
        self.entry = nn.Sequential(
            conv(*fold(reference.conv1, reference.bn1), stride=2),
            nn.ReLU(),
            conv(*fold(reference.conv2, reference.bn2, eps)),
            nn.ReLU(),
            Descend(reference.block1, zero_padding=bug == "pool_pads_zeros"),
        )
        self.middle = nn.Sequential(
            Level(reference.block2), Level(reference.block3, bug == "rectified_skip")
        )
        self.exit = nn.Sequential(
            Descend(reference.block4, averaged_skip=bug == "averaged_skip"),
            Split(reference.conv3, reference.bn3),
            nn.ReLU(),
            Split(reference.conv4, reference.bn4, bug == "relu_after_depthwise"),
            nn.ReLU(),
        )
        self.classes = copy_linear(reference.fc)

    def forward(self, images):
        return self.classes(self.exit(self.middle(self.entry(images))).mean((2, 3)))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "kernel_transposed":
        layer = port.middle[0].units[1].space
        layer.weight = own(layer.weight.mT)
    if bug == "one_percent":
        scale_output(port.middle[1].units[2].colour, 1.01)
    if bug == "one_channel":
        scale_channel(port.exit[0].bypass, 22, 1.3, axis=1)
    return port.eval()


PORT = Port(
    "xception",
    lambda: seeded(Reference, 803),
    make_port,
    lambda: [torch.randn(2, 3, 37, 37, generator=generator(903))],
    {
        "default_eps": Bug("entry.2", "The batch norm is folded with epsilon 1e-5, not 1e-3."),
        "pool_pads_zeros": Bug("entry.4.halve", "The pool pads with zeros, not minus infinity."),
        "kernel_transposed": Bug("middle.0.units.1.space", "Kernel rows and columns are swapped."),
        "rectified_skip": Bug("middle.1", "The first ReLU also acts on the residual."),
        "one_percent": Bug("middle.1.units.2.colour", "The output is 1% too large."),
        "averaged_skip": Bug("exit.0", "The shortcut averages squares instead of striding."),
        "one_channel": Bug("exit.0.bypass", "Output channel 22 is 30% too large."),
        "relu_after_depthwise": Bug("exit.3", "An extra ReLU follows the depthwise convolution."),
    },
)
