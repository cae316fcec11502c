"""A top-2 mixture of experts.

The reference picks each expert's tokens with a mask. The port sorts the tokens by expert, and folds
the gain of each norm into the linear layers after it.
"""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, EXPERTS, CHOSEN, VOCABULARY, EPS = 32, 4, 4, 2, 100, 1e-6
# With these inputs no token is near a tie between its second and third expert, so that rounding to
# 16 bits does not change the routing.
INPUT_SEED = 129


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_proj = nn.Linear(WIDTH, 3 * WIDTH)
        self.o_proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv_proj(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Linear(WIDTH, 48, bias=False)
        self.w2 = nn.Linear(48, WIDTH, bias=False)
        self.w3 = nn.Linear(WIDTH, 48, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.w2(self.act_fn(self.w1(x)) * self.w3(x))


class SparseMixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.gate(tokens).float().softmax(-1).topk(CHOSEN)
        weights = (weights / weights.sum(-1, keepdim=True)).to(x.dtype)
        total = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rank, row = torch.where(number == choices.T)
            total.index_add_(0, row, expert(tokens[row]) * weights[row, rank, None])
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.self_attn = nn.RMSNorm(WIDTH, EPS), Attention()
        self.post_attention_layernorm, self.moe = nn.RMSNorm(WIDTH, EPS), SparseMixture()

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.moe(self.post_attention_layernorm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.embed_positions = nn.Embedding(32, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        positions = self.embed_positions(torch.arange(ids.shape[1], device=ids.device))
        x = (self.embed_tokens(ids) + positions) * WIDTH**0.5
        return self.lm_head(self.norm(self.layers(x)))


def after_norm(source, norm):
    """A copy of a linear layer that also applies the gain of the norm before it."""
    return linear(source.weight * norm.weight, source.bias)


class Mixer(nn.Module):
    def __init__(self, source, norm):
        super().__init__()
        self.into, self.out = after_norm(source.qkv_proj, norm), copy_linear(source.o_proj)

    def forward(self, x):
        q, k, v = (p.unflatten(-1, (HEADS, -1)).transpose(1, 2) for p in self.into(x).chunk(3, -1))
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
        return self.out((weights.to(x.dtype) @ v).transpose(1, 2).flatten(2))


class Router(nn.Module):
    """Returns each token's shares, in float32, and the experts that they belong to."""

    def __init__(self, source, norm, bug):
        super().__init__()
        self.score = after_norm(source, norm)
        self.renormalize = bug != "unnormalized_shares"

    def forward(self, tokens):
        scores = self.score(tokens).float()
        best, choices = scores.topk(CHOSEN)
        shares = best.softmax(-1) if self.renormalize else scores.softmax(-1).gather(1, choices)
        return shares, choices


class Worker(nn.Module):
    def __init__(self, source, norm):
        super().__init__()
        self.gate, self.up = after_norm(source.w1, norm), after_norm(source.w3, norm)
        self.down = copy_linear(source.w2)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Dispatch(nn.Module):
    def __init__(self, source, norm, index, bug):
        super().__init__()
        self.router = Router(source.gate, norm, bug)
        self.workers = nn.ModuleList(Worker(expert, norm) for expert in source.experts)
        self.invert = not (bug == "wrong_unsort" and index == 1)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, choices = self.router(tokens)
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=EXPERTS).tolist()
        batches = tokens[order // CHOSEN].split(counts)
        done = torch.cat([work(rows) for work, rows in zip(self.workers, batches, strict=True)])
        done = done[order.argsort() if self.invert else order].unflatten(0, (-1, CHOSEN))
        return (done * shares[..., None]).sum(1).to(x.dtype).view_as(x)


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.unit = nn.RMSNorm(WIDTH, EPS, elementwise_affine=False)
        self.mixer = Mixer(source.self_attn, source.input_layernorm)
        self.sparse = Dispatch(source.moe, source.post_attention_layernorm, index, bug)

    def forward(self, x):
        x = x + self.mixer(self.unit(x))
        return x + self.sparse(self.unit(x))


class Lookup(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.words = copy_embedding(reference.embed_tokens)
        self.places = copy_embedding(reference.embed_positions)
        self.scale = 1 if bug == "missing_scale" else WIDTH**0.5

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        return self.scale * (self.words(ids) + self.places(places))


class Sorted(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lookup = Lookup(reference, bug)
        self.blocks = nn.Sequential(*(Block(b, i, bug) for i, b in enumerate(reference.layers)))
        self.unit = nn.RMSNorm(WIDTH, EPS, elementwise_affine=False)
        self.logits = after_norm(reference.lm_head, reference.norm)

    def forward(self, ids):
        return self.logits(self.unit(self.blocks(self.lookup(ids))))


def make_port(reference, bug):
    port = Sorted(reference, bug)
    first, second = port.blocks
    if bug == "dropped_bias":
        first.mixer.out.bias = None
    if bug == "neighbour_weights":
        first.sparse.workers[2].down = copy_linear(reference.layers[0].moe.experts[1].w2)
    if bug == "unfolded_router_gain":
        second.sparse.router.score = copy_linear(reference.layers[1].moe.gate)
    if bug == "gain_folded_twice":
        port.logits = after_norm(port.logits, reference.norm)
    if bug == "one_percent":
        scale_output(second.sparse.workers[1].up, 1.01)
    if bug == "one_channel":
        scale_channel(second.mixer.out, 9, 0.7)
    return port.eval()


PORT = Port(
    "mixture",
    lambda: seeded(Reference, 7),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 10), generator=generator(INPUT_SEED))],
    {
        "missing_scale": Bug("lookup", "The embeddings are not scaled by the root of the width."),
        "dropped_bias": Bug("blocks.0.mixer.out", "The bias is dropped."),
        "unnormalized_shares": Bug("blocks.0.sparse.router", "No router's two shares sum to 1."),
        "neighbour_weights": Bug("blocks.0.sparse.workers.2.down", "It has expert 1's weights."),
        "one_channel": Bug("blocks.1.mixer.out", "Output channel 9 is 30% too small."),
        "unfolded_router_gain": Bug("blocks.1.sparse.router.score", "It lacks the norm's gain."),
        "one_percent": Bug("blocks.1.sparse.workers.1.up", "The output is 1% too large."),
        "wrong_unsort": Bug("blocks.1.sparse", "The sort is applied again instead of undone."),
        "gain_folded_twice": Bug("logits", "The final norm's gain is folded in twice."),
    },
)
