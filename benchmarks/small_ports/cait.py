"""A CaiT whose port folds layer scales into projections and mixes heads with convolutions."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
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

PATCH, GRID, WIDTH, HEADS, HEAD, EPS = 4, 4, 48, 4, 12, 1e-6


def split_heads(x):
    return x.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class TalkingHeadAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj_l = nn.Linear(HEADS, HEADS)
        self.proj_w = nn.Linear(HEADS, HEADS)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = map(split_heads, self.qkv(x).chunk(3, -1))
        scores = (query * HEAD**-0.5) @ key.mT
        scores = self.proj_l(scores.permute(0, 2, 3, 1)).permute(0, 3, 1, 2).softmax(-1)
        scores = self.proj_w(scores.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.proj((scores @ value).transpose(1, 2).flatten(2))


class ClassAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH)
        self.k = nn.Linear(WIDTH, WIDTH)
        self.v = nn.Linear(WIDTH, WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = map(split_heads, (self.q(x[:, :1]), self.k(x), self.v(x)))
        scores = ((query * HEAD**-0.5) @ key.mT).softmax(-1)
        return self.proj((scores @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, EPS)
        self.attn = attention
        self.norm2 = nn.LayerNorm(WIDTH, EPS)
        self.mlp = FeedForward()
        self.gamma_1 = nn.Parameter(torch.empty(WIDTH))
        self.gamma_2 = nn.Parameter(torch.empty(WIDTH))

    def forward(self, x):
        x = x + self.gamma_1 * self.attn(self.norm1(x))
        return x + self.gamma_2 * self.mlp(self.norm2(x))


class ClassBlock(Block):
    def forward(self, x, token):
        token = token + self.gamma_1 * self.attn(self.norm1(torch.cat([token, x], 1)))
        return token + self.gamma_2 * self.mlp(self.norm2(token))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.pos_embed = nn.Parameter(torch.empty(1, GRID * GRID, WIDTH))
        self.cls_token = nn.Parameter(torch.empty(1, 1, WIDTH))
        self.blocks = nn.Sequential(*(Block(TalkingHeadAttention()) for _ in range(2)))
        self.blocks_token_only = nn.ModuleList(ClassBlock(ClassAttention()) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH, EPS)
        self.head = nn.Linear(WIDTH, 24)

    def forward(self, images):
        x = self.blocks(self.patch_embed(images).flatten(2).transpose(1, 2) + self.pos_embed)
        token = self.cls_token.expand(len(x), -1, -1)
        for block in self.blocks_token_only:
            token = block(x, token)
        return self.head(self.norm(torch.cat([token, x], 1))[:, 0])


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 702), generator(2702)
    for name, weight in reference.named_parameters():
        if "gamma" in name:
            weight.uniform_(0.1, 0.6, generator=random)
    return reference


def scaled(source, gain):
    return linear(source.weight * gain[:, None], source.bias * gain)


class Tokens(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.cut = copy_conv(reference.patch_embed)
        grid = reference.pos_embed.reshape(GRID, GRID, WIDTH)
        self.places = own(grid.permute(2, 1, 0) if bug == "grid_swapped" else grid.permute(2, 0, 1))

    def forward(self, images):
        return (self.cut(images) + self.places).flatten(2).mT


class Talk(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        attention = source.attn
        weights, biases = attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3)
        before, after = attention.proj_l, attention.proj_w
        mixing = before.weight.T if bug == "head_mix_transposed" and index == 1 else before.weight
        self.norm = copy_layer_norm(source.norm1)
        self.query = linear(weights[0] * HEAD**-0.5, biases[0] * HEAD**-0.5)
        self.key = linear(weights[1], biases[1])
        self.value = linear(weights[2], biases[2])
        self.mix_scores = conv(mixing[..., None, None], before.bias)
        self.mix_weights = conv(after.weight[..., None, None], after.bias)
        self.out = scaled(attention.proj, source.gamma_1)
        self.late_softmax = bug == "softmax_after_mixing" and index == 0

    def forward(self, x):
        normed = self.norm(x)
        query, key, value = (split_heads(f(normed)) for f in (self.query, self.key, self.value))
        scores = self.mix_scores(query @ key.mT)
        if self.late_softmax:
            weights = self.mix_weights(scores).softmax(-1)
        else:
            weights = self.mix_weights(scores.softmax(-1))
        return x + self.out(
            torch.einsum("bhst,bthd->bshd", weights, value.movedim(1, 2)).flatten(2)
        )


class Widen(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.norm = copy_layer_norm(source.norm2)
        self.up = copy_linear(source.mlp.fc1)
        self.down = scaled(source.mlp.fc2, source.gamma_2)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Read(nn.Module):
    """Updates one summary vector for each image from the patches."""

    def __init__(self, source, index, bug):
        super().__init__()
        attention = source.attn
        self.norm = copy_layer_norm(source.norm1)
        self.query = copy_linear(attention.q)
        self.key_value = linear(
            torch.cat([attention.k.weight, attention.v.weight]),
            torch.cat([attention.k.bias, attention.v.bias]),
        )
        self.out = scaled(attention.proj, source.gamma_1)
        self.widen = Widen(source)
        self.first_key = 1 if bug == "class_token_not_attended" and index == 1 else 0

    def forward(self, summary, patches):
        normed = self.norm(torch.cat([summary[:, None], patches], 1))
        query = self.query(normed[:, 0]).view(-1, HEADS, 1, HEAD)
        key, value = map(split_heads, self.key_value(normed)[:, self.first_key :].chunk(2, -1))
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.widen(summary + self.out(mixed.flatten(1)))


class Classifier(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.tokens = Tokens(reference, bug)
        self.trunk = nn.Sequential()
        for index, block in enumerate(reference.blocks):
            self.trunk.extend([Talk(block, index, bug), Widen(block)])
        self.summary = own(reference.cls_token[0])
        self.readers = nn.ModuleList(
            Read(block, index, bug) for index, block in enumerate(reference.blocks_token_only)
        )
        self.finish = nn.Sequential(copy_layer_norm(reference.norm), copy_linear(reference.head))

    def forward(self, images):
        patches = self.trunk(self.tokens(images))
        summary = self.summary.expand(len(images), -1)
        for reader in self.readers:
            summary = reader(summary, patches)
        return self.finish(summary)


def make_port(reference, bug):
    port = Classifier(reference, bug)
    if bug == "bias_without_layer_scale":
        port.trunk[2].out.bias = own(reference.blocks[1].attn.proj.bias)
    if bug == "wrong_layer_scale":
        block = reference.blocks_token_only[0]
        port.readers[0].widen.down = scaled(block.mlp.fc2, block.gamma_1)
    if bug == "one_percent":
        scale_output(port.trunk[1].up, 1.01)
    if bug == "one_channel":
        scale_channel(port.readers[0].key_value, 70, 0.7)
    return port.eval()


PORT = Port(
    "cait",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 16, 16, generator=generator(1702))],
    {
        "grid_swapped": Bug("tokens", "The position grid has rows and columns swapped."),
        "softmax_after_mixing": Bug("trunk.0", "The softmax follows the second head mixing."),
        "one_percent": Bug("trunk.1.up", "The output is 1% too large."),
        "head_mix_transposed": Bug("trunk.2.mix_scores", "The head mixing is transposed."),
        "bias_without_layer_scale": Bug("trunk.2.out", "The layer scale misses the bias."),
        "one_channel": Bug("readers.0.key_value", "Output channel 70 is 30% too small."),
        "wrong_layer_scale": Bug("readers.0.widen.down", "It has the attention's layer scale."),
        "class_token_not_attended": Bug("readers.1", "The class token is not among the keys."),
    },
)
