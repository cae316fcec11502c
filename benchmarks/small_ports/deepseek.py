"""A DeepSeek-V3 whose port attends in the latent space, folds norm gains and stacks the experts."""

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

VOCABULARY, WIDTH, HEADS, EPS = 120, 64, 4, 1e-6
QUERY_RANK, LATENT, PLAIN, ROTARY, VALUE = 48, 32, 16, 8, 16
DENSE, EXPERT, EXPERTS, SHARED, CHOSEN, ROUTED_SCALE = 128, 32, 6, 2, 2, 2.5


def apply_rotary(x, cos, sin):
    x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = 10000 ** -(torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
        angles = (torch.arange(x.shape[1], device=x.device)[:, None] * rates).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_a_proj = nn.Linear(WIDTH, QUERY_RANK, bias=False)
        self.q_a_layernorm = nn.RMSNorm(QUERY_RANK, EPS)
        self.q_b_proj = nn.Linear(QUERY_RANK, HEADS * (PLAIN + ROTARY), bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(WIDTH, LATENT + ROTARY, bias=False)
        self.kv_a_layernorm = nn.RMSNorm(LATENT, EPS)
        self.kv_b_proj = nn.Linear(LATENT, HEADS * (PLAIN + VALUE), bias=False)
        self.o_proj = nn.Linear(HEADS * VALUE, WIDTH, bias=False)

    def forward(self, x, position):
        query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q_pass, q_rot = query.unflatten(-1, (HEADS, -1)).transpose(1, 2).split([PLAIN, ROTARY], -1)
        latent, k_rot = self.kv_a_proj_with_mqa(x).split([LATENT, ROTARY], -1)
        pair = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (HEADS, -1))
        k_pass, value = pair.transpose(1, 2).split([PLAIN, VALUE], -1)
        k_rot = apply_rotary(k_rot[:, None], *position).expand(-1, HEADS, -1, -1)
        query = torch.cat([q_pass, apply_rotary(q_rot, *position)], -1)
        scores = query @ torch.cat([k_pass, k_rot], -1).mT * (PLAIN + ROTARY) ** -0.5
        scores = scores + torch.full_like(scores[0, 0], -math.inf).triu(1)
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, hidden, bias=False)
        self.up_proj = nn.Linear(WIDTH, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(EXPERTS, WIDTH))
        self.e_score_correction_bias = nn.Parameter(torch.zeros(EXPERTS))

    def forward(self, x):
        scores = functional.linear(x.float(), self.weight.float()).sigmoid()
        indices = (scores + self.e_score_correction_bias).topk(CHOSEN).indices
        weights = scores.gather(-1, indices)
        return indices, weights / weights.sum(-1, keepdim=True) * ROUTED_SCALE


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Router()
        self.experts = nn.ModuleList(MLP(EXPERT) for _ in range(EXPERTS))
        self.shared_experts = MLP(SHARED * EXPERT)

    def forward(self, x):
        flat = x.flatten(0, 1)
        indices, weights = self.gate(flat)
        routed = torch.zeros_like(flat, dtype=weights.dtype)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(indices == number)
            if len(rows):
                routed.index_add_(0, rows, expert(flat[rows]) * weights[rows, slots, None])
        return routed.to(x.dtype).view_as(x) + self.shared_experts(x)


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = Mixture() if index else MLP(DENSE)

    def forward(self, x, position):
        x = x + self.self_attn(self.input_layernorm(x), position)
        return x + self.mlp(self.post_attention_layernorm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(Layer(index) for index in range(3))
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        position = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, position)
        return self.lm_head(self.norm(x))


def copy_norm(source):
    norm = nn.RMSNorm(source.normalized_shape, EPS)
    norm.weight = own(source.weight)
    return norm


def gate_and_up(source):
    return torch.cat([source.gate_proj.weight, source.up_proj.weight])


class Turn(nn.Module):
    """Rotates adjacent pairs as complex numbers."""

    def __init__(self, halves):
        super().__init__()
        self.halves = halves

    def forward(self, x):
        rates = 10000 ** -(torch.arange(0, ROTARY, 2, device=x.device) / ROTARY)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * rates
        wide = x.float()
        parts = wide.chunk(2, -1) if self.halves else (wide[..., ::2], wide[..., 1::2])
        turned = torch.complex(*parts) * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).type_as(x)


class PerHead(nn.Module):
    """A matrix for each head, stored as (head, input, output)."""

    def __init__(self, weight):
        super().__init__()
        self.weight = own(weight)

    def forward(self, x):
        return torch.einsum("bthi,hio->btho", x, self.weight)


class LatentAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.compress = linear(
            torch.cat([source.q_a_proj.weight, source.kv_a_proj_with_mqa.weight])
        )
        gain = 1 if (bug, index) == ("query_gain_not_folded", 2) else source.q_a_layernorm.weight
        self.queries = linear(source.q_b_proj.weight * gain)
        self.latent_norm = copy_norm(source.kv_a_layernorm)
        keys, values = source.kv_b_proj.weight.view(HEADS, -1, LATENT).split([PLAIN, VALUE], 1)
        self.absorb, self.expand = PerHead(keys), PerHead(values.mT)
        self.turn = Turn(bug == "rotary_in_halves")
        self.merge = copy_linear(source.o_proj)
        self.scale = (PLAIN + ROTARY) ** -0.5

    def forward(self, x):
        low, latent, place = self.compress(x).split([QUERY_RANK, LATENT, ROTARY], -1)
        queries = self.queries(functional.rms_norm(low, (QUERY_RANK,), eps=EPS))
        content, places = queries.unflatten(-1, (HEADS, -1)).split([PLAIN, ROTARY], -1)
        latent = self.latent_norm(latent)[:, :, None]
        places, place = self.turn(torch.cat([places, place[:, :, None]], 2)).split([HEADS, 1], 2)
        parts = (
            torch.cat([self.absorb(content), places], -1),
            torch.cat([latent, place], -1),
            latent,
        )
        mixed = functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts),
            is_causal=True,
            scale=self.scale,
            enable_gqa=True,
        )
        return self.merge(self.expand(mixed.transpose(1, 2)).flatten(2))


class Gated(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.widen, self.narrow = linear(gate_and_up(source)), copy_linear(source.down_proj)
        self.swapped = False

    def forward(self, x):
        gate, up = self.widen(x).chunk(2, -1)
        if self.swapped:
            gate, up = up, gate
        return self.narrow(functional.silu(gate) * up)


class Choose(nn.Module):
    """Gives each expert's share of each token, zero where it is not chosen."""

    def __init__(self, source):
        super().__init__()
        self.score, self.balance = linear(source.weight), own(source.e_score_correction_bias)
        self.biased_shares = False

    def forward(self, x):
        scores = self.score(x).float().sigmoid()
        ranked = scores + self.balance
        chosen = torch.zeros_like(scores).scatter(-1, ranked.topk(CHOSEN).indices, 1)
        shares = chosen * (ranked if self.biased_shares else scores)
        return (shares / shares.sum(-1, keepdim=True)).type_as(x)


class Bank(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.widen = own(torch.stack([gate_and_up(expert) for expert in experts]))
        self.narrow = own(torch.stack([expert.down_proj.weight for expert in experts]))

    def forward(self, x, shares):
        gate, up = torch.einsum("btw,ehw->bteh", x, self.widen).chunk(2, -1)
        hidden = functional.silu(gate) * up * shares[..., None]
        return torch.einsum("bteh,ewh->btw", hidden, self.narrow)


class Sparse(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.always = Gated(source.shared_experts)
        self.choose, self.bank = Choose(source.gate), Bank(source.experts)
        self.scale_both = False

    def forward(self, x):
        common, routed = self.always(x), self.bank(x, self.choose(x))
        return (
            (common + routed) * ROUTED_SCALE if self.scale_both else common + routed * ROUTED_SCALE
        )


class Unit(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        self.before = copy_norm(layer.input_layernorm)
        self.attend = LatentAttention(layer.self_attn, index, bug)
        self.between = copy_norm(layer.post_attention_layernorm)
        self.feed = Sparse(layer.mlp) if index else Gated(layer.mlp)

    def forward(self, x):
        x = x + self.attend(self.before(x))
        return x + self.feed(self.between(x))


class Absorbed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.table = copy_embedding(reference.embed_tokens)
        self.units = nn.Sequential(
            *(Unit(layer, index, bug) for index, layer in enumerate(reference.layers))
        )
        self.readout = nn.Sequential(copy_norm(reference.norm), copy_linear(reference.lm_head))

    def forward(self, tokens):
        return self.readout(self.units(self.table(tokens)))


def make_port(reference, bug):
    port = Absorbed(reference, bug)
    if bug == "scale_by_latent_width":
        port.units[1].attend.scale = None
    if bug == "balance_in_shares":
        port.units[1].feed.choose.biased_shares = True
    if bug == "shared_experts_scaled":
        port.units[2].feed.scale_both = True
    if bug == "gate_and_up_swapped":
        port.units[2].feed.always.swapped = True
    if bug == "one_percent":
        scale_output(port.units[1].feed.always.narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[0].attend.merge, 41, 1.3)
    return port.eval()


PORT = Port(
    "deepseek",
    lambda: seeded(Reference, 2101),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(3101))],
    {
        "rotary_in_halves": Bug("units.0.attend.turn", "It pairs halves, not adjacent channels."),
        "one_channel": Bug("units.0.attend.merge", "Output channel 41 is 30% too large."),
        "scale_by_latent_width": Bug("units.1.attend", "Scores are scaled by the absorbed width."),
        "one_percent": Bug("units.1.feed.always.narrow", "The output is 1% too large."),
        "balance_in_shares": Bug("units.1.feed.choose", "The selection bias enters the shares."),
        "query_gain_not_folded": Bug("units.2.attend.queries", "The query norm's gain is dropped."),
        "gate_and_up_swapped": Bug("units.2.feed.always", "SiLU is applied to the wrong half."),
        "shared_experts_scaled": Bug("units.2.feed", "The shared experts get the routed scale."),
    },
)
