"""A ResNet whose port folds each batch norm into the convolution before it."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import conv, copy_linear, generator, scale_channel, scale_output, seeded


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride != 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(BasicBlock(32, 32, 1), BasicBlock(32, 32, 1))
        self.layer2 = nn.Sequential(BasicBlock(32, 64, 2), BasicBlock(64, 64, 1))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, 20)

    def forward(self, images):
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        return self.fc(self.avgpool(self.layer2(self.layer1(x))).flatten(1))


def fold(source, norm, eps=1e-5):
    """One convolution that computes `norm(source(x))`."""
    gain = norm.weight / (norm.running_var + eps).sqrt()
    weight = source.weight * gain[:, None, None, None]
    bias = norm.bias - norm.running_mean * gain
    return conv(weight, bias, stride=source.stride, padding=source.padding)


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        eps = 1e-3 if bug == "wrong_eps" and index == 1 else 1e-5
        self.first = fold(source.conv1, source.bn1, eps)
        self.second = fold(source.conv2, source.bn2)
        self.shortcut = None if source.downsample is None else fold(*source.downsample)
        self.early_relu = bug == "relu_before_residual" and index == 1

    def forward(self, x):
        skip = x if self.shortcut is None else self.shortcut(x)
        branch = self.second(self.first(x).relu())
        if self.early_relu:
            return skip + branch.relu()
        return (skip + branch).relu()


class Stem(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.filter = fold(reference.conv1, reference.bn1)
        self.pad_end = bug == "pool_padding"

    def forward(self, images):
        x = self.filter(images).relu()
        if self.pad_end:
            return functional.max_pool2d(x, 3, 2, ceil_mode=True)
        return functional.max_pool2d(x, 3, 2, padding=1)


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.stem = Stem(reference, bug)
        blocks = [*reference.layer1, *reference.layer2]
        self.units = nn.Sequential(*(Unit(block, i, bug) for i, block in enumerate(blocks)))
        self.classifier = copy_linear(reference.fc)
        self.max_pool = bug == "max_for_mean"

    def forward(self, images):
        x = self.units(self.stem(images))
        return self.classifier(x.amax((2, 3)) if self.max_pool else x.mean((2, 3)))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "neighbour_weights":
        port.units[3].second = fold(reference.layer2[0].conv2, reference.layer2[0].bn2)
    if bug == "dropped_bias":
        port.units[2].shortcut.bias = None
    if bug == "transposed_kernel":
        first = port.units[0].first
        port.units[0].first = conv(first.weight.transpose(2, 3), first.bias, padding=1)
    if bug == "one_percent":
        scale_output(port.units[2].first, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[0].second, 5, 1.3)
    return port.eval()


PORT = Port(
    "resnet",
    lambda: seeded(Reference, 1),
    make_port,
    lambda: [torch.randn(2, 3, 16, 16, generator=generator(101))],
    {
        "pool_padding": Bug("stem", "The max pool pads only the bottom and the right."),
        "transposed_kernel": Bug("units.0.first", "The kernel's height and width are swapped."),
        "one_channel": Bug("units.0.second", "Output channel 5 is 30% too large."),
        "wrong_eps": Bug("units.1.first", "The batch norm is folded with eps 1e-3, not 1e-5."),
        "relu_before_residual": Bug("units.1", "The last ReLU comes before the residual sum."),
        "dropped_bias": Bug("units.2.shortcut", "The bias that folding produces is dropped."),
        "one_percent": Bug("units.2.first", "The output is 1% too large."),
        "neighbour_weights": Bug("units.3.second", "It has the previous block's weights."),
        "max_for_mean": Bug("", "The global pool takes the maximum, not the mean."),
    },
)
