"""A three-branch RepVGG whose port merges each block into one convolution."""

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


def conv_bn(inputs, outputs, kernel, stride, groups):
    branch = nn.Sequential()
    branch.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    branch.bn = nn.BatchNorm2d(outputs)
    return branch


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = nn.Conv2d(width, width // 8, 1)
        self.up = nn.Conv2d(width // 8, width, 1)

    def forward(self, x):
        return x * self.up(self.down(functional.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1, groups=1, excite=False):
        super().__init__()
        self.rbr_dense = conv_bn(inputs, outputs, 3, stride, groups)
        self.rbr_1x1 = conv_bn(inputs, outputs, 1, stride, groups)
        self.rbr_identity = nn.BatchNorm2d(inputs) if inputs == outputs and stride == 1 else None
        self.se = SqueezeExcite(outputs) if excite else nn.Identity()
        self.nonlinearity = nn.ReLU()

    def forward(self, x):
        skip = 0 if self.rbr_identity is None else self.rbr_identity(x)
        return self.nonlinearity(self.se(self.rbr_dense(x) + self.rbr_1x1(x) + skip))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stage0 = Block(3, 32, stride=2)
        self.stage1 = nn.Sequential(Block(32, 48, stride=2), Block(48, 48, groups=2))
        self.stage2 = nn.Sequential(Block(48, 64, stride=2), Block(64, 64, excite=True))
        self.gap = nn.AdaptiveAvgPool2d(1)
        self.linear = nn.Linear(64, 20)

    def forward(self, images):
        return self.linear(self.gap(self.stage2(self.stage1(self.stage0(images)))).flatten(1))


def fold(kernel, norm, eps):
    gain = norm.weight / (norm.running_var + eps).sqrt()
    return kernel * gain[:, None, None, None], norm.bias - norm.running_mean * gain


def merge(block, index, bug):
    """One unpadded 3 by 3 convolution that equals the sum of the block's branches."""
    dense, point = block.rbr_dense, block.rbr_1x1
    eps = 1e-3 if bug == "norm_epsilon" and index == 1 else dense.bn.eps
    margins = (0, 2, 0, 2) if bug == "point_kernel_in_corner" and index == 3 else (1, 1, 1, 1)
    branches = [
        fold(dense.conv.weight, dense.bn, eps),
        fold(functional.pad(point.conv.weight, margins), point.bn, eps),
    ]
    outputs, per_group = dense.conv.weight.shape[:2]
    if block.rbr_identity is not None:
        identity = torch.zeros_like(dense.conv.weight)
        channels = torch.arange(per_group if bug == "identity_ignores_groups" else outputs)
        identity[channels, channels % per_group, 1, 1] = 1
        branches.append(fold(identity, block.rbr_identity, eps))
    kernels, biases = zip(*branches, strict=True)
    if bug == "identity_bias_dropped" and index == 4:
        biases = biases[:2]
    layer = nn.Conv2d(
        dense.conv.in_channels,
        outputs,
        3,
        dense.conv.stride,
        groups=dense.conv.groups,
        device="meta",
    )
    return filled(layer, sum(kernels), sum(biases))


class Gate(nn.Module):
    """Gives one factor for each image and channel."""

    def __init__(self, source, bug):
        super().__init__()
        self.narrow = linear(source.down.weight.flatten(1), source.down.bias)
        self.widen = linear(source.up.weight.flatten(1), source.up.bias)
        self.squash = functional.hardsigmoid if bug == "hard_sigmoid" else torch.sigmoid

    def forward(self, x):
        return self.squash(self.widen(self.narrow(x.mean((2, 3))).relu()))


class Plain(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        self.margins = (0, 1, 0, 1) if bug == "same_padding" and index == 3 else (1, 1, 1, 1)
        self.merged = merge(block, index, bug)
        self.gate = Gate(block.se, bug) if isinstance(block.se, SqueezeExcite) else None

    def forward(self, x):
        x = self.merged(functional.pad(x, self.margins))
        if self.gate is not None:
            x = x * self.gate(x)[..., None, None]
        return x.relu()


class Deployed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks = [reference.stage0, *reference.stage1, *reference.stage2]
        self.body = nn.Sequential(*(Plain(block, index, bug) for index, block in enumerate(blocks)))
        self.classes = copy_linear(reference.linear)

    def forward(self, images):
        x = self.body(images.contiguous(memory_format=torch.channels_last))
        return self.classes(x.mean((2, 3)))


def make_port(reference, bug):
    port = Deployed(reference, bug)
    if bug == "one_percent":
        scale_output(port.body[2].merged, 1.01)
    if bug == "one_channel":
        scale_channel(port.body[0].merged, 13, 1.3)
    return port.eval()


PORT = Port(
    "repvgg",
    lambda: seeded(Reference, 703),
    make_port,
    lambda: [torch.randn(2, 3, 32, 32, generator=generator(1703))],
    {
        "one_channel": Bug("body.0.merged", "Output channel 13 is 30% too large."),
        "norm_epsilon": Bug("body.1.merged", "The norms are folded with 1e-3, not 1e-5."),
        "identity_ignores_groups": Bug("body.2.merged", "Only the first group has its identity."),
        "one_percent": Bug("body.2.merged", "The output is 1% too large."),
        "same_padding": Bug("body.3", "It pads only below and to the right."),
        "point_kernel_in_corner": Bug("body.3.merged", "The 1 by 1 kernel is off centre."),
        "identity_bias_dropped": Bug("body.4.merged", "The identity branch's bias is left out."),
        "hard_sigmoid": Bug("body.4.gate", "The gate is a hard sigmoid."),
    },
)
