"""A Persimmon whose port is sequence first, with separate projections and adjacent rotary pairs."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    filled,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, HEAD, ROTARY, HIDDEN, BASE = 110, 64, 4, 16, 8, 128, 25000


def apply_rotary(x, cos, sin):
    turned, kept = x[..., :ROTARY], x[..., ROTARY:]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, kept], -1)


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = BASE ** -(torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
        angles = (torch.arange(x.shape[1], device=x.device)[:, None] * rates).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.q_layernorm = nn.LayerNorm(HEAD)
        self.k_layernorm = nn.LayerNorm(HEAD)
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, position):
        query, key, value = self.query_key_value(x).unflatten(-1, (HEADS, 3, HEAD)).unbind(-2)
        query = apply_rotary(self.q_layernorm(query).transpose(1, 2), *position)
        key = apply_rotary(self.k_layernorm(key).transpose(1, 2), *position)
        scores = query @ key.mT / math.sqrt(HEAD)
        scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        return self.dense((weights @ value.transpose(1, 2)).transpose(1, 2).flatten(2))


class SquaredReLU(nn.Module):
    def forward(self, x):
        return functional.relu(x).square()


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense_h_to_4h = nn.Linear(WIDTH, HIDDEN)
        self.act = SquaredReLU()
        self.dense_4h_to_h = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.dense_4h_to_h(self.act(self.dense_h_to_4h(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.LayerNorm(WIDTH)
        self.mlp = MLP()

    def forward(self, x, position):
        x = x + self.self_attn(self.input_layernorm(x), position)
        return x + self.mlp(self.post_attention_layernorm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.final_layernorm = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        position = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, position)
        return self.lm_head(self.final_layernorm(x))


# A head's channels, with the rotated ones moved from two halves to adjacent pairs.
PAIRED = [*torch.arange(ROTARY).view(2, -1).T.flatten().tolist(), *range(ROTARY, HEAD)]


def projection(fused, part, order, thirds=False):
    """The queries (0), keys (1) or values (2) of a projection that is fused head by head."""
    rows = torch.arange(3 * WIDTH)
    rows = rows.view(3, HEADS, HEAD)[part] if thirds else rows.view(HEADS, 3, HEAD)[:, part]
    rows = rows[:, order].flatten()
    return linear(fused.weight[rows], fused.bias[rows])


def head_norm(source, order):
    return filled(nn.LayerNorm(HEAD), source.weight[order], source.bias[order])


class Angles(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, tokens):
        rates = self.base ** -(torch.arange(0, ROTARY, 2, device=tokens.device) / ROTARY)
        return torch.arange(len(tokens), device=tokens.device)[:, None, None, None] * rates


def rotate(x, angles):
    even, odd, cos, sin = x[..., :ROTARY:2], x[..., 1:ROTARY:2], angles.cos(), angles.sin()
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    return torch.cat([turned.type_as(x), x[..., ROTARY:]], -1)


class Core(nn.Module):
    def __init__(self):
        super().__init__()
        self.causal = True

    def forward(self, queries, keys, values):
        parts = (part.permute(1, 2, 0, 3) for part in (queries, keys, values))
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=self.causal)
        return mixed.permute(2, 0, 1, 3).flatten(2)


class Mixer(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        source, natural = layer.self_attn, list(range(HEAD))
        fused = source.query_key_value
        self.norm = copy_layer_norm(layer.input_layernorm)
        self.queries, self.keys = projection(fused, 0, PAIRED), projection(fused, 1, PAIRED)
        self.values = projection(fused, 2, natural, (bug, index) == ("values_from_last_third", 2))
        self.query_norm = head_norm(source.q_layernorm, PAIRED)
        self.key_norm = head_norm(
            source.k_layernorm, natural if bug == "key_norm_not_reordered" else PAIRED
        )
        self.core, self.merge = Core(), copy_linear(source.dense)
        self.rotate_first = (bug, index) == ("norm_after_rotation", 1)

    def forward(self, x, angles):
        x = self.norm(x)
        queries, keys, values = (
            layer(x).unflatten(-1, (HEADS, HEAD))
            for layer in (self.queries, self.keys, self.values)
        )
        if self.rotate_first:
            queries, keys = (
                self.query_norm(rotate(queries, angles)),
                self.key_norm(rotate(keys, angles)),
            )
        else:
            queries, keys = (
                rotate(self.query_norm(queries), angles),
                rotate(self.key_norm(keys), angles),
            )
        return self.merge(self.core(queries, keys, values))


class Feed(nn.Module):
    """The feed-forward part, with its norm's gain and shift folded into the first matrix."""

    def __init__(self, layer):
        super().__init__()
        norm, first = layer.post_attention_layernorm, layer.mlp.dense_h_to_4h
        self.widen = linear(first.weight * norm.weight, first.bias + first.weight @ norm.bias)
        self.narrow = copy_linear(layer.mlp.dense_4h_to_h)
        self.power = 2

    def forward(self, x):
        return self.narrow(self.widen(functional.layer_norm(x, (WIDTH,))).relu() ** self.power)


class SequenceFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.table = copy_embedding(reference.embed_tokens)
        self.angles = Angles(10000 if bug == "default_rotary_base" else BASE)
        self.mixers = nn.ModuleList(
            Mixer(layer, index, bug) for index, layer in enumerate(reference.layers)
        )
        self.feeds = nn.ModuleList(Feed(layer) for layer in reference.layers)
        self.last_norm = copy_layer_norm(reference.final_layernorm)
        self.predict = copy_linear(reference.lm_head)

    def forward(self, tokens):
        x, angles = self.table(tokens.T), self.angles(tokens.T)
        for mixer, feed in zip(self.mixers, self.feeds, strict=True):
            x = x + mixer(x, angles)
            x = x + feed(x)
        return self.predict(self.last_norm(x)).transpose(0, 1)


def make_port(reference, bug):
    port = SequenceFirst(reference, bug)
    if bug == "relu_not_squared":
        port.feeds[2].power = 1
    if bug == "not_causal":
        port.mixers[3].core.causal = False
    if bug == "one_percent":
        scale_output(port.feeds[1].widen, 1.01)
    if bug == "one_channel":
        scale_channel(port.mixers[3].keys, 19, 0.7)
    return port.eval()


PORT = Port(
    "persimmon",
    lambda: seeded(Reference, 2102),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 22), generator=generator(3102))],
    {
        "default_rotary_base": Bug("angles", "The rotary base is 10000, not 25000."),
        "key_norm_not_reordered": Bug("mixers.0.key_norm", "Gain and shift keep the old order."),
        "norm_after_rotation": Bug("mixers.1", "Queries and keys are rotated before their norms."),
        "one_percent": Bug("feeds.1.widen", "The output is 1% too large."),
        "values_from_last_third": Bug("mixers.2.values", "The fused weight is split in thirds."),
        "relu_not_squared": Bug("feeds.2", "The activation is a plain ReLU."),
        "one_channel": Bug("mixers.3.keys", "Output channel 19 is 30% too small."),
        "not_causal": Bug("mixers.3.core", "Tokens see later tokens."),
    },
)
