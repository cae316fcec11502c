"""A ResNeXt whose port folds batch norms and runs grouped convolutions as batched products."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_linear,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

GROUPS = 8


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        width = outputs // 2
        self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, groups=GROUPS, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(Bottleneck(32, 64), Bottleneck(64, 64))
        self.layer2 = nn.Sequential(Bottleneck(64, 96, 2), Bottleneck(96, 96))
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(96, 30)

    def forward(self, images):
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        return self.fc(self.avgpool(self.layer2(self.layer1(x))).flatten(1))


def fold(layer, norm, scales_mean=True):
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    mean = norm.running_mean * gain if scales_mean else norm.running_mean
    return layer.weight * gain[:, None, None, None], norm.bias - mean


def folded_conv(layer, norm, scales_mean=True):
    return conv(*fold(layer, norm, scales_mean), stride=layer.stride, padding=layer.padding)


class Grouped(nn.Module):
    """A grouped 3x3 convolution, as one matrix product for each group."""

    def __init__(self, layer, norm):
        super().__init__()
        weight, bias = fold(layer, norm)
        self.weight, self.bias = own(weight.flatten(1)), own(bias)
        self.stride, self.interleaved = layer.stride[0], False

    def forward(self, x):
        if self.interleaved:
            x = x.unflatten(1, (-1, GROUPS)).transpose(1, 2).flatten(1, 2)
        patches = functional.unfold(x, 3, padding=1, stride=self.stride).unflatten(1, (GROUPS, -1))
        product = (self.weight.unflatten(0, (GROUPS, -1)) @ patches).flatten(1, 2)
        return (product + self.bias[:, None]).unflatten(2, (x.shape[2] // self.stride, -1))


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        scales_mean = not (bug == "mean_not_scaled" and index == 0)
        self.reduce = folded_conv(source.conv1, source.bn1)
        self.paths = Grouped(source.conv2, source.bn2)
        self.restore = folded_conv(source.conv3, source.bn3)
        self.bypass = nn.Identity()
        if source.downsample is not None:
            self.bypass = folded_conv(*source.downsample, scales_mean)
        self.early_relu = bug == "relu_before_sum" and index == 3

    def forward(self, x):
        change = self.restore(self.paths(self.reduce(x).relu()).relu())
        return (self.bypass(x) + (change.relu() if self.early_relu else change)).relu()


class Entry(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.filters = folded_conv(reference.conv1, reference.bn1)
        self.border = (0, 1, 0, 1) if bug == "pool_padded_at_end" else (1, 1, 1, 1)

    def forward(self, images):
        return functional.max_pool2d(functional.pad(self.filters(images).relu(), self.border), 3, 2)


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks = [*reference.layer1, *reference.layer2]
        self.entry = Entry(reference, bug)
        self.trunk = nn.Sequential(*(Unit(block, index, bug) for index, block in enumerate(blocks)))
        self.classes = copy_linear(reference.fc)

    def forward(self, images):
        return self.classes(self.trunk(self.entry(images)).mean((2, 3)))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "groups_interleaved":
        port.trunk[1].paths.interleaved = True
    if bug == "stride_on_first_convolution":
        port.trunk[2].reduce.stride, port.trunk[2].paths.stride = (2, 2), 1
    if bug == "no_classifier_bias":
        port.classes.bias = None
    if bug == "one_percent":
        scale_output(port.trunk[1].restore, 1.01)
    if bug == "one_channel":
        scale_channel(port.trunk[3].paths, 10, 0.7)
    return port.eval()


PORT = Port(
    "resnext",
    lambda: seeded(Reference, 408),
    make_port,
    lambda: [torch.randn(2, 3, 40, 40, generator=generator(508))],
    {
        "pool_padded_at_end": Bug("entry", "The pooling pads only the bottom and the right."),
        "mean_not_scaled": Bug("trunk.0.bypass", "The running mean is folded without the gain."),
        "groups_interleaved": Bug("trunk.1.paths", "Groups take every eighth channel, not a run."),
        "one_percent": Bug("trunk.1.restore", "The output is 1% too large."),
        "stride_on_first_convolution": Bug("trunk.2.reduce", "It takes the 3x3 layer's stride."),
        "one_channel": Bug("trunk.3.paths", "Output channel 10 is 30% too small."),
        "relu_before_sum": Bug("trunk.3", "The branch gets an extra ReLU before the sum."),
        "no_classifier_bias": Bug("classes", "The bias is not loaded."),
    },
)
