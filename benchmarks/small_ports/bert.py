"""A post-norm encoder with a padding mask and two outputs; the port is nested differently."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import (
    copy_embedding,
    copy_layer_norm,
    copy_linear,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, VOCABULARY, EPS = 48, 4, 100, 1e-12


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(32, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, ids, types):
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        x = self.word_embeddings(ids) + self.token_type_embeddings(types)
        return self.layer_norm(x + self.position_embeddings(positions))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x, penalty):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = self.dropout((q @ k.mT / q.shape[-1] ** 0.5 + penalty).softmax(-1))
        return (weights @ v).transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense = nn.Linear(inputs, WIDTH)
        self.dropout = nn.Dropout(0.1)
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, residual):
        return self.layer_norm(self.dropout(self.dense(x)) + residual)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.attention_output = SelfAttention(), Output(WIDTH)
        self.intermediate = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU())
        self.output = Output(96)

    def forward(self, x, penalty):
        x = self.attention_output(self.attention(x, penalty), x)
        return self.output(self.intermediate(x), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.layer = nn.ModuleList(Layer() for _ in range(3))
        self.pooler = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, ids, types, mask):
        x = self.embeddings(ids, types)
        penalty = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layer:
            x = layer(x, penalty)
        return x, self.pooler(x[:, 0])


class Lookup(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.word_embeddings)
        self.segments = copy_embedding(source.token_type_embeddings)
        self.places = own(source.position_embeddings.weight)
        self.start = 2 if bug == "position_offset" else 0

    def forward(self, ids, types):
        places = self.places[self.start : self.start + ids.shape[1]]
        return self.words(ids) + places + self.segments(types)


class Attend(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.to_q = copy_linear(source.attention.query)
        self.to_k = copy_linear(source.attention.key)
        self.to_v = copy_linear(source.attention.value)
        self.to_out = copy_linear(source.attention_output.dense)
        self.masked = not (bug == "ignored_mask" and index == 1)

    def forward(self, x, keep):
        shape = (*x.shape[:2], HEADS, -1)
        q, k, v = self.to_q(x).view(shape), self.to_k(x).view(shape), self.to_v(x).view(shape)
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
        if self.masked:
            scores = scores.masked_fill(~keep[:, None, None], -torch.inf)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).to(x.dtype), v)
        return self.to_out(mixed.flatten(2))


class FeedForward(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.inner = copy_linear(source.intermediate[0])
        self.outer = copy_linear(source.output.dense)
        self.approximate = "tanh" if bug == "tanh_gelu" else "none"

    def forward(self, x):
        return self.outer(functional.gelu(self.inner(x), approximate=self.approximate))


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.attend = Attend(source, index, bug)
        self.attend_norm = copy_layer_norm(source.attention_output.layer_norm)
        self.feed = FeedForward(source, bug)
        self.feed_norm = copy_layer_norm(source.output.layer_norm)
        self.early_residual = bug == "residual_before_norm" and index == 2

    def forward(self, x, keep):
        total = x + self.attend(x, keep)
        x = self.attend_norm(total)
        return self.feed_norm((total if self.early_residual else x) + self.feed(x))


class Encoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lookup = Lookup(reference.embeddings, bug)
        self.lookup_norm = copy_layer_norm(reference.embeddings.layer_norm)
        self.stack = nn.ModuleList(Block(b, i, bug) for i, b in enumerate(reference.layer))
        self.pool = copy_linear(reference.pooler[0])
        self.squash = bug != "missing_tanh"

    def forward(self, ids, types, mask):
        x = self.lookup_norm(self.lookup(ids, types))
        for block in self.stack:
            x = block(x, mask.bool())
        pooled = self.pool(x[:, 0])
        return x, pooled.tanh() if self.squash else pooled


def make_port(reference, bug):
    port = Encoder(reference, bug)
    if bug == "wrong_eps":
        port.lookup_norm.eps = 1e-5
    if bug == "neighbour_weights":
        port.stack[1].feed_norm = copy_layer_norm(reference.layer[1].attention_output.layer_norm)
    if bug == "one_percent":
        scale_output(port.stack[2].attend.to_v, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[0].feed.outer, 7, 0.7)
    return port.eval()


def make_inputs():
    places = torch.arange(12)
    mask = (places < torch.tensor([[12], [8]])).long()
    ids = torch.randint(1, VOCABULARY, (2, 12), generator=generator(104))
    return [ids * mask, (places >= torch.tensor([[7], [4]])) * mask, mask]


PORT = Port(
    "bert",
    lambda: seeded(Reference, 4),
    make_port,
    make_inputs,
    {
        "position_offset": Bug("lookup", "Positions start at 2, not at 0."),
        "wrong_eps": Bug("lookup_norm", "The layer norm's eps is 1e-5, not 1e-12."),
        "tanh_gelu": Bug("stack.0.feed", "Every block uses the tanh approximation of GELU."),
        "one_channel": Bug("stack.0.feed.outer", "Output channel 7 is 30% too small."),
        "ignored_mask": Bug("stack.1.attend", "The attention ignores the padding mask."),
        "neighbour_weights": Bug("stack.1.feed_norm", "It has the attention norm's weights."),
        "one_percent": Bug("stack.2.attend.to_v", "The output is 1% too large."),
        "residual_before_norm": Bug("stack.2", "The second residual is taken before the norm."),
        "missing_tanh": Bug("", "The pooled output lacks its tanh."),
    },
)
