"""An MPNet sentence encoder whose port fuses the projections and tabulates the position bias."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import Intermediate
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

VOCABULARY, WIDTH, HEADS, HEAD, HIDDEN, PLACES, BUCKETS, PAD = 130, 48, 4, 12, 128, 40, 32, 1


def bucket(offsets):
    """The bucket of each key's position minus the query's."""
    half, exact, distance = BUCKETS // 2, BUCKETS // 4, offsets.abs()
    far = (distance.clamp(min=1) / exact).log() / math.log(128 / exact) * (half - exact)
    far = (exact + far.long()).clamp(max=half - 1)
    return (offsets > 0) * half + torch.where(distance < exact, distance, far)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH, PAD)
        self.position_embeddings = nn.Embedding(PLACES, WIDTH, PAD)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        real = tokens != PAD
        places = real.cumsum(1) * real + PAD
        return self.LayerNorm(self.word_embeddings(tokens) + self.position_embeddings(places))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, mask, bias):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        weights = (query @ key.mT / math.sqrt(HEAD) + bias + mask).softmax(-1)
        return self.o((weights @ value).transpose(1, 2).flatten(2))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = SelfAttention()
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, x, mask, bias):
        return self.LayerNorm(self.attn(x, mask, bias) + x)


class Output(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(HIDDEN, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.intermediate, self.output = (
            Attention(),
            Intermediate(WIDTH, HIDDEN),
            Output(),
        )

    def forward(self, x, mask, bias):
        x = self.attention(x, mask, bias)
        return self.output(self.intermediate(x), x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList(Layer() for _ in range(3))
        self.relative_attention_bias = nn.Embedding(BUCKETS, HEADS)

    def forward(self, x, mask):
        places = torch.arange(x.shape[1], device=x.device)
        bias = self.relative_attention_bias(bucket(places - places[:, None])).permute(2, 0, 1)
        for layer in self.layer:
            x = layer(x, mask, bias)
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings, self.encoder = Embeddings(), Encoder()

    def forward(self, tokens, mask):
        x = self.embeddings(tokens)
        mask = mask.to(x.dtype)
        x = self.encoder(x, (1 - mask[:, None, None]) * torch.finfo(x.dtype).min)
        return functional.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def make_reference():
    reference = seeded(Reference, 2103)
    with torch.no_grad():
        reference.encoder.relative_attention_bias.weight *= 15  # Comparable to the scores.
    return reference


class Lookup(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.word_embeddings)
        self.places = own(source.position_embeddings.weight)
        self.norm = copy_layer_norm(source.LayerNorm)
        self.start = 0 if bug == "positions_from_zero" else PAD + 1

    def forward(self, tokens, real):
        places = torch.arange(tokens.shape[1], device=tokens.device) + self.start
        return self.norm(self.words(tokens) + self.places[torch.where(real, places, PAD)])


class Offsets(nn.Module):
    """The position bias, from a table with a column for every possible offset."""

    def __init__(self, source, bug):
        super().__init__()
        self.table = own(source.weight[bucket(torch.arange(-PLACES, PLACES + 1))].T)
        self.sign = -1 if bug == "offsets_reversed" else 1

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.table[:, PLACES + self.sign * (places - places[:, None])]


class Attend(nn.Module):
    def __init__(self, source):
        super().__init__()
        scale = HEAD**-0.5
        self.project = linear(
            torch.cat([source.q.weight * scale, source.k.weight, source.v.weight]),
            torch.cat([source.q.bias * scale, source.k.bias, source.v.bias]),
        )
        self.merge = copy_linear(source.o)
        self.scale, self.masked = 1.0, True

    def forward(self, x, bias, real):
        parts = self.project(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        if self.masked:
            bias = torch.where(real[:, None, None], bias, -math.inf)
        mixed = functional.scaled_dot_product_attention(*parts, bias, scale=self.scale)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Unit(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.attend = Attend(layer.attention.attn)
        self.first_norm = copy_layer_norm(layer.attention.LayerNorm)
        self.feed = nn.Sequential(
            copy_linear(layer.intermediate.dense), nn.GELU(), copy_linear(layer.output.dense)
        )
        self.second_norm = copy_layer_norm(layer.output.LayerNorm)
        self.early_residual = False

    def forward(self, x, bias, real):
        summed = x + self.attend(x, bias, real)
        x = self.first_norm(summed)
        return self.second_norm((summed if self.early_residual else x) + self.feed(x))


class Pool(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.masked = bug != "padding_in_the_mean"

    def forward(self, x, real):
        total = (x * real[..., None] if self.masked else x).sum(1)
        return total / total.norm(dim=-1, keepdim=True)


class SentenceEncoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lookup = Lookup(reference.embeddings, bug)
        self.offsets = Offsets(reference.encoder.relative_attention_bias, bug)
        self.units = nn.ModuleList(Unit(layer) for layer in reference.encoder.layer)
        self.pool = Pool(bug)

    def forward(self, tokens, mask):
        real = mask.bool()
        x, bias = self.lookup(tokens, real), self.offsets(tokens)
        for unit in self.units:
            x = unit(x, bias, real)
        return self.pool(x, real)


def make_port(reference, bug):
    port = SentenceEncoder(reference, bug)
    if bug == "scaled_twice":
        port.units[0].attend.scale = None
    if bug == "residual_before_norm":
        port.units[1].early_residual = True
    if bug == "padding_not_masked":
        port.units[2].attend.masked = False
    if bug == "one_percent":
        scale_output(port.units[2].feed[2], 1.01)
    if bug == "one_channel":
        scale_channel(port.units[1].attend.project, 107, 1.3)
    return port.eval()


def make_inputs():
    tokens = torch.randint(PAD + 1, VOCABULARY, (2, 24), generator=generator(3103))
    tokens[1, 17:] = PAD
    return [tokens, (tokens != PAD).long()]


PORT = Port(
    "mpnet",
    make_reference,
    make_port,
    make_inputs,
    {
        "positions_from_zero": Bug(
            "lookup", "Positions start at zero, not after the padding index."
        ),
        "offsets_reversed": Bug("offsets", "The offset is the query's position minus the key's."),
        "scaled_twice": Bug("units.0.attend", "The scale is folded in and applied again."),
        "one_channel": Bug("units.1.attend.project", "Output channel 107 is 30% too large."),
        "residual_before_norm": Bug("units.1", "The second residual skips the first norm."),
        "padding_not_masked": Bug("units.2.attend", "Padding tokens are attended to."),
        "one_percent": Bug("units.2.feed.2", "The output is 1% too large."),
        "padding_in_the_mean": Bug("pool", "Padding tokens enter the mean."),
    },
)
