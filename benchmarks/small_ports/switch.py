"""A Switch Transformer encoder whose port stacks the experts and dispatches tokens to slots."""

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
    seeded,
)

VOCABULARY, WIDTH, HEADS, HEAD, HIDDEN, DEPTH, EPS = 120, 64, 4, 16, 96, 4, 1e-6
# Every second block has experts. Each takes at most CAPACITY tokens of a sequence.
EXPERTS, CAPACITY, BUCKETS, FARTHEST = 4, 10, 16, 40


def bucket_of(distance, farthest=FARTHEST):
    half, exact, size = BUCKETS // 2, BUCKETS // 4, distance.abs()
    ratio = (size.clamp(min=1) / exact).log() / math.log(farthest / exact)
    far = (exact + (ratio * (half - exact)).long()).clamp(max=half - 1)
    return (distance > 0) * half + torch.where(size < exact, size, far)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x, position_bias):
        query = self.q(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
        key = self.k(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
        value = self.v(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
        weights = (query @ key.mT + position_bias).float().softmax(-1).type_as(x)
        return self.o((weights @ value).transpose(1, 2).flatten(2))


class DenseActDense(nn.Module):
    def __init__(self):
        super().__init__()
        self.wi, self.act = nn.Linear(WIDTH, HIDDEN, bias=False), nn.ReLU()
        self.wo = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.wo(self.act(self.wi(x)))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(WIDTH, EXPERTS, bias=False)

    def forward(self, x):
        probability, expert = self.classifier(x).float().softmax(-1).max(-1)
        chosen = functional.one_hot(expert, EXPERTS)
        return chosen.bool() & (chosen.cumsum(1) <= CAPACITY), probability[..., None].type_as(x)


class SparseMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router()
        self.experts = nn.ModuleList(DenseActDense() for _ in range(EXPERTS))

    def forward(self, x):
        chosen, probability = self.router(x)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            result[chosen[..., index]] = expert(x[chosen[..., index]])
        return probability * result


class Block(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.attention_layer_norm, self.SelfAttention = nn.RMSNorm(WIDTH, EPS), Attention()
        self.mlp_layer_norm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = SparseMLP() if sparse else DenseActDense()

    def forward(self, x, position_bias):
        x = x + self.SelfAttention(self.attention_layer_norm(x), position_bias)
        return x + self.mlp(self.mlp_layer_norm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.relative_attention_bias = nn.Embedding(BUCKETS, HEADS)
        self.block = nn.ModuleList(Block(index % 2 == 1) for index in range(DEPTH))
        self.final_layer_norm = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        x, places = self.embed_tokens(tokens), torch.arange(tokens.shape[1], device=tokens.device)
        bias = self.relative_attention_bias(bucket_of(places - places[:, None])).permute(2, 0, 1)
        for block in self.block:
            x = block(x, bias)
        return self.final_layer_norm(x)


@torch.no_grad()
def make_reference():
    """As in a trained model, the queries hold the attention's scale and the tables are large."""
    reference = seeded(Reference, 4105)
    reference.embed_tokens.weight *= 20
    reference.relative_attention_bias.weight *= 20
    for block in reference.block:
        block.SelfAttention.q.weight *= HEAD**-0.5
    return reference


class Distances(nn.Module):
    """Looks up each distance once and spreads the result along the diagonals."""

    def __init__(self, source, bug):
        super().__init__()
        self.table = own(source.weight.T)
        self.farthest = 128 if bug == "default_farthest_distance" else FARTHEST

    def forward(self, tokens):
        length = tokens.shape[1]
        distances = torch.arange(1 - length, length, device=tokens.device)
        return self.table[:, bucket_of(distances, self.farthest)].unfold(1, length, 1).flip(1)


class Attend(nn.Module):
    """The norm's gain is folded into the fused projection."""

    def __init__(self, block, index, bug):
        super().__init__()
        source = block.SelfAttention
        weight = torch.cat([source.q.weight, source.k.weight, source.v.weight])
        if (bug, index) != ("gain_not_folded", 2):
            weight = weight * block.attention_layer_norm.weight
        self.norm = nn.RMSNorm(WIDTH, EPS, elementwise_affine=False)
        self.qkv, self.out = linear(weight), copy_linear(source.o)
        self.scale = None if bug == "scores_scaled" else 1.0

    def forward(self, x, bias):
        parts = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, bias, scale=self.scale)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Gate(nn.Module):
    """Gives each token's weight in each slot, as [batch, token, expert, slot]."""

    def __init__(self, source, bug):
        super().__init__()
        self.score = copy_linear(source.classifier)
        self.normalized, self.first_slot = bug == "top_weight_normalized", 0

    def forward(self, x):
        shares = self.score(x).float().softmax(-1)
        chosen = functional.one_hot(shares.argmax(-1), EXPERTS)
        shares = shares * chosen
        if self.normalized:
            shares = shares / shares.sum(-1, keepdim=True)
        slot = chosen.cumsum(1) - 1 + self.first_slot
        taken = slot[..., None] == torch.arange(CAPACITY, device=x.device)
        return (shares[..., None] * taken).type_as(x)


class Bank(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.up = own(torch.stack([expert.wi.weight.T for expert in experts]))
        self.down = own(torch.stack([expert.wo.weight.T for expert in experts]))

    def forward(self, slots):
        return (slots @ self.up).relu() @ self.down


class Routed(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gate, self.bank = Gate(source.router, bug), Bank(source.experts)
        self.weighted_dispatch = False

    def forward(self, x):
        combine = self.gate(x)
        dispatch = combine if self.weighted_dispatch else (combine > 0).type_as(x)
        slots = self.bank(torch.einsum("btes,btc->besc", dispatch, x))
        return torch.einsum("btes,besc->btc", combine, slots)


def copy_rms_norm(source):
    norm = nn.RMSNorm(WIDTH, EPS)
    norm.weight = own(source.weight)
    return norm


class Level(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        self.attend, self.norm = Attend(block, index, bug), copy_rms_norm(block.mlp_layer_norm)
        if isinstance(block.mlp, SparseMLP):
            self.feed = Routed(block.mlp, bug)
        else:
            self.feed = nn.Sequential(
                copy_linear(block.mlp.wi), nn.ReLU(), copy_linear(block.mlp.wo)
            )

    def forward(self, x, bias):
        x = self.attend(x, bias)
        return x + self.feed(self.norm(x))


class Dispatched(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.embed_tokens)
        self.distances = Distances(reference.relative_attention_bias, bug)
        self.levels = nn.ModuleList(
            Level(block, index, bug) for index, block in enumerate(reference.block)
        )
        self.finish = copy_rms_norm(reference.final_layer_norm)

    def forward(self, tokens):
        x, bias = self.words(tokens), self.distances(tokens)
        for level in self.levels:
            x = level(x, bias)
        return self.finish(x)


def make_port(reference, bug):
    port = Dispatched(reference, bug)
    if bug == "weighted_twice":
        port.levels[1].feed.weighted_dispatch = True
    if bug == "leaky_relu":
        port.levels[2].feed[1] = nn.LeakyReLU()
    if bug == "slots_counted_from_one":
        port.levels[3].feed.gate.first_slot = 1
    if bug == "experts_out_of_order":
        experts = reference.block[3].mlp.experts
        port.levels[3].feed.bank = Bank([experts[index] for index in (0, 1, 3, 2)])
    return port.eval()


PORT = Port(
    "switch",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 32), generator=generator(5105))],
    {
        "default_farthest_distance": Bug("distances", "The buckets reach to 128, not 40."),
        "scores_scaled": Bug("levels.0.attend", "Scores are divided by the root of the head size."),
        "top_weight_normalized": Bug("levels.1.feed.gate", "The chosen expert's weight becomes 1."),
        "weighted_twice": Bug("levels.1.feed", "The weight also scales the experts' inputs."),
        "gain_not_folded": Bug("levels.2.attend.qkv", "The norm's gain is not folded in."),
        "leaky_relu": Bug("levels.2.feed.1", "The ReLU lets 1% of negative values through."),
        "slots_counted_from_one": Bug(
            "levels.3.feed.gate", "The first slot stays empty, so an expert takes one token fewer."
        ),
        "experts_out_of_order": Bug("levels.3.feed.bank", "Experts 2 and 3 are swapped."),
    },
)
