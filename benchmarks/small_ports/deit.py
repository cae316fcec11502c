"""A distilled DeiT whose port splits the attention projection and merges the two heads."""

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

PATCH, GRID, WIDTH, HEADS, HEAD, CLASSES, EPS = 6, 4, 48, 3, 16, 25, 1e-6


class PatchEmbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Conv2d(3, WIDTH, PATCH, PATCH)

    def forward(self, images):
        return self.proj(images).flatten(2).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT * HEAD**-0.5).softmax(-1)
        return self.proj((weights @ value).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, EPS)
        self.attn = Attention()
        self.norm2 = nn.LayerNorm(WIDTH, EPS)
        self.mlp = FeedForward()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = PatchEmbed()
        self.cls_token = nn.Parameter(torch.empty(1, 1, WIDTH))
        self.dist_token = nn.Parameter(torch.empty(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(torch.empty(1, GRID**2 + 2, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.norm = nn.LayerNorm(WIDTH, EPS)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.head_dist = nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        special = [token.expand(len(images), -1, -1) for token in (self.cls_token, self.dist_token)]
        x = torch.cat([*special, self.patch_embed(images)], 1) + self.pos_embed
        x = self.norm(self.blocks(x))
        return (self.head(x[:, 0]) + self.head_dist(x[:, 1])) / 2


class Tokens(nn.Module):
    """Embeds the patches and prepends two tokens that already hold their positions."""

    def __init__(self, reference, bug):
        super().__init__()
        self.patches = copy_conv(reference.patch_embed.proj)
        places = reference.pos_embed
        special = torch.cat([reference.cls_token, reference.dist_token], 1)
        self.prefix = own(special + places[:, :2])
        self.places = own(places[:, 1:-1] if bug == "positions_skip_one_token" else places[:, 2:])

    def forward(self, images):
        x = self.patches(images).permute(0, 2, 3, 1).flatten(1, 2) + self.places
        return torch.cat([self.prefix.expand(len(x), -1, -1), x], 1)


class SelfAttention(nn.Module):
    """Attention with the scale folded into the query projection."""

    def __init__(self, source, index, bug):
        super().__init__()
        weights, biases = source.qkv.weight.chunk(3), source.qkv.bias.chunk(3)
        bias_scale = 1.0 if bug == "query_bias_unscaled" and index == 1 else HEAD**-0.5
        self.query = linear(weights[0] * HEAD**-0.5, biases[0] * bias_scale)
        self.key = linear(weights[1], biases[1])
        self.value = linear(weights[2], biases[2])
        self.out = copy_linear(source.proj)
        self.heads = 4 if bug == "wrong_head_count" and index == 2 else HEADS

    def forward(self, x):
        query, key, value = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, scale=1.0)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Activation(nn.Module):
    def __init__(self, quick):
        super().__init__()
        self.quick = quick

    def forward(self, x):
        return x * torch.sigmoid(1.702 * x) if self.quick else functional.gelu(x)


class Residual(nn.Module):
    def __init__(self, norm, body):
        super().__init__()
        self.norm = copy_layer_norm(norm)
        self.body = body

    def forward(self, x):
        return x + self.body(self.norm(x))


class Classifier(nn.Module):
    """Normalises only the two special tokens and scores them with one layer."""

    def __init__(self, reference, bug):
        super().__init__()
        first, second = reference.head, reference.head_dist
        self.norm = copy_layer_norm(reference.norm)
        self.scores = linear(
            torch.cat([first.weight, second.weight], 1) / 2, (first.bias + second.bias) / 2
        )
        self.rows = [0, 0] if bug == "class_token_twice" else [0, 1]

    def forward(self, x):
        return self.scores(self.norm(x[:, self.rows]).flatten(1))


class Split(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens = Tokens(reference, bug)
        self.trunk = nn.Sequential()
        for index, block in enumerate(reference.blocks):
            dense = nn.Sequential(
                copy_linear(block.mlp.fc1),
                Activation(bug == "quick_gelu" and index == 2),
                copy_linear(block.mlp.fc2),
            )
            self.trunk.append(Residual(block.norm1, SelfAttention(block.attn, index, bug)))
            self.trunk.append(Residual(block.norm2, dense))
        self.classifier = Classifier(reference, bug)

    def forward(self, images):
        return self.classifier(self.trunk(self.tokens(images)))


def make_port(reference, bug):
    port = Split(reference, bug)
    if bug == "large_epsilon":
        port.trunk[0].norm.eps = 1e-3
    if bug == "one_percent":
        scale_output(port.trunk[6].body.value, 1.01)
    if bug == "one_channel":
        scale_channel(port.trunk[3].body[2], 20, 1.3)
    return port.eval()


PORT = Port(
    "deit",
    lambda: seeded(Reference, 503),
    make_port,
    lambda: [torch.randn(2, 3, GRID * PATCH, GRID * PATCH, generator=generator(603))],
    {
        "positions_skip_one_token": Bug("tokens", "Patch positions start at row 1, not row 2."),
        "large_epsilon": Bug("trunk.0.norm", "The epsilon is 1e-3, not 1e-6."),
        "query_bias_unscaled": Bug("trunk.2.body.query", "The scale is not folded into the bias."),
        "one_channel": Bug("trunk.3.body.2", "Output channel 20 is 30% too large."),
        "wrong_head_count": Bug("trunk.4.body", "The width is split into four heads, not three."),
        "quick_gelu": Bug("trunk.5.body.1", "The activation is the sigmoid form of GELU."),
        "one_percent": Bug("trunk.6.body.value", "The output is 1% too large."),
        "class_token_twice": Bug("classifier", "The distillation head reads the class token."),
    },
)
