"""A GhostNet whose port folds batch norms into convolutions and has a linear squeeze and head."""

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

# Input, middle and output channels, kernel, stride, and whether the block squeezes and excites.
BLOCKS = (
    (32, 32, 32, 3, 1, False),
    (32, 64, 40, 3, 2, False),
    (40, 80, 40, 3, 1, True),
    (40, 96, 56, 5, 2, True),
)


def convolution(inputs, outputs, kernel, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def normed(inputs, outputs, kernel, stride=1, groups=1):
    return convolution(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs)


class GhostModule(nn.Module):
    def __init__(self, inputs, outputs, activation):
        super().__init__()
        half = outputs // 2
        self.primary_conv = nn.Sequential(*normed(inputs, half, 1), activation())
        self.cheap_operation = nn.Sequential(*normed(half, half, 3, groups=half), activation())

    def forward(self, x):
        primary = self.primary_conv(x)
        return torch.cat([primary, self.cheap_operation(primary)], 1)


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv_reduce = nn.Conv2d(width, width // 4, 1)
        self.act1 = nn.ReLU()
        self.conv_expand = nn.Conv2d(width // 4, width, 1)
        self.gate = nn.Hardsigmoid()

    def forward(self, x):
        return x * self.gate(self.conv_expand(self.act1(self.conv_reduce(x.mean((2, 3), True)))))


class Bottleneck(nn.Module):
    def __init__(self, inputs, middle, outputs, kernel, stride, excites):
        super().__init__()
        self.stride = stride
        self.ghost1 = GhostModule(inputs, middle, nn.ReLU)
        if stride > 1:
            self.conv_dw, self.bn_dw = normed(middle, middle, kernel, stride, middle)
        self.se = SqueezeExcite(middle) if excites else None
        self.ghost2 = GhostModule(middle, outputs, nn.Identity)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend(
                [*normed(inputs, inputs, kernel, stride, inputs), *normed(inputs, outputs, 1)]
            )

    def forward(self, x):
        branch = self.ghost1(x)
        if self.stride > 1:
            branch = self.bn_dw(self.conv_dw(branch))
        if self.se is not None:
            branch = self.se(branch)
        return self.ghost2(branch) + self.shortcut(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_stem, self.bn1 = normed(3, 32, 3, 2)
        self.act1 = nn.ReLU()
        self.blocks = nn.Sequential(*(Bottleneck(*sizes) for sizes in BLOCKS))
        self.blocks.append(nn.Sequential(*normed(56, 96, 1), nn.ReLU()))
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.conv_head = nn.Conv2d(96, 128, 1)
        self.act2 = nn.ReLU()
        self.classifier = nn.Linear(128, 22)

    def forward(self, images):
        x = self.blocks(self.act1(self.bn1(self.conv_stem(images))))
        return self.classifier(self.act2(self.conv_head(self.global_pool(x))).flatten(1))


def folded(source, norm, eps=None):
    """One convolution that does the work of a convolution and its batch norm."""
    gain = norm.weight * (norm.running_var + (eps or norm.eps)).rsqrt()
    sizes = source.in_channels, source.out_channels, source.kernel_size, source.stride
    layer = nn.Conv2d(*sizes, source.padding, groups=source.groups, device="meta")
    return filled(
        layer, source.weight * gain.view(-1, 1, 1, 1), norm.bias - gain * norm.running_mean
    )


class Ghost(nn.Module):
    def __init__(self, source, rectified):
        super().__init__()
        self.real = folded(*source.primary_conv[:2])
        self.copies = folded(*source.cheap_operation[:2])
        self.rectified, self.interleaved = rectified, False

    def activate(self, x):
        return x.relu() if self.rectified else x

    def forward(self, x):
        real = self.activate(self.real(x))
        halves = [real, self.activate(self.copies(real))]
        return torch.stack(halves, 2 if self.interleaved else 1).flatten(1, 2)


class ChannelGate(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.squeeze = linear(source.conv_reduce.weight.flatten(1), source.conv_reduce.bias)
        self.excite = linear(source.conv_expand.weight.flatten(1), source.conv_expand.bias)
        self.slope = 1 / 6

    def forward(self, x):
        scores = self.excite(self.squeeze(x.mean((2, 3))).relu())
        return x * (scores * self.slope + 0.5).clamp(0, 1)[..., None, None]


class Cell(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.main, self.side = nn.Sequential(), None
        self.main.add_module("widen", Ghost(source.ghost1, rectified=True))
        if source.stride > 1:
            self.main.add_module("shrink", folded(source.conv_dw, source.bn_dw))
            self.side = nn.Sequential(folded(*source.shortcut[:2]), folded(*source.shortcut[2:]))
        if source.se is not None:
            self.main.add_module("gate", ChannelGate(source.se))
        self.main.add_module("narrow", Ghost(source.ghost2, rectified=False))

    def forward(self, x):
        return self.main(x) + (x if self.side is None else self.side(x))


class Head(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lift = folded(*reference.blocks[-1][:2])
        self.hidden = linear(reference.conv_head.weight.flatten(1), reference.conv_head.bias)
        self.classes = copy_linear(reference.classifier)
        self.activation = functional.hardswish if bug == "hard_swish_in_head" else functional.relu

    def forward(self, x):
        return self.classes(self.activation(self.hidden(self.lift(x).relu().mean((2, 3)))))


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = folded(reference.conv_stem, reference.bn1)
        self.cells = nn.Sequential(*(Cell(block) for block in reference.blocks[:-1]))
        self.head = Head(reference, bug)

    def forward(self, images):
        return self.head(self.cells(self.entry(images).relu()))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "fold_epsilon":
        port.entry = folded(reference.conv_stem, reference.bn1, eps=1e-3)
    if bug == "projection_rectified":
        port.cells[0].main.narrow.rectified = True
    if bug == "kernel_transposed":
        port.cells[1].side[0].weight.data = port.cells[1].side[0].weight.data.mT.contiguous()
    if bug == "hard_sigmoid_slope":
        port.cells[2].main.gate.slope = 0.2
    if bug == "ghosts_interleaved":
        port.cells[3].main.widen.interleaved = True
    if bug == "one_percent":
        scale_output(port.cells[3].main.shrink, 1.01)
    if bug == "one_channel":
        scale_channel(port.cells[1].main.narrow.copies, 6, 1.3)
    return port.eval()


PORT = Port(
    "ghostnet",
    lambda: seeded(Reference, 903),
    make_port,
    lambda: [torch.randn(2, 3, 32, 32, generator=generator(1903))],
    {
        "fold_epsilon": Bug("entry", "The batch norm is folded with epsilon 1e-3, not 1e-5."),
        "projection_rectified": Bug("cells.0.main.narrow", "The linear ghost module has ReLUs."),
        "one_channel": Bug("cells.1.main.narrow.copies", "Output channel 6 is 30% too large."),
        "kernel_transposed": Bug("cells.1.side.0", "The kernel's height and width are swapped."),
        "hard_sigmoid_slope": Bug("cells.2.main.gate", "The hard sigmoid's slope is 1/5, not 1/6."),
        "ghosts_interleaved": Bug("cells.3.main.widen", "The halves are interleaved, not joined."),
        "one_percent": Bug("cells.3.main.shrink", "The output is 1% too large."),
        "hard_swish_in_head": Bug("head", "The hidden activation is hard swish, not ReLU."),
    },
)
