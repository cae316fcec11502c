"""A MobileOne whose port merges each block's branches into a single convolution."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

# For each depthwise and pointwise pair: inputs, outputs, stride and whether it has gates.
PAIRS = ((16, 32, 2, False), (32, 32, 1, False), (32, 64, 2, False), (64, 64, 1, True))
STEM, BRANCHES, CLASSES = 16, 2, 20


class ConvBN(nn.Module):
    def __init__(self, inputs, outputs, size, stride, groups):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.bn(self.conv(x))


class SEBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.reduce, self.expand = nn.Conv2d(width, width // 4, 1), nn.Conv2d(width // 4, width, 1)

    def forward(self, x):
        pooled = functional.avg_pool2d(x, x.shape[2:])
        return x * self.expand(self.reduce(pooled).relu()).sigmoid()


class MobileOneBlock(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1, groups=1, use_se=False):
        super().__init__()
        self.rbr_skip = nn.BatchNorm2d(inputs) if inputs == outputs and stride == 1 else None
        self.rbr_scale = ConvBN(inputs, outputs, 1, stride, groups) if size > 1 else None
        self.rbr_conv = nn.ModuleList(
            ConvBN(inputs, outputs, size, stride, groups) for _ in range(BRANCHES)
        )
        self.se, self.activation = SEBlock(outputs) if use_se else nn.Identity(), nn.ReLU()

    def forward(self, x):
        branches = (self.rbr_skip, self.rbr_scale, *self.rbr_conv)
        return self.activation(self.se(sum(branch(x) for branch in branches if branch is not None)))


def stage(pairs):
    blocks = []
    for inputs, outputs, stride, use_se in pairs:
        blocks.append(MobileOneBlock(inputs, inputs, 3, stride, inputs, use_se))
        blocks.append(MobileOneBlock(inputs, outputs, 1, use_se=use_se))
    return nn.Sequential(*blocks)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stage0 = MobileOneBlock(3, STEM, 3, 2)
        self.stage1, self.stage2 = stage(PAIRS[:2]), stage(PAIRS[2:])
        self.gap, self.linear = nn.AdaptiveAvgPool2d(1), nn.Linear(PAIRS[-1][1], CLASSES)

    def forward(self, images):
        return self.linear(self.gap(self.stage2(self.stage1(self.stage0(images)))).flatten(1))


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4501)
    # Smaller gains keep the sums of branches from growing with depth.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight *= 0.55
        # Trained convolutions before a norm have small weights, and so small statistics.
        if isinstance(module, ConvBN):
            module.conv.weight *= 0.3
            module.bn.running_mean *= 0.3
            module.bn.running_var *= 0.3**2
    return model


def merged(block, bug=None):
    """The kernel and bias of the one convolution that equals the sum of a block's branches."""
    outputs, inputs, size, _ = block.rbr_conv[0].conv.weight.shape
    terms = [(branch.conv.weight, branch.bn) for branch in block.rbr_conv]
    if bug == "second_branch_forgotten":
        terms.pop()
    if block.rbr_scale is not None:
        margins = (0, 2, 0, 2) if bug == "small_kernel_in_corner" else (1, 1, 1, 1)
        terms.append((functional.pad(block.rbr_scale.conv.weight, margins), block.rbr_scale.bn))
    if block.rbr_skip is not None and bug != "skip_forgotten":
        identity, channels = torch.zeros(outputs, inputs, size, size), torch.arange(outputs)
        identity[channels, channels % inputs, size // 2, size // 2] = 1
        terms.append((identity, block.rbr_skip))
    kernel = bias = 0
    for weight, norm in terms:
        gain, shift = gain_and_shift(norm)
        if bug == "keras_epsilon":
            gain = norm.weight * (norm.running_var + 1e-3).rsqrt()
            shift = norm.bias - gain * norm.running_mean
        kernel, bias = kernel + weight * gain[:, None, None, None], bias + shift
    return kernel, bias


class Slide(nn.Module):
    def __init__(self, block, bug=None):
        super().__init__()
        source = block.rbr_conv[0].conv
        self.kernel, self.bias = map(own, merged(block, bug))
        self.stride, self.groups, self.mode = source.stride, source.groups, "constant"

    def forward(self, x):
        x = functional.pad(x.permute(0, 3, 1, 2), (1, 1, 1, 1), self.mode)
        x = functional.conv2d(x, self.kernel, self.bias, self.stride, groups=self.groups)
        return x.permute(0, 2, 3, 1)


class Excite(nn.Module):
    """Gives a weight for each channel."""

    def __init__(self, source):
        super().__init__()
        self.down, self.up = (
            linear(layer.weight.flatten(1), layer.bias) for layer in (source.reduce, source.expand)
        )
        self.squash = torch.sigmoid

    def forward(self, x):
        return self.squash(self.up(self.down(x.mean((1, 2))).relu()))


class Separable(nn.Module):
    def __init__(self, depthwise, pointwise, bugs):
        super().__init__()
        kernel, bias = merged(pointwise, bugs[1])
        self.spread, self.combine = Slide(depthwise, bugs[0]), linear(kernel.flatten(1), bias)
        self.gates = nn.ModuleList(
            Excite(block.se) for block in (depthwise, pointwise) if isinstance(block.se, SEBlock)
        )
        self.activate_first = False

    def forward(self, x):
        for index, layer in enumerate((self.spread, self.combine)):
            x = layer(x)
            if self.activate_first:
                x = x.relu()
            if self.gates:
                x = x * self.gates[index](x)[:, None, None]
            x = x.relu()
        return x


# The one block that each mistake in merging is made in, counted after the stem.
MERGED_WRONGLY = {
    "small_kernel_in_corner": 0,
    "skip_forgotten": 3,
    "keras_epsilon": 4,
    "second_branch_forgotten": 5,
}


class Deployed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks = [*reference.stage1, *reference.stage2]
        bugs = [bug if MERGED_WRONGLY.get(bug) == index else None for index in range(len(blocks))]
        self.stem = Slide(reference.stage0)
        self.body = nn.Sequential(
            *(
                Separable(*blocks[start : start + 2], bugs[start : start + 2])
                for start in range(0, len(blocks), 2)
            )
        )
        self.score, self.stem_activated = copy_linear(reference.linear), bug != "stem_not_activated"

    def forward(self, images):
        x = self.stem(images.permute(0, 2, 3, 1))
        return self.score(self.body(x.relu() if self.stem_activated else x).mean((1, 2)))


def make_port(reference, bug):
    port = Deployed(reference, bug)
    if bug == "reflected_padding":
        port.body[1].spread.mode = "reflect"
    if bug == "hard_sigmoid":
        for gate in port.body[3].gates:
            gate.squash = functional.hardsigmoid
    if bug == "activation_before_gate":
        port.body[3].activate_first = True
    return port.eval()


PORT = Port(
    "mobileone",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 48, 64, generator=generator(5501))],
    {
        "stem_not_activated": Bug("", "The ReLU after the stem is missing."),
        "small_kernel_in_corner": Bug(
            "body.0.spread", "The 1x1 branch is added to the kernel's corner, not its centre."
        ),
        "reflected_padding": Bug("body.1.spread", "The padding is reflected, not zeros."),
        "skip_forgotten": Bug("body.1.combine", "The identity branch is not merged."),
        "keras_epsilon": Bug("body.2.spread", "The norms are folded with epsilon 1e-3, not 1e-5."),
        "second_branch_forgotten": Bug("body.2.combine", "Only the first branch is merged."),
        "hard_sigmoid": Bug("body.3.gates.0", "The gates use a hard sigmoid."),
        "activation_before_gate": Bug("body.3", "The ReLU comes before the gates."),
    },
)
