"""A feature pyramid on a residual network, whose port folds batch norms and groups by level."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    generator,
    scale_channel,
    scale_output,
    seeded,
)

STEM, WIDTHS, PYRAMID = 32, (32, 48, 64, 96), 32


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU()
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(y + (x if self.downsample is None else self.downsample(x)))


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, STEM, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(STEM)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layers = nn.ModuleList(map(BasicBlock, (STEM, *WIDTHS[:-1]), WIDTHS, (1, 2, 2, 2)))

    def forward(self, images):
        x = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        features = []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        return features


class FeaturePyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner_blocks = nn.ModuleList(nn.Conv2d(width, PYRAMID, 1) for width in WIDTHS)
        self.layer_blocks = nn.ModuleList(nn.Conv2d(PYRAMID, PYRAMID, 3, 1, 1) for _ in WIDTHS)
        self.extra_blocks = nn.MaxPool2d(1, 2)

    def forward(self, features):
        inner = self.inner_blocks[-1](features[-1])
        results = [self.layer_blocks[-1](inner)]
        for index in reversed(range(len(features) - 1)):
            lateral = self.inner_blocks[index](features[index])
            inner = lateral + functional.interpolate(inner, lateral.shape[2:], mode="nearest")
            results.insert(0, self.layer_blocks[index](inner))
        return (*results, self.extra_blocks(results[-1]))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = Body()
        self.fpn = FeaturePyramid()

    def forward(self, images):
        return self.fpn(self.body(images))


def folded(layer, norm, centred=True):
    """One convolution that does the work of a convolution and its batch norm."""
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv(
        layer.weight * gain[:, None, None, None],
        norm.bias - norm.running_mean * gain if centred else norm.bias,
        stride=layer.stride,
        padding=layer.padding,
    )


class Entry(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.filter = folded(source.conv1, source.bn1)
        self.border = (0, 1, 0, 1) if bug == "same_padding_in_pool" else (1, 1, 1, 1)

    def forward(self, images):
        x = functional.pad(self.filter(images).relu(), self.border)
        return functional.max_pool2d(x, 3, 2)


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.shortcut = nn.Identity()
        if source.downsample is not None:
            centred = bug != "running_mean_dropped" or index != 2
            self.shortcut = folded(*source.downsample, centred)
        self.branch = nn.Sequential(
            folded(source.conv1, source.bn1), nn.ReLU(), folded(source.conv2, source.bn2)
        )
        self.early_relu = bug == "relu_before_sum" and index == 3

    def forward(self, x):
        skip, y = self.shortcut(x), self.branch(x)
        return skip + y.relu() if self.early_relu else (skip + y).relu()


class Double(nn.Module):
    def __init__(self, bilinear):
        super().__init__()
        self.bilinear = bilinear

    def forward(self, x):
        if self.bilinear:
            return functional.interpolate(x, scale_factor=2, mode="bilinear")
        return x.repeat_interleave(2, 2).repeat_interleave(2, 3)


class Level(nn.Module):
    """Returns the map for the next finer level, and this level's output."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.side = copy_conv(source.inner_blocks[index])
        if index < len(WIDTHS) - 1:
            self.enlarge = Double(bug == "bilinear_for_nearest" and index == 2)
        self.smooth = copy_conv(source.layer_blocks[index])
        self.pass_smoothed = bug == "smoothed_map_passed_down" and index == 1

    def forward(self, feature, above):
        merged = self.side(feature)
        if above is not None:
            merged = merged + self.enlarge(above)
        output = self.smooth(merged)
        return (output if self.pass_smoothed else merged), output


class Coarsest(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.pooled = bug == "pooled_for_subsampled"

    def forward(self, x):
        return functional.max_pool2d(x, 2) if self.pooled else x[:, :, ::2, ::2]


class ByLevel(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = Entry(reference.body, bug)
        self.rise = nn.ModuleList(
            Unit(block, index, bug) for index, block in enumerate(reference.body.layers)
        )
        self.fall = nn.ModuleList(
            Level(reference.fpn, index, bug) for index in reversed(range(len(WIDTHS)))
        )
        self.coarsest = Coarsest(bug)

    def forward(self, images):
        features = [self.entry(images.contiguous(memory_format=torch.channels_last))]
        for unit in self.rise:
            features.append(unit(features[-1]))
        above, outputs = None, []
        for level in self.fall:
            above, output = level(features.pop(), above)
            outputs.append(output)
        return (*reversed(outputs), self.coarsest(outputs[0]))


def make_port(reference, bug):
    port = ByLevel(reference, bug)
    if bug == "one_percent":
        scale_output(port.fall[1].side, 1.01)
    if bug == "one_channel":
        scale_channel(port.rise[1].branch[2], 17, 1.3)
    return port.eval()


PORT = Port(
    "fpn",
    lambda: seeded(Reference, 508),
    make_port,
    lambda: [torch.randn(2, 3, 64, 64, generator=generator(608))],
    {
        "same_padding_in_pool": Bug("entry", "The pool pads only the bottom and the right."),
        "one_channel": Bug("rise.1.branch.2", "Output channel 17 is 30% too large."),
        "running_mean_dropped": Bug("rise.2.shortcut", "The running mean is dropped in folding."),
        "relu_before_sum": Bug("rise.3", "ReLU comes before the residual sum, not after."),
        "one_percent": Bug("fall.1.side", "The output is 1% too large."),
        "bilinear_for_nearest": Bug("fall.1.enlarge", "Upsampling is bilinear, not nearest."),
        "smoothed_map_passed_down": Bug("fall.2", "The finer level gets the smoothed map."),
        "pooled_for_subsampled": Bug("coarsest", "It takes maxima instead of every other pixel."),
    },
)
