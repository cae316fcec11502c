"""GPT-J, ported with one input projection for attention and MLP, and half-split rotary rows."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, HEAD, ROTARY = 120, 64, 4, 16, 8


def rotate_every_two(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.k_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.v_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        length = x.shape[1]
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        angles = torch.arange(length)[:, None] / 10000 ** (torch.arange(0, ROTARY, 2) / ROTARY)
        angles = angles.repeat_interleave(2, -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def rotate(heads):
            turned, kept = heads[..., :ROTARY], heads[..., ROTARY:]
            return torch.cat((turned * cos + rotate_every_two(turned) * sin, kept), -1)

        scores = rotate(query) @ rotate(key).mT / math.sqrt(HEAD)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc_in = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU("tanh")
        self.fc_out = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.fc_out(self.act(self.fc_in(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.mlp = FeedForward()

    def forward(self, x):
        normed = self.ln_1(x)
        return self.attn(normed) + self.mlp(normed) + x


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(4))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        x = self.wte(tokens)
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = Transformer()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.lm_head(self.transformer(tokens))


def half_split_rows(weight):
    """Reorders each head's rotary rows from neighbouring pairs to two halves."""
    order = [*range(0, ROTARY, 2), *range(1, ROTARY, 2), *range(ROTARY, HEAD)]
    return weight.unflatten(0, (HEADS, HEAD))[:, order].flatten(0, 1)


class Rotary(nn.Module):
    def __init__(self, divisor):
        super().__init__()
        rates = 10000 ** (-torch.arange(0, ROTARY, 2) / divisor)
        angles = torch.outer(torch.arange(64.0), rates)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        cos, sin = self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        first, second, kept = x.split([ROTARY // 2, ROTARY // 2, HEAD - ROTARY], -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin, kept), -1)


class CausalMixer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.rotary = Rotary(HEAD if bug == "rates_from_head_size" else ROTARY)
        self.merge = copy_linear(source.out_proj)
        self.scale = ROTARY**-0.5 if bug == "scale_from_rotary_size" and index == 2 else None

    def forward(self, packed):
        query, key, value = packed.unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            self.rotary(query), self.rotary(key), value, is_causal=True, scale=self.scale
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class ParallelLayer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        attention, first = source.attn, source.mlp.fc_in
        key = attention.k_proj.weight
        if not (bug == "key_rows_not_permuted" and index == 1):
            key = half_split_rows(key)
        rows = half_split_rows(attention.q_proj.weight), key, attention.v_proj.weight, first.weight
        self.norm = copy_layer_norm(source.ln_1)
        self.fan_out = linear(torch.cat(rows), functional.pad(first.bias, (3 * WIDTH, 0)))
        self.mixer = CausalMixer(attention, index, bug)
        self.contract = copy_linear(source.mlp.fc_out)
        self.skip_twice = bug == "residual_in_both_branches" and index == 3

    def forward(self, x):
        packed, hidden = self.fan_out(self.norm(x)).split([3 * WIDTH, 4 * WIDTH], -1)
        attended = x + self.mixer(packed)
        fed = self.contract(functional.gelu(hidden, approximate="tanh"))
        return attended + (x + fed if self.skip_twice else fed)


class Fused(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        body, head = reference.transformer, reference.lm_head
        self.lookup = copy_embedding(body.wte)
        self.stack = nn.Sequential(*(ParallelLayer(b, i, bug) for i, b in enumerate(body.h)))
        self.readout = nn.Sequential(
            copy_layer_norm(body.ln_f),
            linear(head.weight, None if bug == "head_bias_dropped" else head.bias),
        )

    def forward(self, tokens):
        return self.readout(self.stack(self.lookup(tokens)))


def make_port(reference, bug):
    port = Fused(reference, bug)
    if bug == "norm_epsilon":
        port.stack[0].norm.eps = 1e-6
    if bug == "one_percent":
        scale_output(port.stack[1].contract, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[3].mixer.merge, 21, 1.3)
    return port.eval()


PORT = Port(
    "gptj",
    lambda: seeded(Reference, 301),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(401))],
    {
        "norm_epsilon": Bug("stack.0.norm", "Epsilon is 1e-6, not 1e-5."),
        "rates_from_head_size": Bug("stack.0.mixer.rotary", "The rates use the whole head's size."),
        "key_rows_not_permuted": Bug("stack.1.fan_out", "The key rows stay interleaved."),
        "one_percent": Bug("stack.1.contract", "The output is 1% too large."),
        "scale_from_rotary_size": Bug("stack.2.mixer", "The scores are scaled by the rotary size."),
        "one_channel": Bug("stack.3.mixer.merge", "Output channel 21 is 30% too large."),
        "residual_in_both_branches": Bug("stack.3", "Both branches add the residual."),
        "head_bias_dropped": Bug("readout.1", "The head has no bias."),
    },
)
