"""A sequence-first ChatGLM2 whose port is batch-first, with split projections and rotary halves."""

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

WORDS, WIDTH, HIDDEN, HEADS, GROUPS, HEAD, ROTATED, EPS = 120, 64, 144, 4, 2, 16, 8, 1e-5
SPLIT = [HEADS * HEAD, GROUPS * HEAD, GROUPS * HEAD]
BASE, ROPE_RATIO = 10000, 50


class RotaryEmbedding(nn.Module):
    def forward(self, length):
        theta = (BASE * ROPE_RATIO) ** -(torch.arange(0, ROTATED, 2) / ROTATED)
        angles = torch.outer(torch.arange(length).float(), theta)
        return torch.stack([angles.cos(), angles.sin()], -1)


def apply_rotary(x, cache):
    first, second = x[..., :ROTATED].unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cache[:, None, None].unbind(-1)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
    return torch.cat([turned.flatten(3), x[..., ROTATED:]], -1)


class CoreAttention(nn.Module):
    def __init__(self, layer_number):
        super().__init__()
        self.coefficient = layer_number

    def forward(self, query, key, value):
        scores = torch.einsum("sbhd,tbhd->bhst", query, key) / (HEAD**0.5 * self.coefficient)
        future = torch.ones(len(query), len(key), dtype=torch.bool).triu(1)
        scores = (scores.float() * self.coefficient).masked_fill(future, -torch.inf)
        return torch.einsum("bhst,tbhd->sbhd", scores.softmax(-1).type_as(value), value).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, layer_number):
        super().__init__()
        self.query_key_value = nn.Linear(WIDTH, sum(SPLIT))
        self.core_attention = CoreAttention(layer_number)
        self.dense = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, cache):
        parts = self.query_key_value(x).split(SPLIT, -1)
        query, key, value = (part.unflatten(-1, (-1, HEAD)) for part in parts)
        query, key = apply_rotary(query, cache), apply_rotary(key, cache)
        key, value = (part.repeat_interleave(HEADS // GROUPS, 2) for part in (key, value))
        return self.dense(self.core_attention(query, key, value))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense_h_to_4h = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.dense_4h_to_h = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.dense_h_to_4h(x).chunk(2, -1)
        return self.dense_4h_to_h(functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, layer_number):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attention = SelfAttention(layer_number)
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = FeedForward()

    def forward(self, x, cache):
        x = x + self.self_attention(self.input_layernorm(x), cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block(number) for number in range(1, 5))
        self.final_layernorm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return self.final_layernorm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(WORDS, WIDTH)
        self.rotary_pos_emb = RotaryEmbedding()
        self.encoder = Encoder()
        self.output_layer = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        x = self.word_embeddings(tokens).transpose(0, 1)
        cache = self.rotary_pos_emb(len(x)).to(x.dtype)
        return self.output_layer(self.encoder(x, cache)).transpose(0, 1)


def pairs_to_halves(rows):
    """Reorder each head's rotated rows from neighbouring pairs to two halves."""
    order = [*range(0, ROTATED, 2), *range(1, ROTATED, 2), *range(ROTATED, HEAD)]
    return rows.unflatten(0, (-1, HEAD))[:, order].flatten(0, 1)


class RootMeanSquare(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain = own(source.weight)

    def forward(self, x):
        wide = x.float()
        return self.gain * (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).type_as(x)


class Rotate(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        rates = self.base ** -(torch.arange(0, ROTATED, 2) / ROTATED)
        angles = torch.arange(x.shape[2])[:, None] * rates
        cos, sin = angles.cos().type_as(x), angles.sin().type_as(x)
        low, high, rest = x.split([ROTATED // 2, ROTATED // 2, HEAD - ROTATED], -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


class Attention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        weights = source.query_key_value.weight.split(SPLIT)
        biases = source.query_key_value.bias.split(SPLIT)
        unpermuted = bug == "bias_not_permuted" and index == 2
        self.query = linear(pairs_to_halves(weights[0]), pairs_to_halves(biases[0]))
        self.key = linear(
            pairs_to_halves(weights[1]), biases[1] if unpermuted else pairs_to_halves(biases[1])
        )
        self.value = linear(weights[2], biases[2])
        self.rotate = Rotate(BASE if bug == "rope_ratio_ignored" else BASE * ROPE_RATIO)
        self.out = copy_linear(source.dense)
        self.scale = HEAD**-0.5 / (index + 1 if bug == "layer_scaling_kept" else 1)
        self.tiled = bug == "groups_tiled" and index == 3

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = self.rotate(query), self.rotate(key)
        heads = torch.arange(HEADS)
        group = heads % GROUPS if self.tiled else heads // (HEADS // GROUPS)
        mixed = functional.scaled_dot_product_attention(
            query, key[:, group], value[:, group], is_causal=True, scale=self.scale
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    """The gated feed-forward step, with its norm's gain folded into the projections."""

    def __init__(self, source, index, bug):
        super().__init__()
        fused = source.mlp.dense_h_to_4h.weight * source.post_attention_layernorm.weight
        gate, up = fused.chunk(2)
        if bug == "gate_and_up_swapped" and index == 1:
            gate, up = up, gate
        self.gate, self.up = linear(gate), linear(up)
        self.down = copy_linear(source.mlp.dense_4h_to_h)

    def forward(self, x):
        x = functional.rms_norm(x, (WIDTH,), eps=EPS)
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = RootMeanSquare(source.input_layernorm)
        self.attend = Attention(source.self_attention, index, bug)
        self.gated = Gated(source, index, bug)
        self.normed_skip = bug == "residual_after_norm" and index == 2

    def forward(self, x):
        normed = self.norm(x)
        x = (normed if self.normed_skip else x) + self.attend(normed)
        return x + self.gated(x)


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.embed = copy_embedding(reference.word_embeddings)
        self.stack = nn.Sequential(
            *(Layer(block, index, bug) for index, block in enumerate(reference.encoder.layers))
        )
        self.last_norm = RootMeanSquare(reference.encoder.final_layernorm)
        self.logits = copy_linear(reference.output_layer)

    def forward(self, tokens):
        return self.logits(self.last_norm(self.stack(self.embed(tokens))))


def make_port(reference, bug):
    port = Decoder(reference, bug)
    if bug == "one_percent":
        scale_output(port.stack[2].gated.down, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[1].attend.value, 21, 1.3)
    return port.eval()


PORT = Port(
    "chatglm",
    lambda: seeded(Reference, 701),
    make_port,
    lambda: [torch.randint(WORDS, (2, 18), generator=generator(1701))],
    {
        "rope_ratio_ignored": Bug("stack.0.attend.rotate", "The rotary base lacks its ratio."),
        "one_channel": Bug("stack.1.attend.value", "Output channel 21 is 30% too large."),
        "layer_scaling_kept": Bug("stack.1.attend", "Scores are divided by the layer's number."),
        "gate_and_up_swapped": Bug("stack.1.gated.gate", "The fused weight's halves are swapped."),
        "bias_not_permuted": Bug("stack.2.attend.key", "The bias keeps the order of pairs."),
        "residual_after_norm": Bug("stack.2", "The residual is taken after the norm."),
        "one_percent": Bug("stack.2.gated.down", "The output is 1% too large."),
        "groups_tiled": Bug("stack.3.attend", "Key and value groups are tiled, not repeated."),
    },
)
