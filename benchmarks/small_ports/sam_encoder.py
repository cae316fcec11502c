"""A Segment Anything image encoder whose port works on tokens and gathers windows by index."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    copy_layer_norm,
    copy_linear,
    filled,
    generator,
    linear,
    own,
    seeded,
)

PATCH, GRID, WIDTH, HEADS, HEAD, OUTPUTS, EPS = 4, 10, 48, 3, 16, 32, 1e-6
# Zero means global attention. The windows do not divide the grid, which is padded for them.
WINDOWS = (4, 0, 4, 0)


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        x = centred / (centred.square().mean(1, keepdim=True) + self.eps).sqrt()
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class PatchEmbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Conv2d(3, WIDTH, PATCH, PATCH)

    def forward(self, images):
        return self.proj(images).permute(0, 2, 3, 1)


class Attention(nn.Module):
    def __init__(self, side):
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rel_pos_h, self.rel_pos_w = (
            nn.Parameter(torch.zeros(2 * side - 1, HEAD)) for _ in range(2)
        )

    def forward(self, x):
        batch, side = x.shape[:2]
        qkv = self.qkv(x).reshape(batch, side * side, 3, HEADS, HEAD).permute(2, 0, 3, 1, 4)
        query, key, value = qkv.flatten(1, 2)
        scores = (query * HEAD**-0.5) @ key.mT
        coords = torch.arange(side, device=x.device)
        relative = coords[:, None] - coords + side - 1
        query = query.unflatten(1, (side, side))
        rel_h = torch.einsum("bhwc,hkc->bhwk", query, self.rel_pos_h[relative])
        rel_w = torch.einsum("bhwc,wkc->bhwk", query, self.rel_pos_w[relative])
        scores = scores + (rel_h[..., None] + rel_w[..., None, :]).reshape(scores.shape)
        x = (scores.softmax(-1) @ value).view(batch, HEADS, side, side, HEAD)
        return self.proj(x.permute(0, 2, 3, 1, 4).flatten(3))


class MLPBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.lin1, self.lin2 = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.act = nn.GELU()

    def forward(self, x):
        return self.lin2(self.act(self.lin1(x)))


class Block(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.window_size = window
        self.norm1, self.attn = nn.LayerNorm(WIDTH, EPS), Attention(window or GRID)
        self.norm2, self.mlp = nn.LayerNorm(WIDTH, EPS), MLPBlock()

    def forward(self, x):
        shortcut, x, side = x, self.norm1(x), self.window_size
        if side:
            extra = -GRID % side
            count = (GRID + extra) // side
            x = functional.pad(x, (0, 0, 0, extra, 0, extra))
            x = x.view(-1, count, side, count, side, WIDTH).transpose(2, 3).flatten(0, 2)
        x = self.attn(x)
        if side:
            x = x.view(-1, count, count, side, side, WIDTH).transpose(2, 3)
            x = x.flatten(3, 4).flatten(1, 2)[:, :GRID, :GRID]
        x = shortcut + x
        return x + self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = PatchEmbed()
        self.pos_embed = nn.Parameter(torch.zeros(1, GRID, GRID, WIDTH))
        self.blocks = nn.ModuleList(Block(window) for window in WINDOWS)
        self.neck = nn.Sequential(
            nn.Conv2d(WIDTH, OUTPUTS, 1, bias=False),
            LayerNorm2d(OUTPUTS, EPS),
            nn.Conv2d(OUTPUTS, OUTPUTS, 3, padding=1, bias=False),
            LayerNorm2d(OUTPUTS, EPS),
        )

    def forward(self, images):
        x = self.patch_embed(images) + self.pos_embed
        for block in self.blocks:
            x = block(x)
        return self.neck(x.permute(0, 3, 1, 2))


class Tokens(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source, places = reference.patch_embed.proj, reference.pos_embed
        weight = source.weight if bug == "patch_weight_not_relaid" else source.weight.movedim(1, 3)
        self.project = linear(weight.flatten(1), source.bias)
        if bug == "places_transposed":
            places = places.transpose(1, 2)
        self.places = own(places.flatten(0, 2))

    def forward(self, images):
        patches = images.reshape(-1, 3, GRID, PATCH, GRID, PATCH).permute(0, 2, 4, 3, 5, 1)
        return self.project(patches.flatten(3).flatten(1, 2)) + self.places


class OffsetBias(nn.Module):
    """What the offset between two tokens adds to their score, from one table of all pairs."""

    def __init__(self, source, side, flipped):
        super().__init__()
        cells = torch.arange(side * side)
        down, across = (line[:, None] - line for line in (cells // side, cells % side))
        table = source.rel_pos_h[down + side - 1] + source.rel_pos_w[across + side - 1]
        self.table = own(table.transpose(0, 1) if flipped else table)

    def forward(self, queries):
        return torch.einsum("bhqc,qkc->bhqk", queries, self.table)


class Attend(nn.Module):
    def __init__(self, source, side, index, bug):
        super().__init__()
        self.queries, self.keys, self.values = map(
            linear, source.qkv.weight.chunk(3), source.qkv.bias.chunk(3)
        )
        self.offsets = OffsetBias(source, side, bug == "global_offsets_negated" and side == GRID)
        self.merge = copy_linear(source.proj)
        self.scale_early = bug == "offsets_from_scaled_queries"
        if (bug, index) == ("query_bias_missing", 3):
            self.queries.bias = None

    def forward(self, x):
        queries, keys, values = (
            layer(x).unflatten(2, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.queries, self.keys, self.values)
        )
        bias = self.offsets(queries * HEAD**-0.5 if self.scale_early else queries)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, bias)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class InWindows(nn.Module):
    """Runs attention on each window. Cells beyond the grid read one extra token of zeros."""

    def __init__(self, attend, side, repeat_edge):
        super().__init__()
        self.attend = attend
        line = torch.arange(GRID + -GRID % side).view(-1, side)
        rows, columns = line[:, None, :, None], line[None, :, None, :]
        cells = torch.where((rows < GRID) & (columns < GRID), rows * GRID + columns, GRID * GRID)
        self.register_buffer("back", cells.flatten().argsort()[: GRID * GRID].clone())
        if repeat_edge:
            cells = rows.clamp(max=GRID - 1) * GRID + columns.clamp(max=GRID - 1)
        self.register_buffer("cells", cells.reshape(-1, side * side))

    def forward(self, x):
        windows = functional.pad(x, (0, 0, 0, 1))[:, self.cells].flatten(0, 1)
        return self.attend(windows).reshape(len(x), -1, WIDTH)[:, self.back]


class Level(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        side = block.window_size
        self.norm = copy_layer_norm(block.norm1)
        attend = Attend(block.attn, side or GRID, index, bug)
        self.mix = InWindows(attend, side, (bug, index) == ("edge_repeated", 2)) if side else attend
        self.feed = nn.Sequential(
            copy_layer_norm(block.norm2),
            copy_linear(block.mlp.lin1),
            nn.GELU(),
            copy_linear(block.mlp.lin2),
        )

    def forward(self, x):
        x = x + self.mix(self.norm(x))
        return x + self.feed(x)


class Finish(nn.Module):
    def __init__(self, neck):
        super().__init__()
        self.narrow, self.first_norm = linear(neck[0].weight.flatten(1)), copy_layer_norm(neck[1])
        self.blend, self.last_norm = copy_conv(neck[2]), copy_layer_norm(neck[3])

    def forward(self, x):
        x = self.blend(self.first_norm(self.narrow(x)).mT.unflatten(2, (GRID, GRID)))
        return self.last_norm(x.movedim(1, 3)).movedim(3, 1)


class Encoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens = Tokens(reference, bug)
        self.levels = nn.Sequential(
            *(Level(block, index, bug) for index, block in enumerate(reference.blocks))
        )
        self.finish = Finish(reference.neck)

    def forward(self, images):
        return self.finish(self.levels(self.tokens(images)))


def make_port(reference, bug):
    port = Encoder(reference, bug)
    if bug == "first_norm_loaded_twice":
        norm = reference.blocks[1].norm1
        filled(port.levels[1].feed[0], norm.weight, norm.bias)
    if bug == "kernel_flipped":
        port.finish.blend.weight = own(port.finish.blend.weight.flip(2, 3))
    return port.eval()


PORT = Port(
    "sam_encoder",
    lambda: seeded(Reference, 4301),
    make_port,
    lambda: [torch.randn(2, 3, GRID * PATCH, GRID * PATCH, generator=generator(5301))],
    {
        "patch_weight_not_relaid": Bug("tokens.project", "The weight keeps its channels first."),
        "places_transposed": Bug("tokens", "The position table's rows and columns are swapped."),
        "offsets_from_scaled_queries": Bug(
            "levels.0.mix.attend", "The offset bias is computed from scaled queries."
        ),
        "global_offsets_negated": Bug(
            "levels.1.mix.offsets", "Global layers take offsets as key minus query."
        ),
        "first_norm_loaded_twice": Bug("levels.1.feed.0", "It has the first norm's weights."),
        "edge_repeated": Bug("levels.2.mix", "Windows are padded with edge tokens, not zeros."),
        "query_bias_missing": Bug("levels.3.mix.queries", "The bias is not loaded."),
        "kernel_flipped": Bug("finish.blend", "The kernel is mirrored along both axes."),
    },
)
