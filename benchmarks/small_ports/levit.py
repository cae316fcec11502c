"""A LeViT whose port folds every batch norm and merges the two classifier heads."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

KEY, SIDE, NARROW, WIDE, CLASSES = 8, 4, 48, 64, 30


class ConvNorm(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.c = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)


class LinearNorm(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.c = nn.Linear(inputs, outputs, bias=False)
        self.bn = nn.BatchNorm1d(outputs)

    def forward(self, x):
        x = self.c(x)
        return self.bn(x.flatten(0, 1)).reshape_as(x)


class NormLinear(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(WIDE)
        self.linear = nn.Linear(WIDE, CLASSES)


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.m = branch

    def forward(self, x):
        return x + self.m(x)


def offset_numbers(side, stride):
    """Number the offsets between queries and keys in the order in which they first appear."""
    numbers, rows = {}, []
    for row, column in itertools.product(range(0, side, stride), repeat=2):
        offsets = [(abs(row - y), abs(column - x)) for y in range(side) for x in range(side)]
        rows.append([numbers.setdefault(offset, len(numbers)) for offset in offsets])
    return torch.tensor(rows)


class BiasedAttention(nn.Module):
    def __init__(self, heads, side, stride):
        super().__init__()
        self.heads, self.side = heads, side
        self.attention_biases = nn.Parameter(torch.zeros(heads, side * side))
        self.register_buffer("attention_bias_idxs", offset_numbers(side, stride))

    def split(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def attend(self, query, key, value):
        scores = query @ key.transpose(2, 3) * KEY**-0.5
        scores = scores + self.attention_biases[:, self.attention_bias_idxs]
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


class Attention(BiasedAttention):
    def __init__(self, width, heads, side):
        super().__init__(heads, side, 1)
        self.qkv = LinearNorm(width, heads * 4 * KEY)
        self.proj = nn.Sequential(nn.Hardswish(), LinearNorm(heads * 2 * KEY, width))

    def forward(self, x):
        return self.proj(self.attend(*self.split(self.qkv(x)).split([KEY, KEY, 2 * KEY], -1)))


class Subsample(nn.Module):
    def forward(self, x):
        return x.unflatten(1, (SIDE, SIDE))[:, ::2, ::2].flatten(1, 2)


class AttentionSubsample(BiasedAttention):
    def __init__(self, heads):
        super().__init__(heads, SIDE, 2)
        self.kv = LinearNorm(NARROW, heads * 5 * KEY)
        self.q = nn.Sequential(Subsample(), LinearNorm(NARROW, heads * KEY))
        self.proj = nn.Sequential(nn.Hardswish(), LinearNorm(heads * 4 * KEY, WIDE))

    def forward(self, x):
        key, value = self.split(self.kv(x)).split([KEY, 4 * KEY], -1)
        return self.proj(self.attend(self.split(self.q(x)), key, value))


def feed_forward(width):
    return Residual(
        nn.Sequential(LinearNorm(width, 2 * width), nn.Hardswish(), LinearNorm(2 * width, width))
    )


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Sequential(ConvNorm(3, NARROW // 8))
        for width in (NARROW // 4, NARROW // 2, NARROW):
            self.patch_embed.extend([nn.Hardswish(), ConvNorm(width // 2, width)])
        self.blocks = nn.Sequential()
        for _ in range(2):
            self.blocks.extend([Residual(Attention(NARROW, 3, SIDE)), feed_forward(NARROW)])
        self.blocks.extend([AttentionSubsample(6), feed_forward(WIDE)])
        self.blocks.extend([Residual(Attention(WIDE, 4, SIDE // 2)), feed_forward(WIDE)])
        self.head, self.head_dist = NormLinear(), NormLinear()

    def forward(self, images):
        x = self.blocks(self.patch_embed(images).flatten(2).transpose(1, 2)).mean(1)
        return (self.head(x) + self.head_dist(x)) / 2


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 405), generator(605)
    for module in reference.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.2, generator=random)
            module.running_mean.normal_(0, 0.2, generator=random)
            module.running_var.uniform_(0.5, 1.5, generator=random)
        if isinstance(module, BiasedAttention):
            module.attention_biases.normal_(0, 0.7, generator=random)
    return reference


def gain_and_shift(norm, eps=1e-5):
    gain = norm.weight * (norm.running_var + eps).rsqrt()
    return gain, norm.bias - gain * norm.running_mean


def folded(source, eps=1e-5):
    gain, shift = gain_and_shift(source.bn, eps)
    return (source.c.weight.movedim(0, -1) * gain).movedim(-1, 0), shift


def split_projection(source, heads, sizes):
    """Separate a projection that is fused head by head."""
    weights, biases = (part.unflatten(0, (heads, -1)).split(sizes, 1) for part in folded(source))
    return [
        linear(weight.flatten(0, 1), bias.flatten())
        for weight, bias in zip(weights, biases, strict=True)
    ]


def merged_heads(heads):
    weight = bias = 0
    for head in heads:
        gain, shift = gain_and_shift(head.bn)
        weight = weight + head.linear.weight * gain
        bias = bias + head.linear.bias + head.linear.weight @ shift
    return linear(weight / len(heads), bias / len(heads))


class Stem(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        eps = 1e-3 if bug == "large_epsilon" else 1e-5
        self.halvings = nn.ModuleList(
            conv(*folded(layer, eps), stride=2, padding=1) for layer in list(source)[::2]
        )
        self.last_activation = bug == "activation_after_stem"

    def forward(self, x):
        for index, halving in enumerate(self.halvings):
            x = halving(functional.hardswish(x) if index else x)
        return (functional.hardswish(x) if self.last_activation else x).permute(0, 2, 3, 1)


class GridAttention(nn.Module):
    """Attention over a grid with channels last, whose queries may skip rows and columns."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.heads, self.stride = source.heads, 1 if isinstance(source, Attention) else 2
        if self.stride == 1:
            layers = split_projection(source.qkv, self.heads, [KEY, KEY, 2 * KEY])
        else:
            layers = split_projection(source.kv, self.heads, [KEY, 4 * KEY])
            layers.insert(0, linear(*folded(source.q[1])))
        self.ask, self.match, self.carry = layers
        self.leave = linear(*folded(source.proj[1]))
        table = source.attention_biases
        if bug == "offset_axes_swapped" and index == 1:
            table = table.unflatten(1, (source.side, source.side)).transpose(1, 2).flatten(1)
        self.offsets = own(table[:, source.attention_bias_idxs])
        self.start = int(bug == "odd_queries" and self.stride == 2)
        self.scale = (2 * KEY if bug == "scale_from_value_size" and index == 0 else KEY) ** -0.5

    def forward(self, x):
        query = self.ask(x[:, self.start :: self.stride, self.start :: self.stride])
        parts = (
            part.flatten(1, 2).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (query, self.match(x), self.carry(x))
        )
        mixed = functional.scaled_dot_product_attention(*parts, self.offsets, scale=self.scale)
        return self.leave(functional.hardswish(mixed.transpose(1, 2).reshape(*query.shape[:3], -1)))


class Level(nn.Module):
    def __init__(self, attention, feed, index, bug):
        super().__init__()
        self.has_skip = isinstance(attention, Residual)
        self.look = GridAttention(attention.m if self.has_skip else attention, index, bug)
        self.grow = linear(*folded(feed.m[0]))
        self.shrink = linear(*folded(feed.m[2]))

    def forward(self, x):
        x = x + self.look(x) if self.has_skip else self.look(x)
        return x + self.shrink(functional.hardswish(self.grow(x)))


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks, heads = reference.blocks, [reference.head, reference.head_dist]
        self.stem = Stem(reference.patch_embed, bug)
        self.levels = nn.Sequential(
            *(Level(blocks[2 * index], blocks[2 * index + 1], index, bug) for index in range(4))
        )
        self.classes = merged_heads(heads[:1] if bug == "no_distillation_head" else heads)

    def forward(self, images):
        return self.classes(self.levels(self.stem(images)).mean((1, 2)))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "one_percent":
        scale_output(port.levels[2].grow, 1.01)
    if bug == "one_channel":
        scale_channel(port.levels[0].look.carry, 21, 0.7)
    return port.eval()


PORT = Port(
    "levit",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 64, 64, generator=generator(505))],
    {
        "large_epsilon": Bug("stem.halvings.0", "The stem's norms are folded with 1e-3, not 1e-5."),
        "activation_after_stem": Bug("stem", "The last convolution has an activation too."),
        "one_channel": Bug("levels.0.look.carry", "Output channel 21 is 30% too small."),
        "offset_axes_swapped": Bug("levels.1.look", "The bias swaps row and column offsets."),
        "odd_queries": Bug("levels.2.look", "Queries come from odd rows and columns, not even."),
        "one_percent": Bug("levels.2.grow", "The output is 1% too large."),
        "scale_from_value_size": Bug("levels.0.look", "The scale uses the size of the values."),
        "no_distillation_head": Bug("classes", "The distillation head is not averaged in."),
    },
)
