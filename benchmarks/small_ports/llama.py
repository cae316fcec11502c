"""A Llama decoder with grouped queries; the port fuses gate and up and interleaves rotary pairs."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, GROUPS, HEAD_WIDTH, VOCABULARY = 64, 4, 2, 16, 100
EPS, BASE = 1e-6, 10_000.0


class Rotary(nn.Module):
    def forward(self, x):
        frequencies = 1 / BASE ** (torch.arange(0, HEAD_WIDTH, 2, device=x.device) / HEAD_WIDTH)
        angles = torch.outer(torch.arange(x.shape[1], device=x.device), frequencies).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, GROUPS * HEAD_WIDTH, bias=False)
        self.v_proj = nn.Linear(WIDTH, GROUPS * HEAD_WIDTH, bias=False)
        self.o_proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin):
        q, k, v = (
            layer(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, 112, bias=False)
        self.up_proj = nn.Linear(WIDTH, 112, bias=False)
        self.down_proj = nn.Linear(112, WIDTH, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.self_attn = nn.RMSNorm(WIDTH, EPS), Attention()
        self.post_attention_layernorm, self.mlp = nn.RMSNorm(WIDTH, EPS), Perceptron()

    def forward(self, x, cos, sin):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens, self.rotary_emb = nn.Embedding(VOCABULARY, WIDTH), Rotary()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embed_tokens(ids)
        cos, sin = self.rotary_emb(x)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.lm_head(self.norm(x))


class RootMeanSquare(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gain = own(source.weight)
        self.eps = 1e-5 if bug == "wrong_eps" else EPS

    def forward(self, x):
        wide = x.float()
        normed = wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return normed.to(x.dtype) * self.gain


class PairRotation(nn.Module):
    """Rotates neighbouring channels of (batch, tokens, heads, channels), in float32."""

    def __init__(self, bug):
        super().__init__()
        self.base = 500_000.0 if bug == "rotary_base" else BASE

    def forward(self, x):
        frequencies = self.base ** -(torch.arange(0, HEAD_WIDTH, 2, device=x.device) / HEAD_WIDTH)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        even, odd = x[..., 0::2].float(), x[..., 1::2].float()
        pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1)
        return pairs.flatten(-2).to(x.dtype)


def interleave(weight):
    """Reorder each head's rows from two halves to neighbouring pairs."""
    return weight.unflatten(0, (-1, 2, HEAD_WIDTH // 2)).transpose(1, 2).flatten(0, 2)


class GroupedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.wq = linear(interleave(source.q_proj.weight))
        self.wk = linear(interleave(source.k_proj.weight))
        self.wv, self.wo = copy_linear(source.v_proj), copy_linear(source.o_proj)
        self.rotate = PairRotation(bug)
        self.tile = bug == "tiled_groups" and index == 1

    def forward(self, x):
        shape = (*x.shape[:2], -1, HEAD_WIDTH)
        q, k, v = self.wq(x).view(shape), self.wk(x).view(shape), self.wv(x).view(shape)
        q, k = self.rotate(q), self.rotate(k)
        heads = torch.arange(HEADS, device=x.device)
        group = heads % GROUPS if self.tile else heads // (HEADS // GROUPS)
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k[:, :, group].float())
        scores = scores * HEAD_WIDTH**-0.5 + torch.full_like(scores, -torch.inf).triu(1)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).to(x.dtype), v[:, :, group])
        return self.wo(mixed.flatten(2))


class GatedFeed(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        halves = [source.gate_proj.weight, source.up_proj.weight]
        if bug == "swapped_halves" and index == 1:
            halves.reverse()
        self.gate_up, self.down = linear(torch.cat(halves)), copy_linear(source.down_proj)
        gelu = bug == "wrong_activation" and index == 2
        self.activation = functional.gelu if gelu else functional.silu

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.attention_norm = RootMeanSquare(source.input_layernorm, bug)
        self.attention = GroupedAttention(source.self_attn, index, bug)
        self.feed_norm = RootMeanSquare(source.post_attention_layernorm, bug)
        self.feed = GatedFeed(source.mlp, index, bug)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed(self.feed_norm(x))


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens = copy_embedding(reference.embed_tokens)
        self.blocks = nn.Sequential(*(Block(b, i, bug) for i, b in enumerate(reference.layers)))
        self.last_norm = RootMeanSquare(reference.norm, bug)
        self.output = copy_linear(reference.lm_head)

    def forward(self, ids):
        return self.output(self.last_norm(self.blocks(self.tokens(ids))))


def make_port(reference, bug):
    port = Decoder(reference, bug)
    if bug == "unpermuted_keys":
        port.blocks[2].attention.wk = copy_linear(reference.layers[2].self_attn.k_proj)
    if bug == "tied_head":
        port.output = linear(reference.embed_tokens.weight)
    if bug == "one_percent":
        scale_output(port.blocks[1].attention.wq, 1.01)
    if bug == "one_channel":
        scale_channel(port.blocks[0].feed.down, 30, 1.3)
    return port.eval()


PORT = Port(
    "llama",
    lambda: seeded(Reference, 6),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 12), generator=generator(106))],
    {
        "wrong_eps": Bug("blocks.0.attention_norm", "Every norm's eps is 1e-5, not 1e-6."),
        "rotary_base": Bug(
            "blocks.0.attention.rotate", "Every rotary base is 500,000, not 10,000."
        ),
        "one_channel": Bug("blocks.0.feed.down", "Output channel 30 is 30% too large."),
        "one_percent": Bug("blocks.1.attention.wq", "The output is 1% too large."),
        "tiled_groups": Bug("blocks.1.attention", "Key and value heads are tiled, not repeated."),
        "swapped_halves": Bug("blocks.1.feed.gate_up", "The gate and up weights are swapped."),
        "unpermuted_keys": Bug("blocks.2.attention.wk", "The key rows are not interleaved."),
        "wrong_activation": Bug("blocks.2.feed", "The gate uses GELU, not SiLU."),
        "tied_head": Bug("output", "The head has the embedding's weights, not its own."),
    },
)
