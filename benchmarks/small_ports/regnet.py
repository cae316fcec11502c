"""A RegNetY whose port folds the batch norms and runs squeeze-and-excitation with linear layers."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    filled,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

GROUP_WIDTH = 8


def convolution(inputs, outputs, kernel, stride=1, groups=1, relu=True):
    layers = [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    if relu:
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers)


class SqueezeExcitation(nn.Module):
    def __init__(self, width, squeezed):
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(width, squeezed, 1)
        self.activation = nn.ReLU()
        self.fc2 = nn.Conv2d(squeezed, width, 1)
        self.scale_activation = nn.Sigmoid()

    def forward(self, x):
        return x * self.scale_activation(self.fc2(self.activation(self.fc1(self.avgpool(x)))))


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.proj = convolution(inputs, outputs, 1, stride, relu=False) if stride != 1 else None
        self.f = nn.Sequential(
            OrderedDict(
                a=convolution(inputs, outputs, 1),
                b=convolution(outputs, outputs, 3, stride, outputs // GROUP_WIDTH),
                se=SqueezeExcitation(outputs, inputs // 4),
                c=convolution(outputs, outputs, 1, relu=False),
            )
        )
        self.activation = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.activation((x if self.proj is None else self.proj(x)) + self.f(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = convolution(3, 32, 3, 2)
        self.trunk_output = nn.Sequential(
            nn.Sequential(Bottleneck(32, 48, 2), Bottleneck(48, 48, 1)),
            nn.Sequential(Bottleneck(48, 64, 2), Bottleneck(64, 64, 1)),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, 24)

    def forward(self, images):
        return self.fc(self.avgpool(self.trunk_output(self.stem(images))).flatten(1))


@torch.no_grad()
def make_reference():
    """Shrink the convolutions and their statistics together, as weight decay does."""
    reference = seeded(Reference, 34)
    for module in reference.modules():
        if isinstance(module, nn.Conv2d) and module.bias is None:
            module.weight *= 0.2
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean *= 0.2
            module.running_var *= 0.2**2
    return reference


def fold(layers, eps=1e-5):
    """One convolution in place of a convolution and its batch norm."""
    source, norm = layers[0], layers[1]
    gain = norm.weight * (norm.running_var + eps).rsqrt()
    folded = nn.Conv2d(
        source.in_channels,
        source.out_channels,
        source.kernel_size,
        source.stride,
        source.padding,
        groups=source.groups,
        device="meta",
    )
    return filled(
        folded, source.weight * gain.view(-1, 1, 1, 1), norm.bias - gain * norm.running_mean
    )


class Gate(nn.Module):
    """The factor of each channel; the caller multiplies by it."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.squeeze = linear(source.fc1.weight.flatten(1), source.fc1.bias)
        self.excite = linear(source.fc2.weight.flatten(1), source.fc2.bias)
        hard = bug == "hard_sigmoid" and index == 1
        self.squash = functional.hardsigmoid if hard else torch.sigmoid

    def forward(self, x):
        return self.squash(self.excite(self.squeeze(x.mean((2, 3))).relu()))


class Cell(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.enter = fold(source.f.a)
        self.spatial = fold(source.f.b)
        self.gate = Gate(source.f.se, index, bug)
        self.leave = fold(source.f.c, 1e-3 if bug == "wrong_eps" and index == 2 else 1e-5)
        self.skip = None if source.proj is None else fold(source.proj)
        self.no_relu = bug == "no_relu_after_sum" and index == 2

    def forward(self, x):
        y = self.spatial(self.enter(x).relu()).relu()
        y = self.leave(y * self.gate(y)[:, :, None, None])
        y = y + (x if self.skip is None else self.skip(x))
        return y if self.no_relu else y.relu()


class Deployed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = fold(reference.stem)
        blocks = [block for stage in reference.trunk_output for block in stage]
        self.cells = nn.ModuleList(Cell(block, i, bug) for i, block in enumerate(blocks))
        self.scores = copy_linear(reference.fc)

    def forward(self, images):
        x = self.entry(images).relu()
        for cell in self.cells:
            x = cell(x)
        return self.scores(x.mean((2, 3)))


def make_port(reference, bug):
    port = Deployed(reference, bug)
    if bug == "reflect_padding":
        port.cells[0].spatial.padding_mode = "reflect"
    if bug == "neighbour_weights":
        port.cells[3].spatial.load_state_dict(port.cells[2].spatial.state_dict())
    if bug == "transposed_weight":
        layer = port.cells[3].enter
        filled(layer, layer.weight.transpose(0, 1), layer.bias)
    if bug == "one_percent":
        scale_output(port.cells[0].skip, 1.01)
    if bug == "one_channel":
        scale_channel(port.cells[1].leave, 22, 1.3)
    return port.eval()


PORT = Port(
    "regnet",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 32, 32, generator=generator(134))],
    {
        "reflect_padding": Bug(
            "cells.0.spatial", "The padding reflects the input and is not zeros."
        ),
        "one_percent": Bug("cells.0.skip", "The output is 1% too large."),
        "hard_sigmoid": Bug("cells.1.gate", "The gate uses a hard sigmoid."),
        "one_channel": Bug("cells.1.leave", "Output channel 22 is 30% too large."),
        "wrong_eps": Bug("cells.2.leave", "The batch norm is folded with eps 1e-3, not 1e-5."),
        "no_relu_after_sum": Bug("cells.2", "The ReLU after the residual sum is omitted."),
        "transposed_weight": Bug("cells.3.enter", "The input and output channels are swapped."),
        "neighbour_weights": Bug("cells.3.spatial", "It has the previous block's weights."),
    },
)
