"""An EfficientFormer whose port keeps channels last, folds norms and merges the two heads."""

import itertools

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import Pooling
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

NARROW, WIDE, HEADS, KEY, VALUE, CLASSES = 24, 48, 4, 8, 16, 20
# The grid of the last stage.
ROWS, COLUMNS = 5, 6


class ConvNorm(nn.Module):
    def __init__(self, inputs, outputs, size=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.norm(self.conv(x))


class Meta4D(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.token_mixer = Pooling()
        self.mlp = nn.Sequential(ConvNorm(width, 2 * width), nn.GELU(), ConvNorm(2 * width, width))
        self.layer_scale_1, self.layer_scale_2 = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x):
        x = x + self.layer_scale_1[:, None, None] * self.token_mixer(x)
        return x + self.layer_scale_2[:, None, None] * self.mlp(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDE, HEADS * (2 * KEY + VALUE))
        self.proj = nn.Linear(HEADS * VALUE, WIDE)
        points, offsets = list(itertools.product(range(ROWS), range(COLUMNS))), {}
        indices = [
            [offsets.setdefault((abs(a - c), abs(b - d)), len(offsets)) for c, d in points]
            for a, b in points
        ]
        self.attention_biases = nn.Parameter(torch.zeros(HEADS, len(offsets)))
        self.register_buffer("attention_bias_idxs", torch.tensor(indices))

    def forward(self, x):
        query, key, value = (
            self.qkv(x).unflatten(2, (HEADS, -1)).transpose(1, 2).split([KEY, KEY, VALUE], 3)
        )
        scores = query @ key.mT * KEY**-0.5 + self.attention_biases[:, self.attention_bias_idxs]
        return self.proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class Meta3D(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.token_mixer, self.norm2 = (
            nn.LayerNorm(WIDE),
            Attention(),
            nn.LayerNorm(WIDE),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDE, 2 * WIDE), nn.GELU(), nn.Linear(2 * WIDE, WIDE))
        self.layer_scale_1, self.layer_scale_2 = (nn.Parameter(torch.ones(WIDE)) for _ in range(2))

    def forward(self, x):
        x = x + self.layer_scale_1 * self.token_mixer(self.norm1(x))
        return x + self.layer_scale_2 * self.mlp(self.norm2(x))


class Flat(nn.Module):
    def forward(self, x):
        return x.flatten(2).mT


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Sequential(
            ConvNorm(3, 12, 3, 2), nn.ReLU(), ConvNorm(12, NARROW, 3, 2), nn.ReLU()
        )
        self.network = nn.Sequential(
            nn.Sequential(Meta4D(NARROW)),
            ConvNorm(NARROW, WIDE, 3, 2),
            nn.Sequential(Meta4D(WIDE), Flat(), Meta3D(), Meta3D()),
        )
        self.norm = nn.LayerNorm(WIDE)
        self.head, self.dist_head = nn.Linear(WIDE, CLASSES), nn.Linear(WIDE, CLASSES)

    def forward(self, images):
        x = self.norm(self.network(self.patch_embed(images))).mean(1)
        return (self.head(x) + self.dist_head(x)) / 2


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4201)
    random = generator(4202)
    for name, weight in model.named_parameters():
        if "layer_scale" in name:
            weight.uniform_(0.2, 0.9, generator=random)
        if "attention_biases" in name:
            weight.normal_(0, 0.8, generator=random)
    return model


def folded(source):
    """A convolution and its norm as one matrix and one bias."""
    gain, shift = gain_and_shift(source.norm)
    return source.conv.weight.flatten(1) * gain[:, None], source.conv.bias * gain + shift


def scaled(weight, bias, gain):
    return linear(weight * gain[:, None], bias * gain)


class Halve(nn.Module):
    """A strided convolution as a linear layer on patches."""

    def __init__(self, source):
        super().__init__()
        self.project, self.margins = linear(*folded(source)), (1, 1, 1, 1)

    def forward(self, x):
        patches = functional.pad(x, (0, 0, *self.margins)).unfold(1, 3, 2).unfold(2, 3, 2)
        return self.project(patches.flatten(3))


class Smooth(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.count_margin = own(gain), False

    def forward(self, x):
        mean = functional.avg_pool2d(x.movedim(3, 1), 3, 1, 1, count_include_pad=self.count_margin)
        return torch.lerp(x, mean.movedim(1, 3), self.gain)


class Local(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.smooth, self.widen = Smooth(block.layer_scale_1), linear(*folded(block.mlp[0]))
        self.narrow = scaled(*folded(block.mlp[2]), block.layer_scale_2)
        self.stale = False

    def forward(self, x):
        smooth = self.smooth(x)
        return smooth + self.narrow(functional.gelu(self.widen(x if self.stale else smooth)))


class DistanceBias(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = own(table.view(HEADS, ROWS, COLUMNS))

    def forward(self):
        cells = torch.arange(ROWS * COLUMNS, device=self.table.device)
        down, across = (
            (line[:, None] - line).abs() for line in (cells // COLUMNS, cells % COLUMNS)
        )
        return self.table[:, down, across]


class Look(nn.Module):
    def __init__(self, block):
        super().__init__()
        source = block.token_mixer
        weights, biases = (
            [
                part.flatten(0, 1)
                for part in whole.unflatten(0, (HEADS, -1)).split([KEY, KEY, VALUE], 1)
            ]
            for whole in (source.qkv.weight, source.qkv.bias)
        )
        self.queries, self.keys, self.values = map(linear, weights, biases)
        self.distance = DistanceBias(source.attention_biases)
        self.merge = scaled(source.proj.weight, source.proj.bias, block.layer_scale_1)
        self.scale = KEY**-0.5

    def forward(self, x):
        parts = [
            layer(x).flatten(1, 2).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for layer in (self.queries, self.keys, self.values)
        ]
        mixed = functional.scaled_dot_product_attention(*parts, self.distance(), scale=self.scale)
        return self.merge(mixed.transpose(1, 2).reshape(*x.shape[:3], -1))


class Global(nn.Module):
    def __init__(self, block):
        super().__init__()
        first, _, last = block.mlp
        self.norm, self.look = copy_layer_norm(block.norm1), Look(block)
        self.feed = nn.Sequential(
            copy_layer_norm(block.norm2),
            copy_linear(first),
            nn.GELU(),
            scaled(last.weight, last.bias, block.layer_scale_2),
        )

    def forward(self, x):
        x = x + self.look(self.norm(x))
        return x + self.feed(x)


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        (first,), shrink, (second, _, *rest) = reference.network
        self.stem = nn.Sequential(
            Halve(reference.patch_embed[0]), nn.ReLU(), Halve(reference.patch_embed[2]), nn.ReLU()
        )
        self.fine, self.shrink, self.coarse = Local(first), Halve(shrink), Local(second)
        self.top = nn.Sequential(*map(Global, rest))
        self.norm = copy_layer_norm(reference.norm)
        head, other = reference.head, reference.dist_head
        bias = head.bias + other.bias
        self.score = linear(
            (head.weight + other.weight) / 2, bias if bug == "head_biases_summed" else bias / 2
        )

    def forward(self, images):
        x = self.coarse(self.shrink(self.fine(self.stem(images.movedim(1, 3)))))
        return self.score(self.norm(self.top(x)).mean((1, 2)))


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    last = reference.network[2][3].token_mixer
    if bug == "convolution_bias_dropped":
        port.stem[2].project.bias = own(gain_and_shift(reference.patch_embed[2].norm)[1])
    if bug == "margin_counted":
        port.fine.smooth.count_margin = port.coarse.smooth.count_margin = True
    if bug == "padded_at_end_only":
        port.shrink.margins = (0, 1, 0, 1)
    if bug == "feed_reads_block_input":
        port.coarse.stale = True
    if bug == "scale_from_value_size":
        for level in port.top:
            level.look.scale = VALUE**-0.5
    if bug == "values_not_gathered_by_head":
        start = 2 * HEADS * KEY
        port.top[1].look.values = linear(last.qkv.weight[start:], last.qkv.bias[start:])
    if bug == "bias_table_by_columns":
        port.top[1].look.distance.table = own(last.attention_biases.view(HEADS, COLUMNS, ROWS).mT)
    return port.eval()


PORT = Port(
    "efficientformer",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 8 * ROWS, 8 * COLUMNS, generator=generator(5201))],
    {
        "convolution_bias_dropped": Bug("stem.2.project", "The fold omits the convolution's bias."),
        "margin_counted": Bug("fine.smooth", "The average counts the padding."),
        "padded_at_end_only": Bug("shrink", "Only the bottom and the right are padded."),
        "feed_reads_block_input": Bug("coarse", "The feed-forward reads the unsmoothed input."),
        "scale_from_value_size": Bug("top.0.look", "Scores are scaled by the size of the values."),
        "values_not_gathered_by_head": Bug(
            "top.1.look.values", "The fused weight is cut in blocks, not head by head."
        ),
        "bias_table_by_columns": Bug("top.1.look.distance", "The table is read column by column."),
        "head_biases_summed": Bug("score", "The two heads' biases are summed, not averaged."),
    },
)
