"""A SqueezeBERT whose port keeps channels last and turns grouped convolutions into products."""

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
    seeded,
)

VOCABULARY, PLACES, WIDTH, HEADS, HEAD, HIDDEN, GROUPS = 130, 40, 96, 6, 16, 192, 4
DEPTH, CLASSES, EPS = 3, 12, 1e-12


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings, self.token_type_embeddings, self.position_embeddings = (
            nn.Embedding(count, WIDTH) for count in (VOCABULARY, 2, PLACES)
        )
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, tokens, kinds):
        positions = self.position_embeddings(torch.arange(tokens.shape[1], device=tokens.device))
        return self.LayerNorm(
            self.word_embeddings(tokens) + positions + self.token_type_embeddings(kinds)
        )


class ChannelLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.mT).mT


class ConvLayerNorm(nn.Module):
    def __init__(self, inputs, groups):
        super().__init__()
        self.conv1d = nn.Conv1d(inputs, WIDTH, 1, groups=groups)
        self.layernorm = ChannelLayerNorm(WIDTH, EPS)

    def forward(self, x, residual):
        return self.layernorm(self.conv1d(x) + residual)


class ConvActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1d, self.act = nn.Conv1d(WIDTH, HIDDEN, 1, groups=GROUPS), nn.GELU()

    def forward(self, x):
        return self.act(self.conv1d(x))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (
            nn.Conv1d(WIDTH, WIDTH, 1, groups=GROUPS) for _ in range(3)
        )
        self.softmax = nn.Softmax(-1)

    def forward(self, x, mask):
        query, key, value = (
            layer(x).unflatten(1, (HEADS, HEAD)) for layer in (self.query, self.key, self.value)
        )
        weights = self.softmax(query.mT @ key / math.sqrt(HEAD) + mask)
        return (weights @ value.mT).mT.flatten(1, 2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.post_attention = SelfAttention(), ConvLayerNorm(WIDTH, 1)
        self.intermediate, self.output = ConvActivation(), ConvLayerNorm(HIDDEN, GROUPS)

    def forward(self, x, mask):
        x = self.post_attention(self.attention(x, mask), x)
        return self.output(self.intermediate(x), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
        self.pooler = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.classifier = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, kinds, present):
        x = self.embeddings(tokens, kinds).mT
        mask = (1 - present[:, None, None].to(x.dtype)) * -10000
        for layer in self.layers:
            x = layer(x, mask)
        return self.classifier(self.pooler(x[:, :, 0]))


def dense(source):
    """The block-diagonal matrix of a grouped convolution."""
    return torch.block_diag(*source.weight[..., 0].chunk(source.groups))


class GroupedLinear(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.kernel = own(source.weight[..., 0].unflatten(0, (GROUPS, -1)).mT)
        self.bias, self.strided = own(source.bias), False

    def forward(self, x):
        groups = x.unflatten(-1, (-1, GROUPS)).mT if self.strided else x.unflatten(-1, (GROUPS, -1))
        return torch.einsum("btgi,gio->btgo", groups, self.kernel).flatten(2) + self.bias


class Entry(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.words = copy_embedding(source.word_embeddings)
        self.kinds = copy_embedding(source.token_type_embeddings)
        self.places = own(source.position_embeddings.weight)
        self.norm = copy_layer_norm(source.LayerNorm)

    def forward(self, tokens, kinds):
        return self.norm(self.words(tokens) + self.kinds(kinds) + self.places[: tokens.shape[1]])


class Heads(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.size = WIDTH // GROUPS if bug == "scale_from_group_size" else HEAD
        self.transposed = True

    def forward(self, fused, allowed):
        parts = fused.unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, allowed, scale=self.size**-0.5)
        if self.transposed:
            mixed = mixed.transpose(1, 2)
        return mixed.reshape(len(fused), -1, WIDTH)


class Attend(nn.Module):
    """The value's bias passes through attention unchanged, so it is moved to the output layer."""

    def __init__(self, layer, index, bug):
        super().__init__()
        source, last = layer.attention, layer.post_attention.conv1d
        self.qkv = linear(
            torch.cat([dense(source.query), dense(source.key), dense(source.value)]),
            torch.cat([source.query.bias, source.key.bias, torch.zeros_like(source.value.bias)]),
        )
        self.heads = Heads(bug)
        moved = source.value.bias
        if (bug, index) != ("value_bias_not_projected", 1):
            moved = dense(last) @ moved
        self.out = linear(dense(last), last.bias + moved)

    def forward(self, x, allowed):
        return self.out(self.heads(self.qkv(x), allowed))


class Encoder(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        self.attend = Attend(layer, index, bug)
        self.norm1 = copy_layer_norm(layer.post_attention.layernorm)
        self.expand = GroupedLinear(layer.intermediate.conv1d)
        self.contract = GroupedLinear(layer.output.conv1d)
        self.norm2 = copy_layer_norm(layer.output.layernorm)
        self.stale_skip = (bug, index) == ("residual_from_block_input", 1)

    def forward(self, x, allowed):
        attended = self.norm1(x + self.attend(x, allowed))
        update = self.contract(functional.gelu(self.expand(attended)))
        return self.norm2(update + (x if self.stale_skip else attended))


class Decide(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.pool, self.score = copy_linear(reference.pooler[0]), copy_linear(reference.classifier)
        self.squashed = bug != "tanh_omitted"

    def forward(self, x):
        x = self.pool(x[:, 0])
        return self.score(x.tanh() if self.squashed else x)


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = Entry(reference.embeddings)
        self.encoders = nn.ModuleList(
            Encoder(layer, index, bug) for index, layer in enumerate(reference.layers)
        )
        self.decide = Decide(reference, bug)
        self.additive = bug == "mask_added_as_numbers"

    def forward(self, tokens, kinds, present):
        x = self.entry(tokens, kinds)
        allowed = present[:, None, None].to(x.dtype if self.additive else torch.bool)
        for encoder in self.encoders:
            x = encoder(x, allowed)
        return self.decide(x)


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "heads_not_moved_back":
        port.encoders[2].attend.heads.transposed = False
    if bug == "groups_interleaved":
        port.encoders[0].contract.strided = True
    if bug == "table_kept_in_eight_bits":
        table = port.entry.words.weight
        step = table.abs().max() / 127
        port.entry.words.weight = own((table / step).round() * step)
    return port.eval()


def make_inputs():
    places = torch.arange(24)
    present = (places < torch.tensor([[24], [20], [15]])).long()
    kinds = (places >= torch.tensor([[10], [13], [7]])) * present
    return [
        torch.randint(1, VOCABULARY, (3, 24), generator=generator(5106)) * present,
        kinds,
        present,
    ]


PORT = Port(
    "squeezebert",
    lambda: seeded(Reference, 4106),
    make_port,
    make_inputs,
    {
        "table_kept_in_eight_bits": Bug("entry.words", "The table comes from an 8-bit checkpoint."),
        "mask_added_as_numbers": Bug(
            "", "The mask is passed as floats, so it is added to the scores."
        ),
        "scale_from_group_size": Bug(
            "encoders.0.attend.heads", "The scale uses a group's size, not a head's."
        ),
        "groups_interleaved": Bug("encoders.0.contract", "A group takes every fourth channel."),
        "value_bias_not_projected": Bug(
            "encoders.1.attend.out", "The value's bias is added without passing through the weight."
        ),
        "residual_from_block_input": Bug("encoders.1", "The second residual is the block's input."),
        "heads_not_moved_back": Bug(
            "encoders.2.attend.heads", "Heads are merged without a transpose."
        ),
        "tanh_omitted": Bug("decide", "The pooler's tanh is missing."),
    },
)
