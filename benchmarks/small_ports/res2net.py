"""A Res2Net whose port folds the batch norms and regroups each block around its chain of filters."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    generator,
    scale_channel,
    scale_output,
    seeded,
)

# For each block: input channels, channels of a split, output channels and stride.
BLOCKS, SCALE, CLASSES = (
    ((32, 8, 64, 1), (64, 8, 64, 1), (64, 16, 128, 2), (128, 16, 128, 1)),
    4,
    30,
)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, outputs, stride):
        super().__init__()
        self.is_first = inputs != outputs
        self.conv1 = nn.Conv2d(inputs, SCALE * width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(SCALE * width)
        self.convs = nn.ModuleList(
            nn.Conv2d(width, width, 3, stride, 1, bias=False) for _ in range(SCALE - 1)
        )
        self.bns = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(SCALE - 1))
        self.conv3 = nn.Conv2d(SCALE * width, outputs, 1, bias=False)
        self.bn3, self.relu = nn.BatchNorm2d(outputs), nn.ReLU()
        if self.is_first:
            self.pool = nn.AvgPool2d(3, stride, 1)
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        splits, outputs = self.relu(self.bn1(self.conv1(x))).chunk(SCALE, 1), []
        for index, (layer, norm) in enumerate(zip(self.convs, self.bns, strict=True)):
            part = splits[index] if index == 0 or self.is_first else outputs[-1] + splits[index]
            outputs.append(self.relu(norm(layer(part))))
        outputs.append(self.pool(splits[-1]) if self.is_first else splits[-1])
        out = self.bn3(self.conv3(torch.cat(outputs, 1)))
        return self.relu(out + (self.downsample(x) if self.is_first else x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 32, 7, 2, 3, bias=False), nn.BatchNorm2d(32)
        self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(*(Bottleneck(*settings) for settings in BLOCKS[:2]))
        self.layer2 = nn.Sequential(*(Bottleneck(*settings) for settings in BLOCKS[2:]))
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(BLOCKS[-1][2], CLASSES)

    def forward(self, images):
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        return self.fc(self.avgpool(self.layer2(self.layer1(x))).flatten(1))


def folded(layer, norm, eps=None):
    gain = norm.weight * (norm.running_var + (eps or norm.eps)).rsqrt()
    weight, bias = layer.weight * gain[:, None, None, None], norm.bias - gain * norm.running_mean
    return conv(weight, bias, stride=layer.stride, padding=layer.padding)


class Stem(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.filter = folded(reference.conv1, reference.bn1)
        self.margins = (0, 1, 0, 1) if bug == "pool_padded_at_the_end" else (1, 1, 1, 1)

    def forward(self, images):
        x = self.filter(images.contiguous(memory_format=torch.channels_last)).relu()
        return functional.max_pool2d(functional.pad(x, self.margins), 3, 2)


class Fan(nn.Module):
    """The independent filters of a stage's first block, as one grouped convolution."""

    def __init__(self, block):
        super().__init__()
        parts = list(map(folded, block.convs, block.bns))
        self.filter = conv(
            torch.cat([part.weight for part in parts]),
            torch.cat([part.bias for part in parts]),
            stride=parts[0].stride,
            padding=1,
        )
        self.filter.groups, self.filter.in_channels = SCALE - 1, self.filter.out_channels
        self.count_padding = True

    def forward(self, x):
        active, rest = x.split(self.filter.in_channels, 1)
        rest = functional.avg_pool2d(
            rest, 3, self.filter.stride, 1, count_include_pad=self.count_padding
        )
        return torch.cat([self.filter(active).relu(), rest], 1)


class Chain(nn.Module):
    """Filters that each also read the result of the one before."""

    def __init__(self, block):
        super().__init__()
        self.filters = nn.ModuleList(map(folded, block.convs, block.bns))
        self.carry_raw = False

    def forward(self, x):
        parts, carried = list(x.chunk(SCALE, 1)), 0
        for index, layer in enumerate(self.filters):
            raw = layer(parts[index] + carried)
            parts[index] = raw.relu()
            carried = raw if self.carry_raw else parts[index]
        return torch.cat(parts, 1)


class Unit(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        eps = 1e-3 if (bug, index) == ("keras_epsilon", 1) else None
        self.enter = folded(block.conv1, block.bn1, eps)
        self.scales = Fan(block) if block.is_first else Chain(block)
        self.leave = folded(block.conv3, block.bn3)
        self.bypass = folded(*block.downsample) if block.is_first else nn.Identity()
        self.early_relu = (bug, index) == ("relu_before_the_sum", 3)

    def forward(self, x):
        shortcut = self.bypass(x)
        branch = self.leave(self.scales(self.enter(x).relu()))
        return shortcut + branch.relu() if self.early_relu else (shortcut + branch).relu()


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks = [*reference.layer1, *reference.layer2]
        self.stem = Stem(reference, bug)
        self.units = nn.Sequential(*(Unit(block, index, bug) for index, block in enumerate(blocks)))
        self.classify = conv(reference.fc.weight[:, :, None, None], reference.fc.bias)

    def forward(self, images):
        return self.classify(self.units(self.stem(images)).mean((2, 3), keepdim=True)).flatten(1)


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "carry_before_relu":
        port.units[1].scales.carry_raw = True
    if bug == "padding_not_counted":
        port.units[2].scales.count_padding = False
    if bug == "wrong_norm_folded":
        block = reference.layer2[1]
        port.units[3].scales.filters[2] = folded(block.convs[2], block.bns[1])
    if bug == "one_percent":
        scale_output(port.units[2].bypass, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[0].leave, 27, 1.3)
    return port.eval()


PORT = Port(
    "res2net",
    lambda: seeded(Reference, 2107),
    make_port,
    lambda: [torch.randn(2, 3, 48, 56, generator=generator(3107))],
    {
        "pool_padded_at_the_end": Bug("stem", "The pool pads only the right and the bottom."),
        "one_channel": Bug("units.0.leave", "Output channel 27 is 30% too large."),
        "keras_epsilon": Bug("units.1.enter", "The norm is folded with an epsilon of 1e-3."),
        "carry_before_relu": Bug("units.1.scales", "The next split gets the result before ReLU."),
        "one_percent": Bug("units.2.bypass", "The output is 1% too large."),
        "padding_not_counted": Bug("units.2.scales", "The average leaves out the padding."),
        "wrong_norm_folded": Bug("units.3.scales.filters.2", "It has the previous split's norm."),
        "relu_before_the_sum": Bug("units.3", "ReLU comes before the shortcut is added."),
    },
)
