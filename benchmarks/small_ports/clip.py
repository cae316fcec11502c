"""A CLIP model whose port runs the text tower first and embeds patches with a linear layer."""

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
    own,
    scale_channel,
    scale_output,
    seeded,
)

HEADS, END = 4, 99


class QuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class ResidualBlock(nn.Module):
    def __init__(self, width, causal):
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, HEADS, batch_first=True)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), QuickGelu(), nn.Linear(2 * width, width)
        )
        self.register_buffer(
            "mask", torch.ones(10, 10, dtype=torch.bool).triu(1) if causal else None
        )

    def forward(self, x):
        y = self.ln_1(x)
        x = x + self.attn(y, y, y, attn_mask=self.mask, need_weights=False)[0]
        return x + self.mlp(self.ln_2(x))


class Visual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 48, 4, 4, bias=False)
        self.class_embedding = nn.Parameter(torch.zeros(1, 48))
        self.positional_embedding = nn.Parameter(torch.zeros(17, 48))
        self.ln_pre = nn.LayerNorm(48)
        self.resblocks = nn.Sequential(*(ResidualBlock(48, False) for _ in range(3)))
        self.ln_post = nn.LayerNorm(48)
        self.proj = nn.Parameter(torch.zeros(48, 32))

    def forward(self, images):
        x = self.conv1(images).flatten(2).mT
        x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], 1)
        x = self.resblocks(self.ln_pre(x + self.positional_embedding))
        return self.ln_post(x[:, 0]) @ self.proj


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = Visual()
        self.token_embedding = nn.Embedding(END + 1, 32)
        self.positional_embedding = nn.Parameter(torch.zeros(10, 32))
        self.resblocks = nn.Sequential(*(ResidualBlock(32, True) for _ in range(3)))
        self.ln_final = nn.LayerNorm(32)
        self.text_projection = nn.Parameter(torch.zeros(32, 32))

    def forward(self, images, tokens):
        image = self.visual(images)
        x = self.ln_final(self.resblocks(self.token_embedding(tokens) + self.positional_embedding))
        text = x[torch.arange(len(x)), tokens.argmax(1)] @ self.text_projection
        image, text = (y / y.norm(dim=1, keepdim=True) for y in (image, text))
        return image, text, 14.3 * image @ text.T


class Attention(nn.Module):
    """The scale of the scores is folded into the query layer."""

    def __init__(self, source, causal):
        super().__init__()
        weights, biases = source.in_proj_weight.chunk(3), source.in_proj_bias.chunk(3)
        self.query, self.key, self.value = map(linear, weights, biases)
        scale_output(self.query, source.head_dim**-0.5)
        self.out = copy_linear(source.out_proj)
        self.causal = causal

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        x = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=1.0)
        return self.out(x.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.up, self.down = copy_linear(source[0]), copy_linear(source[2])
        self.exact_gelu = False

    def forward(self, x):
        x = self.up(x)
        return self.down(functional.gelu(x) if self.exact_gelu else x * (1.702 * x).sigmoid())


class Layer(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first_norm = copy_layer_norm(source.ln_1)
        self.attention = Attention(source.attn, source.mask is not None)
        self.second_norm = copy_layer_norm(source.ln_2)
        self.dense = Dense(source.mlp)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.dense(self.second_norm(x))


class ImageTower(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.patches = linear(source.conv1.weight.permute(0, 2, 3, 1).flatten(1))
        self.summary = own(source.class_embedding + source.positional_embedding[:1])
        self.positions = own(source.positional_embedding[1:])
        self.first_norm = copy_layer_norm(source.ln_pre)
        self.layers = nn.Sequential(*map(Layer, source.resblocks))
        self.last_norm = copy_layer_norm(source.ln_post)
        self.project = linear(source.proj.T)

    def forward(self, images):
        patches = images.unfold(2, 4, 4).unfold(3, 4, 4).movedim(1, -1).flatten(3).flatten(1, 2)
        x = self.patches(patches) + self.positions
        x = self.first_norm(torch.cat([self.summary.expand(len(x), 1, -1), x], 1))
        return self.project(self.last_norm(self.layers(x))[:, 0])


class TextTower(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.words = copy_embedding(source.token_embedding)
        self.positions = own(source.positional_embedding)
        self.layers = nn.Sequential(*map(Layer, source.resblocks))
        self.last_norm = copy_layer_norm(source.ln_final)
        weight = source.text_projection
        self.project = linear(weight if bug == "transposed_weight" else weight.T)
        self.pool_last = bug == "pools_last_token"

    def forward(self, tokens):
        x = self.last_norm(self.layers(self.words(tokens) + self.positions))
        return self.project(x[:, -1] if self.pool_last else x[tokens == END])


class TwoTowers(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.text = TextTower(reference, bug)
        self.image = ImageTower(reference.visual)

    def forward(self, images, tokens):
        text = functional.normalize(self.text(tokens))
        image = functional.normalize(self.image(images))
        return image, text, functional.linear(image, text) * 14.3


def make_port(reference, bug):
    port = TwoTowers(reference, bug)
    if bug == "wrong_eps":
        port.text.layers[0].first_norm.eps = 1e-3
    if bug == "not_causal":
        port.text.layers[1].attention.causal = False
    if bug == "patch_layout":
        port.image.patches = linear(reference.visual.conv1.weight.flatten(1))
    if bug == "exact_gelu":
        port.image.layers[1].dense.exact_gelu = True
    if bug == "one_percent":
        scale_output(port.image.layers[2].attention.key, 1.01)
    if bug == "one_channel":
        scale_channel(port.text.layers[2].dense.down, 4, 1.3)
    return port.eval()


def make_inputs():
    random = generator(127)
    tokens = torch.randint(1, END, (2, 10), generator=random)
    tokens[0, 9], tokens[1, 6], tokens[1, 7:] = END, END, 0
    return [torch.randn(2, 3, 16, 16, generator=random), tokens]


PORT = Port(
    "clip",
    lambda: seeded(Reference, 27),
    make_port,
    make_inputs,
    {
        "wrong_eps": Bug("text.layers.0.first_norm", "The eps is 1e-3, not 1e-5."),
        "not_causal": Bug("text.layers.1.attention", "The causal mask is missing."),
        "one_channel": Bug("text.layers.2.dense.down", "Output channel 4 is 30% too large."),
        "pools_last_token": Bug("text", "It pools the last position, not the end token."),
        "transposed_weight": Bug("text.project", "The square weight is transposed."),
        "patch_layout": Bug("image.patches", "The weight is flattened channels-first."),
        "exact_gelu": Bug("image.layers.1.dense", "The activation is exact GELU, not quick GELU."),
        "one_percent": Bug("image.layers.2.attention.key", "The output is 1% too large."),
    },
)
