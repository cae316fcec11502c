"""A Longformer whose port replaces banded attention with dense attention under a mask."""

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

VOCABULARY, LENGTH, WIDTH, HEADS, HEAD, PAD = 100, 24, 48, 4, 12, 1
WINDOWS, GLOBAL_TOKENS = (4, 6, 8, 12), 2


def split_heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(LENGTH + PAD + 1, WIDTH)
        self.token_type_embeddings = nn.Embedding(1, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        real = tokens != PAD
        x = self.word_embeddings(tokens) + self.position_embeddings(real.cumsum(1) * real + PAD)
        return self.LayerNorm(x + self.token_type_embeddings(torch.zeros_like(tokens)))


class SelfAttention(nn.Module):
    """Tokens see a band and the leading global tokens, which themselves see everything."""

    def __init__(self, window):
        super().__init__()
        self.reach = window // 2
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.query_global = nn.Linear(WIDTH, WIDTH)
        self.key_global = nn.Linear(WIDTH, WIDTH)
        self.value_global = nn.Linear(WIDTH, WIDTH)

    def band(self, x):
        """Each token's neighbours, on a new last axis."""
        return functional.pad(x, (0, 0, self.reach, self.reach)).unfold(2, 2 * self.reach + 1, 1)

    def attend_locally(self, x, real):
        query, key, value = (split_heads(layer(x)) for layer in (self.query, self.key, self.value))
        query = query / math.sqrt(HEAD)
        ordinary = real & (torch.arange(x.shape[1], device=x.device) >= GLOBAL_TOKENS)
        near = torch.einsum("bhtc,bhtcw->bhtw", query, self.band(key))
        near = near.masked_fill(~self.band(ordinary[:, None, :, None])[:, :, :, 0], -math.inf)
        far = query @ key[:, :, :GLOBAL_TOKENS].transpose(2, 3)
        weights = torch.cat([far, near], -1).softmax(-1) * real[:, None, :, None]
        mixed = torch.einsum("bhtw,bhtcw->bhtc", weights[..., GLOBAL_TOKENS:], self.band(value))
        return mixed + weights[..., :GLOBAL_TOKENS] @ value[:, :, :GLOBAL_TOKENS]

    def attend_globally(self, x, real):
        query = split_heads(self.query_global(x[:, :GLOBAL_TOKENS])) / math.sqrt(HEAD)
        scores = query @ split_heads(self.key_global(x)).transpose(2, 3)
        weights = scores.masked_fill(~real[:, None, None], -math.inf).softmax(-1)
        return weights @ split_heads(self.value_global(x))

    def forward(self, x, real):
        rest = self.attend_locally(x, real)[:, :, GLOBAL_TOKENS:]
        return torch.cat([self.attend_globally(x, real), rest], 2).transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense = nn.Linear(inputs, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.self = SelfAttention(window)
        self.output = Output(WIDTH)

    def forward(self, x, real):
        return self.output(self.self(x, real), x)


class Intermediate(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(WIDTH, 4 * WIDTH)
        self.intermediate_act_fn = nn.GELU()

    def forward(self, x):
        return self.intermediate_act_fn(self.dense(x))


class Layer(nn.Module):
    def __init__(self, window):
        super().__init__()
        self.attention = Attention(window)
        self.intermediate = Intermediate()
        self.output = Output(4 * WIDTH)

    def forward(self, x, real):
        x = self.attention(x, real)
        return self.output(self.intermediate(x), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.layer = nn.ModuleList(Layer(window) for window in WINDOWS)
        self.qa_outputs = nn.Linear(WIDTH, 2)

    def forward(self, tokens):
        x = self.embeddings(tokens)
        for layer in self.layer:
            x = layer(x, tokens != PAD)
        return self.qa_outputs(x)


def fuse(*layers):
    return linear(
        torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
    )


class Places(nn.Module):
    """Looks up positions in a table that includes the only token type."""

    def __init__(self, source, bug):
        super().__init__()
        self.table = own(source.position_embeddings.weight + source.token_type_embeddings.weight)
        self.first = 0 if bug == "positions_from_zero" else PAD + 1

    def forward(self, real):
        return self.table[torch.where(real, real.cumsum(1) - 1 + self.first, PAD)]


class MaskedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.near = fuse(source.query, source.key, source.value)
        self.far = fuse(source.query_global, source.key_global, source.value_global)
        self.reach = WINDOWS[0] // 2 if bug == "first_window_everywhere" else source.reach
        self.hides_global = bug == "global_keys_left_out" and index == 0
        self.sees_padding = bug == "global_tokens_see_padding" and index == 2

    def forward(self, x, real):
        places = torch.arange(x.shape[1], device=x.device)
        leading, keys = places < GLOBAL_TOKENS, real[:, None, None]
        band = (places[:, None] - places).abs() <= self.reach
        visible = band if self.hides_global else band | leading
        near = functional.scaled_dot_product_attention(
            *split_heads(self.near(x)).chunk(3, 1), visible & keys
        )
        far = functional.scaled_dot_product_attention(
            *split_heads(self.far(x)).chunk(3, 1), None if self.sees_padding else keys
        )
        mixed = torch.where(leading[:, None], far, near).transpose(1, 2).flatten(2)
        return mixed.masked_fill(~real[..., None], 0)


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.context = MaskedAttention(source.attention.self, index, bug)
        self.combine = copy_linear(source.attention.output.dense)
        self.middle_norm = copy_layer_norm(source.attention.output.LayerNorm)
        self.feed = nn.Sequential(
            copy_linear(source.intermediate.dense), nn.GELU(), copy_linear(source.output.dense)
        )
        self.end_norm = copy_layer_norm(source.output.LayerNorm)
        self.raw_skip = bug == "residual_before_norm" and index == 3

    def forward(self, x, real):
        summed = x + self.combine(self.context(x, real))
        x = self.middle_norm(summed)
        return self.end_norm((summed if self.raw_skip else x) + self.feed(x))


class Dense(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.embeddings.word_embeddings)
        self.places = Places(reference.embeddings, bug)
        self.entry_norm = copy_layer_norm(reference.embeddings.LayerNorm)
        self.units = nn.ModuleList(
            Unit(layer, index, bug) for index, layer in enumerate(reference.layer)
        )
        self.span = copy_linear(reference.qa_outputs)

    def forward(self, tokens):
        real = tokens != PAD
        x = self.entry_norm(self.words(tokens) + self.places(real))
        for unit in self.units:
            x = unit(x, real)
        return self.span(x)


def make_port(reference, bug):
    port = Dense(reference, bug)
    if bug == "local_weights_for_global":
        port.units[2].context.far = copy_linear(port.units[2].context.near)
    if bug == "one_percent":
        scale_output(port.units[1].combine, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[3].feed[2], 17, 0.7)
    return port.eval()


def make_inputs():
    tokens = torch.randint(PAD + 1, VOCABULARY, (2, LENGTH), generator=generator(503))
    tokens[:, 0] = 0
    tokens[1, -5:] = PAD
    return [tokens]


PORT = Port(
    "longformer",
    lambda: seeded(Reference, 403),
    make_port,
    make_inputs,
    {
        "positions_from_zero": Bug("places", "Positions start at 0, not after the padding index."),
        "global_keys_left_out": Bug("units.0.context", "Tokens see only their own band."),
        "first_window_everywhere": Bug("units.1.context", "All layers use the first's window."),
        "one_percent": Bug("units.1.combine", "The output is 1% too large."),
        "local_weights_for_global": Bug("units.2.context.far", "It has the local weights."),
        "global_tokens_see_padding": Bug("units.2.context", "Global attention has no mask."),
        "residual_before_norm": Bug("units.3", "The second residual is taken before the norm."),
        "one_channel": Bug("units.3.feed.2", "Output channel 17 is 30% too small."),
    },
)
