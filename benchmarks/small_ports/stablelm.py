"""A StableLM 2 with parallel blocks, whose port fuses projections and rotates adjacent channels."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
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

WORDS, WIDTH, HIDDEN, HEADS, GROUPS, HEAD, ROTARY = 120, 96, 160, 4, 2, 24, 6
BASE, EPS = 10000.0, 1e-5


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        rates = BASE ** -(torch.arange(0, ROTARY, 2) / ROTARY)
        angles = torch.outer(torch.arange(x.shape[1]), rates).repeat(1, 2)
        return angles.cos().to(x), angles.sin().to(x)


def rotate_part(x, cos, sin):
    turned, kept = x[..., :ROTARY], x[..., ROTARY:]
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, kept], -1)


class LayerNormPerHead(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(HEAD, EPS, bias=False) for _ in range(heads))

    def forward(self, x):
        heads = zip(self.norms, x.split(1, 1), strict=True)
        return torch.cat([norm(head) for norm, head in heads], 1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.k_proj = nn.Linear(WIDTH, GROUPS * HEAD, bias=False)
        self.v_proj = nn.Linear(WIDTH, GROUPS * HEAD, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.q_layernorm = LayerNormPerHead(HEADS)
        self.k_layernorm = LayerNormPerHead(GROUPS)

    def forward(self, x, mask, cos, sin):
        query, key, value = (
            layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query = rotate_part(self.q_layernorm(query), cos, sin)
        key = rotate_part(self.k_layernorm(key), cos, sin)
        key, value = (part.repeat_interleave(HEADS // GROUPS, 1) for part in (key, value))
        weights = (query @ key.mT / HEAD**0.5 + mask).softmax(-1)
        return self.o_proj((weights @ value).transpose(1, 2).flatten(2))


class DecoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.mlp = FeedForward(WIDTH, HIDDEN)

    def forward(self, x, mask, cos, sin):
        normed = self.input_layernorm(x)
        return x + self.self_attn(normed, mask, cos, sin) + self.mlp(normed)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(WORDS, WIDTH)
        self.rotary_emb = RotaryEmbedding()
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH, EPS)

    def forward(self, tokens):
        x = self.embed_tokens(tokens)
        cos, sin = self.rotary_emb(x)
        mask = x.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        for layer in self.layers:
            x = layer(x, mask, cos, sin)
        return self.norm(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Model()
        self.lm_head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        return self.lm_head(self.model(tokens))


def paired_order():
    """The order of a head's channels that puts each rotated pair side by side."""
    pairs = torch.arange(ROTARY).view(2, -1).T.flatten()
    return torch.cat([pairs, torch.arange(ROTARY, HEAD)])


class HeadNorm(nn.Module):
    """Normalises all query and key heads at once, each with its own gain."""

    def __init__(self, source, index, bug):
        super().__init__()
        norms = [*source.q_layernorm.norms, *source.k_layernorm.norms]
        gains = torch.stack([norm.weight for norm in norms])
        if bug != "gains_not_permuted" or index != 1:
            gains = gains[:, paired_order()]
        self.gains = own(gains)

    def forward(self, x):
        return functional.layer_norm(x, (HEAD,), eps=EPS) * self.gains


class PairRotation(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.span = HEAD if bug == "rates_from_whole_head" else ROTARY

    def forward(self, x):
        rates = BASE ** -(torch.arange(0, ROTARY, 2) / self.span)
        angles = torch.arange(x.shape[1])[:, None, None] * rates
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        even, odd = x[..., 0:ROTARY:2], x[..., 1:ROTARY:2]
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        return torch.cat([turned.flatten(-2), x[..., ROTARY:]], -1)


class Mixer(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        rows = torch.cat([source.q_proj.weight, source.k_proj.weight]).view(-1, HEAD, WIDTH)
        self.packed = linear(
            torch.cat([rows[:, paired_order()].flatten(0, 1), source.v_proj.weight])
        )
        self.head_norm = HeadNorm(source, index, bug)
        self.rotation = PairRotation(bug)
        self.merge = copy_linear(source.o_proj)
        self.tiled = bug == "groups_tiled" and index == 2

    def forward(self, x):
        heads = self.packed(x).unflatten(-1, (-1, HEAD))
        turned = self.rotation(self.head_norm(heads[:, :, :-GROUPS]))
        query, key = turned.transpose(1, 2).split([HEADS, GROUPS], 1)
        value = heads[:, :, -GROUPS:].transpose(1, 2)
        numbers = torch.arange(HEADS)
        group = numbers % GROUPS if self.tiled else numbers // (HEADS // GROUPS)
        mixed = functional.scaled_dot_product_attention(
            query, key[:, group], value[:, group], is_causal=True
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        halves = [source.up_proj.weight, source.gate_proj.weight]
        if bug == "gate_and_up_swapped" and index == 3:
            halves.reverse()
        self.widen = linear(torch.cat(halves))
        self.narrow = copy_linear(source.down_proj)

    def forward(self, x):
        value, gate = self.widen(x).chunk(2, -1)
        return self.narrow(value * functional.silu(gate))


class Stage(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(source.input_layernorm)
        self.mixer = Mixer(source.self_attn, index, bug)
        self.gated = Gated(source.mlp, index, bug)
        self.sequential = bug == "sequential_residual" and index == 1

    def forward(self, x):
        normed = self.norm(x)
        x = x + self.mixer(normed)
        return x + self.gated(self.norm(x) if self.sequential else normed)


class Fused(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        model = reference.model
        self.words = copy_embedding(model.embed_tokens)
        self.stages = nn.Sequential(
            *(Stage(layer, index, bug) for index, layer in enumerate(model.layers))
        )
        self.readout = nn.Sequential(copy_layer_norm(model.norm), copy_linear(reference.lm_head))

    def forward(self, tokens):
        return self.readout(self.stages(self.words(tokens)))


def make_port(reference, bug):
    port = Fused(reference, bug)
    if bug == "last_norm_without_bias":
        port.readout[0].bias = None
    if bug == "one_percent":
        scale_output(port.stages[2].gated.narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[0].mixer.merge, 41, 1.3)
    return port.eval()


PORT = Port(
    "stablelm",
    lambda: seeded(Reference, 501),
    make_port,
    lambda: [torch.randint(WORDS, (2, 18), generator=generator(601))],
    {
        "rates_from_whole_head": Bug(
            "stages.0.mixer.rotation", "The rates use the head's width, not the rotated width."
        ),
        "one_channel": Bug("stages.0.mixer.merge", "Output channel 41 is 30% too large."),
        "gains_not_permuted": Bug(
            "stages.1.mixer.head_norm", "The gains are not permuted with the rotary rows."
        ),
        "sequential_residual": Bug("stages.1", "The two branches run in turn, not in parallel."),
        "groups_tiled": Bug("stages.2.mixer", "Key and value heads are tiled, not interleaved."),
        "one_percent": Bug("stages.2.gated.narrow", "The output is 1% too large."),
        "gate_and_up_swapped": Bug("stages.3.gated.widen", "The fused halves are swapped."),
        "last_norm_without_bias": Bug("readout.0", "The norm's bias is not loaded."),
    },
)
