"""An MPT whose port splits the fused projection and stores feed-forward weights transposed."""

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

VOCABULARY, WIDTH, HEADS, HEAD, CLIP, STEEPNESS = 110, 72, 6, 12, 2.5, 8


def alibi(length, device):
    """Biases by key position, with slopes taken from the next power of two of heads."""
    count = 2 ** math.ceil(math.log2(HEADS))
    slopes = 2 ** -(torch.arange(1, count + 1, device=device) * STEEPNESS / count)
    slopes = torch.cat([slopes[1::2], slopes[::2]])[:HEADS]
    return slopes[:, None, None] * torch.arange(1 - length, 1, device=device)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.Wqkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, position_bias, future):
        parts = self.Wqkv(x).clamp(-CLIP, CLIP).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in parts)
        scores = query @ key.transpose(2, 3) * HEAD**-0.5 + position_bias
        weights = scores.masked_fill(future, -math.inf).softmax(-1).to(x.dtype)
        return self.out_proj((weights @ value).transpose(1, 2).flatten(2)), weights


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.act = nn.GELU()
        self.down_proj = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x, residual):
        return self.down_proj(self.act(self.up_proj(x))) + residual


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1 = nn.LayerNorm(WIDTH, bias=False)
        self.attn = Attention()
        self.norm_2 = nn.LayerNorm(WIDTH, bias=False)
        self.ffn = FeedForward()

    def forward(self, x, position_bias, future):
        x = x + self.attn(self.norm_1(x), position_bias, future)[0]
        return self.ffn(self.norm_2(x), x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.norm_f = nn.LayerNorm(WIDTH, bias=False)

    def forward(self, tokens):
        x, length = self.wte(tokens), tokens.shape[1]
        position_bias = alibi(length, x.device)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        for block in self.blocks:
            x = block(x, position_bias, future)
        return self.norm_f(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = Transformer()

    def forward(self, tokens):
        return functional.linear(self.transformer(tokens), self.transformer.wte.weight)


class DistancePenalty(nn.Module):
    """The causal mask plus each head's penalty on the distance from query to key."""

    def __init__(self, bug):
        super().__init__()
        whole = 2 ** int(math.log2(HEADS))
        steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(HEADS - whole))]
        if bug == "plain_geometric_slopes":
            whole, steps = HEADS, range(1, HEADS + 1)
        self.slopes = [2 ** (-STEEPNESS * step / whole) for step in steps]

    def forward(self, x):
        places = torch.arange(x.shape[1], device=x.device)
        distance = places[:, None] - places
        penalty = -x.new_tensor(self.slopes)[:, None, None] * distance
        return penalty.masked_fill(distance < 0, -1e4)


class SplitAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(source.norm_1)
        self.query, self.key, self.value = map(linear, source.attn.Wqkv.weight.chunk(3))
        self.output = copy_linear(source.attn.out_proj)
        self.clip = math.inf if bug == "no_clipping" and index == 1 else CLIP
        self.scale_last = bug == "penalty_scaled" and index == 3

    def heads(self, x):
        return x.clamp(-self.clip, self.clip).unflatten(-1, (HEADS, HEAD))

    def forward(self, x, penalty):
        x = self.norm(x)
        query, key, value = (self.heads(layer(x)) for layer in (self.query, self.key, self.value))
        scores = torch.einsum("bqhc,bkhc->bhqk", query, key)
        scores = (scores + penalty) / HEAD**0.5 if self.scale_last else scores / HEAD**0.5 + penalty
        return self.output(torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1), value).flatten(2))


class Dense(nn.Module):
    """A linear layer whose weight has the inputs on its first axis."""

    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = own(weight.T), None

    def forward(self, x):
        return x @ self.weight


class Perceptron(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.expand = Dense(source.ffn.up_proj.weight * source.norm_2.weight)
        self.activation = nn.GELU("tanh" if bug == "tanh_gelu" else "none")
        self.contract = Dense(source.ffn.down_proj.weight)

    def forward(self, x):
        return self.contract(self.activation(self.expand(functional.layer_norm(x, (WIDTH,)))))


class Split(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.transformer
        self.table = copy_embedding(source.wte)
        self.penalty = DistancePenalty(bug)
        self.attentions = nn.ModuleList(
            SplitAttention(block, index, bug) for index, block in enumerate(source.blocks)
        )
        self.perceptrons = nn.ModuleList(Perceptron(block, bug) for block in source.blocks)
        self.closing = copy_layer_norm(source.norm_f)
        self.scores = linear(source.wte.weight)

    def forward(self, tokens):
        x = self.table(tokens)
        penalty = self.penalty(x)
        for attention, perceptron in zip(self.attentions, self.perceptrons, strict=True):
            x = x + attention(x, penalty)
            x = x + perceptron(x)
        return self.scores(self.closing(x))


def make_port(reference, bug):
    port, source = Split(reference, bug), reference.transformer
    if bug == "square_weight_transposed":
        port.attentions[2].output = linear(source.blocks[2].attn.out_proj.weight.T)
    if bug == "gain_applied_twice":
        port.scores = linear(source.wte.weight * source.norm_f.weight)
    if bug == "one_percent":
        scale_output(port.attentions[1].value, 1.01)
    if bug == "one_channel":
        scale_channel(port.perceptrons[2].expand, 100, 0.7, axis=1)
    return port.eval()


PORT = Port(
    "mpt",
    lambda: seeded(Reference, 402),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(502))],
    {
        "plain_geometric_slopes": Bug("penalty", "The slopes assume a power of two of heads."),
        "tanh_gelu": Bug("perceptrons.0.activation", "Every GELU is the tanh approximation."),
        "one_percent": Bug("attentions.1.value", "The output is 1% too large."),
        "no_clipping": Bug("attentions.1", "Queries, keys and values are not clipped."),
        "square_weight_transposed": Bug("attentions.2.output", "The weight is transposed."),
        "one_channel": Bug("perceptrons.2.expand", "Output channel 100 is 30% too small."),
        "penalty_scaled": Bug("attentions.3", "The scale also divides the position bias."),
        "gain_applied_twice": Bug("scores", "The last norm's gain is folded in and also kept."),
    },
)
