"""A vision transformer whose port fuses q, k and v and embeds patches with a linear layer."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, HEADS, PATCH, SIDE = 48, 4, 4, 16


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        return self.output((weights @ v).transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layernorm_before = nn.LayerNorm(WIDTH, 1e-6)
        self.attention = SelfAttention()
        self.layernorm_after = nn.LayerNorm(WIDTH, 1e-6)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.layernorm_before(x))
        return x + self.mlp(self.layernorm_after(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.class_token = nn.Parameter(torch.empty(1, WIDTH))
        self.positions = nn.Parameter(torch.empty((SIDE // PATCH) ** 2 + 1, WIDTH))
        self.encoder = nn.Sequential(*(EncoderLayer() for _ in range(3)))
        self.layernorm = nn.LayerNorm(WIDTH, 1e-6)
        self.classifier = nn.Linear(WIDTH, 20)

    def forward(self, images):
        x = self.projection(images).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1) + self.positions
        return self.classifier(self.layernorm(self.encoder(x))[:, 0])


class Tokenizer(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        weight = reference.projection.weight
        if bug != "patch_order":
            weight = weight.permute(0, 2, 3, 1)
        self.embed = linear(weight.flatten(1), reference.projection.bias)
        self.summary = own(reference.class_token + reference.positions[:1])
        if bug == "class_token_position":
            self.summary = own(reference.class_token)
        self.grid = own(reference.positions[1:])

    def forward(self, images):
        patches = images.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH).permute(0, 2, 3, 4, 5, 1)
        x = self.embed(patches.flatten(3).flatten(1, 2)) + self.grid
        return torch.cat([self.summary.expand(len(x), 1, -1), x], 1)


class FusedAttention(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        parts = [source.query, source.key, source.value]
        if bug == "swapped_key_value" and index == 1:
            parts = [source.query, source.value, source.key]
        self.qkv = linear(torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts]))
        self.merge = copy_linear(source.output)
        self.scale = (WIDTH if bug == "wrong_scale" else WIDTH // HEADS) ** -0.5

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm1 = copy_layer_norm(source.layernorm_before)
        self.mix = FusedAttention(source.attention, index, bug)
        self.norm2 = copy_layer_norm(source.layernorm_after)
        self.up, self.down = copy_linear(source.mlp[0]), copy_linear(source.mlp[2])
        self.quick = bug == "quick_gelu"

    def forward(self, x):
        x = x + self.mix(self.norm1(x))
        y = self.up(self.norm2(x))
        return x + self.down(y * (1.702 * y).sigmoid() if self.quick else functional.gelu(y))


class Fused(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens = Tokenizer(reference, bug)
        self.blocks = nn.ModuleList(Block(b, i, bug) for i, b in enumerate(reference.encoder))
        self.head = nn.Sequential(
            copy_layer_norm(reference.layernorm), copy_linear(reference.classifier)
        )
        self.average = bug == "mean_pooling"

    def forward(self, images):
        x = self.tokens(images)
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, 1:].mean(1) if self.average else x[:, 0])


def make_port(reference, bug):
    port = Fused(reference, bug)
    if bug == "transposed_weight":
        port.blocks[2].mix.merge.weight = own(port.blocks[2].mix.merge.weight.T)
    if bug == "one_percent":
        scale_output(port.blocks[1].down, 1.01)
    if bug == "one_channel":
        scale_channel(port.blocks[2].up, 17, 1.3)
    return port.eval()


PORT = Port(
    "vit",
    lambda: seeded(Reference, 3),
    make_port,
    lambda: [torch.randn(2, 3, SIDE, SIDE, generator=generator(103))],
    {
        "patch_order": Bug("tokens.embed", "The weight is channels-first, the patches are not."),
        "class_token_position": Bug("tokens", "The class token gets no position embedding."),
        "wrong_scale": Bug("blocks.0.mix", "Every block scales scores by model, not head, width."),
        "quick_gelu": Bug("blocks.0", "Every block uses the sigmoid approximation of GELU."),
        "swapped_key_value": Bug("blocks.1.mix.qkv", "The weights are fused as q, v, k."),
        "one_percent": Bug("blocks.1.down", "The output is 1% too large."),
        "transposed_weight": Bug("blocks.2.mix.merge", "The square weight is transposed."),
        "one_channel": Bug("blocks.2.up", "Output channel 17 is 30% too large."),
        "mean_pooling": Bug("", "The head gets the mean of the patches, not the class token."),
    },
)
