"""An ALBERT whose port unrolls the shared layer, fuses its projections and works on flat rows."""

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

VOCABULARY, POSITIONS, EMBEDDING, WIDTH, HEADS, HEAD, DEPTH, EPS = 90, 32, 32, 64, 4, 16, 4, 1e-12


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, EMBEDDING)
        self.position_embeddings = nn.Embedding(POSITIONS, EMBEDDING)
        self.token_type_embeddings = nn.Embedding(2, EMBEDDING)
        self.layer_norm = nn.LayerNorm(EMBEDDING, EPS)

    def forward(self, tokens, types):
        x = self.word_embeddings(tokens) + self.token_type_embeddings(types)
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        return self.layer_norm(x + self.position_embeddings(positions))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.dense = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, mask):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (query @ key.mT * HEAD**-0.5 + mask).softmax(-1)
        return self.layer_norm(x + self.dense((weights @ value).transpose(1, 2).flatten(2)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.ffn = nn.Linear(WIDTH, 4 * WIDTH)
        self.activation = nn.GELU("tanh")
        self.ffn_output = nn.Linear(4 * WIDTH, WIDTH)
        self.full_layer_layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, mask):
        x = self.attention(x, mask)
        return self.full_layer_layer_norm(x + self.ffn_output(self.activation(self.ffn(x))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding_hidden_mapping_in = nn.Linear(EMBEDDING, WIDTH)
        self.albert_layer = Layer()

    def forward(self, x, mask):
        x = self.embedding_hidden_mapping_in(x)
        for _ in range(DEPTH):
            x = self.albert_layer(x, mask)
        return x


class MaskedWordHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(WIDTH, EMBEDDING)
        self.activation = nn.GELU("tanh")
        self.layer_norm = nn.LayerNorm(EMBEDDING, EPS)
        self.decoder = nn.Linear(EMBEDDING, VOCABULARY)

    def forward(self, x):
        return self.decoder(self.layer_norm(self.activation(self.dense(x))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.encoder = Encoder()
        self.predictions = MaskedWordHead()
        self.predictions.decoder.weight = self.embeddings.word_embeddings.weight

    def forward(self, tokens, mask, types):
        x = self.embeddings(tokens, types)
        additive = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        return self.predictions(self.encoder(x, additive))


class Front(nn.Module):
    """Embeds tokens as rows, with the norm's gain and bias folded into the projection."""

    def __init__(self, reference, bug):
        super().__init__()
        source, mapping = reference.embeddings, reference.encoder.embedding_hidden_mapping_in
        self.words = copy_embedding(source.word_embeddings)
        self.segments = copy_embedding(source.token_type_embeddings)
        self.places = own(source.position_embeddings.weight)
        norm = source.layer_norm
        self.lift = linear(mapping.weight * norm.weight, mapping.bias + mapping.weight @ norm.bias)
        self.one_segment = bug == "segments_ignored"

    def forward(self, tokens, types):
        types = torch.zeros_like(types) if self.one_segment else types
        x = self.words(tokens) + self.segments(types) + self.places[: tokens.shape[1]]
        return self.lift(functional.layer_norm(x.flatten(0, 1), (EMBEDDING,), eps=EPS))


class Context(nn.Module):
    def __init__(self, index, bug):
        super().__init__()
        self.scale = (WIDTH if bug == "scale_by_width" and index == 1 else HEAD) ** -0.5
        self.adds_mask = bug == "mask_added_as_numbers" and index == 2

    def forward(self, packed, real):
        query, key, value = packed.view(*real.shape, 3, HEADS, HEAD).permute(2, 0, 3, 1, 4)
        mask = real[:, None, None].to(packed.dtype if self.adds_mask else torch.bool)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=self.scale)
        return mixed.transpose(1, 2).reshape(-1, WIDTH)


class AddNorm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight), own(source.bias)

    def forward(self, x, skip):
        return functional.layer_norm(x + skip, (WIDTH,), self.weight, self.bias, EPS)


class Round(nn.Module):
    """One use of the shared layer, with its own copy of the weights."""

    def __init__(self, source, index, bug):
        super().__init__()
        attention = source.attention
        parts = [attention.query, attention.key, attention.value]
        if bug == "key_before_query":
            parts = [attention.key, attention.query, attention.value]
        self.packed = linear(
            torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
        )
        self.context = Context(index, bug)
        self.merge = copy_linear(attention.dense)
        self.first_sum = AddNorm(attention.layer_norm)
        self.network = nn.Sequential(
            copy_linear(source.ffn), nn.GELU("tanh"), copy_linear(source.ffn_output)
        )
        self.second_sum = AddNorm(source.full_layer_layer_norm)
        self.stale_skip = bug == "residual_from_layer_input" and index == 3

    def forward(self, x, real):
        attended = self.first_sum(self.merge(self.context(self.packed(x), real)), x)
        return self.second_sum(self.network(attended), x if self.stale_skip else attended)


class Unrolled(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layer, head = reference.encoder.albert_layer, reference.predictions
        self.front = Front(reference, bug)
        self.rounds = nn.ModuleList(Round(layer, index, bug) for index in range(DEPTH))
        self.lower = nn.Sequential(
            copy_linear(head.dense), nn.GELU("tanh"), copy_layer_norm(head.layer_norm)
        )
        bias = None if bug == "tied_head_without_bias" else head.decoder.bias
        self.scores = linear(head.decoder.weight, bias)

    def forward(self, tokens, mask, types):
        x, real = self.front(tokens, types), mask.bool()
        for layer in self.rounds:
            x = layer(x, real)
        return self.scores(self.lower(x)).unflatten(0, tokens.shape)


def make_port(reference, bug):
    port = Unrolled(reference, bug)
    if bug == "one_percent":
        scale_output(port.rounds[2].merge, 1.01)
    if bug == "one_channel":
        scale_channel(port.rounds[1].network[2], 40, 0.7)
    return port.eval()


def make_inputs():
    tokens = torch.randint(1, VOCABULARY, (2, 20), generator=generator(307))
    places = torch.arange(20)
    mask = (places < torch.tensor([[20], [15]])).long()
    return [tokens * mask, mask, (places >= torch.tensor([[11], [7]])) * mask]


PORT = Port(
    "albert",
    lambda: seeded(Reference, 207),
    make_port,
    make_inputs,
    {
        "segments_ignored": Bug("front", "Every token is given the first segment's embedding."),
        "key_before_query": Bug("rounds.0.packed", "Key and query weights are packed in reverse."),
        "scale_by_width": Bug("rounds.1.context", "Scores are scaled by the width, not a head's."),
        "one_channel": Bug("rounds.1.network.2", "Output channel 40 is 30% too small."),
        "mask_added_as_numbers": Bug("rounds.2.context", "The 0/1 mask is added to the scores."),
        "one_percent": Bug("rounds.2.merge", "The output is 1% too large."),
        "residual_from_layer_input": Bug("rounds.3", "The second residual is the layer's input."),
        "tied_head_without_bias": Bug("scores", "The tied output layer has lost its bias."),
    },
)
