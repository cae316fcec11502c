"""A Nyströmformer whose port puts the sequence first, fuses projections and folds scales."""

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

VOCABULARY, WIDTH, HEADS, HEAD, HIDDEN = 100, 64, 2, 32, 128
LENGTH, LANDMARKS, KERNEL, ROUNDS = 40, 8, 7, 6


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(LENGTH + 2, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1], device=tokens.device)[None] + 2
        x = self.word_embeddings(tokens) + self.token_type_embeddings(torch.zeros_like(tokens))
        return self.LayerNorm(x + self.position_embeddings(places))


def iterative_inverse(matrix):
    identity = torch.eye(LANDMARKS, device=matrix.device, dtype=matrix.dtype)
    value = matrix.mT / matrix.sum(-2).amax(-1)[..., None, None]
    for _ in range(ROUNDS):
        product = matrix @ value
        inner = 15 * identity - product @ (7 * identity - product)
        value = 0.25 * value @ (13 * identity - product @ inner)
    return value


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv = nn.Conv2d(
            HEADS, HEADS, (KERNEL, 1), padding=(KERNEL // 2, 0), bias=False, groups=HEADS
        )

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = (part / math.sqrt(math.sqrt(HEAD)) for part in (query, key))
        query_marks, key_marks = (
            part.unflatten(2, (LANDMARKS, -1)).mean(3) for part in (query, key)
        )
        first = (query @ key_marks.mT).softmax(-1)
        second = (query_marks @ key_marks.mT).softmax(-1)
        third = (query_marks @ key.mT).softmax(-1)
        context = (first @ iterative_inverse(second)) @ (third @ value) + self.conv(value)
        return context.transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.self, self.output = SelfAttention(), Output(WIDTH)

    def forward(self, x):
        return self.output(self.self(x), x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.intermediate = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU("tanh"))
        self.output = Output(HIDDEN)

    def forward(self, x):
        x = self.attention(x)
        return self.output(self.intermediate(x), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.layer = nn.ModuleList(Layer() for _ in range(3))
        self.transform = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.GELU("tanh"), nn.LayerNorm(WIDTH)
        )
        self.decoder = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embeddings(tokens)
        for layer in self.layer:
            x = layer(x)
        return self.decoder(self.transform(x))


class Lookup(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.word_embeddings)
        start = 0 if bug == "position_offset_missing" else 2
        places = source.position_embeddings.weight[start : start + LENGTH]
        self.places = own((places + source.token_type_embeddings.weight[0])[:, None])

    def forward(self, tokens):
        return self.words(tokens) + self.places[: len(tokens)]


class Landmarks(nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = False

    def forward(self, x):
        if self.strided:
            return x.unflatten(1, (-1, LANDMARKS)).mean(1)
        return functional.adaptive_avg_pool1d(x.mT, LANDMARKS).mT


class Invert(nn.Module):
    """An iterative pseudo-inverse, computed in float32."""

    def __init__(self):
        super().__init__()
        self.rounds = ROUNDS

    def forward(self, kernel):
        wide = kernel.float()
        guess = wide.mT / torch.linalg.matrix_norm(wide, 1, keepdim=True)
        for _ in range(self.rounds):
            product = torch.bmm(wide, guess)
            square = torch.bmm(product, product)
            guess = 3.25 * guess - guess @ (
                3.75 * product - 1.75 * square + 0.25 * square @ product
            )
        return guess.type_as(kernel)


class Approximate(nn.Module):
    def __init__(self):
        super().__init__()
        self.landmarks, self.invert = Landmarks(), Invert()

    def forward(self, queries, keys, values):
        few_queries, few_keys = self.landmarks(queries), self.landmarks(keys)
        inverse = self.invert(torch.bmm(few_queries, few_keys.mT).softmax(-1))
        summary = functional.scaled_dot_product_attention(few_queries, keys, values, scale=1)
        return functional.scaled_dot_product_attention(
            queries, few_keys, inverse @ summary, scale=1
        )


class Smooth(nn.Module):
    """A depthwise filter over time, with each head's taps repeated for its channels."""

    def __init__(self, source, tiled):
        super().__init__()
        taps = source.weight[..., 0]
        self.taps = own(taps.repeat(HEAD, 1, 1) if tiled else taps.repeat_interleave(HEAD, 0))

    def forward(self, x):
        x = functional.conv1d(x.permute(1, 2, 0), self.taps, padding="same", groups=WIDTH)
        return x.permute(2, 0, 1)


class Unit(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        source = layer.attention.self
        parts = ((source.query, HEAD**-0.5), (source.key, 1), (source.value, 1))
        forget = (bug, index) == ("bias_not_scaled", 1)
        self.project = linear(
            torch.cat([part.weight * scale for part, scale in parts]),
            torch.cat([part.bias * (1 if forget else scale) for part, scale in parts]),
        )
        self.approximate = Approximate()
        self.smooth = Smooth(source.conv, (bug, index) == ("taps_tiled", 2))
        self.merge = copy_linear(layer.attention.output.dense)
        self.first_norm = copy_layer_norm(layer.attention.output.LayerNorm)
        self.widen, self.narrow = (
            copy_linear(layer.intermediate[0]),
            copy_linear(layer.output.dense),
        )
        self.second_norm = copy_layer_norm(layer.output.LayerNorm)
        self.stale = (bug, index) == ("residual_before_norm", 2)

    def forward(self, x):
        parts = self.project(x).chunk(3, -1)
        mixed = self.approximate(
            *(part.reshape(len(x), -1, HEAD).transpose(0, 1) for part in parts)
        )
        total = x + self.merge(mixed.transpose(0, 1).reshape(x.shape) + self.smooth(parts[2]))
        x = self.first_norm(total)
        update = self.narrow(functional.gelu(self.widen(x), approximate="tanh"))
        return self.second_norm((total if self.stale else x) + update)


class Predict(nn.Module):
    def __init__(self, reference):
        super().__init__()
        (dense, _, norm), decoder = reference.transform, reference.decoder
        self.dense = copy_linear(dense)
        self.words = linear(decoder.weight * norm.weight, decoder.bias + decoder.weight @ norm.bias)

    def forward(self, x):
        x = functional.gelu(self.dense(x), approximate="tanh")
        return self.words(functional.layer_norm(x, (WIDTH,)))


class SequenceFirst(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lookup = Lookup(reference.embeddings, bug)
        self.norm = copy_layer_norm(reference.embeddings.LayerNorm)
        self.units = nn.Sequential(
            *(Unit(layer, index, bug) for index, layer in enumerate(reference.layer))
        )
        self.predict = Predict(reference)

    def forward(self, tokens):
        return self.predict(self.units(self.norm(self.lookup(tokens.T)))).transpose(0, 1)


def make_port(reference, bug):
    port = SequenceFirst(reference, bug)
    if bug == "landmarks_strided":
        port.units[0].approximate.landmarks.strided = True
    if bug == "one_round_short":
        port.units[1].approximate.invert.rounds -= 1
    if bug == "one_percent":
        scale_output(port.predict.dense, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[0].merge, 19, 0.7)
    return port.eval()


PORT = Port(
    "nystromformer",
    lambda: seeded(Reference, 2004),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, LENGTH), generator=generator(3004))],
    {
        "position_offset_missing": Bug("lookup", "Positions start at zero, not two."),
        "landmarks_strided": Bug(
            "units.0.approximate.landmarks", "Landmarks average every eighth token, not a segment."
        ),
        "one_channel": Bug("units.0.merge", "Output channel 19 is 30% too small."),
        "bias_not_scaled": Bug(
            "units.1.project", "The scale is not folded into the queries' bias."
        ),
        "one_round_short": Bug("units.1.approximate.invert", "It runs five rounds, not six."),
        "taps_tiled": Bug("units.2.smooth", "The heads' taps alternate over the channels."),
        "residual_before_norm": Bug("units.2", "The second residual is taken before the norm."),
        "one_percent": Bug("predict.dense", "The output is 1% too large."),
    },
)
