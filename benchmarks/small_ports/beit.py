"""A BEiT whose port folds the layer scales into the projections and precomputes the position bias."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

PATCH, GRID, WIDTH, HEADS, HEAD_SIZE, EPS = 4, 4, 48, 3, 16, 1e-6
OFFSETS = (2 * GRID - 1) ** 2


def relative_index():
    """The bias table's row for each pair of tokens; the last three rows serve the class token."""
    cells = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID))
    offsets = cells[:, None] - cells + GRID - 1
    index = functional.pad(offsets[..., 0] * (2 * GRID - 1) + offsets[..., 1], (1, 0, 1, 0))
    index[0], index[:, 0], index[0, 0] = OFFSETS, OFFSETS + 1, OFFSETS + 2
    return index


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.q_bias = nn.Parameter(torch.zeros(WIDTH))
        self.v_bias = nn.Parameter(torch.zeros(WIDTH))
        self.relative_position_table = nn.Parameter(torch.zeros(OFFSETS + 3, HEADS))
        self.register_buffer("relative_position_index", relative_index())
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(x) + torch.cat([self.q_bias, torch.zeros_like(self.v_bias), self.v_bias])
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        bias = self.relative_position_table[self.relative_position_index].permute(2, 0, 1)
        weights = (q * HEAD_SIZE**-0.5 @ k.mT + bias).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, EPS)
        self.attn = Attention()
        self.norm2 = nn.LayerNorm(WIDTH, EPS)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.gamma_1 = nn.Parameter(torch.ones(WIDTH))
        self.gamma_2 = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = x + self.gamma_1 * self.attn(self.norm1(x))
        return x + self.gamma_2 * self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.fc_norm = nn.LayerNorm(WIDTH, EPS)
        self.head = nn.Linear(WIDTH, 28)

    def forward(self, images):
        x = self.patch_embed(images).flatten(2).transpose(1, 2)
        x = self.blocks(torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1))
        return self.head(self.fc_norm(x[:, 1:].mean(1)))


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 36), generator(236)
    for block in reference.blocks:
        block.gamma_1.uniform_(0.1, 0.7, generator=random)
        block.gamma_2.uniform_(0.1, 0.7, generator=random)
    return reference


def scaled(source, gain):
    """A linear layer that computes `gain * source(x)`."""
    return linear(source.weight * gain[:, None], source.bias * gain)


class SelfAttention(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        source = block.attn
        query, key, value = source.qkv.weight.chunk(3)
        self.to_query = linear(query, source.q_bias)
        self.to_key = linear(key)
        self.to_value = linear(value, source.v_bias)
        self.to_output = scaled(source.proj, block.gamma_1)
        bias = source.relative_position_table.T[:, source.relative_position_index]
        self.position_bias = own(
            bias.mT if bug == "transposed_position_bias" and index == 1 else bias
        )
        self.scale = 1.0 if bug == "no_attention_scale" and index == 3 else None

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.to_query, self.to_key, self.to_value)
        )
        mixed = functional.scaled_dot_product_attention(
            q, k, v, self.position_bias, scale=self.scale
        )
        return self.to_output(mixed.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        self.inner = copy_linear(block.mlp[0])
        self.activation = nn.ReLU() if bug == "relu_for_gelu" and index == 2 else nn.GELU()
        self.outer = scaled(block.mlp[2], block.gamma_2)

    def forward(self, x):
        return self.outer(self.activation(self.inner(x)))


class Residual(nn.Module):
    def __init__(self, norm, body):
        super().__init__()
        self.norm, self.body = copy_layer_norm(norm), body

    def forward(self, x):
        return x + self.body(self.norm(x))


class Layer(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        self.attend = Residual(block.norm1, SelfAttention(block, index, bug))
        self.refine = Residual(block.norm2, Dense(block, index, bug))

    def forward(self, x):
        return self.refine(self.attend(x))


class Tokens(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.patches = copy_conv(reference.patch_embed)
        self.start = own(reference.cls_token[0])

    def forward(self, images):
        x = self.patches(images).permute(0, 2, 3, 1).flatten(1, 2)
        return torch.cat([self.start.expand(len(x), -1, -1), x], 1)


class Readout(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.norm = copy_layer_norm(reference.fc_norm)
        self.classes = copy_linear(reference.head)
        self.first = 0 if bug == "class_token_in_mean" else 1

    def forward(self, x):
        return self.classes(self.norm(x[:, self.first :].mean(1)))


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens = Tokens(reference)
        self.encoder = nn.Sequential(
            *(Layer(block, i, bug) for i, block in enumerate(reference.blocks))
        )
        self.readout = Readout(reference, bug)

    def forward(self, images):
        return self.readout(self.encoder(self.tokens(images)))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "no_layer_scale":
        port.encoder[1].refine.body.outer = copy_linear(reference.blocks[1].mlp[2])
    if bug == "dropped_bias":
        port.encoder[0].attend.body.to_query.bias = None
    if bug == "one_percent":
        scale_output(port.encoder[2].attend.body.to_output, 1.01)
    if bug == "one_channel":
        scale_channel(port.tokens.patches, 30, 1.3)
    return port.eval()


PORT = Port(
    "beit",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 16, 16, generator=generator(136))],
    {
        "one_channel": Bug("tokens.patches", "Output channel 30 is 30% too large."),
        "dropped_bias": Bug(
            "encoder.0.attend.body.to_query", "The separately stored bias is dropped."
        ),
        "transposed_position_bias": Bug(
            "encoder.1.attend.body", "The position bias is transposed."
        ),
        "no_layer_scale": Bug("encoder.1.refine.body.outer", "The layer scale is not folded in."),
        "one_percent": Bug("encoder.2.attend.body.to_output", "The output is 1% too large."),
        "relu_for_gelu": Bug("encoder.2.refine.body.activation", "It is ReLU, not GELU."),
        "no_attention_scale": Bug("encoder.3.attend.body", "The scores are not scaled."),
        "class_token_in_mean": Bug("readout", "The mean includes the class token."),
    },
)
