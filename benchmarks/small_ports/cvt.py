"""A CvT whose port keeps channels last, folds batch norms and fuses the key and value filters."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

# For each stage: input channels, width, heads, depth, and the embedding's kernel, stride, padding.
STAGES = ((3, 32, 1, 1, 7, 4, 2), (32, 48, 2, 1, 3, 2, 1), (48, 64, 4, 2, 3, 2, 1))


class ConvEmbedding(nn.Module):
    def __init__(self, inputs, width, *geometry):
        super().__init__()
        self.projection = nn.Conv2d(inputs, width, *geometry)
        self.normalization = nn.LayerNorm(width)

    def forward(self, images):
        x = self.projection(images)
        return self.normalization(x.flatten(2).mT).mT.reshape(x.shape)


class ConvProjection(nn.Module):
    def __init__(self, width, stride):
        super().__init__()
        self.convolution = nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False)
        self.normalization = nn.BatchNorm2d(width)

    def forward(self, x):
        return self.normalization(self.convolution(x)).flatten(2).mT


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, width**-0.5
        self.conv_proj_q = ConvProjection(width, 1)
        self.conv_proj_k = ConvProjection(width, 2)
        self.conv_proj_v = ConvProjection(width, 2)
        self.proj_q, self.proj_k, self.proj_v, self.proj = (
            nn.Linear(width, width) for _ in range(4)
        )

    def forward(self, x, size):
        extra = x.shape[1] - math.prod(size)
        summary, image = x[:, :extra], x[:, extra:].mT.unflatten(2, size)
        query = self.proj_q(torch.cat([summary, self.conv_proj_q(image)], 1))
        key = self.proj_k(torch.cat([summary, self.conv_proj_k(image)], 1))
        value = self.proj_v(torch.cat([summary, self.conv_proj_v(image)], 1))
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (query, key, value)
        )
        weights = (query @ key.mT * self.scale).softmax(-1)
        return self.proj((weights @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, size):
        x = x + self.attn(self.norm1(x), size)
        return x + self.mlp(self.norm2(x))


class Stage(nn.Module):
    def __init__(self, inputs, width, heads, depth, *geometry):
        super().__init__()
        self.patch_embed = ConvEmbedding(inputs, width, *geometry)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if width == STAGES[-1][1] else None
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))

    def forward(self, images):
        x = self.patch_embed(images)
        size, x = tuple(x.shape[2:]), x.flatten(2).mT
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1)
        for block in self.blocks:
            x = block(x, size)
        image = x[:, -math.prod(size) :].mT.unflatten(2, size)
        return image, None if self.cls_token is None else x[:, 0]


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(Stage(*settings) for settings in STAGES)
        self.norm = nn.LayerNorm(STAGES[-1][1])
        self.head = nn.Linear(STAGES[-1][1], 25)

    def forward(self, x):
        for stage in self.stages:
            x, summary = stage(x)
        return self.head(self.norm(summary))


class Filter(nn.Module):
    """A convolution on a grid with channels last."""

    def __init__(self, weight, bias, stride, padding, groups=1):
        super().__init__()
        self.weight, self.bias = own(weight), own(bias)
        self.stride, self.groups, self.margins = stride, groups, (padding,) * 4

    def forward(self, grid):
        x = functional.pad(grid.permute(0, 3, 1, 2), self.margins)
        x = functional.conv2d(x, self.weight, self.bias, self.stride, groups=self.groups)
        return x.permute(0, 2, 3, 1)


def depthwise(sources, forget_mean=False):
    """One filter for several depthwise projections, with their output channels interleaved."""
    weights, biases = [], []
    for source in sources:
        layer, norm = source.convolution, source.normalization
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weights.append(layer.weight * gain[:, None, None, None])
        biases.append(norm.bias if forget_mean else norm.bias - gain * norm.running_mean)
    weight, bias = (torch.stack(parts, 1).flatten(0, 1) for parts in (weights, biases))
    return Filter(weight, bias, layer.stride, 1, layer.groups)


class GridAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.fine = depthwise([source.conv_proj_q], (bug, index) == ("mean_not_folded", 1))
        self.coarse = depthwise([source.conv_proj_k, source.conv_proj_v])
        self.queries, self.keys = copy_linear(source.proj_q), copy_linear(source.proj_k)
        self.values, self.merge = copy_linear(source.proj_v), copy_linear(source.proj)
        self.heads = source.heads
        self.scale = None if bug == "scale_by_head_width" else source.scale
        self.halves = (bug, index) == ("interleaved_read_as_halves", 3)

    def forward(self, x, rows, columns):
        summary, cells = x.split([x.shape[1] - rows * columns, rows * columns], 1)
        grid = cells.unflatten(1, (rows, columns))
        fine, coarse = self.fine(grid).flatten(1, 2), self.coarse(grid).flatten(1, 2)
        pair = coarse.chunk(2, -1) if self.halves else (coarse[..., ::2], coarse[..., 1::2])
        parts = [
            layer(torch.cat([summary, part], 1)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer, part in zip(
                (self.queries, self.keys, self.values), (fine, *pair), strict=True
            )
        ]
        mixed = functional.scaled_dot_product_attention(*parts, scale=self.scale)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.before = copy_layer_norm(source.norm1)
        self.attend = GridAttention(source.attn, index, bug)
        self.between = copy_layer_norm(source.norm2)
        self.widen, self.narrow = copy_linear(source.mlp[0]), copy_linear(source.mlp[2])
        self.quick = (bug, index) == ("quick_gelu", 2)

    def forward(self, x, rows, columns):
        x = x + self.attend(self.before(x), rows, columns)
        wide = self.widen(self.between(x))
        return x + self.narrow(
            wide * (1.702 * wide).sigmoid() if self.quick else functional.gelu(wide)
        )


class Shrink(nn.Module):
    def __init__(self, source):
        super().__init__()
        layer = source.projection
        self.filter = Filter(layer.weight, layer.bias, layer.stride, layer.padding[0])
        self.norm = copy_layer_norm(source.normalization)

    def forward(self, grid):
        return self.norm(self.filter(grid))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.shrinks = nn.ModuleList(Shrink(stage.patch_embed) for stage in reference.stages)
        blocks = [block for stage in reference.stages for block in stage.blocks]
        self.units = nn.ModuleList(Unit(block, index, bug) for index, block in enumerate(blocks))
        self.summary = own(reference.stages[-1].cls_token)
        self.readout = nn.Sequential(copy_layer_norm(reference.norm), copy_linear(reference.head))
        self.average = bug == "mean_for_class_token"

    def forward(self, images):
        grid = images.permute(0, 2, 3, 1)
        for shrink, unit in zip(self.shrinks[:2], self.units[:2], strict=True):
            grid = shrink(grid)
            grid = unit(grid.flatten(1, 2), *grid.shape[1:3]).reshape(grid.shape)
        grid = self.shrinks[2](grid)
        x = torch.cat([self.summary.expand(len(grid), -1, -1), grid.flatten(1, 2)], 1)
        for unit in self.units[2:]:
            x = unit(x, *grid.shape[1:3])
        return self.readout(x[:, 1:].mean(1) if self.average else x[:, 0])


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "padding_at_the_end":
        port.shrinks[1].filter.margins = (0, 1, 0, 1)
    if bug == "one_percent":
        scale_output(port.units[0].narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[2].attend.values, 22, 0.7)
    return port.eval()


PORT = Port(
    "cvt",
    lambda: seeded(Reference, 902),
    make_port,
    lambda: [torch.randn(2, 3, 48, 64, generator=generator(1902))],
    {
        "one_percent": Bug("units.0.narrow", "The output is 1% too large."),
        "padding_at_the_end": Bug("shrinks.1.filter", "It pads only the right and the bottom."),
        "mean_not_folded": Bug("units.1.attend.fine", "The running mean is dropped in folding."),
        "scale_by_head_width": Bug("units.1.attend", "Scores are scaled by the head's width."),
        "one_channel": Bug("units.2.attend.values", "Output channel 22 is 30% too small."),
        "quick_gelu": Bug("units.2", "The activation is the sigmoid approximation of GELU."),
        "interleaved_read_as_halves": Bug("units.3.attend", "Keys and values are split in halves."),
        "mean_for_class_token": Bug("", "The head reads the mean cell, not the class token."),
    },
)
