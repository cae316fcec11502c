"""A Phi-3 whose port splits the fused projections and rotates neighbouring channels."""

import math

import torch
from torch import nn
from torch.nn import functional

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

VOCABULARY, WIDTH, HIDDEN, EPS = 120, 64, 144, 1e-5
HEADS, KEY_HEADS, HEAD, ROTARY, WINDOW = 4, 2, 16, 12, 12
SIZES = [HEADS * HEAD, KEY_HEADS * HEAD, KEY_HEADS * HEAD]
SHORT_FACTORS = (1.0, 1.05, 1.1, 1.3, 1.7, 2.1)
ROTARY_GAIN = math.sqrt(1 + math.log(32) / math.log(4096))


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        steps = torch.arange(0, ROTARY, 2, device=x.device) / ROTARY
        frequencies = 1 / (torch.tensor(SHORT_FACTORS, device=x.device) * 10000**steps)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        angles = torch.cat([angles, angles], -1)
        return (angles.cos() * ROTARY_GAIN).to(x.dtype), (angles.sin() * ROTARY_GAIN).to(x.dtype)


def apply_rotary(x, cos, sin):
    turned, passed = x[..., :ROTARY], x[..., ROTARY:]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, passed], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_proj = nn.Linear(WIDTH, sum(SIZES), bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, rotary, mask):
        query, key, value = (
            part.unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for part in self.qkv_proj(x).split(SIZES, -1)
        )
        query, key = apply_rotary(query, *rotary), apply_rotary(key, *rotary)
        key, value = (part.repeat_interleave(HEADS // KEY_HEADS, 1) for part in (key, value))
        weights = (query @ key.mT * HEAD**-0.5 + mask).softmax(-1)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.activation_fn = nn.SiLU()
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(up * self.activation_fn(gate))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = FeedForward()

    def forward(self, x, rotary, mask):
        x = x + self.self_attn(self.input_layernorm(x), rotary, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(4))
        self.norm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        rotary = self.rotary_emb(x)
        blocked = x.new_full((x.shape[1], x.shape[1]), -math.inf)
        mask = blocked.triu(1) + blocked.tril(-WINDOW)
        for layer in self.layers:
            x = layer(x, rotary, mask)
        return self.norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.model(tokens))


def paired_rows(weight, span=ROTARY):
    """Reorder the first `span` rows of each head so that rotary partners are neighbours."""
    order = torch.cat([torch.arange(span).view(2, -1).T.flatten(), torch.arange(span, HEAD)])
    return weight.unflatten(0, (-1, HEAD))[:, order].flatten(0, 1)


class RootMeanSquare(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.eps = own(source.weight), EPS

    def forward(self, x):
        wide = x.float()
        normed = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return normed.to(x.dtype) * self.gain


class Turn(nn.Module):
    """Rotates pairs of channels of a (batch, tokens, heads, channels) tensor as complex numbers."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.rates = [10000 ** (-2 * i / ROTARY) / f for i, f in enumerate(SHORT_FACTORS)]

    def forward(self, x):
        places = torch.arange(x.shape[1], device=x.device)
        angles = places[:, None, None] * torch.tensor(self.rates, device=x.device)
        pairs = torch.complex(x[..., :ROTARY:2].float(), x[..., 1:ROTARY:2].float())
        turned = torch.view_as_real(pairs * torch.polar(torch.full_like(angles, self.gain), angles))
        return torch.cat([turned.flatten(-2).to(x.dtype), x[..., ROTARY:]], -1)


class WindowAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        query, key, value = source.qkv_proj.weight.split(SIZES)
        span = HEAD if bug == "whole_head_permuted" and index == 2 else ROTARY
        self.wq = linear(paired_rows(query))
        self.wk = linear(paired_rows(key, span))
        self.wv = linear(value)
        self.turn = Turn(1.0 if bug == "rotary_gain_omitted" else ROTARY_GAIN)
        self.wo = copy_linear(source.o_proj)
        self.window = WINDOW + (bug == "window_one_too_wide" and index == 3)
        self.tiled = bug == "key_heads_tiled" and index == 1

    def forward(self, x):
        query = self.turn(self.wq(x).unflatten(-1, (HEADS, HEAD)))
        key = self.turn(self.wk(x).unflatten(-1, (KEY_HEADS, HEAD)))
        value = self.wv(x).unflatten(-1, (KEY_HEADS, HEAD))
        heads = torch.arange(HEADS, device=x.device)
        shared = heads % KEY_HEADS if self.tiled else heads // (HEADS // KEY_HEADS)
        places = torch.arange(x.shape[1], device=x.device)
        distance = places[:, None] - places
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2)[:, shared],
            value.transpose(1, 2)[:, shared],
            (distance >= 0) & (distance < self.window),
        )
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    """The feed-forward step, with the gain of its norm folded into both input projections."""

    def __init__(self, source, index, bug):
        super().__init__()
        gain = source.post_attention_layernorm.weight
        gate, up = (source.mlp.gate_up_proj.weight * gain).chunk(2)
        if bug == "gain_folded_twice" and index == 2:
            up = up * gain
        self.w1, self.w3 = linear(gate), linear(up)
        self.w2 = copy_linear(source.mlp.down_proj)

    def forward(self, x):
        x = functional.rms_norm(x, (WIDTH,), eps=EPS)
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = RootMeanSquare(source.input_layernorm)
        self.attend = WindowAttention(source.self_attn, index, bug)
        self.gated = Gated(source, index, bug)

    def forward(self, x):
        x = x + self.attend(self.norm(x))
        return x + self.gated(x)


class Generator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        model = reference.model
        self.lookup = copy_embedding(model.embed_tokens)
        self.stages = nn.Sequential(*(Stage(s, i, bug) for i, s in enumerate(model.layers)))
        self.readout = nn.Sequential(RootMeanSquare(model.norm), copy_linear(reference.lm_head))

    def forward(self, tokens):
        return self.readout(self.stages(self.lookup(tokens)))


def make_port(reference, bug):
    port = Generator(reference, bug)
    if bug == "norm_epsilon":
        for module in port.modules():
            if isinstance(module, RootMeanSquare):
                module.eps = 1e-6
    if bug == "one_percent":
        scale_output(port.stages[1].gated.w2, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[3].attend.wv, 21, 1.3)
    return port.eval()


PORT = Port(
    "phi3",
    lambda: seeded(Reference, 201),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 20), generator=generator(301))],
    {
        "norm_epsilon": Bug("stages.0.norm", "The norms' epsilon is 1e-6, not 1e-5."),
        "rotary_gain_omitted": Bug("stages.0.attend.turn", "LongRoPE's gain is left out."),
        "key_heads_tiled": Bug("stages.1.attend", "Key heads are tiled, not repeated in place."),
        "one_percent": Bug("stages.1.gated.w2", "The output is 1% too large."),
        "whole_head_permuted": Bug(
            "stages.2.attend.wk", "Rows are paired over the whole head, not its rotary part."
        ),
        "gain_folded_twice": Bug("stages.2.gated.w3", "The norm's gain is folded in twice."),
        "one_channel": Bug("stages.3.attend.wv", "Output channel 21 is 30% too large."),
        "window_one_too_wide": Bug("stages.3.attend", "The sliding window has one token too many."),
    },
)
