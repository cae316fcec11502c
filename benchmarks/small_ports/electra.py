"""An ELECTRA discriminator whose port is sequence-first, with fused attention projections."""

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

WORDS, TOKENS, EMBEDDING, WIDTH, HEADS, HEAD, EPS = 150, 20, 32, 64, 4, 16, 1e-12


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(WORDS, EMBEDDING)
        self.position_embeddings = nn.Embedding(32, EMBEDDING)
        self.token_type_embeddings = nn.Embedding(2, EMBEDDING)
        self.LayerNorm = nn.LayerNorm(EMBEDDING, EPS)

    def forward(self, tokens, types):
        x = self.word_embeddings(tokens) + self.token_type_embeddings(types)
        return self.LayerNorm(x + self.position_embeddings(torch.arange(tokens.shape[1])[None]))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (query @ key.mT / HEAD**0.5 + mask).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense = nn.Linear(inputs, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, skip):
        return self.LayerNorm(self.dense(x) + skip)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.self = SelfAttention()
        self.output = Output(WIDTH)

    def forward(self, x, mask):
        return self.output(self.self(x, mask), x)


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

    def forward(self, x, mask):
        x = self.attention(x, mask)
        return self.output(self.intermediate(x), x)


class Predictions(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(WIDTH, WIDTH)
        self.activation = nn.GELU()
        self.dense_prediction = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.dense_prediction(self.activation(self.dense(x))).squeeze(-1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.embeddings_project = nn.Linear(EMBEDDING, WIDTH)
        self.layer = nn.ModuleList(Layer() for _ in range(4))
        self.discriminator_predictions = Predictions()

    def forward(self, tokens, types, keep):
        x = self.embeddings_project(self.embeddings(tokens, types))
        mask = (1 - keep[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layer:
            x = layer(x, mask)
        return self.discriminator_predictions(x)


class Entry(nn.Module):
    """Embeds tokens, with the norm's gain and bias folded into the widening projection."""

    def __init__(self, reference, bug):
        super().__init__()
        source, project = reference.embeddings, reference.embeddings_project
        self.words = copy_embedding(source.word_embeddings)
        self.segments = copy_embedding(source.token_type_embeddings)
        self.places = own(source.position_embeddings.weight[:, None])
        self.widen = linear(
            project.weight * source.LayerNorm.weight,
            project.bias + project.weight @ source.LayerNorm.bias,
        )
        self.eps = 1e-5 if bug == "default_epsilon" else EPS

    def forward(self, tokens, types):
        x = self.words(tokens.T) + self.segments(types.T) + self.places[: tokens.shape[1]]
        return self.widen(functional.layer_norm(x, (EMBEDDING,), eps=self.eps))


class Mix(nn.Module):
    """Attention whose fused projection holds each head's query, key and value side by side."""

    def __init__(self, source, index, bug):
        super().__init__()
        parts = [source.self.query, source.self.key, source.self.value]
        weight = torch.cat([part.weight.view(HEADS, HEAD, WIDTH) for part in parts], 1)
        bias = torch.cat([part.bias.view(HEADS, HEAD) for part in parts], 1)
        if bug == "bias_not_interleaved" and index == 1:
            bias = torch.cat([part.bias for part in parts])
        self.fused = linear(weight.flatten(0, 1), bias.flatten())
        self.out = copy_linear(source.output.dense)
        self.added_mask = bug == "mask_added_as_is" and index == 2

    def forward(self, x, keep):
        fused = self.fused(x).unflatten(-1, (HEADS, 3 * HEAD)).permute(1, 2, 0, 3)
        mask = keep[:, None, None].to(x.dtype if self.added_mask else torch.bool)
        mixed = functional.scaled_dot_product_attention(*fused.chunk(3, -1), mask)
        return self.out(mixed.permute(2, 0, 1, 3).flatten(2))


class Step(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.mix = Mix(source.attention, index, bug)
        self.after_mix = copy_layer_norm(source.attention.output.LayerNorm)
        self.feed = nn.Sequential(
            copy_linear(source.intermediate.dense), nn.GELU(), copy_linear(source.output.dense)
        )
        self.after_feed = copy_layer_norm(source.output.LayerNorm)
        self.raw_skip = bug == "residual_before_norm" and index == 3

    def forward(self, x, keep):
        summed = x + self.mix(x, keep)
        x = self.after_mix(summed)
        return self.after_feed((summed if self.raw_skip else x) + self.feed(x))


class Judge(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.hidden = copy_linear(source.dense)
        self.direction = own(source.dense_prediction.weight[0])
        self.offset = own(source.dense_prediction.bias)
        self.activation = torch.tanh if bug == "tanh_in_head" else functional.gelu

    def forward(self, x):
        return (self.activation(self.hidden(x)) @ self.direction + self.offset).T


class Discriminator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = Entry(reference, bug)
        self.steps = nn.ModuleList(
            Step(layer, index, bug) for index, layer in enumerate(reference.layer)
        )
        self.judge = Judge(reference.discriminator_predictions, bug)

    def forward(self, tokens, types, keep):
        x = self.entry(tokens, types)
        for step in self.steps:
            x = step(x, keep)
        return self.judge(x)


def make_port(reference, bug):
    port = Discriminator(reference, bug)
    if bug == "square_weight_transposed":
        port.steps[0].mix.out.weight = own(port.steps[0].mix.out.weight.T)
    if bug == "one_percent":
        scale_output(port.steps[1].after_feed, 1.01)
    if bug == "one_channel":
        scale_channel(port.steps[2].feed[0], 101, 1.3)
    return port.eval()


def make_inputs():
    places = torch.arange(TOKENS)
    keep = (places < torch.tensor([[TOKENS], [15]])).long()
    types = (places >= torch.tensor([[11], [7]])).long()
    tokens = torch.randint(1, WORDS, (2, TOKENS), generator=generator(1705))
    return [tokens * keep, types * keep, keep]


PORT = Port(
    "electra",
    lambda: seeded(Reference, 705),
    make_port,
    make_inputs,
    {
        "default_epsilon": Bug("entry", "The norm's epsilon is 1e-5, not 1e-12."),
        "square_weight_transposed": Bug("steps.0.mix.out", "The weight is transposed."),
        "bias_not_interleaved": Bug("steps.1.mix.fused", "The bias is not grouped by head."),
        "one_percent": Bug("steps.1.after_feed", "The output is 1% too large."),
        "mask_added_as_is": Bug("steps.2.mix", "The mask of ones and zeros is added to scores."),
        "one_channel": Bug("steps.2.feed.0", "Output channel 101 is 30% too large."),
        "residual_before_norm": Bug("steps.3", "The second residual skips the first norm."),
        "tanh_in_head": Bug("judge", "The activation is tanh, not GELU."),
    },
)
