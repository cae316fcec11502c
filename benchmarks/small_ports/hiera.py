"""A Hiera whose port keeps tokens on their grid, where the reference unrolls them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import Mlp
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

# For each block: inputs, outputs, heads, the side of its query pool, and of its window (0: global).
BLOCKS = ((24, 24, 2, 1, 4), (24, 48, 4, 2, 4), (48, 48, 4, 1, 0))
ROWS, COLUMNS, UNIT, CLASSES, EPS = 8, 12, 4, 20, 1e-6
FIRST, LAST = BLOCKS[0][0], BLOCKS[-1][1]


class Unroll(nn.Module):
    """Orders tokens so that each 2x2 pool is a maximum over the leading quarter-lengths."""

    def forward(self, x: Tensor) -> Tensor:
        batch, width = len(x), x.shape[-1]
        x = x.reshape(batch, ROWS, COLUMNS, width)
        for _ in range(2):
            x = (
                x.unflatten(2, (-1, 2))
                .unflatten(1, (-1, 2))
                .permute(0, 2, 4, 1, 3, 5)
                .flatten(0, 2)
            )
        return x.reshape(batch, -1, width)


class MaskUnitAttention(nn.Module):
    def __init__(self, inputs: int, outputs: int, heads: int, pool: int, window: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(inputs, 3 * outputs), nn.Linear(outputs, outputs)
        self.heads, self.q_stride, self.window = heads, pool**2, window**2

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        windows, size = length // (self.window or length), self.proj.in_features // self.heads
        q, k, v = (
            self.qkv(x).reshape(batch, -1, windows, 3, self.heads, size).permute(3, 0, 4, 2, 1, 5)
        )
        q = q.unflatten(3, (self.q_stride, -1)).amax(3)
        x = (q * size**-0.5 @ k.mT).softmax(-1) @ v
        return self.proj(x.transpose(1, 3).reshape(batch, -1, self.heads * size))


class HieraBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, heads: int, pool: int, window: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(inputs, EPS)
        self.proj = nn.Linear(inputs, outputs) if inputs != outputs else None
        self.attn = MaskUnitAttention(inputs, outputs, heads, pool, window)
        self.norm2, self.mlp = nn.LayerNorm(outputs, EPS), Mlp(outputs, 4 * outputs)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        if self.proj is not None:
            x = self.proj(normed).unflatten(1, (self.attn.q_stride, -1)).amax(1)
        x = x + self.attn(normed)
        return x + self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_embed = nn.Conv2d(3, FIRST, 7, 4, 3)
        self.pos_embed = nn.Parameter(torch.zeros(ROWS * COLUMNS, FIRST))
        self.unroll = Unroll()
        self.blocks = nn.Sequential(*(HieraBlock(*sizes) for sizes in BLOCKS))
        self.norm, self.head = nn.LayerNorm(LAST, EPS), nn.Linear(LAST, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.unroll(self.patch_embed(images).flatten(2).mT + self.pos_embed)
        return self.head(self.norm(self.blocks(x).mean(1)))


def make_reference() -> Reference:
    return seeded(Reference, 13011)


class Patches(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.project, table = copy_conv(reference.patch_embed), reference.pos_embed
        if bug == "positions_by_column":
            self.positions = own(table.view(COLUMNS, ROWS, -1).transpose(0, 1))
        else:
            self.positions = own(table.view(ROWS, COLUMNS, -1))

    def forward(self, images: Tensor) -> Tensor:
        return self.project(images).permute(0, 2, 3, 1) + self.positions


class Halve(nn.Module):
    def __init__(self, average: bool) -> None:
        super().__init__()
        self.average = average

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        return x.mean((2, 4)) if self.average else x.amax((2, 4))


class GridAttention(nn.Module):
    def __init__(self, source: MaskUnitAttention, index: int, bug: str | None) -> None:
        super().__init__()
        _, width, self.heads, pool, window = BLOCKS[index]
        weight, bias = source.qkv.weight, source.qkv.bias
        scale = (width // self.heads) ** -0.5
        self.query = linear(weight[:width] * scale, bias[:width] * scale)
        self.key_value, self.out = linear(weight[width:], bias[width:]), copy_linear(source.proj)
        self.halve = Halve(bug == "queries_averaged") if pool > 1 else nn.Identity()
        local = window > 0 or bug == "global_block_is_local"
        self.grid = (ROWS // UNIT, COLUMNS // UNIT) if local else (1, 1)
        self.scale = None if bug == "scaled_twice" else 1.0

    def windows(self, x: Tensor) -> Tensor:
        """From a grid to (batch, window row, window column, head, token, channel)."""
        x = x.unflatten(2, (self.grid[1], -1)).unflatten(1, (self.grid[0], -1)).transpose(2, 3)
        return x.flatten(3, 4).unflatten(-1, (self.heads, -1)).transpose(3, 4)

    def forward(self, x: Tensor) -> Tensor:
        q = self.halve(self.query(x))
        k, v = self.key_value(x).chunk(2, -1)
        mixed = functional.scaled_dot_product_attention(
            *map(self.windows, (q, k, v)), scale=self.scale
        )
        mixed = mixed.transpose(3, 4).unflatten(3, (q.shape[1] // self.grid[0], -1))
        return self.out(mixed.transpose(2, 3).reshape(q.shape))


class Step(nn.Module):
    def __init__(self, source: HieraBlock, index: int, bug: str | None) -> None:
        super().__init__()
        self.before = copy_layer_norm(source.norm1)
        self.shortcut = None
        if source.proj is not None:
            self.shortcut = nn.Sequential(copy_linear(source.proj), Halve(False))
        self.attention = GridAttention(source.attn, index, bug)
        self.feed = nn.Sequential(
            copy_layer_norm(source.norm2),
            copy_linear(source.mlp.fc1),
            nn.GELU(),
            copy_linear(source.mlp.fc2),
        )
        self.raw_shortcut = bug == "shortcut_skips_norm"

    def forward(self, x: Tensor) -> Tensor:
        normed = self.before(x)
        if self.shortcut is not None:
            x = self.shortcut(x if self.raw_shortcut else normed)
        x = x + self.attention(normed)
        return x + self.feed(x)


class Classify(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        norm, head = reference.norm, reference.head
        self.score = linear(head.weight * norm.weight, head.bias + head.weight @ norm.bias)
        self.norm_first = bug == "norm_before_mean"

    def forward(self, x: Tensor) -> Tensor:
        if self.norm_first:
            return self.score(functional.layer_norm(x, (LAST,), eps=EPS).mean((1, 2)))
        return self.score(functional.layer_norm(x.mean((1, 2)), (LAST,), eps=EPS))


class OnGrid(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.patches = Patches(reference, bug)
        self.steps = nn.Sequential(
            *(Step(block, i, bug) for i, block in enumerate(reference.blocks))
        )
        self.classify = Classify(reference, bug)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.steps(self.patches(images)))


def make_port(reference: Reference, bug: str | None) -> OnGrid:
    port = OnGrid(reference, bug)
    if bug == "norm_bias_not_loaded":
        port.steps[2].feed[0].bias = own(torch.zeros(LAST))
    if bug == "square_weight_transposed":
        out = port.steps[1].attention.out
        out.weight = own(out.weight.T)
    return port.eval()


PORT = Port(
    "hiera",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 4 * ROWS, 4 * COLUMNS, generator=generator(13012))],
    {
        "positions_by_column": Bug("patches", "The position table is laid out column by column."),
        "scaled_twice": Bug(
            "steps.0.attention", "Scores are scaled though the queries already are."
        ),
        "shortcut_skips_norm": Bug("steps.1", "The shortcut is given the input before its norm."),
        "queries_averaged": Bug(
            "steps.1.attention.halve", "Queries are pooled by mean, not maximum."
        ),
        "square_weight_transposed": Bug("steps.1.attention.out", "The weight is transposed."),
        "global_block_is_local": Bug("steps.2.attention", "Attention stays inside each mask unit."),
        "norm_bias_not_loaded": Bug("steps.2.feed.0", "The norm's bias is left at zero."),
        "norm_before_mean": Bug("classify", "Tokens are normalised before they are averaged."),
    },
)
