"""An EXAONE 4 whose port packs the batch, fuses projections and rotates adjacent pairs."""

import math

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

VOCABULARY, WIDTH, HEADS, GROUPS, HEAD, HIDDEN, EPS = 120, 64, 4, 2, 16, 128, 1e-5
# Three layers with a sliding window and rotary positions, then a global one with no positions.
WINDOWS = (8, 8, 8, None)
THETA, STRETCH, LOW, HIGH, TRAINED_LENGTH = 10000, 8, 1, 4, 64


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = THETA ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
        wavelength = 2 * math.pi / rates
        smooth = (TRAINED_LENGTH / wavelength - LOW) / (HIGH - LOW)
        medium = (1 - smooth) * rates / STRETCH + smooth * rates
        scaled = torch.where(wavelength > TRAINED_LENGTH / LOW, rates / STRETCH, medium)
        rates = torch.where(wavelength < TRAINED_LENGTH / HIGH, rates, scaled)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates.repeat(2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate_half(x):
    return torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)


class Attention(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.sliding_window = window
        self.q_proj = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.k_proj = nn.Linear(WIDTH, GROUPS * HEAD, bias=False)
        self.v_proj = nn.Linear(WIDTH, GROUPS * HEAD, bias=False)
        self.o_proj = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD, EPS), nn.RMSNorm(HEAD, EPS)

    def forward(self, x, position):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = self.q_norm(query), self.k_norm(key)
        mask = x.new_ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if self.sliding_window:
            cos, sin = position
            query, key = (part * cos + rotate_half(part) * sin for part in (query, key))
            mask = mask.triu(1 - self.sliding_window)
        key, value = (part.repeat_interleave(HEADS // GROUPS, 1) for part in (key, value))
        scores = (query @ key.mT * HEAD**-0.5).masked_fill(~mask, -math.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.self_attn, self.mlp = Attention(window), FeedForward(WIDTH, HIDDEN)
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.post_feedforward_layernorm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, x, position):
        x = x + self.post_attention_layernorm(self.self_attn(x, position))
        return x + self.post_feedforward_layernorm(self.mlp(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(Layer(window) for window in WINDOWS)
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        position = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, position)
        return self.lm_head(self.norm(x))


def in_pairs(weight):
    """Reorders each head's rows from two halves to adjacent pairs."""
    return weight.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)


class Rescale(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.eps = own(gain), EPS

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).type_as(
            x
        ) * self.gain


class Turn(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.stretch = 1 if bug == "rotary_scaling_ignored" else STRETCH

    def forward(self, x, places):
        rates = THETA ** -(torch.arange(HEAD // 2, device=x.device) * 2 / HEAD)
        kept = ((TRAINED_LENGTH * rates / math.tau - LOW) / (HIGH - LOW)).clamp(0, 1)
        angles = places[:, None, None] * torch.lerp(rates / self.stretch, rates, kept)
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).type_as(x)


class PackedAttention(nn.Module):
    """Causal attention over all sequences laid end to end."""

    def __init__(self, window):
        super().__init__()
        self.window, self.tiled = window, False

    def forward(self, queries, keys, values, places):
        order = torch.arange(len(places), device=places.device)
        back = order[:, None] - order
        reach = places.clamp(max=self.window - 1) if self.window else places
        heads = torch.arange(HEADS, device=places.device)
        group = heads % GROUPS if self.tiled else heads // (HEADS // GROUPS)
        parts = [part.transpose(0, 1) for part in (queries, keys[:, group], values[:, group])]
        mixed = functional.scaled_dot_product_attention(
            *parts, (back >= 0) & (back <= reach[:, None])
        )
        return mixed.transpose(0, 1).flatten(1)


class Mix(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        source = layer.self_attn
        self.project = linear(
            torch.cat(
                [
                    in_pairs(source.q_proj.weight),
                    in_pairs(source.k_proj.weight),
                    source.v_proj.weight,
                ]
            )
        )
        self.query_norm = Rescale(in_pairs(source.q_norm.weight))
        gain = source.k_norm.weight
        self.key_norm = Rescale(
            gain if (bug, index) == ("gain_not_reordered", 1) else in_pairs(gain)
        )
        self.turn, self.core = Turn(bug), PackedAttention(source.sliding_window)
        self.merge = copy_linear(source.o_proj)
        self.norm = Rescale(layer.post_attention_layernorm.weight)
        self.rotary = source.sliding_window is not None or bug == "rotary_in_global_layer"

    def forward(self, x, places):
        queries, keys, values = (
            self.project(x).unflatten(1, (-1, HEAD)).split([HEADS, GROUPS, GROUPS], 1)
        )
        queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.rotary:
            queries, keys = self.turn(queries, places), self.turn(keys, places)
        return x + self.norm(self.merge(self.core(queries, keys, values, places)))


class Think(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.widen = linear(torch.cat([layer.mlp.up_proj.weight, layer.mlp.gate_proj.weight]))
        self.narrow = copy_linear(layer.mlp.down_proj)
        self.norm = Rescale(layer.post_feedforward_layernorm.weight)

    def forward(self, x):
        plain, gate = self.widen(x).chunk(2, -1)
        return x + self.norm(self.narrow(plain * functional.silu(gate)))


class Packed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.embed_tokens)
        self.stack = nn.ModuleList(
            nn.ModuleDict({"mix": Mix(layer, index, bug), "think": Think(layer)})
            for index, layer in enumerate(reference.layers)
        )
        self.predict = linear(reference.lm_head.weight * reference.norm.weight)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens))
        x = self.words(tokens.flatten())
        for level in self.stack:
            x = level["think"](level["mix"](x, places))
        return self.predict(functional.rms_norm(x, (WIDTH,), eps=EPS)).unflatten(0, tokens.shape)


def make_port(reference, bug):
    port = Packed(reference, bug)
    if bug == "default_epsilon":
        port.stack[0].mix.norm.eps = 1e-6
    if bug == "window_one_too_wide":
        port.stack[2].mix.core.window += 1
    if bug == "groups_tiled":
        port.stack[3].mix.core.tiled = True
    if bug == "one_percent":
        scale_output(port.stack[1].think.widen, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[2].think.narrow, 41, 1.3)
    return port.eval()


PORT = Port(
    "exaone",
    lambda: seeded(Reference, 2001),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 24), generator=generator(3001))],
    {
        "rotary_scaling_ignored": Bug("stack.0.mix.turn", "The slow rates are not stretched."),
        "default_epsilon": Bug("stack.0.mix.norm", "The epsilon is 1e-6, not 1e-5."),
        "gain_not_reordered": Bug("stack.1.mix.key_norm", "The gain keeps the layout in halves."),
        "one_percent": Bug("stack.1.think.widen", "The output is 1% too large."),
        "window_one_too_wide": Bug("stack.2.mix.core", "The window has nine tokens, not eight."),
        "one_channel": Bug("stack.2.think.narrow", "Output channel 41 is 30% too large."),
        "rotary_in_global_layer": Bug("stack.3.mix", "The global layer rotates queries and keys."),
        "groups_tiled": Bug("stack.3.mix.core", "Key and value heads are tiled, not repeated."),
    },
)
