"""An OLMoE whose port stacks its experts, fills their queues and rotates adjacent channels."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 64, 4, 16, 32, 100
EXPERTS, CHOSEN, THETA, EPS = 8, 3, 1e4, 1e-5


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.q_norm, self.k_norm = nn.RMSNorm(WIDTH, EPS), nn.RMSNorm(WIDTH, EPS)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        parts = (self.q_norm(self.q_proj(x)), self.k_norm(self.k_proj(x)), self.v_proj(x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        q, k = (part * cos + rotate_half(part) * sin for part in (q, k))
        mask = x.new_full((len(cos), len(cos)), -torch.inf).triu(1)
        weights = (q @ k.mT * HEAD_SIZE**-0.5 + mask).softmax(-1)
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2))


class SparseMoeBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(FeedForward(WIDTH, HIDDEN) for _ in range(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        weights, chosen = self.gate(rows).float().softmax(-1).topk(CHOSEN)
        weights, total = weights.to(x.dtype), torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == index)
            total.index_add_(0, token, expert(rows[token]) * weights[token, rank, None])
        return total.view_as(x)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = nn.RMSNorm(WIDTH, EPS), Attention()
        self.post_attention_layernorm, self.mlp = nn.RMSNorm(WIDTH, EPS), SparseMoeBlock()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, EPS), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, rates = self.embed_tokens(tokens), THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = (torch.arange(tokens.shape[1])[:, None] * rates).repeat(1, 2)
        for layer in self.layers:
            x = layer(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))
        return self.lm_head(self.norm(x))


def paired(weight: Tensor) -> Tensor:
    """Reorders each head's rows so that channels that rotate together are adjacent."""
    return weight.unflatten(0, (HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)


class Scale(nn.Module):
    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.gain, self.span = own(gain), WIDTH

    def forward(self, x: Tensor) -> Tensor:
        spans = x.float().unflatten(-1, (-1, self.span))
        spans = spans * (spans.square().mean(-1, keepdim=True) + EPS).rsqrt()
        return spans.flatten(-2).to(x.dtype) * self.gain


class Turn(nn.Module):
    """Splits off the heads and applies the rotary embedding, as a complex product."""

    def __init__(self, theta: float) -> None:
        super().__init__()
        self.theta = theta

    def forward(self, x: Tensor) -> Tensor:
        rates = self.theta ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.arange(x.shape[1])[:, None, None] * rates
        points = torch.view_as_complex(x.float().unflatten(-1, (HEADS, -1, 2)))
        turned = points * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(3).to(x.dtype)


class Mix(nn.Module):
    def __init__(self, source: Attention, bug: str | None) -> None:
        super().__init__()
        self.inward = linear(
            torch.cat(
                [paired(source.q_proj.weight), paired(source.k_proj.weight), source.v_proj.weight]
            )
        )
        self.query_scale = Scale(paired(source.q_norm.weight))
        gain = source.k_norm.weight
        self.key_scale = Scale(gain if bug == "key_gain_not_reordered" else paired(gain))
        self.turn = Turn(5e5 if bug == "theta_of_olmo2" else THETA)
        self.outward = copy_linear(source.o_proj)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.inward(x).chunk(3, -1)
        q, k = self.turn(self.query_scale(q)), self.turn(self.key_scale(k))
        parts = (part.transpose(1, 2) for part in (q, k, v.reshape(k.shape)))
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return self.outward(mixed.transpose(1, 2).flatten(2))


class Route(nn.Module):
    """Gives each token's share of every expert, which is zero for those not chosen."""

    def __init__(self, source: SparseMoeBlock) -> None:
        super().__init__()
        self.score, self.count, self.renormalise = copy_linear(source.gate), CHOSEN, False

    def forward(self, x: Tensor) -> Tensor:
        shares = self.score(x).float().softmax(-1)
        shares = torch.zeros_like(shares).scatter(-1, *reversed(shares.topk(self.count)))
        return (shares / shares.sum(-1, keepdim=True) if self.renormalise else shares).to(x.dtype)


class Bank(nn.Module):
    """Runs all experts as one batch, on queues padded to the length of the longest."""

    def __init__(self, source: SparseMoeBlock) -> None:
        super().__init__()
        self.rise = own(
            torch.stack(
                [torch.cat([one.gate_proj.weight, one.up_proj.weight]).T for one in source.experts]
            )
        )
        self.fall = own(torch.stack([one.down_proj.weight.T for one in source.experts]))
        self.capped = False

    def forward(self, x: Tensor, shares: Tensor) -> Tensor:
        rows, shares = x.flatten(0, 1), shares.flatten(0, 1).T
        length = int((shares > 0).sum(1).max())
        if self.capped:
            length = math.ceil(1.25 * len(rows) * CHOSEN / EXPERTS)
        queues = (shares == 0).int().argsort(dim=1, stable=True)[:, :length]
        gate, up = (rows[queues] @ self.rise).chunk(2, -1)
        results = (functional.silu(gate) * up) @ self.fall * shares.gather(1, queues)[..., None]
        total = torch.zeros_like(rows).index_add(0, queues.flatten(), results.flatten(0, 1))
        return total.view_as(x)


class Block(nn.Module):
    def __init__(self, source: Layer, bug: str | None) -> None:
        super().__init__()
        self.before_mix, self.mix = Scale(source.input_layernorm.weight), Mix(source.self_attn, bug)
        self.before_bank = Scale(source.post_attention_layernorm.weight)
        self.route, self.bank, self.routes_raw = Route(source.mlp), Bank(source.mlp), False

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.before_mix(x))
        normed = self.before_bank(x)
        return x + self.bank(normed, self.route(x if self.routes_raw else normed))


class Grouped(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.words = copy_embedding(reference.embed_tokens)
        self.trunk = nn.Sequential(*(Block(layer, bug) for layer in reference.layers))
        self.last, self.unembed = Scale(reference.norm.weight), copy_linear(reference.lm_head)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.unembed(self.last(self.trunk(self.words(tokens))))


def make_port(reference: Reference, bug: str | None) -> nn.Module:
    port = Grouped(reference, bug)
    if bug == "shares_renormalised":
        for block in port.trunk:
            block.route.renormalise = True
    if bug == "norm_per_head":
        port.trunk[1].mix.query_scale.span = HEAD_SIZE
    if bug == "tokens_dropped":
        port.trunk[1].bank.capped = True
    if bug == "router_before_norm":
        port.trunk[1].routes_raw = True
    if bug == "one_expert_too_few":
        port.trunk[2].route.count = CHOSEN - 1
    if bug == "experts_out_of_order":
        port.trunk[2].bank.fall = own(port.trunk[2].bank.fall[[0, 1, 2, 3, 4, 6, 5, 7]])
    return port.eval()


PORT = Port(
    "olmoe",
    lambda: seeded(Reference, 13401),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(14401))],
    {
        "key_gain_not_reordered": Bug(
            "trunk.0.mix.key_scale", "The keys' channels are reordered, but not their gains."
        ),
        "theta_of_olmo2": Bug("trunk.0.mix.turn", "The rotary base is 500,000, not 10,000."),
        "shares_renormalised": Bug("trunk.0.route", "The chosen shares are made to sum to one."),
        "norm_per_head": Bug("trunk.1.mix.query_scale", "Each head is normalised by itself."),
        "router_before_norm": Bug("trunk.1", "The router gets the stream before its norm."),
        "tokens_dropped": Bug("trunk.1.bank", "Tokens past a capacity factor of 1.25 are dropped."),
        "one_expert_too_few": Bug("trunk.2.route", "Two experts are chosen, not three."),
        "experts_out_of_order": Bug(
            "trunk.2.bank", "Experts 5 and 6 have each other's last weight."
        ),
    },
)
