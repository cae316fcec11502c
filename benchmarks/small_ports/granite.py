"""A Granite decoder whose port folds the multipliers into weights and rotates adjacent pairs."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HIDDEN, HEADS, SHARED_HEADS, HEAD = 120, 72, 160, 6, 2, 12
EMBEDDING_SCALE, ATTENTION_SCALE, RESIDUAL_SCALE, LOGIT_DIVISOR = 12.0, 1 / HEAD, 0.22, 8.0
THETA, EPS = 10000.0, 1e-5


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Rotary(nn.Module):
    def forward(self, x):
        rates = THETA ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
        angles = torch.outer(torch.arange(x.shape[1], device=x.device), rates).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, SHARED_HEADS * HEAD, bias=False)
        self.v_proj = nn.Linear(WIDTH, SHARED_HEADS * HEAD, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = (part * cos + rotate_half(part) * sin for part in (query, key))
        key, value = (part.repeat_interleave(HEADS // SHARED_HEADS, 1) for part in (key, value))
        scores = query @ key.mT * ATTENTION_SCALE
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
        return self.o_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = FeedForward(WIDTH, HIDDEN)

    def forward(self, x, cos, sin):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin) * RESIDUAL_SCALE
        return x + self.mlp(self.post_attention_layernorm(x)) * RESIDUAL_SCALE


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = Rotary()
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.norm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        x = self.embed_tokens(tokens) * EMBEDDING_SCALE
        cos, sin = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Decoder()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens):
        return self.lm_head(self.model(tokens)) / LOGIT_DIVISOR


def paired_rows(weight):
    """Reorders each head's rows from two halves to adjacent pairs."""
    return weight.reshape(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)


class Normalise(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain = own(source.weight)

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).type_as(x) * self.gain


class TurnPairs(nn.Module):
    def forward(self, x):
        rates = torch.exp(torch.arange(HEAD // 2, device=x.device) * (-2 * math.log(THETA) / HEAD))
        angles = torch.arange(x.shape[2], device=x.device)[:, None] * rates
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).type_as(x)


class GroupedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        keys = source.k_proj.weight
        if (bug, index) != ("keys_not_permuted", 1):
            keys = paired_rows(keys)
        self.packed = linear(
            torch.cat([paired_rows(source.q_proj.weight), keys, source.v_proj.weight])
        )
        self.turn = TurnPairs()
        self.merge = linear(source.o_proj.weight * RESIDUAL_SCALE)
        self.scale = None if bug == "default_attention_scale" else ATTENTION_SCALE
        self.tiled = (bug, index) == ("shared_heads_tiled", 2)

    def forward(self, x):
        heads = self.packed(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        query, key = self.turn(heads[:, :-SHARED_HEADS]).split([HEADS, SHARED_HEADS], 1)
        heads_index = torch.arange(HEADS, device=x.device)
        group = heads_index % SHARED_HEADS if self.tiled else heads_index * SHARED_HEADS // HEADS
        mixed = functional.scaled_dot_product_attention(
            query,
            key[:, group],
            heads[:, -SHARED_HEADS:][:, group],
            is_causal=True,
            scale=self.scale,
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, source, gain, index, bug):
        super().__init__()
        halves = [source.gate_proj.weight, source.up_proj.weight]
        if (bug, index) == ("gate_and_up_swapped", 3):
            halves.reverse()
        self.widen = linear(torch.cat(halves) * gain)
        self.narrow = linear(source.down_proj.weight * RESIDUAL_SCALE)

    def forward(self, x):
        gate, content = self.widen(functional.rms_norm(x, (WIDTH,), eps=EPS)).chunk(2, -1)
        return self.narrow(functional.silu(gate) * content)


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.normalise = Normalise(source.input_layernorm)
        self.attend = GroupedAttention(source.self_attn, index, bug)
        self.gated = Gated(source.mlp, source.post_attention_layernorm.weight, index, bug)
        self.scale_again = (bug, index) == ("residual_scale_twice", 1)

    def forward(self, x):
        x = x + self.attend(self.normalise(x))
        return torch.add(x, self.gated(x), alpha=RESIDUAL_SCALE if self.scale_again else 1)


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.model
        table = source.embed_tokens.weight
        scaled = table * EMBEDDING_SCALE
        self.lookup = nn.Embedding.from_pretrained(scaled.detach(), freeze=False)
        self.tower = nn.Sequential(
            *(Stage(layer, index, bug) for index, layer in enumerate(source.layers))
        )
        self.finish = Normalise(source.norm)
        self.scores = linear((scaled if bug == "tied_to_scaled_table" else table) / LOGIT_DIVISOR)

    def forward(self, tokens):
        return self.scores(self.finish(self.tower(self.lookup(tokens))))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "one_percent":
        scale_output(port.tower[2].gated.narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.tower[0].attend.merge, 41, 1.3)
    return port.eval()


PORT = Port(
    "granite",
    lambda: seeded(Reference, 901),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(1901))],
    {
        "default_attention_scale": Bug("tower.0.attend", "Scores get the usual square root scale."),
        "one_channel": Bug("tower.0.attend.merge", "Output channel 41 is 30% too large."),
        "keys_not_permuted": Bug("tower.1.attend.packed", "The key rows are left in halves."),
        "residual_scale_twice": Bug("tower.1", "The folded residual multiplier is applied again."),
        "shared_heads_tiled": Bug("tower.2.attend", "Shared heads are tiled, not interleaved."),
        "one_percent": Bug("tower.2.gated.narrow", "The output is 1% too large."),
        "gate_and_up_swapped": Bug("tower.3.gated.widen", "The two halves are in the wrong order."),
        "tied_to_scaled_table": Bug("scores", "The head includes the embedding multiplier."),
    },
)
