"""A FocalNet whose port keeps channels first, splits the input projection and folds layer scales."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    copy_linear,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

# For each stage: input channels, width and patch size. Each has two blocks.
STAGES, KERNELS, CLASSES = ((3, 32, 4), (32, 64, 2)), (3, 5, 7), 20
LEVELS = len(KERNELS)


class PatchEmbed(nn.Module):
    def __init__(self, inputs, width, patch):
        super().__init__()
        self.proj, self.norm = nn.Conv2d(inputs, width, patch, patch), nn.LayerNorm(width)

    def forward(self, images):
        x = self.proj(images)
        return self.norm(x.flatten(2).mT), tuple(x.shape[2:])


class FocalModulation(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.f = nn.Linear(width, 2 * width + LEVELS + 1)
        self.focal_layers = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, size, 1, size // 2, groups=width, bias=False), nn.GELU()
            )
            for size in KERNELS
        )
        self.act, self.h = nn.GELU(), nn.Conv2d(width, width, 1)
        self.proj = nn.Linear(width, width)

    def forward(self, x):
        width = x.shape[-1]
        query, context, gates = self.f(x).permute(0, 3, 1, 2).split([width, width, LEVELS + 1], 1)
        total = 0
        for level, layer in enumerate(self.focal_layers):
            context = layer(context)
            total = total + context * gates[:, level : level + 1]
        total = total + self.act(context.mean((2, 3), keepdim=True)) * gates[:, LEVELS:]
        return self.proj((query * self.h(total / (LEVELS + 1))).permute(0, 2, 3, 1))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.modulation = nn.LayerNorm(width), FocalModulation(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.gamma_1, self.gamma_2 = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x, size):
        x = x + self.gamma_1 * self.modulation(self.norm1(x).unflatten(1, size)).flatten(1, 2)
        return x + self.gamma_2 * self.mlp(self.norm2(x))


class Stage(nn.Module):
    def __init__(self, inputs, width, patch):
        super().__init__()
        self.downsample = PatchEmbed(inputs, width, patch)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))

    def forward(self, images):
        x, size = self.downsample(images)
        for block in self.blocks:
            x = block(x, size)
        return x.mT.unflatten(2, size)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Stage(*settings) for settings in STAGES))
        self.norm, self.avgpool = nn.LayerNorm(STAGES[-1][1]), nn.AdaptiveAvgPool1d(1)
        self.head = nn.Linear(STAGES[-1][1], CLASSES)

    def forward(self, images):
        x = self.norm(self.layers(images).flatten(2).mT)
        return self.head(self.avgpool(x.mT).flatten(1))


def pointwise(weight, bias, gain=None):
    """A linear layer as a convolution, with a gain for each output folded in."""
    if gain is not None:
        weight, bias = weight * gain[:, None], bias * gain
    return conv(weight[:, :, None, None], bias)


class ChannelNorm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.shift = own(source.weight[:, None, None]), own(source.bias[:, None, None])
        self.eps, self.correction = source.eps, 0

    def forward(self, x):
        variance, mean = torch.var_mean(x, 1, correction=self.correction, keepdim=True)
        return (x - mean) * (variance + self.eps).rsqrt() * self.gain + self.shift


class Blur(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.weight = own(source.weight)

    def forward(self, x):
        return functional.gelu(functional.conv2d(x, self.weight, padding="same", groups=x.shape[1]))


class Gather(nn.Module):
    """The gated sum of ever wider contexts."""

    def __init__(self, source):
        super().__init__()
        self.blurs = nn.ModuleList(Blur(layer[0]) for layer in source.focal_layers)
        self.chained = True

    def forward(self, x, gates):
        levels = []
        for blur in self.blurs:
            levels.append(blur(levels[-1] if levels and self.chained else x))
        levels.append(functional.gelu(functional.adaptive_avg_pool2d(levels[-1], 1)).expand_as(x))
        return torch.einsum("lbchw,blhw->bchw", torch.stack(levels), gates)


class Modulate(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        source, width = block.modulation, len(block.gamma_1)
        self.norm = ChannelNorm(block.norm1)
        self.query, self.context, self.gates = map(
            pointwise, source.f.weight.split(width), source.f.bias.split(width)
        )
        self.gather = Gather(source)
        divisor = LEVELS if (bug, index) == ("global_level_not_counted", 2) else LEVELS + 1
        self.mix = conv(source.h.weight / divisor, source.h.bias)
        self.emit = pointwise(source.proj.weight, source.proj.bias, block.gamma_1)

    def forward(self, x):
        normed = self.norm(x)
        modulator = self.mix(self.gather(self.context(normed), self.gates(normed)))
        return x + self.emit(self.query(normed) * modulator)


class Feed(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        first, _, last = block.mlp
        self.norm, self.widen = ChannelNorm(block.norm2), pointwise(first.weight, first.bias)
        self.narrow = pointwise(last.weight, last.bias, block.gamma_2)
        if (bug, index) == ("bias_not_scaled", 1):
            self.narrow.bias = own(last.bias)

    def forward(self, x):
        return x + self.narrow(functional.gelu(self.widen(self.norm(x))))


class Classify(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.norm, self.score = ChannelNorm(reference.norm), copy_linear(reference.head)
        self.pool_first = bug == "pooled_before_norm"

    def forward(self, x):
        if self.pool_first:
            x = x.mean((2, 3), keepdim=True)
        return self.score(self.norm(x).mean((2, 3)))


class ChannelsFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.shrinks = nn.ModuleList(
            nn.Sequential(copy_conv(stage.downsample.proj), ChannelNorm(stage.downsample.norm))
            for stage in reference.layers
        )
        blocks = list(enumerate(block for stage in reference.layers for block in stage.blocks))
        self.modulate = nn.ModuleList(Modulate(block, index, bug) for index, block in blocks)
        self.feed = nn.ModuleList(Feed(block, index, bug) for index, block in blocks)
        self.classify = Classify(reference, bug)

    def forward(self, x):
        for index, (modulate, feed) in enumerate(zip(self.modulate, self.feed, strict=True)):
            if index % 2 == 0:
                x = self.shrinks[index // 2](x)
            x = feed(modulate(x))
        return self.classify(x)


def make_port(reference, bug):
    port = ChannelsFirst(reference, bug)
    if bug == "levels_in_parallel":
        port.modulate[0].gather.chained = False
    if bug == "sample_variance":
        port.shrinks[1][1].correction = 1
    if bug == "kernel_transposed":
        blur = port.modulate[3].gather.blurs[1]
        blur.weight = own(blur.weight.mT)
    if bug == "one_percent":
        scale_output(port.modulate[1].query, 1.01)
    if bug == "one_channel":
        scale_channel(port.feed[2].narrow, 9, 1.3)
    return port.eval()


PORT = Port(
    "focalnet",
    lambda: seeded(Reference, 2105),
    make_port,
    lambda: [torch.randn(2, 3, 40, 48, generator=generator(3105))],
    {
        "levels_in_parallel": Bug(
            "modulate.0.gather", "Each level reads the input, not the last level."
        ),
        "one_percent": Bug("modulate.1.query", "The output is 1% too large."),
        "bias_not_scaled": Bug("feed.1.narrow", "The layer scale is not folded into the bias."),
        "sample_variance": Bug("shrinks.1.1", "The variance divides by one less than the width."),
        "global_level_not_counted": Bug("modulate.2.mix", "The folded divisor is 3, not 4."),
        "one_channel": Bug("feed.2.narrow", "Output channel 9 is 30% too large."),
        "kernel_transposed": Bug("modulate.3.gather.blurs.1", "The kernel's axes are swapped."),
        "pooled_before_norm": Bug("classify", "Cells are averaged before the norm."),
    },
)
