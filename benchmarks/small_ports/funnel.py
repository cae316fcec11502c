"""A Funnel Transformer whose port factorizes relative positions and fuses keys and values."""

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

VOCABULARY, WIDTH, HEADS, HEAD, HIDDEN, EPS, LENGTH = 100, 64, 4, 16, 128, 1e-9, 24
DEPTHS = (2, 1, 1)


def pool(x, reduce=functional.avg_pool1d):
    """Halves the sequence; the class token stays alone and the last token is dropped."""
    return reduce(torch.cat([x[:, :1], x[:, :-1]], 1).mT, 2).mT


class RelativeAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_head, self.v_head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.r_w_bias = nn.Parameter(torch.zeros(HEADS, HEAD))
        self.r_r_bias = nn.Parameter(torch.zeros(HEADS, HEAD))
        self.r_kernel = nn.Parameter(torch.zeros(WIDTH, HEADS, HEAD))
        self.post_proj = nn.Linear(WIDTH, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x, context, distances, mask):
        query, key, value = (
            part.unflatten(-1, (HEADS, HEAD))
            for part in (self.q_head(x), self.k_head(context), self.v_head(context))
        )
        content = torch.einsum("bind,bjnd->bnij", query + self.r_w_bias, key)
        rates = 10000 ** -(torch.arange(WIDTH // 2, device=x.device) / (WIDTH // 2))
        angles = torch.arange(-2 * LENGTH, 2 * LENGTH, device=x.device)[:, None] * rates
        table = torch.cat([angles.sin(), angles.cos()], -1).to(x.dtype)
        relative = torch.einsum("tw,wnd->tnd", table, self.r_kernel)
        position = torch.einsum("bind,tnd->bnit", query + self.r_r_bias, relative)
        position = position.gather(-1, (distances + 2 * LENGTH).expand_as(content))
        position = functional.pad(position[..., 1:, 1:], (1, 0, 1, 0))
        scores = (content + position) * HEAD**-0.5 - 1e6 * (1 - mask[:, None, None])
        mixed = torch.einsum("bnij,bjnd->bind", scores.softmax(-1), value)
        return self.layer_norm(x + self.post_proj(mixed.flatten(2)))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear_1 = nn.Linear(WIDTH, HIDDEN)
        self.activation_function = nn.GELU("tanh")
        self.linear_2 = nn.Linear(HIDDEN, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, x):
        return self.layer_norm(x + self.linear_2(self.activation_function(self.linear_1(x))))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.ffn = RelativeAttention(), FeedForward()

    def forward(self, x, context, distances, mask):
        return self.ffn(self.attention(x, context, distances, mask))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleList(Layer() for _ in range(depth)) for depth in DEPTHS
        )

    def forward(self, x, mask):
        places = torch.arange(x.shape[1], device=x.device)
        for level, block in enumerate(self.blocks):
            for index, layer in enumerate(block):
                if level and not index:
                    pooled = torch.cat([places.new_tensor([1 - 2**level]), places[1:-1:2]])
                    x = layer(pool(x), x, pooled[:, None] - places, mask)
                    places, mask = pooled, -pool(-mask[..., None], functional.max_pool1d)[..., 0]
                else:
                    x = layer(x, x, places[:, None] - places, mask)
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layer_norm = nn.LayerNorm(WIDTH, EPS)
        self.encoder = Encoder()
        self.linear_hidden, self.linear_out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 12)

    def forward(self, tokens, mask):
        x = self.layer_norm(self.word_embeddings(tokens))
        x = self.encoder(x, mask.to(x.dtype))
        return self.linear_out(self.linear_hidden(x[:, 0]).tanh())


def halve(x):
    """Pairs the tokens after the first, and gives the first a pair of its own."""
    return torch.cat([x[:, :1, None].repeat_interleave(2, 2), x[:, 1:-1].unflatten(1, (-1, 2))], 1)


class Shorten(nn.Module):
    def __init__(self):
        super().__init__()
        self.separate = True

    def forward(self, x):
        return (halve(x) if self.separate else x.unflatten(1, (-1, 2))).mean(2)


class PositionScores(nn.Module):
    """Relative scores from absolute angles, by the formulas for a difference of angles."""

    def __init__(self, source, query_step, key_step):
        super().__init__()
        self.kernel = own(source.r_kernel.permute(1, 2, 0))
        self.shift = own((source.r_r_bias - source.r_w_bias)[:, None] * HEAD**-0.5)
        self.query_step, self.key_step, self.spare_first = query_step, key_step, True

    def waves(self, count, step, like):
        places = 1 + step * (torch.arange(count, device=like.device) - 1)
        angles = places[:, None] / 10000 ** (torch.arange(0, WIDTH, 2, device=like.device) / WIDTH)
        return angles.sin().type_as(like), angles.cos().type_as(like)

    def forward(self, queries, keys):
        odd, even = ((queries + self.shift) @ self.kernel).chunk(2, -1)
        sin, cos = self.waves(queries.shape[2], self.query_step, queries)
        left = torch.cat([even * sin - odd * cos, odd * sin + even * cos], -1)
        scores = left @ torch.cat(self.waves(keys.shape[2], self.key_step, keys), -1).T
        if self.spare_first:
            scores[..., 0, :] = 0
            scores[..., 0] = 0
        return scores


class Gather(nn.Module):
    def __init__(self, source, *steps):
        super().__init__()
        self.ask = linear(source.q_head.weight * HEAD**-0.5, source.r_w_bias.flatten() * HEAD**-0.5)
        self.offer = linear(
            torch.cat([source.k_head.weight, source.v_head.weight]),
            torch.cat([source.k_head.bias, source.v_head.bias]),
        )
        self.position = PositionScores(source, *steps)
        self.merge, self.scale = copy_linear(source.post_proj), 1.0

    def forward(self, x, context, real):
        queries = self.ask(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
        keys, values = self.offer(context).unflatten(-1, (2, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        bias = self.position(queries, keys).masked_fill(~real[:, None, None], -torch.inf)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, bias, scale=self.scale
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Unit(nn.Module):
    def __init__(self, layer, query_step, key_step):
        super().__init__()
        self.shorten = Shorten() if query_step > key_step else None
        self.gather = Gather(layer.attention, query_step, key_step)
        self.first_norm = copy_layer_norm(layer.attention.layer_norm)
        self.dense = nn.Sequential(
            copy_linear(layer.ffn.linear_1), nn.GELU("tanh"), copy_linear(layer.ffn.linear_2)
        )
        self.second_norm = copy_layer_norm(layer.ffn.layer_norm)

    def forward(self, x, real):
        short = x if self.shorten is None else self.shorten(x)
        x = self.first_norm(short + self.gather(short, x, real))
        return self.second_norm(x + self.dense(x))


class Flat(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.embed = nn.Sequential(
            copy_embedding(reference.word_embeddings), copy_layer_norm(reference.layer_norm)
        )
        self.units = nn.ModuleList(
            Unit(layer, 2**level, 2 ** (level - 1 if level and not index else level))
            for level, block in enumerate(reference.encoder.blocks)
            for index, layer in enumerate(block)
        )
        self.summarize = copy_linear(reference.linear_hidden)
        self.classify = copy_linear(reference.linear_out)
        self.pool_mask = torch.any if bug == "mask_pooled_by_any" else torch.all

    def forward(self, tokens, mask):
        x, real = self.embed(tokens), mask.bool()
        for unit in self.units:
            x = unit(x, real)
            if unit.shorten is not None:
                real = self.pool_mask(halve(real), 2)
        return self.classify(self.summarize(x[:, 0]).tanh())


def make_port(reference, bug):
    port = Flat(reference, bug)
    if bug == "default_epsilon":
        port.embed[1].eps = 1e-5
    if bug == "class_token_has_position":
        port.units[0].gather.position.spare_first = False
    if bug == "scaled_twice":
        port.units[1].gather.scale = None
    if bug == "pooled_positions_dense":
        port.units[2].gather.position.query_step = 1
    if bug == "class_token_pooled":
        port.units[3].shorten.separate = False
    if bug == "one_percent":
        scale_output(port.units[2].gather.merge, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[1].dense[0], 77, 1.3)
    return port.eval()


def make_inputs():
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [16]])).long()
    return [torch.randint(1, VOCABULARY, (2, LENGTH), generator=generator(3003)) * mask, mask]


PORT = Port(
    "funnel",
    lambda: seeded(Reference, 2003),
    make_port,
    make_inputs,
    {
        "default_epsilon": Bug("embed.1", "The epsilon is 1e-5, not 1e-9."),
        "class_token_has_position": Bug(
            "units.0.gather.position", "The class token gets position scores."
        ),
        "scaled_twice": Bug("units.1.gather", "Queries that are already scaled are scaled again."),
        "one_channel": Bug("units.1.dense.0", "Output channel 77 is 30% too large."),
        "pooled_positions_dense": Bug(
            "units.2.gather.position", "Pooled queries are one place apart, not two."
        ),
        "one_percent": Bug("units.2.gather.merge", "The output is 1% too large."),
        "mask_pooled_by_any": Bug("", "A pair that is half padding counts as real."),
        "class_token_pooled": Bug("units.3.shorten", "The class token is pooled with the next."),
    },
)
