"""A Qwen3 decoder whose port fuses projections and adds each residual inside the next norm."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import FeedForward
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

WIDTH, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 48, 4, 2, 16, 112, 96
THETA, EPS = 1e6, 1e-6


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, HEADS * HEAD_SIZE, bias=False)
        self.k_proj = nn.Linear(WIDTH, KV_HEADS * HEAD_SIZE, bias=False)
        self.v_proj = nn.Linear(WIDTH, KV_HEADS * HEAD_SIZE, bias=False)
        self.o_proj = nn.Linear(HEADS * HEAD_SIZE, WIDTH, bias=False)
        self.q_norm = nn.RMSNorm(HEAD_SIZE, EPS)
        self.k_norm = nn.RMSNorm(HEAD_SIZE, EPS)

    def forward(self, x, cos, sin, mask):
        shape = (*x.shape[:2], -1, HEAD_SIZE)
        q = self.q_norm(self.q_proj(x).view(shape)).transpose(1, 2)
        k = self.k_norm(self.k_proj(x).view(shape)).transpose(1, 2)
        v = self.v_proj(x).view(shape).transpose(1, 2)
        q, k = (part * cos + rotate_half(part) * sin for part in (q, k))
        k, v = (part.repeat_interleave(HEADS // KV_HEADS, 1) for part in (k, v))
        weights = (q @ k.mT * HEAD_SIZE**-0.5 + mask).softmax(-1)
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.self_attn = Attention()
        self.post_attention_layernorm = nn.RMSNorm(WIDTH, EPS)
        self.mlp = FeedForward(WIDTH, HIDDEN)

    def forward(self, x, cos, sin, mask):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x, length = self.embed_tokens(tokens), tokens.shape[1]
        angles = torch.arange(length)[:, None] / THETA ** (
            torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE
        )
        angles = torch.cat([angles, angles], -1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        mask = x.new_full((length, length), -torch.inf).triu(1)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return self.lm_head(self.norm(x))


@torch.no_grad()
def make_reference():
    reference = seeded(Reference, 31)
    reference.embed_tokens.weight *= 0.4  # Qwen3 initialises it with a deviation of 0.02.
    return reference


class Norm(nn.Module):
    """RMS norm in float32. Given a residual, it adds that first and returns the sum too."""

    def __init__(self, source):
        super().__init__()
        self.gain, self.eps = own(source.weight), source.eps

    def forward(self, x, residual=None):
        total = x.float() if residual is None else x.float() + residual.float()
        normed = total * (total.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        normed = (normed * self.gain.float()).to(x.dtype)
        return normed if residual is None else (normed, total.to(x.dtype))


def rotate(x, positions):
    """Rotary embedding, in float32, of a (tokens, heads, head size) tensor."""
    rates = THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = positions[:, None, None] * rates
    cos, sin = angles.cos(), angles.sin()
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class PackedAttention(nn.Module):
    """Attention over sequences that lie end to end on one axis."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.qkv = linear(
            torch.cat([source.q_proj.weight, source.k_proj.weight, source.v_proj.weight])
        )
        self.query_norm, self.key_norm = Norm(source.q_norm), Norm(source.k_norm)
        self.out = copy_linear(source.o_proj)
        self.plain_keys = bug == "keys_not_rotated" and index == 1
        self.leak = bug == "mask_joins_sequences" and index == 2
        self.scale = (WIDTH // HEADS if bug == "scale_from_width" else HEAD_SIZE) ** -0.5

    def forward(self, x, positions):
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_SIZE)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = rotate(self.query_norm(q), positions), self.key_norm(k)
        if not self.plain_keys:
            k = rotate(k, positions)
        sequence = (positions == 0).cumsum(0)
        allowed = sequence[:, None] == sequence
        if self.leak:
            allowed = torch.ones_like(allowed)
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, allowed.tril(), scale=self.scale, enable_gqa=True
        )
        return self.out(mixed[0].transpose(0, 1).flatten(1))


class Gated(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        parts = [source.gate_proj.weight, source.up_proj.weight]
        if bug == "swapped_gate_and_up" and index == 3:
            parts.reverse()
        self.gate_up = linear(torch.cat(parts))
        self.down = copy_linear(source.down_proj)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.attention_norm = Norm(source.input_layernorm)
        self.attention = PackedAttention(source.self_attn, index, bug)
        self.gated_norm = Norm(source.post_attention_layernorm)
        self.gated = Gated(source.mlp, index, bug)

    def forward(self, x, residual, positions):
        if residual is None:
            x, residual = self.attention_norm(x), x
        else:
            x, residual = self.attention_norm(x, residual)
        x, residual = self.gated_norm(self.attention(x, positions), residual)
        return self.gated(x), residual


class Served(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.table = copy_embedding(reference.embed_tokens)
        self.blocks = nn.ModuleList(
            Block(layer, i, bug) for i, layer in enumerate(reference.layers)
        )
        self.last_norm = Norm(reference.norm)
        self.logits = copy_linear(reference.lm_head)

    def forward(self, tokens):
        batch, length = tokens.shape
        positions = torch.arange(length).repeat(batch)
        x, residual = self.table(tokens.flatten()), None
        for block in self.blocks:
            x, residual = block(x, residual, positions)
        x, _ = self.last_norm(x, residual)
        return self.logits(x).view(batch, length, -1)


def make_port(reference, bug):
    port = Served(reference, bug)
    if bug == "wrong_eps":
        port.blocks[0].attention_norm.eps = 1e-5
    if bug == "neighbour_weights":
        port.blocks[3].attention.key_norm = Norm(reference.layers[2].self_attn.k_norm)
    if bug == "one_percent":
        scale_output(port.blocks[2].gated.down, 1.01)
    if bug == "one_channel":
        scale_channel(port.blocks[1].attention.qkv, 70, 1.3)
    return port.eval()


PORT = Port(
    "qwen3",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 14), generator=generator(131))],
    {
        "wrong_eps": Bug("blocks.0.attention_norm", "The eps is 1e-5, not 1e-6."),
        "scale_from_width": Bug(
            "blocks.0.attention", "Scores are scaled by width / heads, not head size."
        ),
        "one_channel": Bug("blocks.1.attention.qkv", "Output channel 70, a key, is 30% too large."),
        "keys_not_rotated": Bug("blocks.1.attention", "The keys do not get the rotary embedding."),
        "mask_joins_sequences": Bug("blocks.2.attention", "The second sequence can see the first."),
        "one_percent": Bug("blocks.2.gated.down", "The output is 1% too large."),
        "neighbour_weights": Bug(
            "blocks.3.attention.key_norm", "It has the previous block's gain."
        ),
        "swapped_gate_and_up": Bug("blocks.3.gated.gate_up", "The gate and up halves are swapped."),
    },
)
