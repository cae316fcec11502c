"""A RoFormer whose port fuses the projections and permutes their rows to rotate by halves."""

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

VOCABULARY, WIDTH, HEADS, LONGEST, EPS = 110, 64, 4, 32, 1e-12
HEAD = WIDTH // HEADS


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, tokens, segments):
        return self.LayerNorm(self.word_embeddings(tokens) + self.token_type_embeddings(segments))


class SinusoidalPositions(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(LONGEST)[:, None] / 10000 ** (torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("weight", torch.cat([angles.sin(), angles.cos()], -1))

    def forward(self, length):
        return self.weight[:length]


def rotate_pairs(x, positions):
    sine, cosine = positions.repeat_interleave(2, -1).chunk(2, -1)
    return x * cosine + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sine


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, mask, positions):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = rotate_pairs(query, positions) @ rotate_pairs(key, positions).mT / math.sqrt(HEAD)
        return ((scores + mask).softmax(-1) @ value).transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense = nn.Linear(inputs, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.self = SelfAttention()
        self.output = Output(WIDTH)

    def forward(self, x, mask, positions):
        return self.output(self.self(x, mask, positions), x)


class Intermediate(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(WIDTH, 4 * WIDTH)
        self.intermediate_act_fn = nn.GELU()

    def forward(self, x):
        return self.intermediate_act_fn(self.dense(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.intermediate = Intermediate()
        self.output = Output(4 * WIDTH)

    def forward(self, x, mask, positions):
        x = self.attention(x, mask, positions)
        return self.output(self.intermediate(x), x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_positions = SinusoidalPositions()
        self.layer = nn.ModuleList(Layer() for _ in range(4))

    def forward(self, x, mask):
        positions = self.embed_positions(x.shape[1])
        for layer in self.layer:
            x = layer(x, mask, positions)
        return x


class PredictionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH, EPS))
        self.decoder = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x):
        return self.decoder(self.transform(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = Encoder()
        self.cls = PredictionHead()
        self.cls.decoder.weight = self.embeddings.word_embeddings.weight

    def forward(self, tokens, segments, present):
        x = self.embeddings(tokens, segments)
        mask = (1 - present[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        return self.cls(self.encoder(x, mask))


def by_halves(rows):
    """Reorder each head's rows so that the even ones come first."""
    return rows.unflatten(0, (HEADS, HEAD // 2, 2)).transpose(1, 2).flatten(0, 2)


class Lookup(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.word_embeddings)
        self.segments = copy_embedding(source.token_type_embeddings)
        self.norm = copy_layer_norm(source.LayerNorm)
        self.one_segment = bug == "segments_ignored"

    def forward(self, tokens, segments):
        segments = torch.zeros_like(segments) if self.one_segment else segments
        return self.norm(self.words(tokens) + self.segments(segments))


class Rotary(nn.Module):
    """Rotates a tensor laid out as batch, tokens, heads, channels."""

    def __init__(self, halved):
        super().__init__()
        rates = torch.exp(-math.log(10000) * torch.arange(HEAD // 2) * (1 if halved else 2) / HEAD)
        angles = torch.outer(torch.arange(LONGEST), rates)[:, None]
        self.register_buffer("cosine", angles.cos())
        self.register_buffer("sine", angles.sin())

    def forward(self, x):
        cosine, sine = self.cosine[: x.shape[1]], self.sine[: x.shape[1]]
        first, second = x.chunk(2, -1)
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)


class Mix(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        query, key, value = source.self.children()
        biases = [query.bias, key.bias]
        if not (bug == "biases_not_permuted" and index == 0):
            biases = [by_halves(bias) for bias in biases]
        self.fused = linear(
            torch.cat([by_halves(query.weight), by_halves(key.weight), value.weight]),
            torch.cat([*biases, value.bias]),
        )
        self.rotary = Rotary(halved=bug == "rotary_exponent" and index == 1)
        self.out = copy_linear(source.output.dense)
        self.masked = not (bug == "padding_attended" and index == 2)

    def forward(self, x, visible):
        turned, value = self.fused(x).unflatten(-1, (-1, HEAD)).split([2 * HEADS, HEADS], 2)
        query, key = self.rotary(turned).transpose(1, 2).chunk(2, 1)
        mixed = functional.scaled_dot_product_attention(
            query, key, value.transpose(1, 2), visible if self.masked else None
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.mix = Mix(source.attention, index, bug)
        self.after_mix = copy_layer_norm(source.attention.output.LayerNorm)
        self.up = copy_linear(source.intermediate.dense)
        self.down = copy_linear(source.output.dense)
        self.after_down = copy_layer_norm(source.output.LayerNorm)
        self.early_skip = bug == "residual_before_norm" and index == 3

    def forward(self, x, visible):
        summed = x + self.mix(x, visible)
        x = self.after_mix(summed)
        change = self.down(functional.gelu(self.up(x)))
        return self.after_down((summed if self.early_skip else x) + change)


class MaskFiller(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lookup = Lookup(reference.embeddings, bug)
        self.stages = nn.ModuleList(
            Stage(layer, index, bug) for index, layer in enumerate(reference.encoder.layer)
        )
        (dense, _, norm), decoder = reference.cls.children()
        self.prepare = copy_linear(dense)
        bias = 0 if bug == "decoder_bias_dropped" else decoder.bias
        self.logits = linear(decoder.weight * norm.weight, decoder.weight @ norm.bias + bias)

    def forward(self, tokens, segments, present):
        x, visible = self.lookup(tokens, segments), present[:, None, None].bool()
        for stage in self.stages:
            x = stage(x, visible)
        return self.logits(
            functional.layer_norm(functional.gelu(self.prepare(x)), (WIDTH,), eps=EPS)
        )


def make_port(reference, bug):
    port = MaskFiller(reference, bug)
    if bug == "one_percent":
        scale_output(port.stages[2].mix.out, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[1].up, 140, 1.3)
    return port.eval()


def make_inputs():
    places = torch.arange(20)
    present = (places < torch.tensor([[20], [16]])).long()
    segments = (places >= torch.tensor([[11], [7]])) * present
    return [
        torch.randint(1, VOCABULARY, (2, 20), generator=generator(1905)) * present,
        segments,
        present,
    ]


PORT = Port(
    "roformer",
    lambda: seeded(Reference, 905),
    make_port,
    make_inputs,
    {
        "segments_ignored": Bug("lookup", "Every token is put in the first segment."),
        "biases_not_permuted": Bug(
            "stages.0.mix.fused", "Rotary rows are permuted in the weight but not the bias."
        ),
        "rotary_exponent": Bug("stages.1.mix.rotary", "The frequencies' exponent is halved."),
        "one_channel": Bug("stages.1.up", "Output channel 140 is 30% too large."),
        "padding_attended": Bug("stages.2.mix", "The padding mask is not applied."),
        "one_percent": Bug("stages.2.mix.out", "The output is 1% too large."),
        "residual_before_norm": Bug("stages.3", "The second residual is taken before the norm."),
        "decoder_bias_dropped": Bug("logits", "The tied decoder's own bias is not loaded."),
    },
)
