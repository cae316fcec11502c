"""A Baichuan 2 with ALiBi whose port splits the packed projection and normalises the head once."""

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

VOCABULARY, WIDTH, HEADS, HIDDEN, EPS = 120, 72, 6, 192, 1e-6
HEAD = WIDTH // HEADS


def interleaved_slopes(heads):
    if math.log2(heads).is_integer():
        return [2 ** (-8 * (index + 1) / heads) for index in range(heads)]
    closest = 2 ** math.floor(math.log2(heads))
    return interleaved_slopes(closest) + interleaved_slopes(2 * closest)[::2][: heads - closest]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.W_pack = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, mask):
        query, key, value = self.W_pack(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        scores = query @ key.transpose(2, 3) / math.sqrt(HEAD) + mask
        return self.o_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.up_proj = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = Attention()
        self.mlp = FeedForward()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, x, mask):
        x = x + self.self_attn(self.input_layernorm(x), mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.norm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        x, length = self.embed_tokens(tokens), tokens.shape[1]
        slopes = x.new_tensor(interleaved_slopes(HEADS))[:, None, None]
        future = x.new_full((length, length), -math.inf).triu(1)
        mask = future + slopes * torch.arange(length).to(x)
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)


class NormHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(VOCABULARY, WIDTH))

    def forward(self, x):
        return functional.linear(x, functional.normalize(self.weight))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.lm_head = NormHead()

    def forward(self, tokens):
        return self.lm_head(self.model(tokens))


class RootMeanSquare(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.eps = own(source.weight), source.eps

    def forward(self, x):
        wide = x.float()
        return self.gain * (wide * (wide.square().mean(-1, True) + self.eps).rsqrt()).to(x.dtype)


class DistancePenalty(nn.Module):
    """The causal mask plus each head's penalty on the distance from query to key."""

    def __init__(self, bug):
        super().__init__()
        exponents = torch.tensor([2.0, 4, 6, 8, 1, 3])
        if bug == "geometric_slopes":
            exponents = torch.arange(1, HEADS + 1) * 8 / HEADS
        self.register_buffer("slopes", 2 ** -exponents[:, None, None])

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        distance = places[:, None] - places
        return (-self.slopes * distance).masked_fill(distance < 0, -math.inf)


class Attend(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        parts = source.W_pack.weight.chunk(3)
        if bug == "packed_by_head" and index == 1:
            parts = source.W_pack.weight.view(HEADS, 3, HEAD, WIDTH).transpose(0, 1).flatten(1, 2)
        self.query, self.key, self.value = (linear(part) for part in parts)
        self.out = copy_linear(source.o_proj)
        self.penalty_scale = HEAD**-0.5 if bug == "penalty_scaled" and index == 2 else 1

    def forward(self, x, penalty):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(
            query, key, value, penalty * self.penalty_scale
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    """The feed-forward layer, with the gain of its norm folded into one fused projection."""

    def __init__(self, source, index, bug):
        super().__init__()
        halves = [source.mlp.gate_proj.weight, source.mlp.up_proj.weight]
        if bug == "gate_and_up_swapped" and index == 3:
            halves.reverse()
        self.widen = linear(torch.cat(halves) * source.post_attention_layernorm.weight)
        self.narrow = copy_linear(source.mlp.down_proj)

    def forward(self, x):
        gate, up = self.widen(functional.rms_norm(x, (WIDTH,), eps=EPS)).chunk(2, -1)
        return self.narrow(functional.silu(gate) * up)


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.scale = RootMeanSquare(source.input_layernorm)
        self.attend = Attend(source.self_attn, index, bug)
        self.gated = Gated(source, index, bug)

    def forward(self, x, penalty):
        x = x + self.attend(self.scale(x), penalty)
        return x + self.gated(x)


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.model.embed_tokens)
        self.penalty = DistancePenalty(bug)
        self.stages = nn.ModuleList(
            Stage(layer, index, bug) for index, layer in enumerate(reference.model.layers)
        )
        self.last_scale = RootMeanSquare(reference.model.norm)
        head = reference.lm_head.weight
        self.logits = linear(head if bug == "head_not_normalised" else functional.normalize(head))

    def forward(self, tokens):
        x, penalty = self.words(tokens), self.penalty(tokens)
        for stage in self.stages:
            x = stage(x, penalty)
        return self.logits(self.last_scale(x))


def make_port(reference, bug):
    port = Decoder(reference, bug)
    if bug == "norm_epsilon":
        port.stages[0].scale.eps = 1e-5
    if bug == "one_percent":
        scale_output(port.stages[1].gated.narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[3].attend.value, 41, 1.3)
    return port.eval()


PORT = Port(
    "baichuan",
    lambda: seeded(Reference, 901),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(1901))],
    {
        "geometric_slopes": Bug(
            "penalty", "The slopes follow the rule for a power of two of heads."
        ),
        "norm_epsilon": Bug("stages.0.scale", "The epsilon is 1e-5, not 1e-6."),
        "packed_by_head": Bug("stages.1.attend.query", "The packed weight is split head by head."),
        "one_percent": Bug("stages.1.gated.narrow", "The output is 1% too large."),
        "penalty_scaled": Bug("stages.2.attend", "The ALiBi bias is scaled along with the scores."),
        "one_channel": Bug("stages.3.attend.value", "Output channel 41 is 30% too large."),
        "gate_and_up_swapped": Bug(
            "stages.3.gated.widen", "The halves are fused in reverse order."
        ),
        "head_not_normalised": Bug("logits", "The rows of the head are not normalised."),
    },
)
