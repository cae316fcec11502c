"""A Swin transformer whose port splits qkv, keeps the image grid and expands the position bias."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WINDOW, HEADS = 4, 4


def partition(x):
    """Turn (batch, height, width, channels) into (batch * windows, tokens, channels)."""
    batch, side, _, width = x.shape
    x = x.reshape(batch, side // WINDOW, WINDOW, side // WINDOW, WINDOW, width)
    return x.transpose(2, 3).reshape(-1, WINDOW**2, width)


def unpartition(x, side):
    x = x.reshape(-1, side // WINDOW, side // WINDOW, WINDOW, WINDOW, x.shape[-1])
    return x.transpose(2, 3).reshape(-1, side, side, x.shape[-1])


def same_region(side, shift):
    """For each shifted window, which pairs of tokens may attend to each other."""
    positions = torch.arange(side)
    band = (positions >= side - WINDOW).long() + (positions >= side - shift).long()
    regions = partition((3 * band[:, None] + band)[None, :, :, None])
    return regions == regions.transpose(1, 2)


class WindowAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.softmax = nn.Softmax(-1)
        self.proj = nn.Linear(width, width)
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * WINDOW - 1) ** 2, HEADS))
        points = torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW))
        offsets = points[:, None] - points + WINDOW - 1
        self.register_buffer("index", offsets[..., 0] * (2 * WINDOW - 1) + offsets[..., 1])

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        scores = scores + self.relative_position_bias_table[self.index].permute(2, 0, 1)
        if mask is not None:
            scores = (scores.unflatten(0, (-1, len(mask))) + mask[:, None]).flatten(0, 1)
        return self.proj((self.softmax(scores) @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, side, shift):
        super().__init__()
        self.side, self.shift = side, shift
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.register_buffer("mask", -100.0 * ~same_region(side, shift) if shift else None)

    def forward(self, x):
        y = self.norm1(x).unflatten(1, (self.side, self.side))
        y = self.attn(partition(y.roll((-self.shift, -self.shift), (1, 2))), self.mask)
        x = x + unpartition(y, self.side).roll((self.shift, self.shift), (1, 2)).flatten(1, 2)
        return x + self.mlp(self.norm2(x))


class PatchMerging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(128)
        self.reduction = nn.Linear(128, 64, bias=False)

    def forward(self, x):
        x = x.unflatten(1, (16, 16))
        corners = [x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]]
        return self.reduction(self.norm(torch.cat(corners, -1).flatten(1, 2)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, 32, 2, 2)
        self.patch_norm = nn.LayerNorm(32)
        self.stage1 = nn.Sequential(Block(32, 16, 0), Block(32, 16, 2))
        self.downsample = PatchMerging()
        self.stage2 = nn.Sequential(Block(64, 8, 0), Block(64, 8, 2))
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 20)

    def forward(self, images):
        x = self.patch_norm(self.patch_embed(images).flatten(2).mT)
        return self.head(self.norm(self.stage2(self.downsample(self.stage1(x)))).mean(1))


class LocalAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        attention = source.attn
        parts = zip(attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3), strict=True)
        self.query, self.key, self.value = (linear(*part) for part in parts)
        self.output = copy_linear(attention.proj)
        offsets = attention.relative_position_bias_table[attention.index].permute(2, 0, 1)
        self.offsets = own(
            offsets.mT if bug == "transposed_position_bias" and index == 2 else offsets
        )
        self.shift = source.shift
        self.shift_back = 0 if bug == "not_shifted_back" and index == 3 else source.shift
        masked = source.shift and not (bug == "no_shift_mask" and index == 1)
        self.register_buffer("allowed", same_region(source.side, source.shift) if masked else None)

    def forward(self, grid):
        x = partition(grid.roll((-self.shift, -self.shift), (1, 2)))
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        bias = self.offsets
        if self.allowed is not None:
            bias = bias.where(self.allowed.repeat(len(grid), 1, 1)[:, None], -torch.inf)
        x = functional.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        x = unpartition(x, grid.shape[1]).roll((self.shift_back, self.shift_back), (1, 2))
        return self.output(x)


class Layer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.before_attention = copy_layer_norm(source.norm1)
        self.attention = LocalAttention(source, index, bug)
        self.before_dense = copy_layer_norm(source.norm2)
        self.up, self.down = copy_linear(source.mlp[0]), copy_linear(source.mlp[2])

    def forward(self, grid):
        grid = grid + self.attention(self.before_attention(grid))
        return grid + self.down(functional.gelu(self.up(self.before_dense(grid))))


class Merge(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.normalize = copy_layer_norm(source.norm)
        self.project = copy_linear(source.reduction)
        self.order = (0, 1, 3, 2, 4, 5) if bug == "merge_order" else (0, 1, 3, 4, 2, 5)

    def forward(self, grid):
        cells = grid.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        return self.project(self.normalize(cells.permute(self.order).flatten(3)))


class Windowed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.patches = copy_conv(reference.patch_embed)
        self.first_norm = copy_layer_norm(reference.patch_norm)
        layers = [
            Layer(block, i, bug) for i, block in enumerate([*reference.stage1, *reference.stage2])
        ]
        self.fine = nn.Sequential(*layers[:2])
        self.merge = Merge(reference.downsample, bug)
        self.coarse = nn.Sequential(*layers[2:])
        self.last_norm = copy_layer_norm(reference.norm)
        self.classifier = copy_linear(reference.head)

    def forward(self, images):
        grid = self.first_norm(self.patches(images).movedim(1, -1))
        grid = self.coarse(self.merge(self.fine(grid)))
        return self.classifier(self.last_norm(grid).mean((1, 2)))


def make_port(reference, bug):
    port = Windowed(reference, bug)
    if bug == "transposed_weight":
        port.fine[0].attention.output.weight = own(reference.stage1[0].attn.proj.weight.T)
    if bug == "dropped_bias":
        port.coarse[1].attention.query.bias = None
    if bug == "one_percent":
        scale_output(port.coarse[0].attention.value, 1.01)
    if bug == "one_channel":
        scale_channel(port.fine[1].up, 11, 1.3)
    return port.eval()


PORT = Port(
    "swin",
    lambda: seeded(Reference, 23),
    make_port,
    lambda: [torch.randn(2, 3, 32, 32, generator=generator(123))],
    {
        "transposed_weight": Bug("fine.0.attention.output", "The square weight is transposed."),
        "no_shift_mask": Bug("fine.1.attention", "Tokens attend across the wrapped edge."),
        "one_channel": Bug("fine.1.up", "Output channel 11 is 30% too large."),
        "merge_order": Bug("merge", "The four patches are joined by rows, not by columns."),
        "one_percent": Bug("coarse.0.attention.value", "The output is 1% too large."),
        "transposed_position_bias": Bug("coarse.0.attention", "The bias swaps queries and keys."),
        "dropped_bias": Bug("coarse.1.attention.query", "The bias is dropped."),
        "not_shifted_back": Bug("coarse.1.attention", "The cyclic shift is not undone."),
    },
)
