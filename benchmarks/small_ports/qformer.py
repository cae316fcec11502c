"""A BLIP-2 Q-Former whose port projects the image once for all its cross-attention layers."""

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

VOCABULARY, LENGTH, QUERIES, PATCHES = 90, 12, 8, 17
WIDTH, IMAGE_WIDTH, HIDDEN, HEADS, EPS = 48, 72, 128, 4, 1e-12


class MultiHeadAttention(nn.Module):
    def __init__(self, context_width):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key, self.value = nn.Linear(context_width, WIDTH), nn.Linear(context_width, WIDTH)

    def forward(self, x, context, mask):
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query(x), self.key(context), self.value(context))
        )
        scores = query @ key.mT / math.sqrt(WIDTH // HEADS)
        weights = (scores if mask is None else scores + mask).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)


class Output(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.dense = nn.Linear(inputs, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, residual):
        return self.LayerNorm(self.dense(x) + residual)


class Attention(nn.Module):
    def __init__(self, context_width):
        super().__init__()
        self.attention = MultiHeadAttention(context_width)
        self.output = Output(WIDTH)

    def forward(self, x, context, mask=None):
        return self.output(self.attention(x, context, mask), x)


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.attention = Attention(WIDTH)
        self.crossattention = Attention(IMAGE_WIDTH) if index % 2 == 0 else None
        self.intermediate_query, self.output_query = Intermediate(WIDTH, HIDDEN), Output(HIDDEN)
        self.intermediate, self.output = Intermediate(WIDTH, HIDDEN), Output(HIDDEN)

    def forward(self, x, image, mask):
        x = self.attention(x, x, mask)
        queries, text = x[:, :QUERIES], x[:, QUERIES:]
        if self.crossattention is not None:
            queries = self.crossattention(queries, image)
        queries = self.output_query(self.intermediate_query(queries), queries)
        return torch.cat([queries, self.output(self.intermediate(text), text)], 1)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.position_embeddings = nn.Embedding(32, WIDTH)
        self.LayerNorm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, tokens, queries):
        places = torch.arange(tokens.shape[1], device=tokens.device)[None]
        text = self.word_embeddings(tokens) + self.position_embeddings(places)
        return self.LayerNorm(torch.cat([queries, text], 1))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_vision = nn.LayerNorm(IMAGE_WIDTH)
        self.query_tokens = nn.Parameter(torch.zeros(1, QUERIES, WIDTH))
        self.embeddings = Embeddings()
        self.layer = nn.ModuleList(Layer(index) for index in range(4))

    def forward(self, image, tokens, mask):
        image = self.ln_vision(image)
        x = self.embeddings(tokens, self.query_tokens.expand(len(tokens), -1, -1))
        mask = functional.pad(mask, (QUERIES, 0), value=1)
        mask = (1 - mask[:, None, None].to(x.dtype)) * -10000
        for layer in self.layer:
            x = layer(x, image, mask)
        return x


def make_inputs():
    random = generator(1908)
    return [
        torch.randn(2, PATCHES, IMAGE_WIDTH, generator=random),
        torch.randint(VOCABULARY, (2, LENGTH), generator=random),
        (torch.arange(LENGTH) < torch.tensor([[9], [LENGTH]])).long(),
    ]


def stacked(layers):
    return torch.cat([layer.weight for layer in layers]), torch.cat(
        [layer.bias for layer in layers]
    )


def attend(query, key, value, keep=None):
    parts = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(*parts, keep).transpose(1, 2).flatten(2)


class ImageCache(nn.Module):
    """The keys and values of every cross-attention layer, with the image norm's gain folded in."""

    def __init__(self, reference):
        super().__init__()
        sources = [layer.crossattention.attention for layer in reference.layer[::2]]
        weight, bias = stacked([part for source in sources for part in (source.key, source.value)])
        norm = reference.ln_vision
        self.project = linear(weight * norm.weight, bias + weight @ norm.bias)

    def forward(self, image):
        return self.project(functional.layer_norm(image, (IMAGE_WIDTH,))).split(2 * WIDTH, -1)


class Prompt(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.embeddings
        self.learned = own(reference.query_tokens[0])
        self.words = copy_embedding(source.word_embeddings)
        self.places = own(source.position_embeddings.weight)
        self.norm = copy_layer_norm(source.LayerNorm)
        self.start = QUERIES if bug == "positions_count_queries" else 0

    def forward(self, tokens):
        text = self.words(tokens) + self.places[self.start : self.start + tokens.shape[1]]
        return self.norm(torch.cat([self.learned.expand(len(text), -1, -1), text], 1))


class Exchange(nn.Module):
    def __init__(self, source):
        super().__init__()
        inner = source.attention
        self.packed = linear(*stacked([inner.query, inner.key, inner.value]))
        self.merge = copy_linear(source.output.dense)
        self.norm = copy_layer_norm(source.output.LayerNorm)
        self.hide_text = False

    def forward(self, x, keep):
        if self.hide_text:
            is_text = torch.arange(x.shape[1], device=x.device) >= QUERIES
            keep = keep & (is_text[:, None] | ~is_text)
        return self.norm(x + self.merge(attend(*self.packed(x).chunk(3, -1), keep)))


class Look(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.ask = copy_linear(source.attention.query)
        self.merge = copy_linear(source.output.dense)
        self.norm = copy_layer_norm(source.output.LayerNorm)
        self.first_patch = 0

    def forward(self, queries, cache):
        key, value = cache[:, self.first_patch :].chunk(2, -1)
        return self.norm(queries + self.merge(attend(self.ask(queries), key, value)))


class Expert(nn.Module):
    def __init__(self, intermediate, output):
        super().__init__()
        self.widen, self.narrow = copy_linear(intermediate.dense), copy_linear(output.dense)
        self.norm = copy_layer_norm(output.LayerNorm)

    def forward(self, x):
        return self.norm(x + self.narrow(functional.gelu(self.widen(x))))


class Round(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.exchange = Exchange(source.attention)
        self.look = None if source.crossattention is None else Look(source.crossattention)
        self.for_queries = Expert(source.intermediate_query, source.output_query)
        self.for_text = Expert(source.intermediate, source.output)

    def forward(self, queries, text, keep, cache=None):
        x = self.exchange(torch.cat([queries, text], 1), keep)
        queries, text = x.tensor_split([QUERIES], 1)
        if self.look is not None:
            queries = self.look(queries, cache)
        return self.for_queries(queries), self.for_text(text)


class Bridge(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.image_cache = ImageCache(reference)
        self.prompt = Prompt(reference, bug)
        self.rounds = nn.ModuleList(Round(layer) for layer in reference.layer)
        self.stale = bug == "first_cache_reused"

    def forward(self, image, tokens, mask):
        first, second = self.image_cache(image)
        caches = (first, None, first if self.stale else second, None)
        queries, text = self.prompt(tokens).tensor_split([QUERIES], 1)
        keep = torch.cat([mask.new_ones(len(mask), QUERIES), mask], 1).bool()[:, None, None]
        for step, cache in zip(self.rounds, caches, strict=True):
            queries, text = step(queries, text, keep, cache)
        return torch.cat([queries, text], 1)


def make_port(reference, bug):
    port = Bridge(reference, bug)
    rounds = port.rounds
    if bug == "default_epsilon":
        port.prompt.norm.eps = 1e-5
    if bug == "class_token_dropped":
        rounds[0].look.first_patch = 1
    if bug == "text_hidden_from_queries":
        rounds[1].exchange.hide_text = True
    if bug == "text_weights_for_queries":
        rounds[3].for_queries.widen = copy_linear(reference.layer[3].intermediate.dense)
    if bug == "one_percent":
        scale_output(rounds[2].look.merge, 1.01)
    if bug == "one_channel":
        scale_channel(rounds[1].for_text.narrow, 30, 0.7)
    return port.eval()


PORT = Port(
    "qformer",
    lambda: seeded(Reference, 908),
    make_port,
    make_inputs,
    {
        "positions_count_queries": Bug("prompt", "Text positions start after the queries."),
        "default_epsilon": Bug("prompt.norm", "Epsilon is 1e-5, not 1e-12."),
        "class_token_dropped": Bug("rounds.0.look", "The image's first token is not attended."),
        "text_hidden_from_queries": Bug("rounds.1.exchange", "Queries cannot see the text."),
        "one_channel": Bug("rounds.1.for_text.narrow", "Output channel 30 is 30% too small."),
        "first_cache_reused": Bug("", "Both cross-attention layers read the first one's cache."),
        "one_percent": Bug("rounds.2.look.merge", "The output is 1% too large."),
        "text_weights_for_queries": Bug(
            "rounds.3.for_queries.widen", "It has the weights of the text branch."
        ),
    },
)
