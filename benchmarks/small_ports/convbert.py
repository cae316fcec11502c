"""A ConvBERT whose port fuses four projections, merges the separable convolution and shifts taps."""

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
    filled,
    generator,
    linear,
    own,
    seeded,
)

VOCABULARY, PLACES, EMBEDDING, WIDTH, HIDDEN, DEPTH, EPS = 120, 40, 48, 96, 160, 3, 1e-12
# Attention and the dynamic convolution each fill half of the width.
HEADS, HEAD, HALF, TAPS = 3, 16, 48, 5


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, EMBEDDING)
        self.position_embeddings = nn.Embedding(PLACES, EMBEDDING)
        self.token_type_embeddings = nn.Embedding(2, EMBEDDING)
        self.LayerNorm = nn.LayerNorm(EMBEDDING, EPS)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        x = self.word_embeddings(tokens) + self.position_embeddings(positions)
        return self.LayerNorm(x + self.token_type_embeddings(torch.zeros_like(tokens)))


class SeparableConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv1d(WIDTH, WIDTH, TAPS, padding=TAPS // 2, groups=WIDTH, bias=False)
        self.pointwise = nn.Conv1d(WIDTH, HALF, 1, bias=False)
        self.bias = nn.Parameter(torch.zeros(HALF, 1))

    def forward(self, x):
        return self.pointwise(self.depthwise(x)) + self.bias


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, HALF) for _ in range(3))
        self.key_conv_attn_layer = SeparableConv()
        self.conv_kernel_layer = nn.Linear(HALF, HEADS * TAPS)
        self.conv_out_layer = nn.Linear(WIDTH, HALF)

    def forward(self, x, mask):
        query, key, value = self.query(x), self.key(x), self.value(x)
        kernels = self.conv_kernel_layer(self.key_conv_attn_layer(x.mT).mT * query)
        kernels = kernels.reshape(-1, TAPS, 1).softmax(1)
        windows = functional.unfold(
            self.conv_out_layer(x).mT[..., None], (TAPS, 1), padding=(TAPS // 2, 0)
        )
        local = (windows.mT.reshape(-1, HEAD, TAPS) @ kernels).view_as(query)
        query, key, value = (
            part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in (query, key, value)
        )
        weights = (query @ key.mT / math.sqrt(HEAD) + mask).softmax(-1)
        return torch.cat([(weights @ value).transpose(1, 2).flatten(2), local], -1)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.self, self.output = SelfAttention(), Output(WIDTH)

    def forward(self, x, mask):
        return self.output(self.self(x, mask), x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.intermediate, self.output = Intermediate(WIDTH, HIDDEN), Output(HIDDEN)

    def forward(self, x, mask):
        x = self.attention(x, mask)
        return self.output(self.intermediate(x), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings, self.embeddings_project = Embeddings(), nn.Linear(EMBEDDING, WIDTH)
        self.layer = nn.ModuleList(Layer() for _ in range(DEPTH))

    def forward(self, tokens, present):
        x = self.embeddings_project(self.embeddings(tokens))
        mask = (1 - present[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layer:
            x = layer(x, mask)
        return x


class Stem(nn.Module):
    """The one token type in use is folded into the table of places."""

    def __init__(self, reference, bug):
        super().__init__()
        source = reference.embeddings
        self.words = copy_embedding(source.word_embeddings)
        kind = source.token_type_embeddings.weight[0]
        self.places = own(source.position_embeddings.weight + kind)
        self.norm = copy_layer_norm(source.LayerNorm)
        self.widen = copy_linear(reference.embeddings_project)
        self.start = 2 if bug == "places_start_at_two" else 0

    def forward(self, tokens):
        places = self.places[self.start : self.start + tokens.shape[1]]
        return self.widen(self.norm(self.words(tokens) + places))


class SpanKeys(nn.Module):
    """The separable convolution as one linear layer over each window."""

    def __init__(self, source, flipped):
        super().__init__()
        taps = source.depthwise.weight[:, 0]
        weight = source.pointwise.weight * (taps.flip(1) if flipped else taps)
        self.weight, self.bias = own(weight.flatten(1)), own(source.bias[:, 0])

    def forward(self, x):
        windows = functional.pad(x, (0, 0, TAPS // 2, TAPS // 2)).unfold(1, TAPS, 1)
        return functional.linear(windows.flatten(2), self.weight, self.bias)


class Slide(nn.Module):
    """Sums shifted values, with a weight for each token, head and tap."""

    def __init__(self):
        super().__init__()
        self.before = TAPS // 2

    def forward(self, values, taps):
        length = values.shape[1]
        padded = functional.pad(values, (0, 0, self.before, TAPS - 1 - self.before))
        padded = padded.unflatten(-1, (HEADS, HEAD))
        total = sum(padded[:, tap : tap + length] * taps[..., tap, None] for tap in range(TAPS))
        return total.flatten(2)


class Near(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.keys = SpanKeys(source.key_conv_attn_layer, (bug, index) == ("kernel_flipped", 1))
        self.taps = copy_linear(source.conv_kernel_layer)
        self.softmax = nn.Softmax(-2 if bug == "softmax_over_heads" else -1)
        self.slide = Slide()

    def forward(self, x, queries, values):
        taps = self.taps(self.keys(x) * queries).unflatten(-1, (HEADS, TAPS))
        return self.slide(values, self.softmax(taps))


class Far(nn.Module):
    def __init__(self):
        super().__init__()
        self.masked = True

    def forward(self, queries, keys, values, present):
        parts = [
            part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in (queries, keys, values)
        ]
        mask = present[:, None, None].bool() if self.masked else None
        return functional.scaled_dot_product_attention(*parts, mask).transpose(1, 2).flatten(2)


class MixedBlock(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        source = layer.attention.self
        parts = (source.query, source.key, source.value, source.conv_out_layer)
        self.project = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.far, self.near = Far(), Near(source, index, bug)
        self.merge = copy_linear(layer.attention.output.dense)
        self.first_norm = copy_layer_norm(layer.attention.output.LayerNorm)
        self.feed = nn.Sequential(
            copy_linear(layer.intermediate.dense), nn.GELU(), copy_linear(layer.output.dense)
        )
        self.second_norm = copy_layer_norm(layer.output.LayerNorm)
        self.shared_values = bug == "attention_values_convolved"

    def forward(self, x, present):
        queries, keys, values, near_values = self.project(x).chunk(4, -1)
        far = self.far(queries, keys, values, present)
        near = self.near(x, queries, values if self.shared_values else near_values)
        x = self.first_norm(x + self.merge(torch.cat([far, near], -1)))
        return self.second_norm(x + self.feed(x))


class Mixed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.stem = Stem(reference, bug)
        self.blocks = nn.ModuleList(
            MixedBlock(layer, index, bug) for index, layer in enumerate(reference.layer)
        )

    def forward(self, tokens, present):
        x = self.stem(tokens)
        for block in self.blocks:
            x = block(x, present)
        return x


def make_port(reference, bug):
    port = Mixed(reference, bug)
    if bug == "causal_padding":
        port.blocks[2].near.slide.before = TAPS - 1
    if bug == "padding_not_masked":
        port.blocks[1].far.masked = False
    if bug == "tap_bias_dropped":
        port.blocks[2].near.taps.bias = None
    if bug == "norm_of_attention_reused":
        block = port.blocks[1]
        filled(block.second_norm, block.first_norm.weight, block.first_norm.bias)
    return port.eval()


def make_inputs():
    present = (torch.arange(26) < torch.tensor([[26], [19]])).long()
    return [torch.randint(1, VOCABULARY, (2, 26), generator=generator(5103)) * present, present]


PORT = Port(
    "convbert",
    lambda: seeded(Reference, 4103),
    make_port,
    make_inputs,
    {
        "places_start_at_two": Bug("stem", "Positions start at 2, not 0."),
        "softmax_over_heads": Bug("blocks.0.near.softmax", "The softmax is over heads, not taps."),
        "attention_values_convolved": Bug(
            "blocks.0", "The convolution is given the attention's values, not its own."
        ),
        "padding_not_masked": Bug("blocks.1.far", "Padding tokens are attended to."),
        "kernel_flipped": Bug("blocks.1.near.keys", "The taps are in reverse order."),
        "norm_of_attention_reused": Bug("blocks.1.second_norm", "It has the first norm's weights."),
        "tap_bias_dropped": Bug("blocks.2.near.taps", "The bias is not loaded."),
        "causal_padding": Bug("blocks.2.near.slide", "All of the padding is on the left."),
    },
)
