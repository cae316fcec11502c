"""A BLOOM whose port regroups the fused projection and merges ALiBi into the causal mask."""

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
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, HEADS, HEAD = 120, 60, 6, 10


def build_alibi(length):
    closest = 2 ** math.floor(math.log2(HEADS))
    slopes = (2 ** (-8 / closest)) ** torch.arange(1, closest + 1)
    extra = (2 ** (-4 / closest)) ** torch.arange(1, 2 * (HEADS - closest), 2)
    return torch.cat([slopes, extra])[:, None, None] * torch.arange(length)


class Gelu(nn.Module):
    def forward(self, x):
        return x * 0.5 * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, residual, alibi):
        fused = self.query_key_value(x).unflatten(-1, (HEADS, 3, HEAD))
        query, key, value = fused.transpose(1, 2).unbind(3)
        scores = alibi + query @ key.mT / HEAD**0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        return residual + self.dense((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense_h_to_4h = nn.Linear(WIDTH, 4 * WIDTH)
        self.gelu_impl = Gelu()
        self.dense_4h_to_h = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, residual):
        return residual + self.dense_4h_to_h(self.gelu_impl(self.dense_h_to_4h(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH)
        self.self_attention = Attention()
        self.post_attention_layernorm = nn.LayerNorm(WIDTH)
        self.mlp = FeedForward()

    def forward(self, x, alibi):
        x = self.self_attention(self.input_layernorm(x), x, alibi)
        return self.mlp(self.post_attention_layernorm(x), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.word_embeddings_layernorm = nn.LayerNorm(WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(4))
        self.ln_f = nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.word_embeddings.weight

    def forward(self, tokens):
        x = self.word_embeddings_layernorm(self.word_embeddings(tokens))
        alibi = build_alibi(tokens.shape[1]).to(x.dtype)
        for block in self.h:
            x = block(x, alibi)
        return self.lm_head(self.ln_f(x))


class DistanceMask(nn.Module):
    """An additive mask that penalizes distance and hides the future."""

    def __init__(self, bug):
        super().__init__()
        exponents = torch.tensor([2.0, 4, 6, 8, 1, 3])
        if bug == "slopes_for_power_of_two":
            exponents = torch.arange(1, HEADS + 1) * 8 / HEADS
        self.register_buffer("slopes", 2**-exponents)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1])
        ahead = positions - positions[:, None]
        return (self.slopes[:, None, None] * ahead).masked_fill(ahead > 0, -1e4)


class InputMajor(nn.Module):
    """A linear layer whose weight has the inputs on its first axis."""

    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = own(weight), own(bias)

    def forward(self, x):
        return x @ self.weight + self.bias


def regrouped(rows):
    """Gather the queries of all heads, then the keys, then the values."""
    return rows.unflatten(0, (HEADS, 3, HEAD)).transpose(0, 1).flatten(0, 2)


class Mix(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        fused, dense = source.self_attention.query_key_value, source.self_attention.dense
        bias = fused.bias if bug == "bias_not_regrouped" and index == 1 else regrouped(fused.bias)
        weight = dense.weight if bug == "square_not_transposed" and index == 3 else dense.weight.T
        self.norm = copy_layer_norm(source.input_layernorm)
        self.project = linear(regrouped(fused.weight), bias)
        self.merge = InputMajor(weight, dense.bias)
        self.scaled_mask = bug == "alibi_scaled_with_scores" and index == 2

    def forward(self, x, mask):
        fused = self.project(self.norm(x)).unflatten(-1, (3, HEADS, HEAD))
        query, key, value = fused.permute(2, 0, 3, 1, 4)
        if self.scaled_mask:
            mask = mask / HEAD**0.5
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return self.merge(mixed.transpose(1, 2).flatten(2))


def refine(source):
    return nn.Sequential(
        copy_layer_norm(source.post_attention_layernorm),
        copy_linear(source.mlp.dense_h_to_4h),
        nn.GELU("tanh"),
        copy_linear(source.mlp.dense_4h_to_h),
    )


class Generator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.table = copy_embedding(reference.word_embeddings)
        self.entry_norm = copy_layer_norm(reference.word_embeddings_layernorm)
        self.mask = DistanceMask(bug)
        self.mixers = nn.ModuleList(Mix(block, i, bug) for i, block in enumerate(reference.h))
        self.refiners = nn.ModuleList(refine(block) for block in reference.h)
        self.exit_norm = copy_layer_norm(reference.ln_f)

    def forward(self, tokens):
        x, mask = self.entry_norm(self.table(tokens)), self.mask(tokens)
        for mixer, refiner in zip(self.mixers, self.refiners, strict=True):
            x = x + mixer(x, mask)
            x = x + refiner(x)
        return self.exit_norm(x) @ self.table.weight.T


def make_port(reference, bug):
    port = Generator(reference, bug)
    if bug == "entry_norm_epsilon":
        port.entry_norm.eps = 1e-12
    if bug == "bias_added_per_shard":
        port.refiners[2][3].bias = own(2 * port.refiners[2][3].bias)
    if bug == "one_percent":
        scale_output(port.refiners[0][1], 1.01)
    if bug == "one_channel":
        scale_channel(port.mixers[1].merge, 23, 0.7, axis=1)
    return port.eval()


PORT = Port(
    "bloom",
    lambda: seeded(Reference, 202),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 19), generator=generator(302))],
    {
        "entry_norm_epsilon": Bug("entry_norm", "Epsilon is 1e-12, not 1e-5."),
        "slopes_for_power_of_two": Bug("mask", "Six heads get the slopes of a power of two."),
        "one_percent": Bug("refiners.0.1", "The output is 1% too large."),
        "bias_not_regrouped": Bug("mixers.1.project", "The bias keeps its head-by-head order."),
        "one_channel": Bug("mixers.1.merge", "Output channel 23 is 30% too small."),
        "alibi_scaled_with_scores": Bug("mixers.2", "ALiBi is scaled along with the scores."),
        "bias_added_per_shard": Bug("refiners.2.3", "The bias is counted twice."),
        "square_not_transposed": Bug("mixers.3.merge", "The square weight is not transposed."),
    },
)
