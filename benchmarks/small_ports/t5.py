"""A T5 encoder whose port stores weights by head and fuses the two gated projections."""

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

WIDTH, HEADS, HEAD_WIDTH = 48, 4, 16


def buckets(offsets):
    """Sixteen buckets for signed offsets: exact when near, logarithmic up to a distance of 20."""
    distance = offsets.abs()
    far = 4 + (torch.log(distance.clamp(min=4) / 4) / math.log(20 / 4) * 4).long()
    return 8 * (offsets > 0) + torch.where(distance < 4, distance, far.clamp(max=7))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (
            nn.Linear(WIDTH, HEADS * HEAD_WIDTH, bias=False) for _ in range(3)
        )
        self.o = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)

    def forward(self, x, bias):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        return self.o(((q @ k.mT + bias).softmax(-1) @ v).transpose(1, 2).flatten(2))


class DenseGated(nn.Module):
    def __init__(self):
        super().__init__()
        self.wi_0 = nn.Linear(WIDTH, 96, bias=False)
        self.wi_1 = nn.Linear(WIDTH, 96, bias=False)
        self.act = nn.GELU("tanh")
        self.wo = nn.Linear(96, WIDTH, bias=False)

    def forward(self, x):
        return self.wo(self.act(self.wi_0(x)) * self.wi_1(x))


class Sublayer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layer_norm = nn.RMSNorm(WIDTH, 1e-6)
        self.inner = inner
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, *others):
        return x + self.dropout(self.inner(self.layer_norm(x), *others))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList([Sublayer(SelfAttention()), Sublayer(DenseGated())])

    def forward(self, x, bias):
        return self.layer[1](self.layer[0](x, bias)), bias


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Embedding(100, WIDTH)
        self.relative_attention_bias = nn.Embedding(16, HEADS)
        self.block = nn.ModuleList(Block() for _ in range(4))
        self.final_layer_norm = nn.RMSNorm(WIDTH, 1e-6)

    def forward(self, tokens, mask):
        x = self.shared(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        bias = self.relative_attention_bias(buckets(positions - positions[:, None])).permute(
            2, 0, 1
        )
        bias = bias + (~mask[:, None, None]).to(x.dtype) * torch.finfo(x.dtype).min
        for block in self.block:
            x, bias = block(x, bias)
        return self.final_layer_norm(x)


@torch.no_grad()
def make_reference():
    """T5 has embeddings of unit scale, and keeps the attention scale in its query weights."""
    reference = seeded(Reference, 24)
    reference.shared.weight *= 20
    reference.relative_attention_bias.weight *= 20
    for block in reference.block:
        block.layer[0].inner.q.weight *= HEAD_WIDTH**-0.5
    return reference


class ScaleNorm(nn.Module):
    def __init__(self, source, centre=False):
        super().__init__()
        self.scale = own(source.weight)
        self.centre = centre

    def forward(self, x):
        y = x.float()
        if self.centre:
            y = y - y.mean(-1, keepdim=True)
        return (y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * self.scale


class ToHeads(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.kernel = own(source.weight.T.unflatten(1, (HEADS, HEAD_WIDTH)))

    def forward(self, x):
        return torch.einsum("btw,whd->bhtd", x, self.kernel)


class PositionBias(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.table = own(source.weight.T)
        self.sign = -1 if bug == "reversed_offsets" else 1

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.table[:, buckets(self.sign * (positions - positions[:, None]))]


class Attend(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.query, self.key, self.value = ToHeads(source.q), ToHeads(source.k), ToHeads(source.v)
        self.combine = copy_linear(source.o)
        self.scale = None if bug == "scaled_scores" and index == 1 else 1.0
        self.ignore_mask = bug == "padding_not_masked" and index == 3

    def forward(self, x, bias, mask):
        if not self.ignore_mask:
            bias = bias.where(mask[:, None, None], -torch.inf)
        x = functional.scaled_dot_product_attention(
            self.query(x), self.key(x), self.value(x), bias, scale=self.scale
        )
        return self.combine(x.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        parts = [source.wi_0.weight, source.wi_1.weight]
        if bug == "swapped_halves" and index == 2:
            parts.reverse()
        self.both = linear(torch.cat(parts))
        self.back = copy_linear(source.wo)
        self.use_relu = bug == "relu_for_gelu" and index == 0

    def forward(self, x):
        gate, value = self.both(x).chunk(2, -1)
        gate = gate.relu() if self.use_relu else functional.gelu(gate, approximate="tanh")
        return self.back(gate * value)


class Layer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        attention, dense = source.layer
        self.first_norm = ScaleNorm(attention.layer_norm)
        self.attend = Attend(attention.inner, index, bug)
        self.second_norm = ScaleNorm(dense.layer_norm, bug == "mean_subtracted" and index == 1)
        self.gated = Gated(dense.inner, index, bug)

    def forward(self, x, bias, mask):
        x = x + self.attend(self.first_norm(x), bias, mask)
        return x + self.gated(self.second_norm(x))


class Encoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.shared)
        self.positions = PositionBias(reference.relative_attention_bias, bug)
        self.layers = nn.ModuleList(Layer(block, i, bug) for i, block in enumerate(reference.block))
        self.last_norm = ScaleNorm(reference.final_layer_norm)

    def forward(self, tokens, mask):
        bias, x = self.positions(tokens), self.words(tokens)
        for layer in self.layers:
            x = layer(x, bias, mask)
        return self.last_norm(x)


def make_port(reference, bug):
    port = Encoder(reference, bug)
    if bug == "one_percent":
        scale_output(port.layers[3].gated.back, 1.01)
    if bug == "one_channel":
        scale_channel(port.layers[2].attend.combine, 20, 1.3)
    return port.eval()


def make_inputs():
    mask = torch.arange(14) < torch.tensor([[14], [10]])
    return [torch.randint(1, 100, (2, 14), generator=generator(124)) * mask, mask]


PORT = Port(
    "t5",
    make_reference,
    make_port,
    make_inputs,
    {
        "reversed_offsets": Bug("positions", "Offsets are query minus key, not key minus query."),
        "relu_for_gelu": Bug("layers.0.gated", "The gate's activation is ReLU, not GELU."),
        "scaled_scores": Bug("layers.1.attend", "The scores are scaled, which T5 does not do."),
        "mean_subtracted": Bug("layers.1.second_norm", "The norm subtracts the mean."),
        "one_channel": Bug("layers.2.attend.combine", "Output channel 20 is 30% too large."),
        "swapped_halves": Bug("layers.2.gated.both", "The halves of the fused weight are swapped."),
        "padding_not_masked": Bug("layers.3.attend", "Padding tokens are attended to."),
        "one_percent": Bug("layers.3.gated.back", "The output is 1% too large."),
    },
)
