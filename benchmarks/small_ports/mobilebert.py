"""A MobileBERT whose port folds affine norms and embeds trigrams with a convolution."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, LENGTH, EMBEDDING, WIDTH, NARROW, HIDDEN, HEADS = 110, 16, 24, 80, 32, 64, 4


class NoNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * self.weight + self.bias


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, EMBEDDING)
        self.position_embeddings = nn.Embedding(2 * LENGTH, WIDTH)
        self.token_type_embeddings = nn.Embedding(2, WIDTH)
        self.embedding_transformation = nn.Linear(3 * EMBEDDING, WIDTH)
        self.LayerNorm = NoNorm(WIDTH)

    def forward(self, tokens, segments):
        words = self.word_embeddings(tokens)
        following = functional.pad(words[:, 1:], (0, 0, 0, 1))
        previous = functional.pad(words[:, :-1], (0, 0, 1, 0))
        x = self.embedding_transformation(torch.cat([following, words, previous], -1))
        x = x + self.position_embeddings(torch.arange(x.shape[1], device=x.device)[None])
        return self.LayerNorm(x + self.token_type_embeddings(segments))


class DenseNorm(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.dense = nn.Linear(inputs, outputs)
        self.LayerNorm = NoNorm(outputs)

    def forward(self, x, residual=None):
        x = self.dense(x)
        return self.LayerNorm(x if residual is None else x + residual)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.input, self.attention = DenseNorm(WIDTH, NARROW), DenseNorm(WIDTH, NARROW)

    def forward(self, x):
        return self.input(x), self.attention(x)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(NARROW, NARROW), nn.Linear(NARROW, NARROW)
        self.value = nn.Linear(WIDTH, NARROW)

    def forward(self, shared, x, mask):
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for part in (self.query(shared), self.key(shared), self.value(x))
        )
        weights = (query @ key.mT / math.sqrt(NARROW // HEADS) + mask).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.intermediate = nn.Sequential(nn.Linear(NARROW, HIDDEN), nn.ReLU())
        self.output = DenseNorm(HIDDEN, NARROW)

    def forward(self, x):
        return self.output(self.intermediate(x), x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottleneck = Bottleneck()
        self.attention = SelfAttention()
        self.attention_output = DenseNorm(NARROW, NARROW)
        self.ffn = nn.Sequential(*(FeedForward() for _ in range(3)))
        self.output = DenseNorm(NARROW, WIDTH)

    def forward(self, x, mask):
        narrow, shared = self.bottleneck(x)
        narrow = self.attention_output(self.attention(shared, x, mask), narrow)
        return self.output(self.ffn(narrow), x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = Embeddings()
        self.layer = nn.ModuleList(Layer() for _ in range(3))
        self.qa_outputs = nn.Linear(WIDTH, 2)

    def forward(self, tokens, segments, mask):
        x = self.embeddings(tokens, segments)
        mask = (1 - mask[:, None, None].to(x.dtype)) * -10000
        for layer in self.layer:
            x = layer(x, mask)
        return self.qa_outputs(x)


@torch.no_grad()
def make_reference():
    """Gains are set to keep activations near one, as nothing in the network normalises."""
    reference, random = seeded(Reference, 905), generator(2905)
    for module in reference.modules():
        if isinstance(module, NoNorm):
            module.weight.uniform_(0.6, 1.1, generator=random)
        if isinstance(module, nn.Embedding):
            module.weight *= 14
    return reference


def make_inputs():
    places = torch.arange(LENGTH)
    return [
        torch.randint(VOCABULARY, (2, LENGTH), generator=generator(1905)),
        (places >= torch.tensor([[6], [4]])).long(),
        (places < torch.tensor([[LENGTH], [12]])).long(),
    ]


def folded(source):
    """The weight and bias of a dense layer followed by an affine norm."""
    dense, norm = source.dense, source.LayerNorm
    return dense.weight * norm.weight[:, None], dense.bias * norm.weight + norm.bias


class Trigrams(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        taps = source.weight.unflatten(1, (3, EMBEDDING)).mT
        self.weight = own(taps if bug == "trigram_order" else taps.flip(-1))
        self.bias = own(source.bias)

    def forward(self, words):
        return functional.conv1d(words.mT, self.weight, self.bias, padding=1).mT


class Front(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.word_embeddings)
        self.trigrams = Trigrams(source.embedding_transformation, bug)
        self.places = own(source.position_embeddings.weight)
        self.segments = own(source.token_type_embeddings.weight)
        self.gain, self.shift = own(source.LayerNorm.weight), own(source.LayerNorm.bias)
        self.one_segment = bug == "segments_ignored"

    def forward(self, tokens, segments):
        x = self.trigrams(self.words(tokens)) + self.places[: tokens.shape[1]]
        x = x + self.segments[0 if self.one_segment else segments]
        return torch.addcmul(self.shift, x, self.gain)


class Join(nn.Module):
    """A projection added to a skip path, with the affine norm folded into both."""

    def __init__(self, source):
        super().__init__()
        self.project = linear(*folded(source))
        self.skip_gain = own(source.LayerNorm.weight)

    def forward(self, x, skip):
        return torch.addcmul(self.project(x), skip, self.skip_gain)


class Attend(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.match = linear(
            torch.cat([source.query.weight, source.key.weight]),
            torch.cat([source.query.bias, source.key.bias]),
        )
        self.content = copy_linear(source.value)
        self.masked, self.head_width = True, NARROW // HEADS

    def forward(self, shared, x, keep):
        query, key = self.match(shared).unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        value = self.content(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, keep if self.masked else None, scale=self.head_width**-0.5
        )
        return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, source):
        super().__init__()
        pairs = zip(
            folded(source.bottleneck.input), folded(source.bottleneck.attention), strict=True
        )
        self.squeeze = linear(*(torch.cat(pair) for pair in pairs))
        self.attend, self.merge = Attend(source.attention), Join(source.attention_output)
        self.ups = nn.ModuleList(copy_linear(part.intermediate[0]) for part in source.ffn)
        self.downs = nn.ModuleList(Join(part.output) for part in source.ffn)
        self.restore = Join(source.output)
        self.shared_skip = False

    def forward(self, x, keep):
        narrow, shared = self.squeeze(x).chunk(2, -1)
        narrow = self.merge(self.attend(shared, x, keep), shared if self.shared_skip else narrow)
        for up, down in zip(self.ups, self.downs, strict=True):
            narrow = down(up(narrow).relu(), narrow)
        return self.restore(narrow, x)


class Reader(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.front = Front(reference.embeddings, bug)
        self.blocks = nn.ModuleList(Block(layer) for layer in reference.layer)
        self.span = copy_linear(reference.qa_outputs)

    def forward(self, tokens, segments, mask):
        x, keep = self.front(tokens, segments), mask.bool()[:, None, None]
        for block in self.blocks:
            x = block(x, keep)
        return self.span(x)


def make_port(reference, bug):
    port = Reader(reference, bug)
    blocks = port.blocks
    if bug == "scale_by_outer_width":
        for block in blocks:
            block.attend.head_width = WIDTH // HEADS
    if bug == "skip_gain_not_folded":
        blocks[1].downs[1].skip_gain = own(torch.ones(NARROW))
    if bug == "skip_from_other_bottleneck":
        blocks[1].shared_skip = True
    if bug == "padding_attended":
        blocks[2].attend.masked = False
    if bug == "one_percent":
        scale_output(blocks[0].restore.project, 1.01)
    if bug == "one_channel":
        scale_channel(blocks[2].downs[0].project, 19, 1.3)
    return port.eval()


PORT = Port(
    "mobilebert",
    make_reference,
    make_port,
    make_inputs,
    {
        "trigram_order": Bug("front.trigrams", "The previous and following words are swapped."),
        "segments_ignored": Bug("front", "Every token gets the first segment's embedding."),
        "scale_by_outer_width": Bug(
            "blocks.0.attend", "The head width comes from the outer width."
        ),
        "one_percent": Bug("blocks.0.restore.project", "The output is 1% too large."),
        "skip_from_other_bottleneck": Bug("blocks.1", "The skip reads the attention bottleneck."),
        "skip_gain_not_folded": Bug("blocks.1.downs.1", "The skip path lacks the norm's gain."),
        "padding_attended": Bug("blocks.2.attend", "The padding mask is not applied."),
        "one_channel": Bug("blocks.2.downs.0.project", "Output channel 19 is 30% too large."),
    },
)
