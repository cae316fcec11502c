"""OLMo 2, ported with fused projections, transposed weights and interleaved rotary pairs."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HIDDEN, HEADS, GROUPS, HEAD = 140, 72, 160, 6, 2, 12
SHARED, THETA, EPS = GROUPS * HEAD, 500000.0, 1e-6


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] / THETA ** (torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.cat((angles, angles), -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, SHARED, bias=False)
        self.v_proj = nn.Linear(WIDTH, SHARED, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.q_norm = nn.RMSNorm(WIDTH, EPS)
        self.k_norm = nn.RMSNorm(SHARED, EPS)

    def forward(self, x, angles):
        parts = self.q_norm(self.q_proj(x)), self.k_norm(self.k_proj(x)), self.v_proj(x)
        query, key, value = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        key = rotate(key, *angles).repeat_interleave(HEADS // GROUPS, 1)
        value = value.repeat_interleave(HEADS // GROUPS, 1)
        scores = rotate(query, *angles) @ key.mT * HEAD**-0.5
        weights = (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = Attention()
        self.mlp = FeedForward(WIDTH, HIDDEN)
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.post_feedforward_layernorm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, x, angles):
        x = x + self.post_attention_layernorm(self.self_attn(x, angles))
        return x + self.post_feedforward_layernorm(self.mlp(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(4))
        self.norm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        angles = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, angles)
        return self.norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.model(tokens))


def interleaved(rows):
    """Reorders each head's rows from two halves to neighbouring pairs."""
    return rows.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)


class Dense(nn.Module):
    """A projection whose kernel is stored as (inputs, outputs)."""

    def __init__(self, *weights):
        super().__init__()
        self.weight, self.bias = own(torch.cat(weights).T), None

    def forward(self, x):
        return x @ self.weight


class RootNorm(nn.Module):
    """Divides each run of `span` channels, by default all of them, by its root mean square."""

    def __init__(self, gain, span=None):
        super().__init__()
        self.gain, self.span = own(gain), span or len(gain)

    def forward(self, x):
        runs = x.float().unflatten(-1, (-1, self.span))
        runs = runs * (runs.square().mean(-1, keepdim=True) + EPS).rsqrt()
        return (runs.flatten(-2) * self.gain).to(x.dtype)


class GroupedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.packed = Dense(
            interleaved(source.q_proj.weight),
            interleaved(source.k_proj.weight),
            source.v_proj.weight,
        )
        span = HEAD if bug == "query_norm_per_head" else None
        self.query_norm = RootNorm(interleaved(source.q_norm.weight), span)
        gain = source.k_norm.weight
        stale = bug == "key_gain_not_permuted" and index == 1
        self.key_norm = RootNorm(gain if stale else interleaved(gain))
        self.output = Dense(source.o_proj.weight)
        self.theta = 10000.0 if bug == "default_theta" and index == 2 else THETA

    def turn(self, x):
        rates = self.theta ** (-torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(x.shape[1]), rates)[:, None]
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, HEAD // 2, 2)))
        return torch.view_as_real(pairs * (1j * angles).exp()).flatten(-2).to(x.dtype)

    def forward(self, x):
        query, key, value = self.packed(x).split([WIDTH, SHARED, SHARED], -1)
        query, key = self.turn(self.query_norm(query)), self.turn(self.key_norm(key))
        heads = (part.transpose(1, 2) for part in (query, key, value.unflatten(-1, (-1, HEAD))))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        halves = source.gate_proj.weight, source.up_proj.weight
        self.widen = Dense(*(halves[::-1] if bug == "gate_up_swapped" and index == 2 else halves))
        self.narrow = Dense(source.down_proj.weight)

    def forward(self, x):
        gate, up = self.widen(x).chunk(2, -1)
        return self.narrow(functional.silu(gate) * up)


class Residual(nn.Module):
    def __init__(self, branch, norm):
        super().__init__()
        self.branch, self.norm = branch, RootNorm(norm.weight)
        self.norm_the_sum = False

    def forward(self, x):
        if self.norm_the_sum:
            return self.norm(x + self.branch(x))
        return x + self.norm(self.branch(x))


class Served(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        model = reference.model
        self.table = copy_embedding(model.embed_tokens)
        self.trunk = nn.Sequential()
        for index, layer in enumerate(model.layers):
            attention = GroupedAttention(layer.self_attn, index, bug)
            gated = Gated(layer.mlp, index, bug)
            self.trunk.append(Residual(attention, layer.post_attention_layernorm))
            self.trunk.append(Residual(gated, layer.post_feedforward_layernorm))
        self.closing_norm = RootNorm(model.norm.weight)
        self.scores = Dense(
            (model.embed_tokens if bug == "tied_head" else reference.lm_head).weight
        )

    def forward(self, tokens):
        return self.scores(self.closing_norm(self.trunk(self.table(tokens))))


def make_port(reference, bug):
    port = Served(reference, bug)
    if bug == "norm_after_sum":
        port.trunk[6].norm_the_sum = True
    if bug == "one_percent":
        scale_output(port.trunk[3].branch.widen, 1.01)
    if bug == "one_channel":
        scale_channel(port.trunk[7].branch.narrow, 40, 0.7, axis=1)
    return port.eval()


PORT = Port(
    "olmo2",
    lambda: seeded(Reference, 302),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 20), generator=generator(402))],
    {
        "query_norm_per_head": Bug("trunk.0.branch.query_norm", "Each head is normed on its own."),
        "key_gain_not_permuted": Bug("trunk.2.branch.key_norm", "The gain keeps its old order."),
        "one_percent": Bug("trunk.3.branch.widen", "The output is 1% too large."),
        "default_theta": Bug("trunk.4.branch", "The rotary base is 10,000, not 500,000."),
        "gate_up_swapped": Bug("trunk.5.branch.widen", "Gate and up are fused in the wrong order."),
        "norm_after_sum": Bug("trunk.6", "The norm is applied to the sum, not to the branch."),
        "one_channel": Bug("trunk.7.branch.narrow", "Output channel 40 is 30% too small."),
        "tied_head": Bug("scores", "The head uses the embedding table."),
    },
)
