"""An OPT whose port puts time first, fuses the projections head by head and folds the scale."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, POSITIONS, OFFSET, WIDTH, HEADS, HEAD, PAD = 110, 32, 2, 48, 4, 12, 1


class LearnedPositions(nn.Embedding):
    def forward(self, mask):
        return super().forward(mask.cumsum(1) * mask - 1 + OFFSET)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Linear(WIDTH, WIDTH)
        self.v_proj = nn.Linear(WIDTH, WIDTH)
        self.q_proj = nn.Linear(WIDTH, WIDTH)
        self.out_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        query, key, value = (
            part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for part in (self.q_proj(x) * HEAD**-0.5, self.k_proj(x), self.v_proj(x))
        )
        weights = (query @ key.mT + mask).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(WIDTH)
        self.self_attn = Attention()
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.activation_fn = nn.ReLU()
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, mask):
        x = x + self.self_attn(self.self_attn_layer_norm(x), mask)
        rows = x.flatten(0, 1)
        rows = rows + self.fc2(self.activation_fn(self.fc1(self.final_layer_norm(rows))))
        return rows.view_as(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.embed_positions = LearnedPositions(POSITIONS + OFFSET, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(4))
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens, mask):
        x = self.embed_tokens(tokens) + self.embed_positions(mask)
        causal = x.new_full((x.shape[1], x.shape[1]), -math.inf).triu(1)
        additive = torch.where(mask[:, None, None].bool(), causal, -math.inf)
        for layer in self.layers:
            x = layer(x, additive)
        return self.final_layer_norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.decoder.embed_tokens.weight

    def forward(self, tokens, mask):
        return self.lm_head(self.decoder(tokens, mask))


class Product(nn.Module):
    """A linear layer whose weight is stored as (inputs, outputs)."""

    def __init__(self, source, transpose=True):
        super().__init__()
        self.weight = own(source.weight.T if transpose else source.weight)
        self.bias = own(source.bias)

    def forward(self, x):
        return x @ self.weight + self.bias


class Inputs(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.embed_tokens)
        self.places = copy_embedding(source.embed_positions)
        self.first = 0 if bug == "position_offset_omitted" else OFFSET

    def forward(self, tokens, real):
        places = torch.where(real, real.cumsum(0) - 1 + self.first, PAD)
        return self.words(tokens) + self.places(places)


class Core(nn.Module):
    """Attention over (time, batch, heads * 3 * channels), with queries already scaled."""

    def __init__(self, scale, ahead):
        super().__init__()
        self.scale, self.ahead = scale, ahead

    def forward(self, packed, real):
        query, key, value = packed.unflatten(-1, (HEADS, 3, HEAD)).unbind(-2)
        scores = torch.einsum("tbhc,sbhc->bhts", query, key).float() * self.scale
        allowed = real.new_ones(len(real), len(real)).tril(self.ahead) & real.T[:, None, None]
        weights = scores.masked_fill(~allowed, -math.inf).softmax(-1).to(value.dtype)
        return torch.einsum("bhts,sbhc->tbhc", weights, value).flatten(2)


def pack(query, key, value):
    parts = [part.unflatten(0, (HEADS, HEAD)) for part in (query, key, value)]
    return torch.stack(parts, 1).flatten(0, 2)


class Look(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        attention, scale = source.self_attn, HEAD**-0.5
        query, key, value = attention.q_proj, attention.k_proj, attention.v_proj
        bias_scale = 1 if bug == "query_bias_not_scaled" and index == 1 else scale
        self.norm = copy_layer_norm(source.self_attn_layer_norm)
        self.packed = linear(
            pack(query.weight * scale, key.weight, value.weight),
            pack(query.bias * bias_scale, key.bias, value.bias),
        )
        self.core = Core(
            scale if bug == "scaled_twice" and index == 2 else 1.0,
            int(bug == "sees_next_token" and index == 0),
        )
        self.merge = Product(attention.out_proj, not (bug == "not_transposed" and index == 3))

    def forward(self, x, real):
        return x + self.merge(self.core(self.packed(self.norm(x)), real))


class Think(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(source.final_layer_norm)
        self.widen, self.narrow = Product(source.fc1), Product(source.fc2)
        self.activation = functional.gelu if bug == "gelu_for_relu" and index == 1 else torch.relu

    def forward(self, x):
        return x + self.narrow(self.activation(self.widen(self.norm(x))))


class TimeFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layers = reference.decoder.layers
        self.inputs = Inputs(reference.decoder, bug)
        self.looks = nn.ModuleList(Look(s, i, bug) for i, s in enumerate(layers))
        self.thinks = nn.ModuleList(Think(s, i, bug) for i, s in enumerate(layers))
        self.last_norm = copy_layer_norm(reference.decoder.final_layer_norm)

    def forward(self, tokens, mask):
        real = mask.T.bool()
        x = self.inputs(tokens.T, real)
        for look, think in zip(self.looks, self.thinks, strict=True):
            x = think(look(x, real))
        return functional.linear(self.last_norm(x).transpose(0, 1), self.inputs.words.weight)


def make_port(reference, bug):
    port = TimeFirst(reference, bug)
    if bug == "one_percent":
        scale_output(port.thinks[2].widen, 1.01)
    if bug == "one_channel":
        scale_channel(port.thinks[0].narrow, 17, 0.7, axis=1)
    return port.eval()


def make_inputs():
    tokens = torch.randint(2, VOCABULARY, (2, 18), generator=generator(302))
    tokens[1, 14:] = PAD
    return [tokens, (tokens != PAD).long()]


PORT = Port(
    "opt",
    lambda: seeded(Reference, 202),
    make_port,
    make_inputs,
    {
        "position_offset_omitted": Bug("inputs", "Positions start at row 0, not row 2."),
        "sees_next_token": Bug("looks.0.core", "The causal mask lets a token see the next one."),
        "one_channel": Bug("thinks.0.narrow", "Output channel 17 is 30% too small."),
        "query_bias_not_scaled": Bug("looks.1.packed", "The scale is not folded into the bias."),
        "gelu_for_relu": Bug("thinks.1", "The activation is GELU, not ReLU."),
        "scaled_twice": Bug("looks.2.core", "Scores are scaled although the queries already are."),
        "one_percent": Bug("thinks.2.widen", "The output is 1% too large."),
        "not_transposed": Bug("looks.3.merge", "The square weight is not transposed."),
    },
)
