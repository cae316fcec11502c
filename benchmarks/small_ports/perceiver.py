"""A Perceiver whose port unrolls the shared blocks and folds norm gains into projections."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

ROWS, COLUMNS, BANDS, TOP_FREQUENCY = 6, 8, 4, 5.0
FEATURES, LATENTS, WIDTH, HEADS, ROUNDS = 3 + 2 * (2 * BANDS + 1), 12, 64, 4, 2


class FourierFeatures(nn.Module):
    def forward(self, images):
        axes = [torch.linspace(-1, 1, size, device=images.device) for size in images.shape[2:]]
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[..., None]
        rates = torch.linspace(1, TOP_FREQUENCY / 2, BANDS, device=images.device)
        angles = places * rates * math.pi
        codes = torch.cat([angles.sin(), angles.cos(), places], -1).flatten(2).to(images.dtype)
        codes = codes.expand(len(images), -1, -1, -1)
        return torch.cat([images.permute(0, 2, 3, 1), codes], -1).flatten(1, 2)


class Attention(nn.Module):
    def __init__(self, context_width, heads):
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.to_kv = nn.Linear(context_width, 2 * WIDTH, bias=False)
        self.to_out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, context=None):
        parts = self.to_q(x), *self.to_kv(x if context is None else context).chunk(2, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        weights = (query @ key.transpose(2, 3) * query.shape[-1] ** -0.5).softmax(-1)
        return self.to_out((weights @ value).transpose(1, 2).flatten(2))


class GatedGelu(nn.Module):
    def forward(self, x):
        value, gate = x.chunk(2, -1)
        return value * functional.gelu(gate)


class PreNorm(nn.Module):
    def __init__(self, inner, context_width=None):
        super().__init__()
        self.fn = inner
        self.norm = nn.LayerNorm(WIDTH)
        self.norm_context = nn.LayerNorm(context_width) if context_width else None

    def forward(self, x, context=None):
        x = self.norm(x)
        return self.fn(x) if context is None else self.fn(x, self.norm_context(context))


class Block(nn.Module):
    def __init__(self, heads, context_width=None):
        super().__init__()
        self.attn = PreNorm(Attention(context_width or WIDTH, heads), context_width)
        self.ff = PreNorm(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), GatedGelu(), nn.Linear(2 * WIDTH, WIDTH))
        )

    def forward(self, x, context=None):
        x = x + self.attn(x, context)
        return x + self.ff(x)


class Reference(nn.Module):
    """Each round has its own cross-attention block; the latent blocks are shared by the rounds."""

    def __init__(self):
        super().__init__()
        self.fourier = FourierFeatures()
        self.latents = nn.Parameter(torch.zeros(LATENTS, WIDTH))
        self.cross_blocks = nn.ModuleList(Block(1, FEATURES) for _ in range(ROUNDS))
        self.latent_blocks = nn.Sequential(Block(HEADS), Block(HEADS))
        self.to_logits = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 30))

    def forward(self, images):
        data, x = self.fourier(images), self.latents.expand(len(images), -1, -1)
        for block in self.cross_blocks:
            x = self.latent_blocks(block(x, data))
        return self.to_logits(x.mean(1))


def after_norm(norm, weight, bias=0):
    """A linear layer that includes the gain and the bias of the norm before it."""
    return linear(weight * norm.weight, bias + weight @ norm.bias)


def standardise(x):
    return functional.layer_norm(x, x.shape[-1:])


class Pixels(nn.Module):
    """Lists the pixels, each followed by a stored code of its row and column."""

    def __init__(self, bug):
        super().__init__()
        top = TOP_FREQUENCY if bug == "top_frequency_not_halved" else TOP_FREQUENCY / 2
        places = torch.cartesian_prod(torch.linspace(-1, 1, ROWS), torch.linspace(-1, 1, COLUMNS))
        columns = []
        for place in places.T:
            angles = torch.outer(place, torch.linspace(1, top, BANDS)) * math.pi
            columns += [angles.sin(), angles.cos(), place[:, None]]
        self.register_buffer("codes", torch.cat(columns, 1))

    def forward(self, images):
        return torch.cat([images.flatten(2).mT, self.codes.expand(len(images), -1, -1)], -1)


class Read(nn.Module):
    """One head of attention from the latents to the pixels."""

    def __init__(self, source):
        super().__init__()
        key, value = source.fn.to_kv.weight.chunk(2)
        self.question = after_norm(source.norm, source.fn.to_q.weight * WIDTH**-0.5)
        self.address = after_norm(source.norm_context, key)
        self.content = after_norm(source.norm_context, value)
        self.answer = copy_linear(source.fn.to_out)
        self.axis = -1

    def forward(self, x, pixels):
        pixels = standardise(pixels)
        scores = self.question(standardise(x)) @ self.address(pixels).mT
        return x + self.answer(scores.softmax(self.axis) @ self.content(pixels))


class Confer(nn.Module):
    """Attention among the latents."""

    def __init__(self, source):
        super().__init__()
        weight = torch.cat([source.fn.to_q.weight, source.fn.to_kv.weight])
        self.project = after_norm(source.norm, weight)
        self.answer = copy_linear(source.fn.to_out)
        self.causal = False

    def forward(self, x):
        parts = self.project(standardise(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=self.causal)
        return x + self.answer(mixed.transpose(1, 2).flatten(2))


class Digest(nn.Module):
    def __init__(self, source):
        super().__init__()
        first = source.fn[0]
        self.value = after_norm(source.norm, first.weight.chunk(2)[0], first.bias.chunk(2)[0])
        self.gate = after_norm(source.norm, first.weight.chunk(2)[1], first.bias.chunk(2)[1])
        self.back = copy_linear(source.fn[2])

    def forward(self, x):
        normed = standardise(x)
        return x + self.back(self.value(normed) * functional.gelu(self.gate(normed)))


class Round(nn.Module):
    def __init__(self, cross, shared):
        super().__init__()
        self.read = Read(cross.attn)
        self.think = nn.Sequential(Digest(cross.ff))
        for block in shared:
            self.think.extend([Confer(block.attn), Digest(block.ff)])

    def forward(self, x, pixels):
        return self.think(self.read(x, pixels))


class Unrolled(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.pixels = Pixels(bug)
        self.start = own(reference.latents)
        self.rounds = nn.ModuleList(
            Round(cross, reference.latent_blocks) for cross in reference.cross_blocks
        )
        self.last_norm = copy_layer_norm(reference.to_logits[0])
        self.classes = copy_linear(reference.to_logits[1])
        self.norm_first = bug == "norm_before_mean"

    def forward(self, images):
        pixels, x = self.pixels(images), self.start.repeat(len(images), 1, 1)
        for step in self.rounds:
            x = step(x, pixels)
        x = self.last_norm(x).mean(1) if self.norm_first else self.last_norm(x.mean(1))
        return self.classes(x)


def make_port(reference, bug):
    port = Unrolled(reference, bug)
    first, second = port.rounds
    if bug == "softmax_over_latents":
        first.read.axis = -2
    if bug == "scale_not_folded":
        scale_output(second.read.question, WIDTH**0.5)
    if bug == "causal_latents":
        first.think[3].causal = True
    if bug == "first_round_weights":
        second.think[0].back = copy_linear(first.think[0].back)
    if bug == "one_percent":
        scale_output(second.think[1].answer, 1.01)
    if bug == "one_channel":
        scale_channel(first.think[2].gate, 50, 1.3)
    return port.eval()


PORT = Port(
    "perceiver",
    lambda: seeded(Reference, 407),
    make_port,
    lambda: [torch.randn(2, 3, ROWS, COLUMNS, generator=generator(507))],
    {
        "top_frequency_not_halved": Bug("pixels", "The highest frequency is twice too high."),
        "softmax_over_latents": Bug("rounds.0.read", "The softmax runs over queries, not keys."),
        "one_channel": Bug("rounds.0.think.2.gate", "Output channel 50 is 30% too large."),
        "causal_latents": Bug("rounds.0.think.3", "Attention among the latents is causal."),
        "scale_not_folded": Bug("rounds.1.read.question", "The attention scale is left out."),
        "first_round_weights": Bug("rounds.1.think.0.back", "It has the first round's weights."),
        "one_percent": Bug("rounds.1.think.1.answer", "The output is 1% too large."),
        "norm_before_mean": Bug("", "The last norm comes before the mean, not after it."),
    },
)
