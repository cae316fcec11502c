"""A Cohere decoder whose port fuses each block's input projections and rotates by halves."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD, HIDDEN = 120, 64, 4, 2, 16, 144
EPS, THETA, LOGIT_SCALE = 1e-5, 75000.0, 0.0625


class CohereNorm(nn.LayerNorm):
    """A layer norm over the last axis, without bias, whose gain may differ between heads."""

    def __init__(self, *shape):
        super().__init__(shape, EPS, bias=False)

    def forward(self, x):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        normed = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.eps)
        return (self.weight * normed).to(x.dtype)


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = THETA ** -(torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(x.shape[1]), rates).repeat_interleave(2, -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate_pairs(x, cos, sin):
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, KEY_HEADS * HEAD, bias=False)
        self.v_proj = nn.Linear(WIDTH, KEY_HEADS * HEAD, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.q_norm = CohereNorm(HEADS, HEAD)
        self.k_norm = CohereNorm(KEY_HEADS, HEAD)

    def forward(self, x, cos, sin):
        query = self.q_norm(self.q_proj(x).unflatten(-1, (-1, HEAD))).transpose(1, 2)
        key = self.k_norm(self.k_proj(x).unflatten(-1, (-1, HEAD))).transpose(1, 2)
        value = self.v_proj(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        query, key = rotate_pairs(query, cos, sin), rotate_pairs(key, cos, sin)
        key, value = (part.repeat_interleave(HEADS // KEY_HEADS, 1) for part in (key, value))
        scores = query @ key.mT * HEAD**-0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ value
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = CohereNorm(WIDTH)
        self.self_attn = Attention()
        self.mlp = FeedForward(WIDTH, HIDDEN)

    def forward(self, x, cos, sin):
        normed = self.input_layernorm(x)
        return x + self.self_attn(normed, cos, sin) + self.mlp(normed)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(4))
        self.norm = CohereNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        cos, sin = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.lm_head(self.norm(x)) * LOGIT_SCALE


def evens_first(weight):
    """Reorder the first axis so that, in each head, the even rows precede the odd rows."""
    return weight.unflatten(0, (-1, HEAD // 2, 2)).transpose(1, 2).flatten(0, 2)


class Standardize(nn.Module):
    def __init__(self, gain, centre=True):
        super().__init__()
        self.gain = own(gain)
        self.normalize = functional.layer_norm if centre else functional.rms_norm

    def forward(self, x):
        return self.normalize(x, x.shape[-1:], eps=EPS) * self.gain


class Turn(nn.Module):
    """Rotary positions on the two halves of each head; tokens come before heads."""

    def __init__(self, theta):
        super().__init__()
        self.theta = theta

    def forward(self, x):
        rates = self.theta ** -(torch.arange(HEAD // 2) / (HEAD // 2))
        angles = torch.arange(x.shape[1])[:, None, None] * rates
        cos, sin = angles.cos(), angles.sin()
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Look(nn.Module):
    """Attention from packed queries, keys and values; queries and keys are normed together."""

    def __init__(self, source, index, bug):
        super().__init__()
        gain = torch.cat([source.q_norm.weight, source.k_norm.weight])
        if not (bug == "head_gain_not_permuted" and index == 1):
            gain = evens_first(gain.flatten()).view_as(gain)
        self.head_norm = Standardize(gain)
        self.turn = Turn(10000.0 if bug == "default_theta" else THETA)
        self.out = copy_linear(source.o_proj)
        self.tiled = bug == "key_heads_tiled" and index == 2

    def forward(self, packed):
        heads = packed.unflatten(-1, (-1, HEAD))
        turned = self.turn(self.head_norm(heads[:, :, :-KEY_HEADS])).transpose(1, 2)
        query, key = turned.split([HEADS, KEY_HEADS], 1)
        value = heads[:, :, -KEY_HEADS:].transpose(1, 2)
        if self.tiled:
            key, value = (part.repeat(1, HEADS // KEY_HEADS, 1, 1) for part in (key, value))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Parallel(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        attention, mlp = source.self_attn, source.mlp
        centre = not (bug == "rms_for_layer_norm" and index == 2)
        self.norm = Standardize(source.input_layernorm.weight, centre)
        gated = [mlp.gate_proj.weight, mlp.up_proj.weight]
        if bug == "gate_and_up_swapped" and index == 3:
            gated.reverse()
        turned = [evens_first(attention.q_proj.weight), evens_first(attention.k_proj.weight)]
        self.fan_out = linear(torch.cat([*turned, attention.v_proj.weight, *gated]))
        self.look = Look(attention, index, bug)
        self.down = copy_linear(mlp.down_proj)

    def forward(self, x):
        sizes = [(HEADS + 2 * KEY_HEADS) * HEAD, HIDDEN, HIDDEN]
        packed, gate, up = self.fan_out(self.norm(x)).split(sizes, -1)
        return x + (self.look(packed) + self.down(functional.silu(gate) * up))


class Fused(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.embed_tokens)
        self.tower = nn.Sequential(
            *(Parallel(layer, index, bug) for index, layer in enumerate(reference.layers))
        )
        scale = LOGIT_SCALE**2 if bug == "logit_scale_twice" else LOGIT_SCALE
        self.readout = nn.Sequential(
            Standardize(reference.norm.weight), linear(reference.lm_head.weight * scale)
        )

    def forward(self, tokens):
        return self.readout(self.tower(self.words(tokens)))


def make_port(reference, bug):
    port = Fused(reference, bug)
    if bug == "one_percent":
        scale_output(port.tower[1].down, 1.01)
    if bug == "one_channel":
        scale_channel(port.tower[3].look.out, 41, 1.3)
    return port.eval()


PORT = Port(
    "cohere",
    lambda: seeded(Reference, 801),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(901))],
    {
        "default_theta": Bug("tower.0.look.turn", "The rotary base is 10000, not 75000."),
        "head_gain_not_permuted": Bug(
            "tower.1.look.head_norm", "The gains are not reordered with the rotary rows."
        ),
        "one_percent": Bug("tower.1.down", "The output is 1% too large."),
        "rms_for_layer_norm": Bug("tower.2.norm", "The mean is not subtracted."),
        "key_heads_tiled": Bug("tower.2.look", "Key and value heads are tiled, not repeated."),
        "gate_and_up_swapped": Bug("tower.3.fan_out", "The gate and up rows change places."),
        "one_channel": Bug("tower.3.look.out", "Output channel 41 is 30% too large."),
        "logit_scale_twice": Bug("readout.1", "The logit scale is folded in twice."),
    },
)
