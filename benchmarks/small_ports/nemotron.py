"""A Nemotron whose port puts tokens first, fuses projections by group and folds norm offsets."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    filled,
    generator,
    linear,
    own,
    seeded,
)

VOCABULARY, WIDTH, HEADS, GROUPS, HEAD, HIDDEN, DEPTH = 140, 96, 6, 2, 16, 192, 3
SHARED, ROTARY, THETA, EPS = HEADS // GROUPS, HEAD // 2, 10000, 1e-5


class LayerNorm1P(nn.LayerNorm):
    """The stored gain is one less than the gain applied."""

    def forward(self, x):
        return functional.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)


def rotate(x, positions):
    rates = THETA ** -(torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
    angles = positions[:, None, :, None] * rates.repeat(2)
    turned, passed = x.split([ROTARY, HEAD - ROTARY], -1)
    first, second = turned.chunk(2, -1)
    turned = turned * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned.to(x.dtype), passed], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(WIDTH, GROUPS * HEAD, bias=False) for _ in range(2))

    def forward(self, x, positions):
        query = rotate(self.q_proj(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2), positions)
        key = rotate(self.k_proj(x).unflatten(-1, (GROUPS, HEAD)).transpose(1, 2), positions)
        value = self.v_proj(x).unflatten(-1, (GROUPS, HEAD)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            query,
            key.repeat_interleave(SHARED, 1),
            value.repeat_interleave(SHARED, 1),
            is_causal=True,
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class SquaredReLU(nn.Module):
    def forward(self, x):
        return x.relu().square()


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.act_fn = nn.Linear(WIDTH, HIDDEN, bias=False), SquaredReLU()
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.self_attn = LayerNorm1P(WIDTH, EPS), Attention()
        self.post_attention_layernorm, self.mlp = LayerNorm1P(WIDTH, EPS), MLP()

    def forward(self, x, positions):
        x = x + self.self_attn(self.input_layernorm(x), positions)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.norm = LayerNorm1P(WIDTH, EPS)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        for layer in self.layers:
            x = layer(x, positions)
        return self.norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.lm_head = Decoder(), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.model(tokens))


def make_reference():
    reference = seeded(Reference, 4102)
    for module in reference.modules():
        if isinstance(module, LayerNorm1P):
            module.weight = own(module.weight - 1)
    return reference


def plain_norm(source, offset=1):
    return filled(nn.LayerNorm(WIDTH, EPS), source.weight + offset, source.bias)


class Phases(nn.Module):
    """The rotary angles, as [token, 1, 1, 1, pair]."""

    def __init__(self, bug):
        super().__init__()
        self.base = 500000 if bug == "wrong_rotary_base" else THETA

    def forward(self, tokens):
        rates = torch.logspace(0, 2 / ROTARY - 1, ROTARY // 2, self.base, device=tokens.device)
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return torch.outer(places.float(), rates)[:, None, None, None]


def turn(x, phases, adjacent):
    pairs = x[..., :ROTARY].float().unflatten(-1, (-1, 2) if adjacent else (2, -1))
    axis, cos, sin = -1 if adjacent else -2, phases.cos(), phases.sin()
    real, imaginary = pairs.unbind(axis)
    pairs = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([pairs.flatten(-2).type_as(x), x[..., ROTARY:]], -1)


class GroupedCore(nn.Module):
    """Attention over [token, batch, group, head, channel], without copies of keys and values."""

    def __init__(self):
        super().__init__()
        self.first_hidden = 1

    def forward(self, queries, keys, values):
        scores = torch.einsum("sbghc,tbgc->bghst", queries, keys).float() / math.sqrt(HEAD)
        future = torch.ones_like(scores, dtype=torch.bool).triu(self.first_hidden)
        weights = scores.masked_fill(future, -10000).softmax(-1).type_as(values)
        return torch.einsum("bghst,tbgc->sbghc", weights, values).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        source = layer.self_attn
        parts = [source.q_proj, source.k_proj, source.v_proj]
        if (bug, index) == ("keys_and_values_swapped", 2):
            parts = [source.q_proj, source.v_proj, source.k_proj]
        self.norm = plain_norm(layer.input_layernorm)
        self.linear_qkv = linear(
            torch.cat([part.weight.view(GROUPS, -1, WIDTH) for part in parts], 1).flatten(0, 1)
        )
        self.core, self.linear_proj = GroupedCore(), copy_linear(source.o_proj)
        self.adjacent = bug == "adjacent_pairs_rotated"

    def forward(self, x, phases):
        fused = self.linear_qkv(self.norm(x)).unflatten(-1, (GROUPS, SHARED + 2, HEAD))
        turned = turn(fused[..., :-1, :], phases, self.adjacent)
        mixed = self.core(turned[..., :-1, :], turned[..., -1, :], fused[..., -1, :])
        return self.linear_proj(mixed)


class Perceptron(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        offset = 2 if (bug, index) == ("offset_added_twice", 1) else 1
        self.norm = plain_norm(layer.post_attention_layernorm, offset)
        self.linear_fc1 = copy_linear(layer.mlp.up_proj)
        self.linear_fc2 = copy_linear(layer.mlp.down_proj)
        self.square_first = bug == "squared_before_relu"

    def forward(self, x):
        x = self.linear_fc1(self.norm(x))
        return self.linear_fc2((x * x).relu() if self.square_first else x * x.relu())


class Level(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        self.attention = SelfAttention(layer, index, bug)
        self.perceptron = Perceptron(layer, index, bug)

    def forward(self, x, phases):
        x = x + self.attention(x, phases)
        return x + self.perceptron(x)


class UnbiasedNorm(nn.LayerNorm):
    def forward(self, x):
        scale = (x.var(-1, keepdim=True) + self.eps).rsqrt()
        return (x - x.mean(-1, keepdim=True)) * scale * self.weight + self.bias


class TokensFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.embedding, self.phases = copy_embedding(reference.model.embed_tokens), Phases(bug)
        self.decoder = nn.ModuleList(
            Level(layer, index, bug) for index, layer in enumerate(reference.model.layers)
        )
        self.last_norm = plain_norm(reference.model.norm)
        self.output_layer = copy_linear(reference.lm_head)

    def forward(self, tokens):
        x, phases = self.embedding(tokens.T), self.phases(tokens)
        for level in self.decoder:
            x = level(x, phases)
        return self.output_layer(self.last_norm(x)).transpose(0, 1).contiguous()


def make_port(reference, bug):
    port = TokensFirst(reference, bug)
    if bug == "next_token_visible":
        port.decoder[1].attention.core.first_hidden = 2
    if bug == "sample_variance":
        owner = port.decoder[2].perceptron
        owner.norm = filled(UnbiasedNorm(WIDTH, EPS), owner.norm.weight, owner.norm.bias)
    if bug == "output_tied_to_embedding":
        port.output_layer.weight = port.embedding.weight
    return port.eval()


PORT = Port(
    "nemotron",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 26), generator=generator(5102))],
    {
        "wrong_rotary_base": Bug("phases", "The base is 500000, not 10000."),
        "adjacent_pairs_rotated": Bug(
            "decoder.0.attention", "Adjacent channels are paired, not the two halves."
        ),
        "squared_before_relu": Bug("decoder.0.perceptron", "The square comes before the ReLU."),
        "next_token_visible": Bug("decoder.1.attention.core", "The mask starts one token late."),
        "offset_added_twice": Bug("decoder.1.perceptron.norm", "One is added to the gain twice."),
        "keys_and_values_swapped": Bug(
            "decoder.2.attention.linear_qkv", "The key and value rows are swapped."
        ),
        "sample_variance": Bug(
            "decoder.2.perceptron.norm", "The variance divides by one less than the width."
        ),
        "output_tied_to_embedding": Bug("output_layer", "The weight is the embedding table."),
    },
)
