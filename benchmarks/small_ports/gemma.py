"""A Gemma 2 decoder whose port fuses qkv and folds the norms' offset and the embedding scale."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEAD_WIDTH, WINDOW = 48, 16, 5
SCORE_SCALE, SCORE_CAP, LOGIT_CAP = 24**-0.5, 50.0, 30.0


def angles(length, device):
    """Rotary angles, always in float32."""
    rates = 10000.0 ** -(torch.arange(0, HEAD_WIDTH, 2, device=device) / HEAD_WIDTH)
    return torch.arange(length, device=device)[:, None] * rates


def heads(x):
    return x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)


class OffsetNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        y = x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return (y * (1 + self.weight.float())).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, sliding):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, 64, bias=False)
        self.k_proj = nn.Linear(WIDTH, 32, bias=False)
        self.v_proj = nn.Linear(WIDTH, 32, bias=False)
        self.o_proj = nn.Linear(64, WIDTH, bias=False)
        self.sliding = sliding

    def forward(self, x, cos, sin):
        q, k, v = heads(self.q_proj(x)), heads(self.k_proj(x)), heads(self.v_proj(x))
        half = HEAD_WIDTH // 2
        q, k = (y * cos + torch.cat([-y[..., half:], y[..., :half]], -1) * sin for y in (q, k))
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = (q @ k.mT * SCORE_SCALE / SCORE_CAP).tanh() * SCORE_CAP
        allowed = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
        if self.sliding:
            allowed = allowed.triu(1 - WINDOW)
        weights = scores.masked_fill(~allowed, -torch.inf).softmax(-1)
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, 128, bias=False)
        self.up_proj = nn.Linear(WIDTH, 128, bias=False)
        self.act_fn = nn.GELU("tanh")
        self.down_proj = nn.Linear(128, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class DecoderLayer(nn.Module):
    def __init__(self, sliding):
        super().__init__()
        self.input_layernorm = OffsetNorm()
        self.self_attn = Attention(sliding)
        self.post_attention_layernorm = OffsetNorm()
        self.pre_feedforward_layernorm = OffsetNorm()
        self.mlp = Mlp()
        self.post_feedforward_layernorm = OffsetNorm()

    def forward(self, x, cos, sin):
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cos, sin))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(100, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer(i % 2 == 0) for i in range(4))
        self.norm = OffsetNorm()

    def forward(self, tokens):
        x = self.embed_tokens(tokens) * WIDTH**0.5
        turns = angles(tokens.shape[1], tokens.device).repeat(1, 2)
        for layer in self.layers:
            x = layer(x, turns.cos().to(x.dtype), turns.sin().to(x.dtype))
        logits = self.norm(x) @ self.embed_tokens.weight.T
        return (logits / LOGIT_CAP).tanh() * LOGIT_CAP


@torch.no_grad()
def make_reference():
    reference = seeded(Reference, 25)
    for module in reference.modules():
        if isinstance(module, OffsetNorm):
            module.weight *= 0.2
    return reference


def plain_norm(source, offset=1):
    norm = nn.RMSNorm(WIDTH, 1e-6)
    norm.weight = own(source.weight + offset)
    return norm


def rotate(x):
    turns = angles(x.shape[-2], x.device)
    first, second = x.float().chunk(2, -1)
    cos, sin = turns.cos(), turns.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Mix(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        q, k, v = source.q_proj.weight, source.k_proj.weight, source.v_proj.weight
        if bug == "swapped_key_value" and index == 1:
            k, v = v, k
        self.qkv = linear(torch.cat([q, k, v]))
        self.out = copy_linear(source.o_proj)
        self.scale = HEAD_WIDTH**-0.5 if bug == "wrong_score_scale" and index == 3 else SCORE_SCALE
        self.window = WINDOW if source.sliding else math.inf
        if bug == "window_too_long" and index == 2:
            self.window += 1

    def forward(self, x):
        q, k, v = heads(self.qkv(x)).split([4, 2, 2], 1)
        grouped = rotate(q).unflatten(1, (2, 2))
        scores = (grouped @ rotate(k)[:, :, None].mT).float() * self.scale
        scores = SCORE_CAP * torch.tanh(scores / SCORE_CAP)
        positions = torch.arange(x.shape[1], device=x.device)
        age = positions[:, None] - positions
        weights = scores.where((age >= 0) & (age < self.window), -torch.inf).softmax(-1)
        mixed = weights.to(x.dtype) @ v[:, :, None]
        return self.out(mixed.permute(0, 3, 1, 2, 4).flatten(2))


class Feed(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gate_and_up = linear(torch.cat([source.gate_proj.weight, source.up_proj.weight]))
        self.down = copy_linear(source.down_proj)

    def forward(self, x):
        gate, up = self.gate_and_up(x).chunk(2, -1)
        return self.down(functional.gelu(gate, approximate="tanh") * up)


class Sandwich(nn.Module):
    """A residual branch with a norm at each end."""

    def __init__(self, before, inner, after):
        super().__init__()
        self.before, self.inner, self.after = plain_norm(before), inner, plain_norm(after)
        self.norm_the_sum = False

    def forward(self, x):
        branch = self.inner(self.before(x))
        return self.after(x + branch) if self.norm_the_sum else x + self.after(branch)


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        mix, feed = Mix(source.self_attn, index, bug), Feed(source.mlp)
        self.mix = Sandwich(source.input_layernorm, mix, source.post_attention_layernorm)
        self.feed = Sandwich(
            source.pre_feedforward_layernorm, feed, source.post_feedforward_layernorm
        )

    def forward(self, x):
        return self.feed(self.mix(x))


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        table = reference.embed_tokens.weight.detach()
        scale = 1.0 if bug == "no_embedding_scale" else WIDTH**0.5
        self.words = nn.Embedding.from_pretrained(table * scale, freeze=False)
        self.stages = nn.Sequential(
            *(Stage(layer, i, bug) for i, layer in enumerate(reference.layers))
        )
        self.last_norm = plain_norm(reference.norm, 0 if bug == "no_norm_offset" else 1)
        self.unembed = linear(table)

    def forward(self, tokens):
        logits = self.unembed(self.last_norm(self.stages(self.words(tokens))))
        return (LOGIT_CAP * torch.tanh(logits.float() / LOGIT_CAP)).to(logits.dtype)


def make_port(reference, bug):
    port = Decoder(reference, bug)
    if bug == "norm_after_residual":
        port.stages[2].feed.norm_the_sum = True
    if bug == "one_percent":
        scale_output(port.stages[0].feed.inner.gate_and_up, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[1].feed.inner.down, 30, 1.3)
    return port.eval()


PORT = Port(
    "gemma",
    make_reference,
    make_port,
    lambda: [torch.randint(100, (2, 12), generator=generator(125))],
    {
        "no_embedding_scale": Bug("words", "The embeddings are not scaled by the width's root."),
        "one_percent": Bug("stages.0.feed.inner.gate_and_up", "The output is 1% too large."),
        "swapped_key_value": Bug(
            "stages.1.mix.inner.qkv", "The key and value weights are swapped."
        ),
        "one_channel": Bug("stages.1.feed.inner.down", "Output channel 30 is 30% too large."),
        "window_too_long": Bug("stages.2.mix.inner", "The sliding window is one token too long."),
        "norm_after_residual": Bug(
            "stages.2.feed", "The second norm comes after the residual sum."
        ),
        "wrong_score_scale": Bug("stages.3.mix.inner", "The scores use the default scale."),
        "no_norm_offset": Bug("last_norm", "The gain is the weight, not one plus the weight."),
    },
)
