"""A DETR whose port puts the batch first, splits the attention weights and folds batch norms."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HIDDEN, HEADS, QUERIES, CLASSES = 48, 96, 4, 10, 12
CHANNELS = (3, 16, 32, 64)


class SinePositions(nn.Module):
    def forward(self, x, padding):
        rows, columns = (~padding).cumsum(1).float(), (~padding).cumsum(2).float()
        rows = rows / (rows[:, -1:] + 1e-6) * 2 * math.pi
        columns = columns / (columns[:, :, -1:] + 1e-6) * 2 * math.pi
        steps = torch.arange(WIDTH // 2, device=x.device)
        periods, parts = 10000 ** (2 * (steps // 2) / (WIDTH // 2)), []
        for places in (rows, columns):
            angles = places[..., None] / periods
            parts.append(torch.stack([angles[..., ::2].sin(), angles[..., 1::2].cos()], 4))
        return torch.cat(parts, 3).flatten(3).permute(0, 3, 1, 2).to(x.dtype)


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = nn.MultiheadAttention(WIDTH, HEADS)
        self.linear1, self.linear2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, positions, padding):
        placed = x + positions
        x = self.norm1(x + self.self_attn(placed, placed, x, padding)[0])
        return self.norm2(x + self.linear2(self.linear1(x).relu()))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = nn.MultiheadAttention(WIDTH, HEADS)
        self.multihead_attn = nn.MultiheadAttention(WIDTH, HEADS)
        self.linear1, self.linear2 = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(WIDTH) for _ in range(3))

    def forward(self, x, queries, memory, positions, padding):
        placed = x + queries
        x = self.norm1(x + self.self_attn(placed, placed, x)[0])
        x = self.norm2(x + self.multihead_attn(x + queries, memory + positions, memory, padding)[0])
        return self.norm3(x + self.linear2(self.linear1(x).relu()))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(EncoderLayer() for _ in range(2))
        self.decoder = nn.ModuleList(DecoderLayer() for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, features, padding, queries, positions):
        memory, positions = (part.flatten(2).permute(2, 0, 1) for part in (features, positions))
        queries, padding = queries[:, None].repeat(1, len(features), 1), padding.flatten(1)
        for layer in self.encoder:
            memory = layer(memory, positions, padding)
        x = torch.zeros_like(queries)
        for layer in self.decoder:
            x = layer(x, queries, memory, positions, padding)
        return self.norm(x).transpose(0, 1)


class BoxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, outputs) for outputs in (WIDTH, WIDTH, 4))

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x).relu()
        return self.layers[-1](x)


class Reference(nn.Module):
    """Gives each query's class logits followed by its box."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential()
        for inputs, outputs in pairwise(CHANNELS):
            convolution = nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
            self.backbone.append(nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU()))
        self.position_embedding = SinePositions()
        self.input_proj = nn.Conv2d(CHANNELS[-1], WIDTH, 1)
        self.query_embed = nn.Embedding(QUERIES, WIDTH)
        self.transformer = Transformer()
        self.class_embed = nn.Linear(WIDTH, CLASSES + 1)
        self.bbox_embed = BoxHead()

    def forward(self, images, padding):
        features = self.backbone(images)
        padding = functional.interpolate(padding[None].float(), features.shape[2:])[0].bool()
        positions = self.position_embedding(features, padding)
        x = self.transformer(self.input_proj(features), padding, self.query_embed.weight, positions)
        return torch.cat([self.class_embed(x), self.bbox_embed(x).sigmoid()], -1)


@torch.no_grad()
def make_reference():
    reference = seeded(Reference, 205)
    reference.query_embed.weight.normal_(generator=generator(405))
    return reference


class Features(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.filters = nn.ModuleList()
        for convolution, norm, _ in reference.backbone:
            gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = convolution.weight * gain[:, None, None, None]
            bias = norm.bias - norm.running_mean * gain
            self.filters.append(conv(weight, bias, stride=2, padding=1))
        self.project = linear(reference.input_proj.weight.flatten(1), reference.input_proj.bias)

    def forward(self, x):
        for layer in self.filters:
            x = layer(x).relu()
        return self.project(x.flatten(2).mT)


class Grid(nn.Module):
    """Sine codes of each cell's place within the unpadded part of its image."""

    def __init__(self, bug):
        super().__init__()
        self.axes = (2, 1) if bug == "columns_before_rows" else (1, 2)

    def forward(self, real):
        places = torch.stack(
            [real.cumsum(axis) / (real.sum(axis, keepdim=True) + 1e-6) for axis in self.axes], -1
        )
        rates = math.tau * 10000 ** (-torch.arange(WIDTH // 4, device=real.device) / (WIDTH // 4))
        angles = places.flatten(1, 2)[..., None] * rates
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(2)


class Attend(nn.Module):
    """Attention from `x` to `context`, followed by the residual sum and its norm."""

    def __init__(self, source, norm):
        super().__init__()
        parts = zip(source.in_proj_weight.chunk(3), source.in_proj_bias.chunk(3), strict=True)
        self.ask, self.key, self.value = (linear(*part) for part in parts)
        self.out = copy_linear(source.out_proj)
        self.norm = copy_layer_norm(norm)
        self.placed_values, self.masked = False, True

    def forward(self, x, places, context, context_places, real=None):
        placed = context + context_places
        parts = (
            self.ask(x + places),
            self.key(placed),
            self.value(placed if self.placed_values else context),
        )
        mixed = functional.scaled_dot_product_attention(
            *(part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts),
            real[:, None, None] if real is not None and self.masked else None,
        )
        return self.norm(x + self.out(mixed.transpose(1, 2).flatten(2)))


class Refine(nn.Module):
    def __init__(self, source, norm):
        super().__init__()
        self.up, self.down = copy_linear(source.linear1), copy_linear(source.linear2)
        self.norm = copy_layer_norm(norm)

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu()))


class Encode(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attend = Attend(source.self_attn, source.norm1)
        self.refine = Refine(source, source.norm2)

    def forward(self, x, places, real):
        return self.refine(self.attend(x, places, x, places, real))


class Decode(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.among = Attend(source.self_attn, source.norm1)
        self.across = Attend(source.multihead_attn, source.norm2)
        self.refine = Refine(source, source.norm3)

    def forward(self, x, slots, memory, places, real):
        return self.refine(self.across(self.among(x, slots, x, slots), slots, memory, places, real))


class Predict(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.norm = copy_layer_norm(reference.transformer.norm)
        self.classes = copy_linear(reference.class_embed)
        first, second, third = map(copy_linear, reference.bbox_embed.layers)
        self.boxes = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
        self.last_relu = bug == "relu_before_sigmoid"

    def forward(self, x):
        x = self.norm(x)
        classes, boxes = self.classes(x), self.boxes(x)
        return torch.cat([classes, (boxes.relu() if self.last_relu else boxes).sigmoid()], -1)


class Detector(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.features = Features(reference)
        self.grid = Grid(bug)
        self.encode = nn.ModuleList(map(Encode, reference.transformer.encoder))
        self.slots = own(reference.query_embed.weight)
        self.decode = nn.ModuleList(map(Decode, reference.transformer.decoder))
        self.predict = Predict(reference, bug)
        self.starts_from_slots = bug == "decoder_starts_from_queries"

    def forward(self, images, padding):
        memory, real = self.features(images), ~padding[:, ::8, ::8]
        places, real = self.grid(real).to(memory.dtype), real.flatten(1)
        for layer in self.encode:
            memory = layer(memory, places, real)
        slots = self.slots.expand(len(images), -1, -1)
        x = slots if self.starts_from_slots else torch.zeros_like(slots)
        for layer in self.decode:
            x = layer(x, slots, memory, places, real)
        return self.predict(x)


def make_port(reference, bug):
    port = Detector(reference, bug)
    if bug == "positions_in_values":
        port.encode[1].attend.placed_values = True
    if bug == "padding_not_masked":
        port.decode[0].across.masked = False
    if bug == "encoder_norm_numbering":
        port.decode[1].refine.norm = copy_layer_norm(reference.transformer.decoder[1].norm2)
    if bug == "one_percent":
        scale_output(port.encode[0].refine.down, 1.01)
    if bug == "one_channel":
        scale_channel(port.features.filters[1], 11, 0.7)
    return port.eval()


def make_inputs():
    padding = torch.zeros(2, 32, 48, dtype=torch.bool)
    padding[1, :, 32:] = True
    images = torch.randn(2, 3, 32, 48, generator=generator(305))
    return [images.masked_fill(padding[:, None], 0), padding]


PORT = Port(
    "detr",
    make_reference,
    make_port,
    make_inputs,
    {
        "one_channel": Bug("features.filters.1", "Output channel 11 is 30% too small."),
        "columns_before_rows": Bug("grid", "The codes of columns come before those of rows."),
        "one_percent": Bug("encode.0.refine.down", "The output is 1% too large."),
        "positions_in_values": Bug("encode.1.attend", "Positions are added to the values too."),
        "decoder_starts_from_queries": Bug("", "The decoder starts from the queries, not zeros."),
        "padding_not_masked": Bug("decode.0.across", "Queries attend to padded cells."),
        "encoder_norm_numbering": Bug(
            "decode.1.refine.norm", "It has the weights of the layer's second norm, not its third."
        ),
        "relu_before_sigmoid": Bug("predict", "A ReLU follows the last layer of the box head."),
    },
)
