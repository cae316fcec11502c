"""A SegFormer whose port keeps channels last and folds the fusion layer into each level."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

HEAD, DECODER, CLASSES = 16, 40, 11
# Input channels, width, patch size, stride and the attention's reduction.
STAGES = [(3, 32, 7, 4, 4), (32, 48, 3, 2, 2), (48, 64, 3, 2, 1)]


def as_map(x, size):
    return x.mT.unflatten(2, size)


def as_tokens(x):
    return x.flatten(2).mT


class OverlapPatchEmbedding(nn.Module):
    def __init__(self, inputs, width, patch, stride):
        super().__init__()
        self.proj = nn.Conv2d(inputs, width, patch, stride, patch // 2)
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, x):
        x = self.proj(x)
        return self.layer_norm(as_tokens(x)), x.shape[2:]


class EfficientAttention(nn.Module):
    def __init__(self, width, reduction):
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.sr = nn.Conv2d(width, width, reduction, reduction) if reduction > 1 else None
        self.layer_norm = nn.LayerNorm(width) if reduction > 1 else None
        self.dense = nn.Linear(width, width)

    def forward(self, x, size):
        query = self.query(x)
        if self.sr is not None:
            x = self.layer_norm(as_tokens(self.sr(as_map(x, size))))
        query, key, value = (
            part.unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for part in (query, self.key(x), self.value(x))
        )
        weights = (query @ key.mT / HEAD**0.5).softmax(-1)
        return self.dense((weights @ value).transpose(1, 2).flatten(2))


class MixFeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dense1 = nn.Linear(width, 4 * width)
        self.dwconv = nn.Conv2d(4 * width, 4 * width, 3, padding=1, groups=4 * width)
        self.act = nn.GELU()
        self.dense2 = nn.Linear(4 * width, width)

    def forward(self, x, size):
        return self.dense2(self.act(as_tokens(self.dwconv(as_map(self.dense1(x), size)))))


class Layer(nn.Module):
    def __init__(self, width, reduction):
        super().__init__()
        self.layer_norm_1 = nn.LayerNorm(width)
        self.attention = EfficientAttention(width, reduction)
        self.layer_norm_2 = nn.LayerNorm(width)
        self.mlp = MixFeedForward(width)

    def forward(self, x, size):
        x = x + self.attention(self.layer_norm_1(x), size)
        return x + self.mlp(self.layer_norm_2(x), size)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embeddings = nn.ModuleList(OverlapPatchEmbedding(*row[:4]) for row in STAGES)
        self.block = nn.ModuleList(Layer(row[1], row[4]) for row in STAGES)
        self.layer_norm = nn.ModuleList(nn.LayerNorm(row[1]) for row in STAGES)

    def forward(self, x):
        maps = []
        for embed, block, norm in zip(
            self.patch_embeddings, self.block, self.layer_norm, strict=True
        ):
            x, size = embed(x)
            x = as_map(norm(block(x, size)), size)
            maps.append(x)
        return maps


class DecodeHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_c = nn.ModuleList(nn.Linear(row[1], DECODER) for row in STAGES)
        self.linear_fuse = nn.Conv2d(len(STAGES) * DECODER, DECODER, 1, bias=False)
        self.batch_norm = nn.BatchNorm2d(DECODER)
        self.activation = nn.ReLU()
        self.classifier = nn.Conv2d(DECODER, CLASSES, 1)

    def forward(self, maps):
        levels = []
        for layer, x in zip(self.linear_c, maps, strict=True):
            x = as_map(layer(as_tokens(x)), x.shape[2:])
            levels.append(functional.interpolate(x, maps[0].shape[2:], mode="bilinear"))
        fused = self.linear_fuse(torch.cat(levels[::-1], 1))
        return self.classifier(self.activation(self.batch_norm(fused)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.decode_head = DecodeHead()

    def forward(self, images):
        return self.decode_head(self.encoder(images))


def channels_last(layer, x):
    """Apply a channels-first operation to a channels-last map."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Summary(nn.Module):
    """Projects each tile of the map to one token."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.tile = source.sr.stride[0]
        self.project = linear(source.sr.weight.flatten(1), source.sr.bias)
        omitted = bug == "summary_not_normed" and index == 0
        self.norm = None if omitted else copy_layer_norm(source.layer_norm)

    def forward(self, x):
        x = self.project(
            x.unfold(1, self.tile, self.tile).unfold(2, self.tile, self.tile).flatten(3)
        )
        return x if self.norm is None else self.norm(x)


class Look(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        parts = [source.key, source.value]
        if bug == "values_before_keys" and index == 2:
            parts.reverse()
        self.ask = copy_linear(source.query)
        self.summary = None if source.sr is None else Summary(source, index, bug)
        self.offer = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.answer = copy_linear(source.dense)

    def forward(self, x):
        query = self.ask(x)
        key, value = self.offer(x if self.summary is None else self.summary(x)).chunk(2, -1)
        mixed = functional.scaled_dot_product_attention(
            *(
                part.flatten(1, 2).unflatten(-1, (-1, HEAD)).transpose(1, 2)
                for part in (query, key, value)
            )
        )
        return self.answer(mixed.transpose(1, 2).reshape(x.shape))


class Local(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        mode = "replicate" if bug == "edges_replicated" and index == 1 else "zeros"
        weight, bias = source.dwconv.weight, source.dwconv.bias
        self.grow = copy_linear(source.dense1)
        self.blur = conv(weight, bias, padding=1, padding_mode=mode)
        self.blur.in_channels = self.blur.groups = len(weight)
        self.cut = copy_linear(source.dense2)
        self.early = bug == "activation_before_filter" and index == 2

    def forward(self, x):
        x = self.grow(x)
        if self.early:
            return self.cut(channels_last(self.blur, functional.gelu(x)))
        return self.cut(functional.gelu(channels_last(self.blur, x)))


class Level(nn.Module):
    def __init__(self, encoder, index, bug):
        super().__init__()
        embed, block = encoder.patch_embeddings[index], encoder.block[index]
        norms = embed.layer_norm, block.layer_norm_1, block.layer_norm_2, encoder.layer_norm[index]
        self.down = copy_conv(embed.proj)
        self.norms = nn.ModuleList(map(copy_layer_norm, norms))
        self.look = Look(block.attention, index, bug)
        self.local = Local(block.mlp, index, bug)

    def forward(self, x):
        x = self.norms[0](channels_last(self.down, x))
        x = x + self.look(self.norms[1](x))
        return self.norms[3](x + self.local(self.norms[2](x)))


class Paint(nn.Module):
    """Sums the enlarged levels, each projected with its share of the fusion and batch norm."""

    def __init__(self, source, bug):
        super().__init__()
        norm = source.batch_norm
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = (norm.bias - norm.running_mean * gain) / len(STAGES)
        shares = (source.linear_fuse.weight.flatten(1) * gain[:, None]).split(DECODER, 1)
        if bug != "levels_not_reversed":
            shares = shares[::-1]
        self.laterals = nn.ModuleList(
            linear(share @ layer.weight, share @ layer.bias + shift)
            for share, layer in zip(shares, source.linear_c, strict=True)
        )
        self.labels = linear(source.classifier.weight.flatten(1), source.classifier.bias)
        self.corners = bug == "corners_aligned"

    def forward(self, maps):
        size, total = maps[0].shape[1:3], 0
        for lateral, x in zip(self.laterals, maps, strict=True):
            total = total + functional.interpolate(
                lateral(x).permute(0, 3, 1, 2), size, mode="bilinear", align_corners=self.corners
            )
        return self.labels(total.relu().permute(0, 2, 3, 1))


class Segmenter(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.levels = nn.ModuleList(Level(reference.encoder, i, bug) for i in range(len(STAGES)))
        self.paint = Paint(reference.decode_head, bug)

    def forward(self, images):
        maps = [images.permute(0, 2, 3, 1)]
        for level in self.levels:
            maps.append(level(maps[-1]))
        return self.paint(maps[1:]).permute(0, 3, 1, 2)


def make_port(reference, bug):
    port = Segmenter(reference, bug)
    if bug == "one_percent":
        scale_output(port.levels[1].look.ask, 1.01)
    if bug == "one_channel":
        scale_channel(port.levels[0].local.blur, 77, 0.7)
    return port.eval()


PORT = Port(
    "segformer",
    lambda: seeded(Reference, 206),
    make_port,
    lambda: [torch.randn(2, 3, 32, 48, generator=generator(306))],
    {
        "summary_not_normed": Bug("levels.0.look.summary", "The norm after reduction is omitted."),
        "one_channel": Bug("levels.0.local.blur", "Output channel 77 is 30% too small."),
        "one_percent": Bug("levels.1.look.ask", "The output is 1% too large."),
        "edges_replicated": Bug("levels.1.local.blur", "The padding repeats edges, not zeros."),
        "values_before_keys": Bug("levels.2.look.offer", "Keys and values are fused in reverse."),
        "activation_before_filter": Bug("levels.2.local", "GELU precedes the convolution."),
        "levels_not_reversed": Bug(
            "paint.laterals.0", "The fusion weight is cut from fine to coarse, not the reverse."
        ),
        "corners_aligned": Bug("paint", "The bilinear resize aligns corners."),
    },
)
