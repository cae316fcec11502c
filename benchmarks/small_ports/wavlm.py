"""A WavLM whose port frames the audio for linear layers, folds the weight norm and sums gate rows."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import Intermediate
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    filled,
    generator,
    linear,
    own,
    seeded,
)

# For each convolution: input channels, kernel size and stride.
CHANNELS, CONVOLUTIONS = 32, ((1, 10, 5), (32, 3, 2), (32, 3, 2), (32, 2, 2))
WIDTH, HEADS, HEAD, HIDDEN, DEPTH = 64, 4, 16, 128, 3
SPAN, GROUPS, BUCKETS, FARTHEST = 16, 4, 32, 50


class ConvLayer(nn.Module):
    def __init__(self, inputs, kernel, stride):
        super().__init__()
        self.conv = nn.Conv1d(inputs, CHANNELS, kernel, stride, bias=False)
        self.layer_norm = nn.GroupNorm(CHANNELS, CHANNELS) if inputs == 1 else None
        self.activation = nn.GELU()

    def forward(self, x):
        x = self.conv(x)
        return self.activation(self.layer_norm(x) if self.layer_norm else x)


class PositionalConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_g = nn.Parameter(torch.ones(1, 1, SPAN))
        self.weight_v = nn.Parameter(torch.ones(WIDTH, WIDTH // GROUPS, SPAN))
        self.bias, self.activation = nn.Parameter(torch.zeros(WIDTH)), nn.GELU()

    def forward(self, x):
        weight = self.weight_g * self.weight_v / self.weight_v.norm(dim=(0, 1), keepdim=True)
        x = functional.conv1d(x.mT, weight, self.bias, padding=SPAN // 2, groups=GROUPS)
        return self.activation(x[..., :-1]).mT


def buckets(distance):
    side, exact = BUCKETS // 2, BUCKETS // 4
    steps = (distance.abs().clamp(min=exact) / exact).log() / math.log(FARTHEST / exact)
    large = (exact + steps * (side - exact)).long().clamp(max=side - 1)
    return torch.where(distance.abs() < exact, distance.abs(), large) + side * (distance > 0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )
        self.gru_rel_pos_linear = nn.Linear(HEAD, 8)
        self.gru_rel_pos_const = nn.Parameter(torch.ones(1, HEADS, 1, 1))

    def forward(self, x, position_bias):
        heads, query, key, value = (
            part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for part in (x, self.q_proj(x), self.k_proj(x), self.v_proj(x))
        )
        gates = self.gru_rel_pos_linear(heads).unflatten(-1, (2, 4)).sum(-1).sigmoid()
        gate_a, gate_b = gates.chunk(2, -1)
        gate = gate_a * (gate_b * self.gru_rel_pos_const - 1) + 2
        weights = (query @ key.mT * HEAD**-0.5 + gate * position_bias).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.intermediate, self.output_dense = Intermediate(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, position_bias):
        x = self.layer_norm(x + self.attention(x, position_bias))
        return self.final_layer_norm(x + self.output_dense(self.intermediate(x)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.pos_conv_embed, self.layer_norm = PositionalConv(), nn.LayerNorm(WIDTH)
        self.rel_attn_embed = nn.Embedding(BUCKETS, HEADS)
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))

    def forward(self, x):
        x = self.layer_norm(x + self.pos_conv_embed(x))
        frames = torch.arange(x.shape[1], device=x.device)
        position_bias = self.rel_attn_embed(buckets(frames - frames[:, None])).permute(2, 0, 1)
        for layer in self.layers:
            x = layer(x, position_bias)
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.feature_extractor = nn.Sequential(*(ConvLayer(*settings) for settings in CONVOLUTIONS))
        self.feature_projection = nn.Sequential(nn.LayerNorm(CHANNELS), nn.Linear(CHANNELS, WIDTH))
        self.encoder = Encoder()

    def forward(self, audio):
        return self.encoder(self.feature_projection(self.feature_extractor(audio[:, None]).mT))


@torch.no_grad()
def make_reference():
    """As in a trained model, the relative bias is large and the gains are positive."""
    reference = seeded(Reference, 4108)
    encoder = reference.encoder
    encoder.rel_attn_embed.weight *= 12
    encoder.pos_conv_embed.weight_g += 1.5
    for layer in encoder.layers:
        layer.attention.gru_rel_pos_const.mul_(0.4).add_(1)
    return reference


class Framed(nn.Module):
    """A strided convolution over [batch, time, channel], as a product with each frame."""

    def __init__(self, source, taps_first=True):
        super().__init__()
        self.size, self.hop = source.kernel_size[0], source.stride[0]
        self.weight = own((source.weight.mT if taps_first else source.weight).flatten(1).T)

    def forward(self, x):
        return x.unfold(1, self.size, self.hop).mT.flatten(2) @ self.weight


class TimeNorm(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gain, self.shift, self.eps = own(source.weight), own(source.bias), source.eps
        self.axes = (0, 1) if bug == "statistics_over_batch" else (1,)

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), self.axes, correction=0, keepdim=True)
        return ((x - mean) / (variance + self.eps).sqrt()).type_as(x) * self.gain + self.shift


class Frontend(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.frames = nn.ModuleList(
            Framed(layer.conv, (bug, index) != ("taps_not_moved", 2))
            for index, layer in enumerate(reference.feature_extractor)
        )
        self.level = TimeNorm(reference.feature_extractor[0].layer_norm, bug)
        norm, last = reference.feature_projection
        self.widen = linear(last.weight * norm.weight, last.bias + last.weight @ norm.bias)

    def forward(self, audio):
        x = functional.gelu(self.level(self.frames[0](audio[..., None])))
        for framed in self.frames[1:]:
            x = functional.gelu(framed(x))
        return self.widen(functional.layer_norm(x, (CHANNELS,)))


class Context(nn.Module):
    def __init__(self, encoder, bug):
        super().__init__()
        source = encoder.pos_conv_embed
        axes = (1, 2) if bug == "weight_norm_axis" else (0, 1)
        weight = source.weight_g * functional.normalize(source.weight_v, dim=axes)
        layer = nn.Conv1d(WIDTH, WIDTH, SPAN, groups=GROUPS, device="meta")
        self.conv, self.norm = (
            filled(layer, weight, source.bias),
            copy_layer_norm(encoder.layer_norm),
        )
        self.before = SPAN // 2 - 1 if bug == "padding_sides_swapped" else SPAN // 2

    def forward(self, x):
        padded = functional.pad(x.mT, (self.before, SPAN - 1 - self.before))
        return self.norm(x + functional.gelu(self.conv(padded)).mT)


class Offsets(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.table, self.backwards = own(source.weight.T), bug == "distance_reversed"

    def forward(self, x):
        frames = torch.arange(x.shape[1], device=x.device)
        distance = frames[None] - frames[:, None]
        return self.table[:, buckets(-distance if self.backwards else distance)]


class Strength(nn.Module):
    """How much of the relative bias each frame takes, as [batch, head, frame, 1]."""

    def __init__(self, source):
        super().__init__()
        layer = source.gru_rel_pos_linear
        self.gates = linear(layer.weight.view(2, 4, HEAD).sum(1), layer.bias.view(2, 4).sum(1))
        self.gain = own(source.gru_rel_pos_const.flatten())

    def forward(self, x):
        first, second = self.gates(x.unflatten(-1, (HEADS, HEAD))).sigmoid().unbind(-1)
        return (2 - first + first * second * self.gain).mT[..., None]


class GatedAttention(nn.Module):
    def __init__(self, source):
        super().__init__()
        parts = (source.q_proj, source.k_proj, source.v_proj)
        self.qkv = linear(
            *(torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias"))
        )
        self.strength, self.out = Strength(source), copy_linear(source.out_proj)
        self.gate_from_queries = False

    def forward(self, x, offsets):
        fused = self.qkv(x)
        bias = self.strength(fused[..., :WIDTH] if self.gate_from_queries else x) * offsets
        parts = fused.unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, bias)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Stage(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.attend = GatedAttention(layer.attention)
        self.feed = nn.Sequential(
            copy_linear(layer.intermediate.dense), nn.GELU(), copy_linear(layer.output_dense)
        )
        self.norms = nn.ModuleList(map(copy_layer_norm, (layer.layer_norm, layer.final_layer_norm)))

    def forward(self, x, offsets):
        x = self.norms[0](x + self.attend(x, offsets))
        return self.norms[1](x + self.feed(x))


class Listener(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.frontend, self.context = Frontend(reference, bug), Context(reference.encoder, bug)
        self.offsets = Offsets(reference.encoder.rel_attn_embed, bug)
        self.stages = nn.ModuleList(Stage(layer) for layer in reference.encoder.layers)

    def forward(self, audio):
        x = self.context(self.frontend(audio))
        offsets = self.offsets(x)
        for stage in self.stages:
            x = stage(x, offsets)
        return x


def make_port(reference, bug):
    port = Listener(reference, bug)
    if bug == "gate_reads_queries":
        port.stages[1].attend.gate_from_queries = True
    if bug == "gain_left_at_one":
        port.stages[2].attend.strength.gain = own(torch.ones(HEADS))
    if bug == "bias_added_twice":
        port.stages[1].feed[2].bias = own(2 * port.stages[1].feed[2].bias)
    return port.eval()


PORT = Port(
    "wavlm",
    make_reference,
    make_port,
    lambda: [0.3 * torch.randn(2, 1500, generator=generator(5108))],
    {
        "statistics_over_batch": Bug("frontend.level", "The statistics are taken over all clips."),
        "taps_not_moved": Bug("frontend.frames.2", "The weight keeps channels before taps."),
        "weight_norm_axis": Bug(
            "context.conv", "The weight is normalized for each output, not each tap."
        ),
        "padding_sides_swapped": Bug(
            "context", "The longer padding is on the right, not the left."
        ),
        "distance_reversed": Bug("offsets", "The distance is query minus key."),
        "gate_reads_queries": Bug(
            "stages.1.attend", "The gate is given the queries, not the input."
        ),
        "bias_added_twice": Bug("stages.1.feed.2", "The bias counts twice."),
        "gain_left_at_one": Bug("stages.2.attend.strength", "The heads' gains are not loaded."),
    },
)
