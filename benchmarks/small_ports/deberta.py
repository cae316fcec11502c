"""A DeBERTa-v3 whose port precomputes the position keys and queries and fuses projections."""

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

VOCABULARY, WIDTH, HEADS, HEAD, BUCKETS, LONGEST, EPS = 130, 56, 4, 14, 8, 32, 1e-7
EXACT = BUCKETS // 2


def split_heads(x):
    return x.unflatten(-1, (HEADS, HEAD)).transpose(-2, -3)


def relative_positions(length):
    relative = torch.arange(length)[:, None] - torch.arange(length)
    distance = relative.abs().clamp(min=EXACT)
    growth = torch.log(distance / EXACT) / math.log((LONGEST - 1) / EXACT)
    far = (torch.ceil(growth * (EXACT - 1)) + EXACT).long() * relative.sign()
    return torch.where(relative.abs() <= EXACT, relative, far)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, tokens, mask):
        return self.LayerNorm(self.word_embeddings(tokens)) * mask[..., None]


class DisentangledAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_proj = nn.Linear(WIDTH, WIDTH)
        self.key_proj = nn.Linear(WIDTH, WIDTH)
        self.value_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, allowed, relative, table):
        query, key, value = (split_heads(layer(x)) for layer in self.children())
        position_query = split_heads(self.query_proj(table))
        position_key = split_heads(self.key_proj(table))
        forward, backward = (
            (BUCKETS + offset).clamp(0, 2 * BUCKETS - 1).expand(len(x), HEADS, -1, -1)
            for offset in (relative, -relative)
        )
        to_position = (query @ position_key.mT).gather(-1, forward)
        from_position = (key @ position_query.mT).gather(-1, backward).mT
        scores = (query @ key.mT + to_position + from_position) / (3 * HEAD) ** 0.5
        weights = scores.masked_fill(~allowed, torch.finfo(x.dtype).min).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)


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
        self.self = DisentangledAttention()
        self.output = Output(WIDTH)

    def forward(self, x, allowed, relative, table):
        return self.output(self.self(x, allowed, relative, table), x)


class DenseGelu(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.dense = nn.Linear(WIDTH, outputs)
        self.act = nn.GELU()

    def forward(self, x):
        return self.act(self.dense(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.intermediate = DenseGelu(4 * WIDTH)
        self.output = Output(4 * WIDTH)

    def forward(self, x, allowed, relative, table):
        x = self.attention(x, allowed, relative, table)
        return self.output(self.intermediate(x), x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rel_embeddings = nn.Embedding(2 * BUCKETS, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)
        self.layer = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, mask):
        allowed = (mask[:, None, :, None] * mask[:, None, None]).bool()
        relative = relative_positions(x.shape[1])
        table = self.LayerNorm(self.rel_embeddings.weight)
        for layer in self.layer:
            x = layer(x, allowed, relative, table)
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = Encoder()
        self.pooler = DenseGelu(WIDTH)
        self.classifier = nn.Linear(WIDTH, 12)

    def forward(self, tokens, mask):
        x = self.encoder(self.embeddings(tokens, mask), mask)
        return self.classifier(self.pooler(x[:, 0]))


class PositionScores(nn.Module):
    """The content-to-position and position-to-content scores, from tables projected in advance."""

    def __init__(self, source, encoder, index, bug):
        super().__init__()
        table, norm = encoder.rel_embeddings.weight, encoder.LayerNorm
        if not (bug == "table_not_normed" and index == 2):
            table = functional.layer_norm(table, (WIDTH,), norm.weight, norm.bias, EPS)
        self.queries, self.keys = (
            own(split_heads(functional.linear(table, layer.weight, layer.bias)))
            for layer in (source.query_proj, source.key_proj)
        )
        self.mirrored = bug == "offset_sign" and index == 1

    def forward(self, query, key, slots):
        outward = torch.einsum("bhid,hijd->bhij", query, self.keys[:, slots])
        queries = self.queries[:, slots.T if self.mirrored else slots]
        return outward + torch.einsum("bhjd,hijd->bhij", key, queries)


class Relate(nn.Module):
    def __init__(self, source, encoder, index, bug):
        super().__init__()
        parts = list(source.self.children())
        self.triple = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.offsets = PositionScores(source.self, encoder, index, bug)
        self.collect = copy_linear(source.output.dense)
        self.terms = 1 if bug == "scale_without_three" and index == 0 else 3
        self.unmasked = bug == "padding_attended" and index == 1

    def forward(self, x, hidden, slots):
        query, key, value = map(split_heads, self.triple(x).chunk(3, -1))
        scores = (query @ key.mT + self.offsets(query, key, slots)) * (self.terms * HEAD) ** -0.5
        if not self.unmasked:
            scores = scores.masked_fill(hidden, -1e4)
        return self.collect(torch.einsum("bhij,bhjd->bihd", scores.softmax(-1), value).flatten(2))


class Stage(nn.Module):
    def __init__(self, encoder, index, bug):
        super().__init__()
        source = encoder.layer[index]
        self.relate = Relate(source.attention, encoder, index, bug)
        self.first_norm = copy_layer_norm(source.attention.output.LayerNorm)
        self.rise = copy_linear(source.intermediate.dense)
        self.fall = copy_linear(source.output.dense)
        self.second_norm = copy_layer_norm(source.output.LayerNorm)
        self.stale = bug == "stale_residual" and index == 2

    def forward(self, x, hidden, slots):
        middle = self.first_norm(x + self.relate(x, hidden, slots))
        change = self.fall(functional.gelu(self.rise(middle)))
        return self.second_norm((x if self.stale else middle) + change)


class Judge(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        embeddings, encoder = reference.embeddings, reference.encoder
        self.words = copy_embedding(embeddings.word_embeddings)
        self.word_norm = copy_layer_norm(embeddings.LayerNorm)
        self.stages = nn.ModuleList(Stage(encoder, i, bug) for i in range(len(encoder.layer)))
        self.verdict = nn.Sequential(
            copy_linear(reference.pooler.dense),
            nn.Tanh() if bug == "tanh_pooler" else nn.GELU(),
            copy_linear(reference.classifier),
        )
        slots = (relative_positions(LONGEST) + BUCKETS).clamp(0, 2 * BUCKETS - 1)
        self.register_buffer("slots", slots)

    def forward(self, tokens, mask):
        padding, length = mask == 0, tokens.shape[1]
        x = self.word_norm(self.words(tokens)).masked_fill(padding[..., None], 0)
        hidden = padding[:, None, :, None] | padding[:, None, None]
        for stage in self.stages:
            x = stage(x, hidden, self.slots[:length, :length])
        return self.verdict(x[:, 0])


def make_port(reference, bug):
    port = Judge(reference, bug)
    if bug == "one_percent":
        scale_output(port.stages[0].fall, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[1].relate.triple, 2 * WIDTH + 9, 1.3)
    return port.eval()


def make_inputs():
    tokens = torch.randint(1, VOCABULARY, (2, 20), generator=generator(307))
    mask = (torch.arange(20) < torch.tensor([[20], [15]])).long()
    return [tokens * mask, mask]


PORT = Port(
    "deberta",
    lambda: seeded(Reference, 207),
    make_port,
    make_inputs,
    {
        "scale_without_three": Bug("stages.0.relate", "The scale counts one term, not three."),
        "one_percent": Bug("stages.0.fall", "The output is 1% too large."),
        "one_channel": Bug("stages.1.relate.triple", "Output channel 121 is 30% too large."),
        "offset_sign": Bug(
            "stages.1.relate.offsets", "Position-to-content offsets have the wrong sign."
        ),
        "padding_attended": Bug("stages.1.relate", "The padding mask is not applied."),
        "table_not_normed": Bug("stages.2.relate.offsets", "The position table skips its norm."),
        "stale_residual": Bug("stages.2", "The second residual is the layer's input."),
        "tanh_pooler": Bug("verdict.1", "The pooler uses tanh, as BERT's does, not GELU."),
    },
)
