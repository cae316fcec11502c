"""A ConvMixer whose port keeps channels last, with linear layers and precomputed norms."""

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

WIDTH, DEPTH, KERNEL, PATCH, CLASSES = 64, 4, 5, 4, 20


class Residual(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x) + x


def activated(layer):
    return layer, nn.GELU(), nn.BatchNorm2d(WIDTH)


def block():
    depthwise = nn.Conv2d(WIDTH, WIDTH, KERNEL, groups=WIDTH, padding="same")
    return nn.Sequential(
        Residual(nn.Sequential(*activated(depthwise))), *activated(nn.Conv2d(WIDTH, WIDTH, 1))
    )


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*activated(nn.Conv2d(3, WIDTH, PATCH, PATCH)))
        self.blocks = nn.Sequential(*(block() for _ in range(DEPTH)))
        self.pooling = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        return self.head(self.pooling(self.blocks(self.stem(images))))


def gain_and_shift(norm, root=True):
    variance = norm.running_var + norm.eps
    gain = norm.weight / (variance.sqrt() if root else variance)
    return gain, norm.bias - gain * norm.running_mean


class Affine(nn.Module):
    def __init__(self, norm, root=True):
        super().__init__()
        self.gain, self.shift = map(own, gain_and_shift(norm, root))

    def forward(self, x):
        return torch.addcmul(self.shift, x, self.gain)


class Patches(nn.Module):
    def __init__(self, stem, bug):
        super().__init__()
        layer, _, norm = stem
        weight = layer.weight if bug == "patch_weight_order" else layer.weight.permute(0, 2, 3, 1)
        self.project, self.affine = linear(weight.flatten(1), layer.bias), Affine(norm)

    def forward(self, grid):
        cells = grid.unflatten(2, (-1, PATCH)).unflatten(1, (-1, PATCH)).transpose(2, 3)
        return self.affine(functional.gelu(self.project(cells.flatten(3))))


class Depthwise(nn.Module):
    """A depthwise filter on a grid with channels last; the kernel is rows, columns, channels."""

    def __init__(self, layer, transposed):
        super().__init__()
        self.kernel = own(layer.weight[:, 0].permute((2, 1, 0) if transposed else (1, 2, 0)))
        self.bias, self.border = own(layer.bias), "constant"

    def forward(self, grid):
        x = functional.pad(grid.movedim(3, 1), (KERNEL // 2,) * 4, self.border)
        weight = self.kernel.movedim(2, 0)[:, None]
        return functional.conv2d(x, weight, self.bias, groups=WIDTH).movedim(1, 3)


class MixSpace(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        layer, _, norm = source[0].fn
        self.filter = Depthwise(layer, (bug, index) == ("kernel_transposed", 1))
        self.affine = Affine(norm, (bug, index) != ("root_forgotten", 2))
        self.norm_first = (bug, index) == ("norm_before_activation", 3)

    def forward(self, grid):
        x = self.filter(grid)
        if self.norm_first:
            return grid + functional.gelu(self.affine(x))
        return grid + self.affine(functional.gelu(x))


class MixChannels(nn.Module):
    """The last one has no norm, since the classifier absorbs it."""

    def __init__(self, source, last):
        super().__init__()
        self.dense = linear(source[1].weight.flatten(1), source[1].bias)
        self.affine = nn.Identity() if last else Affine(source[3])

    def forward(self, grid):
        return self.affine(functional.gelu(self.dense(grid)))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks, head = list(enumerate(reference.blocks)), reference.head
        self.patches = Patches(reference.stem, bug)
        self.space = nn.ModuleList(MixSpace(source, index, bug) for index, source in blocks)
        self.channels = nn.ModuleList(
            MixChannels(source, index == DEPTH - 1) for index, source in blocks
        )
        gain, shift = gain_and_shift(reference.blocks[-1][3])
        bias = head.bias if bug == "shift_not_folded" else head.bias + head.weight @ shift
        self.classify = linear(head.weight * gain, bias)

    def forward(self, images):
        grid = self.patches(images.movedim(1, 3))
        for space, channels in zip(self.space, self.channels, strict=True):
            grid = channels(space(grid))
        return self.classify(grid.mean((1, 2)))


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "border_repeated":
        port.space[0].filter.border = "replicate"
    if bug == "one_percent":
        scale_output(port.channels[2].dense, 1.01)
    if bug == "one_channel":
        scale_channel(port.channels[0].dense, 37, 0.7)
    return port.eval()


PORT = Port(
    "convmixer",
    lambda: seeded(Reference, 2006),
    make_port,
    lambda: [torch.randn(2, 3, 40, 48, generator=generator(3006))],
    {
        "patch_weight_order": Bug("patches.project", "The weight expects colours first."),
        "border_repeated": Bug("space.0.filter", "It pads with the edge, not with zeros."),
        "one_channel": Bug("channels.0.dense", "Output channel 37 is 30% too small."),
        "kernel_transposed": Bug("space.1.filter", "The kernel's rows and columns are swapped."),
        "root_forgotten": Bug("space.2.affine", "It divides by the variance, not by its root."),
        "one_percent": Bug("channels.2.dense", "The output is 1% too large."),
        "norm_before_activation": Bug("space.3", "The norm comes before the GELU."),
        "shift_not_folded": Bug("classify", "The last norm's shift is dropped in folding."),
    },
)
