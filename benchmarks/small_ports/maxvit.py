"""A MaxViT whose port keeps channels last, folds batch norms and expands the position biases."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

SIDE, HEAD, EPS = 3, 16, 1e-3
# Input channels, output channels and stride.
BLOCKS = ((32, 32, 2), (32, 32, 1), (32, 64, 2))


def normed(inputs, outputs, kernel, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs, EPS), nn.GELU())


class SqueezeExcitation(nn.Module):
    def __init__(self, width, squeezed):
        super().__init__()
        self.fc1 = nn.Conv2d(width, squeezed, 1)
        self.activation = nn.SiLU()
        self.fc2 = nn.Conv2d(squeezed, width, 1)

    def forward(self, x):
        return x * self.fc2(self.activation(self.fc1(x.mean((2, 3), True)))).sigmoid()


class MobileConv(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        middle = 4 * outputs
        self.proj = nn.Identity()
        if stride > 1:
            self.proj = nn.Sequential(nn.AvgPool2d(3, stride, 1), nn.Conv2d(inputs, outputs, 1))
        self.pre_norm = nn.BatchNorm2d(inputs, EPS)
        self.conv_a = normed(inputs, middle, 1)
        self.conv_b = normed(middle, middle, 3, stride, middle)
        self.squeeze_excitation = SqueezeExcitation(middle, outputs // 4)
        self.conv_c = nn.Conv2d(middle, outputs, 1)

    def forward(self, x):
        skip = self.proj(x)
        return skip + self.conv_c(
            self.squeeze_excitation(self.conv_b(self.conv_a(self.pre_norm(x))))
        )


class RelativeAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.to_qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.position_table = nn.Parameter(torch.empty((2 * SIDE - 1) ** 2, width // HEAD))
        places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
        offsets = places[:, None] - places + SIDE - 1
        self.register_buffer("position_index", offsets[..., 0] * (2 * SIDE - 1) + offsets[..., 1])

    def forward(self, x):
        query, key, value = self.to_qkv(x).unflatten(-1, (3, -1, HEAD)).permute(3, 0, 1, 4, 2, 5)
        bias = self.position_table[self.position_index].permute(2, 0, 1)
        weights = (query @ key.mT * HEAD**-0.5 + bias).softmax(-1)
        return self.merge((weights @ value).transpose(2, 3).flatten(3))


class PartitionAttention(nn.Module):
    def __init__(self, width, grid):
        super().__init__()
        self.grid = grid
        self.attn_layer = nn.Sequential(nn.LayerNorm(width), RelativeAttention(width))
        self.mlp_layer = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, images):
        batch, width, size, _ = images.shape
        inner = size // SIDE if self.grid else SIDE
        outer = size // inner
        x = images.reshape(batch, width, outer, inner, outer, inner).permute(0, 2, 4, 3, 5, 1)
        x = x.reshape(batch, outer**2, inner**2, width)
        x = x.transpose(1, 2) if self.grid else x
        x = x + self.attn_layer(x)
        x = x + self.mlp_layer(x)
        x = x.transpose(1, 2) if self.grid else x
        x = x.reshape(batch, outer, outer, inner, inner, width).permute(0, 5, 1, 3, 2, 4)
        return x.reshape(images.shape)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.mbconv = MobileConv(inputs, outputs, stride)
        self.window_attention = PartitionAttention(outputs, grid=False)
        self.grid_attention = PartitionAttention(outputs, grid=True)

    def forward(self, x):
        return self.grid_attention(self.window_attention(self.mbconv(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normed(3, 32, 3, 2), nn.Conv2d(32, 32, 3, padding=1))
        self.blocks = nn.Sequential(*(Block(*sizes) for sizes in BLOCKS))
        self.classifier = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.LayerNorm(64),
            nn.Linear(64, 64),
            nn.Tanh(),
            nn.Linear(64, 21, bias=False),
        )

    def forward(self, images):
        return self.classifier(self.blocks(self.stem(images)))


def pointwise(source):
    return linear(source.weight.flatten(1), source.bias)


class Filter(nn.Module):
    """A convolution on channels-last images, with its batch norm folded in if it has one."""

    def __init__(self, source, norm=None):
        super().__init__()
        weight, bias = source.weight, source.bias
        if norm is not None:
            gain, bias = gain_and_shift(norm)
            weight = weight * gain.view(-1, 1, 1, 1)
        self.weight, self.bias = own(weight), own(bias)
        self.stride, self.groups, self.padding = source.stride, source.groups, (1, 1, 1, 1)

    def forward(self, x):
        x = functional.pad(x.movedim(3, 1), self.padding)
        return functional.conv2d(
            x, self.weight, self.bias, self.stride, groups=self.groups
        ).movedim(1, 3)


class Shortcut(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.project = pointwise(source[1])
        self.count_padding = True

    def forward(self, x):
        x = functional.avg_pool2d(x.movedim(3, 1), 3, 2, 1, count_include_pad=self.count_padding)
        return self.project(x.movedim(1, 3))


class Inverted(nn.Module):
    def __init__(self, source):
        super().__init__()
        early_gain, early_shift = gain_and_shift(source.pre_norm)
        gain, shift = gain_and_shift(source.conv_a[1])
        weight = source.conv_a[0].weight.flatten(1) * gain[:, None]
        self.widen = linear(weight * early_gain, shift + weight @ early_shift)
        self.depthwise = Filter(*source.conv_b[:2])
        self.squeeze = pointwise(source.squeeze_excitation.fc1)
        self.excite = pointwise(source.squeeze_excitation.fc2)
        self.narrow = pointwise(source.conv_c)
        self.shortcut = None if isinstance(source.proj, nn.Identity) else Shortcut(source.proj)
        self.gate_activation = functional.silu

    def forward(self, x):
        wide = functional.gelu(self.depthwise(functional.gelu(self.widen(x))))
        gate = self.excite(self.gate_activation(self.squeeze(wide.mean((1, 2), True)))).sigmoid()
        return self.narrow(wide * gate) + (x if self.shortcut is None else self.shortcut(x))


class Attend(nn.Module):
    """Attention within groups of tokens, laid out as groups, tokens, channels."""

    def __init__(self, source):
        super().__init__()
        parts = zip(source.to_qkv.weight.chunk(3), source.to_qkv.bias.chunk(3), strict=True)
        self.query, self.key, self.value = (linear(*part) for part in parts)
        self.offsets = own(source.position_table.T[:, source.position_index])
        self.out = copy_linear(source.merge)
        self.scale = HEAD**-0.5

    def forward(self, x):
        parts = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(*parts, self.offsets, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Grouped(nn.Module):
    """A transformer layer that attends within windows, or within a dilated grid."""

    def __init__(self, source):
        super().__init__()
        self.first_norm = copy_layer_norm(source.attn_layer[0])
        self.attend = Attend(source.attn_layer[1])
        self.second_norm = copy_layer_norm(source.mlp_layer[0])
        self.up = copy_linear(source.mlp_layer[1])
        self.down = copy_linear(source.mlp_layer[3])
        self.dilated = source.grid

    def forward(self, x):
        split, axes = ((SIDE, -1), (1, 3)) if self.dilated else ((-1, SIDE), (2, 4))
        groups = self.first_norm(x).unflatten(2, split).unflatten(1, split).movedim(axes, (3, 4))
        mixed = self.attend(groups.flatten(3, 4).flatten(0, 2))
        x = x + mixed.reshape(groups.shape).movedim((3, 4), axes).reshape(x.shape)
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class ChannelsLast(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.entry = Filter(*reference.stem[0][:2])
        self.refine = Filter(reference.stem[1])
        self.steps = nn.Sequential()
        for block in reference.blocks:
            self.steps.extend(
                [
                    Inverted(block.mbconv),
                    Grouped(block.window_attention),
                    Grouped(block.grid_attention),
                ]
            )
        self.last_norm = copy_layer_norm(reference.classifier[2])
        self.hidden = copy_linear(reference.classifier[3])
        self.classes = copy_linear(reference.classifier[5])

    def forward(self, images):
        x = self.steps(self.refine(functional.gelu(self.entry(images.movedim(1, 3)))))
        return self.classes(self.hidden(self.last_norm(x.mean((1, 2)))).tanh())


def make_port(reference, bug):
    port = ChannelsLast(reference)
    if bug == "pool_skips_padding":
        port.steps[0].shortcut.count_padding = False
    if bug == "offsets_reversed":
        port.steps[1].attend.offsets = own(port.steps[1].attend.offsets.mT)
    if bug == "relu_in_squeeze":
        port.steps[3].gate_activation = functional.relu
    if bug == "windows_for_grid":
        port.steps[5].dilated = False
    if bug == "same_padding":
        port.steps[6].depthwise.padding = (0, 1, 0, 1)
    if bug == "scale_by_width":
        port.steps[8].attend.scale = 64**-0.5
    if bug == "one_percent":
        scale_output(port.steps[4].down, 1.01)
    if bug == "one_channel":
        scale_channel(port.steps[7].attend.out, 23, 0.7)
    return port.eval()


PORT = Port(
    "maxvit",
    lambda: seeded(Reference, 906),
    make_port,
    lambda: [torch.randn(2, 3, 48, 48, generator=generator(1906))],
    {
        "pool_skips_padding": Bug("steps.0.shortcut", "The pool leaves padding out of its count."),
        "offsets_reversed": Bug("steps.1.attend", "Relative positions are key minus query."),
        "relu_in_squeeze": Bug("steps.3", "The squeeze's activation is ReLU, not SiLU."),
        "one_percent": Bug("steps.4.down", "The output is 1% too large."),
        "windows_for_grid": Bug("steps.5", "Tokens are grouped by window, not by grid."),
        "same_padding": Bug("steps.6.depthwise", "The strided convolution pads only at the end."),
        "one_channel": Bug("steps.7.attend.out", "Output channel 23 is 30% too small."),
        "scale_by_width": Bug("steps.8.attend", "Scores are scaled by the width, not a head's."),
    },
)
