"""A Pyramid Vision Transformer (v2) whose port keeps channels-last maps in place of tokens."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTHS, DEPTHS, REDUCTIONS, HEAD, EPS = (32, 64, 96), (1, 2, 1), (4, 2, 1), 16, 1e-6


def to_map(tokens, size):
    return tokens.transpose(1, 2).unflatten(2, size)


def to_tokens(maps):
    return maps.flatten(2).transpose(1, 2)


class OverlapPatchEmbed(nn.Module):
    def __init__(self, inputs, width, kernel, stride):
        super().__init__()
        self.proj = nn.Conv2d(inputs, width, kernel, stride, kernel // 2)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        x = self.proj(x)
        return self.norm(to_tokens(x)), tuple(x.shape[2:])


class Attention(nn.Module):
    def __init__(self, width, reduction):
        super().__init__()
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.reduction = reduction
        if reduction > 1:
            self.sr = nn.Conv2d(width, width, reduction, reduction)
            self.norm = nn.LayerNorm(width)

    def forward(self, x, size):
        query = self.q(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        if self.reduction > 1:
            x = self.norm(to_tokens(self.sr(to_map(x, size))))
        key, value = self.kv(x).unflatten(-1, (2, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = (query @ key.mT * HEAD**-0.5).softmax(-1) @ value
        return self.proj(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.dwconv = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x, size):
        return self.fc2(self.act(to_tokens(self.dwconv(to_map(self.fc1(x), size)))))


class Block(nn.Module):
    def __init__(self, width, reduction):
        super().__init__()
        self.norm1 = nn.LayerNorm(width, EPS)
        self.attn = Attention(width, reduction)
        self.norm2 = nn.LayerNorm(width, EPS)
        self.mlp = FeedForward(width, 3 * width)

    def forward(self, x, size):
        x = x + self.attn(self.norm1(x), size)
        return x + self.mlp(self.norm2(x), size)


class Stage(nn.Module):
    def __init__(self, index):
        super().__init__()
        width = WIDTHS[index]
        layout = (WIDTHS[index - 1], width, 3, 2) if index else (3, width, 7, 4)
        self.patch_embed = OverlapPatchEmbed(*layout)
        self.blocks = nn.ModuleList(Block(width, REDUCTIONS[index]) for _ in range(DEPTHS[index]))
        self.norm = nn.LayerNorm(width, EPS)

    def forward(self, x):
        x, size = self.patch_embed(x)
        for block in self.blocks:
            x = block(x, size)
        return to_map(self.norm(x), size)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(*(Stage(index) for index in range(3)))
        self.head = nn.Linear(WIDTHS[-1], 24)

    def forward(self, images):
        return self.head(self.stages(images).mean((2, 3)))


class LastConv(nn.Module):
    """A padded convolution of channels-last maps, with its kernel stored rows first."""

    def __init__(self, source, pad_after=False, mode="constant"):
        super().__init__()
        self.weight, self.bias = own(source.weight.permute(2, 3, 1, 0)), own(source.bias)
        self.stride, self.groups, self.mode = source.stride, source.groups, mode
        pad = source.padding[0]
        self.pads = (pad - 1, pad) * 2 if pad_after else (pad,) * 4

    def forward(self, x):
        x = functional.pad(x.permute(0, 3, 1, 2), self.pads, self.mode)
        kernel = self.weight.permute(3, 2, 0, 1)
        x = functional.conv2d(x, kernel, self.bias, self.stride, groups=self.groups)
        return x.permute(0, 2, 3, 1)


class Shrink(nn.Module):
    """Projects each square of the map to one position."""

    def __init__(self, source, columns_first):
        super().__init__()
        self.side, self.columns_first = source.reduction, columns_first
        self.project = linear(source.sr.weight.flatten(1), source.sr.bias)
        self.norm = copy_layer_norm(source.norm)

    def forward(self, x):
        squares = x.unfold(1, self.side, self.side).unfold(2, self.side, self.side)
        return self.norm(self.project((squares.mT if self.columns_first else squares).flatten(3)))


class Global(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        source = block.attn
        self.norm = copy_layer_norm(block.norm1)
        full_width = bug == "scale_by_width" and index == 3
        scale = (source.q.in_features if full_width else HEAD) ** -0.5
        self.query = linear(source.q.weight * scale, source.q.bias * scale)
        self.shrink = nn.Identity()
        if source.reduction > 1:
            self.shrink = Shrink(source, bug == "squares_transposed" and index == 0)
        weights, biases = source.kv.weight.chunk(2), source.kv.bias.chunk(2)
        self.key, self.value = linear(weights[0], biases[0]), linear(weights[1], biases[1])
        self.out = copy_linear(source.proj)
        self.raw_context = bug == "context_before_norm" and index == 2

    def forward(self, x):
        normed = self.norm(x)
        context = self.shrink(x if self.raw_context else normed)
        parts = self.query(normed), self.key(context), self.value(context)
        heads = (part.flatten(1, 2).unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, scale=1.0)
        return x + self.out(mixed.transpose(1, 2).reshape(x.shape))


class Local(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(block.norm2)
        self.widen = copy_linear(block.mlp.fc1)
        mode = "replicate" if bug == "edge_padding" and index == 2 else "constant"
        self.blend = LastConv(block.mlp.dwconv, mode=mode)
        self.narrow = copy_linear(block.mlp.fc2)
        self.early = bug == "activation_before_conv" and index == 3

    def forward(self, x):
        wide = self.widen(self.norm(x))
        if self.early:
            return x + self.narrow(self.blend(functional.gelu(wide)))
        return x + self.narrow(functional.gelu(self.blend(wide)))


class Pyramid(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entries, self.levels, self.exits = (nn.ModuleList() for _ in range(3))
        for level, stage in enumerate(reference.stages):
            down = LastConv(stage.patch_embed.proj, bug == "same_padding" and level == 1)
            self.entries.append(nn.Sequential(down, copy_layer_norm(stage.patch_embed.norm)))
            steps = nn.Sequential()
            for index, block in enumerate(stage.blocks, sum(DEPTHS[:level])):
                steps.extend([Global(block, index, bug), Local(block, index, bug)])
            self.levels.append(steps)
            self.exits.append(copy_layer_norm(stage.norm))
        self.classes = copy_linear(reference.head)

    def forward(self, images):
        x = images.permute(0, 2, 3, 1)
        for entry, steps, norm in zip(self.entries, self.levels, self.exits, strict=True):
            x = norm(steps(entry(x)))
        return self.classes(x.mean((1, 2)))


def make_port(reference, bug):
    port = Pyramid(reference, bug)
    if bug == "one_percent":
        scale_output(port.levels[1][0].value, 1.01)
    if bug == "one_channel":
        scale_channel(port.levels[0][1].blend, 50, 0.7, axis=3)
    return port.eval()


PORT = Port(
    "pvt",
    lambda: seeded(Reference, 802),
    make_port,
    lambda: [torch.randn(2, 3, 32, 48, generator=generator(902))],
    {
        "squares_transposed": Bug("levels.0.0.shrink", "Each square is read column by column."),
        "one_channel": Bug("levels.0.1.blend", "Output channel 50 is 30% too small."),
        "same_padding": Bug("entries.1.0", "Only the bottom and the right are padded."),
        "one_percent": Bug("levels.1.0.value", "The output is 1% too large."),
        "context_before_norm": Bug("levels.1.2", "Keys and values come from the unnormed map."),
        "edge_padding": Bug("levels.1.3.blend", "The padding repeats the edge, not zeros."),
        "scale_by_width": Bug("levels.2.0.query", "The folded scale uses the full width."),
        "activation_before_conv": Bug("levels.2.1", "GELU precedes the depthwise convolution."),
    },
)
