"""A Mistral whose port fuses projections and rotates neighbouring pairs of channels."""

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

VOCABULARY, WIDTH, HIDDEN, HEADS, SHARED_HEADS, HEAD = 120, 96, 224, 6, 2, 16
WINDOW, BASE, EPS = 8, 1e6, 1e-5


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = BASE ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
        angles = (torch.arange(x.shape[1], device=x.device)[:, None] * rates).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.k_proj = nn.Linear(WIDTH, SHARED_HEADS * HEAD, bias=False)
        self.v_proj = nn.Linear(WIDTH, SHARED_HEADS * HEAD, bias=False)
        self.o_proj = nn.Linear(HEADS * HEAD, WIDTH, bias=False)

    def forward(self, x, rotation, mask):
        cos, sin = rotation
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = (part * cos + rotate_half(part) * sin for part in (query, key))
        key, value = (part.repeat_interleave(HEADS // SHARED_HEADS, 1) for part in (key, value))
        scores = query @ key.transpose(2, 3) * HEAD**-0.5 + mask
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = FeedForward(WIDTH, HIDDEN)

    def forward(self, x, rotation, mask):
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.norm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        rotation = self.rotary_emb(x)
        blocked = x.new_full((x.shape[1], x.shape[1]), torch.finfo(x.dtype).min)
        mask = blocked.triu(1) + blocked.tril(-WINDOW)
        for layer in self.layers:
            x = layer(x, rotation, mask)
        return self.norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Decoder()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.model(tokens))


def paired_rows(weight):
    """Reorder each head's rows so that the two channels that rotate together are neighbours."""
    return weight.reshape(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)


class RootMeanSquare(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.eps = own(source.weight), source.eps

    def forward(self, x):
        wide = x.float()
        scaled = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return scaled.to(x.dtype) * self.gain


class Turn(nn.Module):
    """Rotates pairs of channels as complex numbers; the axes are batch, token, head, channel."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        rates = self.base ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)


class Windowed(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        key = source.k_proj.weight
        key = key if bug == "key_rows_not_permuted" and index == 2 else paired_rows(key)
        self.project = linear(
            torch.cat([paired_rows(source.q_proj.weight), key, source.v_proj.weight])
        )
        self.turn = Turn(1e4 if bug == "old_rotary_base" else BASE)
        self.merge = copy_linear(source.o_proj)
        self.window = WINDOW + (bug == "window_too_wide" and index == 1)
        self.tiled = bug == "shared_heads_tiled" and index == 3

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (-1, HEAD))
        rotated, value = heads.split([HEADS + SHARED_HEADS, SHARED_HEADS], 2)
        query, key = self.turn(rotated).transpose(1, 2).split([HEADS, SHARED_HEADS], 1)
        order = torch.arange(HEADS, device=x.device)
        shared = order % SHARED_HEADS if self.tiled else order // (HEADS // SHARED_HEADS)
        places = torch.arange(x.shape[1], device=x.device)
        age = places[:, None] - places
        mixed = functional.scaled_dot_product_attention(
            query,
            key[:, shared],
            value.transpose(1, 2)[:, shared],
            (age >= 0) & (age < self.window),
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, source, swapped):
        super().__init__()
        halves = [source.gate_proj.weight, source.up_proj.weight]
        self.widen = linear(torch.cat(halves[::-1] if swapped else halves))
        self.narrow = copy_linear(source.down_proj)

    def forward(self, x):
        gate, value = self.widen(x).chunk(2, -1)
        return self.narrow(functional.silu(gate) * value)


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.before_mix = RootMeanSquare(source.input_layernorm)
        self.mix = Windowed(source.self_attn, index, bug)
        self.before_gate = RootMeanSquare(source.post_attention_layernorm)
        self.gate = Gated(source.mlp, bug == "gate_and_up_swapped" and index == 1)

    def forward(self, x):
        x = x + self.mix(self.before_mix(x))
        return x + self.gate(self.before_gate(x))


class Fused(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.model
        self.words = copy_embedding(source.embed_tokens)
        self.stages = nn.Sequential(
            *(Stage(layer, index, bug) for index, layer in enumerate(source.layers))
        )
        self.logits = linear(reference.lm_head.weight * source.norm.weight)

    def forward(self, tokens):
        x = self.stages(self.words(tokens))
        return self.logits(functional.rms_norm(x, (WIDTH,), eps=EPS))


def make_port(reference, bug):
    port = Fused(reference, bug)
    if bug == "small_epsilon":
        for module in port.modules():
            if isinstance(module, RootMeanSquare):
                module.eps = 1e-6
    if bug == "one_percent":
        scale_output(port.stages[2].gate.narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[3].mix.merge, 41, 1.3)
    return port.eval()


PORT = Port(
    "mistral",
    lambda: seeded(Reference, 401),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 20), generator=generator(501))],
    {
        "small_epsilon": Bug("stages.0.before_mix", "The blocks' norms use 1e-6, not 1e-5."),
        "old_rotary_base": Bug("stages.0.mix.turn", "The rotary base is 1e4, not 1e6."),
        "window_too_wide": Bug("stages.1.mix", "The sliding window holds one token too many."),
        "gate_and_up_swapped": Bug("stages.1.gate.widen", "The halves are fused in wrong order."),
        "key_rows_not_permuted": Bug("stages.2.mix.project", "The key rows are not paired."),
        "one_percent": Bug("stages.2.gate.narrow", "The output is 1% too large."),
        "shared_heads_tiled": Bug("stages.3.mix", "Shared heads are tiled, not interleaved."),
        "one_channel": Bug("stages.3.mix.merge", "Output channel 41 is 30% too large."),
    },
)
