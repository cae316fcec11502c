"""A GPT-NeoX decoder whose port splits the per-head fused qkv weight into three layers."""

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
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, HEAD_SIZE, ROTARY_SIZE, VOCABULARY = 64, 4, 16, 4, 80


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key_value = nn.Linear(WIDTH, 3 * WIDTH)
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (
            self.query_key_value(x).view(batch, length, HEADS, -1).transpose(1, 2).chunk(3, -1)
        )
        rates = 10000 ** -(torch.arange(0, ROTARY_SIZE, 2) / ROTARY_SIZE)
        angles = (torch.arange(length)[:, None] * rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def rotate(part):
            turned, kept = part[..., :ROTARY_SIZE], part[..., ROTARY_SIZE:]
            first, second = turned.chunk(2, -1)
            return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, kept], -1)

        scores = rotate(q) @ rotate(k).mT * HEAD_SIZE**-0.5
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.inf).softmax(-1)
        return self.dense((weights @ v).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense_h_to_4h = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU()
        self.dense_4h_to_h = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.dense_4h_to_h(self.act(self.dense_h_to_4h(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(WIDTH)
        self.post_attention_layernorm = nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = FeedForward()

    def forward(self, x):
        attended = self.attention(self.input_layernorm(x))
        return self.mlp(self.post_attention_layernorm(x)) + attended + x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_in = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.embed_out = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_in(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.embed_out(self.final_layer_norm(x))


def split(fused, per_head=True):
    """The query, key and value layers of a layer whose rows are ordered by head, then by part."""
    rows = torch.arange(3 * WIDTH)
    if per_head:
        rows = rows.view(HEADS, 3, HEAD_SIZE).transpose(0, 1)
    return [linear(fused.weight[part], fused.bias[part]) for part in rows.reshape(3, WIDTH)]


def rotate_start(x):
    """Rotate the first channels of each head as complex numbers, in float32."""
    half = ROTARY_SIZE // 2
    angles = torch.outer(torch.arange(x.shape[2]).float(), 1e-4 ** (torch.arange(half) / half))
    real, imaginary, rest = x.float().split([half, half, HEAD_SIZE - ROTARY_SIZE], -1)
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag, rest], -1).to(x.dtype)


class SplitAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        per_head = not (bug == "qkv_split_in_thirds" and index == 1)
        self.wq, self.wk, self.wv = split(source.query_key_value, per_head)
        self.wo = copy_linear(source.dense)
        self.lookahead = 1 if bug == "mask_off_by_one" and index == 3 else 0

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.wq, self.wk, self.wv)
        )
        allowed = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self.lookahead)
        mixed = functional.scaled_dot_product_attention(
            rotate_start(q), rotate_start(k), v, allowed
        )
        return self.wo(mixed.transpose(1, 2).flatten(2))


class Branch(nn.Module):
    """The feed-forward branch, with its norm."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(source.post_attention_layernorm)
        self.up = copy_linear(source.mlp.dense_h_to_4h)
        self.down = copy_linear(source.mlp.dense_4h_to_h)
        self.quick = bug == "quick_gelu" and index == 0

    def forward(self, x):
        x = self.up(self.norm(x))
        return self.down(x * (1.702 * x).sigmoid() if self.quick else functional.gelu(x))


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.attn_norm = copy_layer_norm(source.input_layernorm)
        self.attn = SplitAttention(source.attention, index, bug)
        self.ffn = Branch(source, index, bug)
        self.normed_skip = bug == "residual_after_norm" and index == 2

    def forward(self, x):
        normed = self.attn_norm(x)
        return (normed if self.normed_skip else x) + self.attn(normed) + self.ffn(x)


class Converted(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.token_embedding = copy_embedding(reference.embed_in)
        self.blk = nn.Sequential(
            *(Block(layer, i, bug) for i, layer in enumerate(reference.layers))
        )
        self.output_norm = copy_layer_norm(reference.final_layer_norm)
        self.output = copy_linear(reference.embed_out)

    def forward(self, tokens):
        return self.output(self.output_norm(self.blk(self.token_embedding(tokens))))


def make_port(reference, bug):
    port = Converted(reference, bug)
    if bug == "transposed_weight":
        attention = port.blk[2].attn
        attention.wo = linear(attention.wo.weight.T, attention.wo.bias)
    if bug == "dropped_bias":
        port.output_norm.bias = None
    if bug == "one_percent":
        scale_output(port.blk[1].attn.wv, 1.01)
    if bug == "one_channel":
        scale_channel(port.blk[3].ffn.up, 41, 0.7)
    return port.eval()


PORT = Port(
    "neox",
    lambda: seeded(Reference, 32),
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 12), generator=generator(132))],
    {
        "quick_gelu": Bug("blk.0.ffn", "The activation is the sigmoid approximation of GELU."),
        "qkv_split_in_thirds": Bug(
            "blk.1.attn.wq", "The fused weight is cut in thirds, not per head."
        ),
        "one_percent": Bug("blk.1.attn.wv", "The output is 1% too large."),
        "transposed_weight": Bug("blk.2.attn.wo", "The square weight is transposed."),
        "residual_after_norm": Bug("blk.2", "The residual is taken after the attention norm."),
        "mask_off_by_one": Bug("blk.3.attn", "Each token can see the next one."),
        "one_channel": Bug("blk.3.ffn.up", "Output channel 41 is 30% too small."),
        "dropped_bias": Bug("output_norm", "The bias is dropped."),
    },
)
