"""A StarCoder whose port stores weights input-first and splits the multi-query projection."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_layer_norm,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WORDS, PLACES, WIDTH, HEADS, HEAD = 130, 32, 64, 4, 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn = nn.Linear(WIDTH, WIDTH + 2 * HEAD)
        self.c_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        query, key, value = self.c_attn(x).split([WIDTH, HEAD, HEAD], 2)
        scores = torch.bmm(query.reshape(batch, -1, HEAD), key.mT) * HEAD**-0.5
        scores = scores.view(batch, length, HEADS, length).masked_fill(~mask[:, None], -torch.inf)
        mixed = torch.bmm(scores.softmax(-1).flatten(1, 2), value)
        return self.c_proj(mixed.view(batch, length, WIDTH))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU("tanh")
        self.c_proj = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.c_proj(self.act(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1 = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.ln_2 = nn.LayerNorm(WIDTH)
        self.mlp = FeedForward()

    def forward(self, x, mask):
        x = x + self.attn(self.ln_1(x), mask)
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(WORDS, WIDTH)
        self.wpe = nn.Embedding(PLACES, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(4))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1])
        x = self.wte(tokens) + self.wpe(places[None])
        for block in self.h:
            x = block(x, places[:, None] >= places)
        return self.ln_f(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = Transformer()
        self.lm_head = nn.Linear(WIDTH, WORDS, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, tokens):
        return self.lm_head(self.transformer(tokens))


class Dense(nn.Module):
    """A linear layer whose weight has inputs first."""

    def __init__(self, source, rows=slice(None)):
        super().__init__()
        self.weight, self.bias = own(source.weight[rows].T), own(source.bias[rows])

    def forward(self, x):
        return x @ self.weight + self.bias


class Lookup(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.wte)
        self.places = own(source.wpe.weight)
        self.start = 1 if bug == "positions_from_one" else 0

    def forward(self, tokens):
        return self.words(tokens) + self.places[self.start : self.start + tokens.shape[1]]


class Kernel(nn.Module):
    """Causal attention of many query heads over one key and value head."""

    def __init__(self, index, bug):
        super().__init__()
        self.ahead = 1 if bug == "mask_leaks_one_token" and index == 2 else 0
        self.scale = HEAD**-0.5
        if bug == "layer_scale_not_undone":
            self.scale /= index + 1

    def forward(self, query, key, value):
        length = key.shape[1]
        mask = query.new_full((length, length), -torch.inf).triu(1 + self.ahead)
        scores = torch.einsum("bihd,bjd->bhij", query, key) * self.scale + mask
        weights = scores.float().softmax(-1).to(value)
        return torch.einsum("bhij,bjd->bihd", weights, value)


class SharedKeyAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.queries = Dense(source.c_attn, slice(WIDTH))
        self.shared = Dense(source.c_attn, slice(WIDTH, None))
        self.kernel = Kernel(index, bug)
        self.out = Dense(source.c_proj)
        self.interleaved = bug == "key_value_read_interleaved" and index == 3

    def forward(self, x):
        query, shared = self.queries(x).unflatten(2, (HEADS, HEAD)), self.shared(x)
        pair = (shared[..., ::2], shared[..., 1::2]) if self.interleaved else shared.chunk(2, 2)
        return self.out(self.kernel(query, *pair).flatten(2))


class AddNorm(nn.Module):
    """Adds a branch to the stream, and returns the normalised sum and the sum."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias, self.eps = own(source.weight), own(source.bias), source.eps
        self.add = True

    def forward(self, branch, stream):
        total = branch + stream if self.add else stream
        return functional.layer_norm(total, (WIDTH,), self.weight, self.bias, self.eps), total


class Layer(nn.Module):
    def __init__(self, source, next_norm, index, bug):
        super().__init__()
        self.attention = SharedKeyAttention(source.attn, index, bug)
        self.after_attention = AddNorm(source.ln_2)
        self.up = Dense(source.mlp.c_fc)
        self.down = Dense(source.mlp.c_proj)
        self.after_dense = AddNorm(next_norm)

    def forward(self, x, stream):
        x, stream = self.after_attention(self.attention(x), stream)
        return self.after_dense(self.down(functional.gelu(self.up(x), approximate="tanh")), stream)


class Served(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.transformer
        norms = [*(block.ln_1 for block in source.h), source.ln_f]
        self.lookup = Lookup(source, bug)
        self.first_norm = copy_layer_norm(norms[0])
        self.stack = nn.ModuleList(
            Layer(block, norms[index + 1], index, bug) for index, block in enumerate(source.h)
        )

    def forward(self, tokens):
        stream = self.lookup(tokens)
        x = self.first_norm(stream)
        for layer in self.stack:
            x, stream = layer(x, stream)
        return functional.linear(x, self.lookup.words.weight)


def make_port(reference, bug):
    port = Served(reference, bug)
    if bug == "bias_added_twice":
        port.stack[1].down.bias = own(2 * port.stack[1].down.bias)
    if bug == "last_branch_dropped":
        port.stack[3].after_dense.add = False
    if bug == "one_percent":
        scale_output(port.stack[0].attention.queries, 1.01)
    if bug == "one_channel":
        scale_channel(port.stack[2].attention.out, 30, 0.7, axis=1)
    return port.eval()


PORT = Port(
    "starcoder",
    lambda: seeded(Reference, 507),
    make_port,
    lambda: [torch.randint(WORDS, (2, 20), generator=generator(607))],
    {
        "positions_from_one": Bug("lookup", "Positions are counted from one."),
        "one_percent": Bug("stack.0.attention.queries", "The output is 1% too large."),
        "layer_scale_not_undone": Bug(
            "stack.1.attention.kernel", "Scores are divided by the layer's number, from one."
        ),
        "bias_added_twice": Bug("stack.1.down", "The bias is added twice."),
        "mask_leaks_one_token": Bug("stack.2.attention.kernel", "Each token sees the next one."),
        "one_channel": Bug("stack.2.attention.out", "Output channel 30 is 30% too small."),
        "key_value_read_interleaved": Bug(
            "stack.3.attention", "Key and value are read as alternate channels, not halves."
        ),
        "last_branch_dropped": Bug("stack.3.after_dense", "The last branch is not added."),
    },
)
