"""An XCiT whose port keeps the grid, folds norms and scales, and uses fused attention."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_layer_norm,
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, HEADS, HEAD, DEPTH, WAVES, CLASSES, EPS = 48, 4, 12, 3, 16, 20, 1e-6


def conv_bn(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs))


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class ConvPatchEmbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Sequential(
            conv_bn(3, 12), nn.GELU(), conv_bn(12, 24), nn.GELU(), conv_bn(24, WIDTH)
        )

    def forward(self, images):
        x = self.proj(images)
        return x.flatten(2).mT, tuple(x.shape[2:])


class PositionalEncodingFourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.token_projection = nn.Conv2d(2 * WAVES, WIDTH, 1)

    def forward(self, size):
        weight = self.token_projection.weight
        ones = torch.ones(1, *size, device=weight.device)
        periods = 10000 ** (2 * (torch.arange(WAVES, device=weight.device) // 2) / WAVES)
        parts = []
        for axis in (1, 2):
            angles = (ones.cumsum(axis) / (size[axis - 1] + EPS) * 2 * math.pi)[..., None] / periods
            parts.append(
                torch.stack([angles[..., 0::2].sin(), angles[..., 1::2].cos()], 4).flatten(3)
            )
        return self.token_projection(torch.cat(parts, 3).permute(0, 3, 1, 2).to(weight.dtype))


class XCA(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(HEADS, 1, 1))
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(2, (3, HEADS, HEAD)).permute(2, 0, 3, 4, 1)
        query, key = functional.normalize(query, dim=-1), functional.normalize(key, dim=-1)
        weights = (query @ key.mT * self.temperature).softmax(-1)
        return self.proj((weights @ value).permute(0, 3, 1, 2).flatten(2))


class LPI(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.act, self.bn = nn.GELU(), nn.BatchNorm2d(WIDTH)
        self.conv2 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)

    def forward(self, x, size):
        return self.conv2(self.bn(self.act(self.conv1(x.mT.unflatten(2, size))))).flatten(2).mT


class XCABlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(WIDTH, EPS), XCA()
        self.norm3, self.local_mp = nn.LayerNorm(WIDTH, EPS), LPI()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH, EPS), mlp()
        self.gamma1, self.gamma2, self.gamma3 = (nn.Parameter(torch.ones(WIDTH)) for _ in range(3))

    def forward(self, x, size):
        x = x + self.gamma1 * self.attn(self.norm1(x))
        x = x + self.gamma3 * self.local_mp(self.norm3(x), size)
        return x + self.gamma2 * self.mlp(self.norm2(x))


class ClassAttn(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        query, key, value = (
            part.unflatten(2, (HEADS, HEAD)).transpose(1, 2)
            for part in (self.q(x[:, :1]), self.k(x), self.v(x))
        )
        weights = (query * HEAD**-0.5 @ key.mT).softmax(-1)
        return self.proj((weights @ value).transpose(1, 2).flatten(2))


class ClassAttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(WIDTH, EPS), ClassAttn()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH, EPS), mlp()
        self.gamma1, self.gamma2 = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))

    def forward(self, x):
        normed = self.norm1(x)
        x = self.norm2(x + self.gamma1 * torch.cat([self.attn(normed), normed[:, 1:]], 1))
        return x + torch.cat([self.gamma2 * self.mlp(x[:, :1]), x[:, 1:]], 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed, self.pos_embed = ConvPatchEmbed(), PositionalEncodingFourier()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.blocks = nn.ModuleList(XCABlock() for _ in range(DEPTH))
        self.cls_attn_block = ClassAttentionBlock()
        self.norm, self.head = nn.LayerNorm(WIDTH, EPS), nn.Linear(WIDTH, CLASSES)

    def forward(self, images):
        x, size = self.patch_embed(images)
        x = x + self.pos_embed(size).flatten(2).mT
        for block in self.blocks:
            x = block(x, size)
        x = self.cls_attn_block(torch.cat([self.cls_token.expand(len(x), -1, -1), x], 1))
        return self.head(self.norm(x)[:, 0])


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4101)
    random = generator(4102)
    for name, weight in model.named_parameters():
        if "temperature" in name:
            weight.uniform_(1.5, 5, generator=random)
        if "gamma" in name:
            weight.uniform_(0.3, 1, generator=random)
    return model


def scaled(source, gain):
    return linear(source.weight * gain[:, None], source.bias * gain)


def depthwise(weight, bias):
    layer = conv(weight, bias, padding=1)
    layer.in_channels = layer.groups = WIDTH
    return layer


class Patches(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.steps = nn.ModuleList()
        for layer, norm in source.proj[::2]:
            gain, shift = gain_and_shift(norm)
            self.steps.append(
                conv(layer.weight * gain[:, None, None, None], shift, stride=2, padding=1)
            )
        self.activated = 3 if bug == "activation_after_last_step" else 2

    def forward(self, x):
        for index, step in enumerate(self.steps):
            x = step(x)
            if index < self.activated:
                x = functional.gelu(x)
        return x.permute(0, 2, 3, 1)


class AddPlaces(nn.Module):
    """Projects rows and columns apart, and adds both to the grid."""

    def __init__(self, source, bug):
        super().__init__()
        down, across = source.weight.flatten(1).chunk(2, 1)
        self.rows, self.columns = linear(down, source.bias), linear(across)
        self.first = 0 if bug == "places_from_zero" else 1

    def waves(self, count, like):
        turns = (torch.arange(count, device=like.device) + self.first) / count
        rates = 10000 ** -(torch.arange(0, WAVES, 2, device=like.device) / WAVES)
        angles = math.tau * turns[:, None] * rates
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1).type_as(like)

    def forward(self, x):
        rows = self.rows(self.waves(x.shape[1], x))
        return x + rows[:, None] + self.columns(self.waves(x.shape[2], x))


class Covariance(nn.Module):
    """Attention between the channels of each head."""

    def __init__(self, temperature):
        super().__init__()
        self.sharpness, self.scale, self.axis = own(temperature), 1.0, -1

    def forward(self, queries, keys, values):
        q, k, v = (
            part.flatten(1, 2).mT.unflatten(1, (HEADS, HEAD)) for part in (queries, keys, values)
        )
        q, k = (functional.normalize(part, dim=self.axis) for part in (q, k))
        mixed = functional.scaled_dot_product_attention(q * self.sharpness, k, v, scale=self.scale)
        return mixed.flatten(1, 2).mT.reshape(values.shape)


class MixChannels(nn.Module):
    def __init__(self, block):
        super().__init__()
        source = block.attn
        self.norm = copy_layer_norm(block.norm1)
        self.queries, self.keys, self.values = map(
            linear, source.qkv.weight.chunk(3), source.qkv.bias.chunk(3)
        )
        self.core, self.merge = Covariance(source.temperature), scaled(source.proj, block.gamma1)

    def forward(self, x):
        x = self.norm(x)
        return self.merge(self.core(self.queries(x), self.keys(x), self.values(x)))


class MixNeighbours(nn.Module):
    def __init__(self, block):
        super().__init__()
        source, gain = block.local_mp, block.gamma3
        self.norm = copy_layer_norm(block.norm3)
        self.first = depthwise(source.conv1.weight, source.conv1.bias)
        self.gain, self.shift = (own(part[:, None, None]) for part in gain_and_shift(source.bn))
        self.second = depthwise(
            source.conv2.weight * gain[:, None, None, None], source.conv2.bias * gain
        )
        self.affine_first = False

    def forward(self, x):
        x = self.first(self.norm(x).permute(0, 3, 1, 2))
        if self.affine_first:
            x = functional.gelu(x * self.gain + self.shift)
        else:
            x = functional.gelu(x) * self.gain + self.shift
        return self.second(x).permute(0, 2, 3, 1)


class Feed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.norm, self.widen = copy_layer_norm(block.norm2), copy_linear(block.mlp[0])
        self.narrow, self.quick = scaled(block.mlp[2], block.gamma2), False

    def forward(self, x):
        x = self.widen(self.norm(x))
        return self.narrow(x * torch.sigmoid(1.702 * x) if self.quick else functional.gelu(x))


class Level(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.channels, self.neighbours = MixChannels(block), MixNeighbours(block)
        self.feed = Feed(block)

    def forward(self, x):
        for branch in (self.channels, self.neighbours, self.feed):
            x = x + branch(x)
        return x


class Summarise(nn.Module):
    """Class attention that updates only the class token."""

    def __init__(self, reference, bug):
        super().__init__()
        block, source = reference.cls_attn_block, reference.cls_attn_block.attn
        self.token, self.before = own(reference.cls_token), copy_layer_norm(block.norm1)
        self.query = copy_linear(source.q)
        self.pairs = linear(
            torch.cat([source.k.weight, source.v.weight]), torch.cat([source.k.bias, source.v.bias])
        )
        self.merge, self.after = scaled(source.proj, block.gamma1), copy_layer_norm(block.norm2)
        self.feed = nn.Sequential(
            copy_linear(block.mlp[0]), nn.GELU(), scaled(block.mlp[2], block.gamma2)
        )
        self.skip_norm = bug == "residual_before_norm"

    def forward(self, x):
        normed = self.before(torch.cat([self.token.expand(len(x), 1, -1), x.flatten(1, 2)], 1))
        keys, values = self.pairs(normed).unflatten(2, (2, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        query = self.query(normed[:, 0]).view(-1, HEADS, 1, HEAD)
        mixed = functional.scaled_dot_product_attention(query, keys, values)
        token = self.token[0] + self.merge(mixed.flatten(1))
        normed = self.after(token)
        return (token if self.skip_norm else normed) + self.feed(normed)


class OnGrid(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.patches = Patches(reference.patch_embed, bug)
        self.places = AddPlaces(reference.pos_embed.token_projection, bug)
        self.levels = nn.Sequential(*map(Level, reference.blocks))
        self.summarise = Summarise(reference, bug)
        self.classify = nn.Sequential(copy_layer_norm(reference.norm), copy_linear(reference.head))

    def forward(self, images):
        return self.classify(self.summarise(self.levels(self.places(self.patches(images)))))


def make_port(reference, bug):
    port = OnGrid(reference, bug)
    if bug == "default_attention_scale":
        for level in port.levels:
            level.channels.core.scale = None
    if bug == "affine_before_activation":
        for level in port.levels:
            level.neighbours.affine_first = True
    if bug == "wrong_layer_scale":
        block = reference.blocks[1]
        port.levels[1].feed.narrow = scaled(block.mlp[2], block.gamma3)
    if bug == "quick_gelu":
        port.levels[2].feed.quick = True
    if bug == "unit_length_over_channels":
        port.levels[2].channels.core.axis = -2
    return port.eval()


PORT = Port(
    "xcit",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 48, 64, generator=generator(5101))],
    {
        "activation_after_last_step": Bug("patches", "The last convolution is activated too."),
        "places_from_zero": Bug("places", "Rows and columns are counted from 0, not 1."),
        "default_attention_scale": Bug(
            "levels.0.channels.core", "Scores are also divided by the root of the token count."
        ),
        "affine_before_activation": Bug(
            "levels.0.neighbours", "The batch norm comes before the GELU."
        ),
        "wrong_layer_scale": Bug("levels.1.feed.narrow", "The local branch's scale is folded in."),
        "unit_length_over_channels": Bug(
            "levels.2.channels.core", "Queries and keys are normalised over channels, not tokens."
        ),
        "quick_gelu": Bug("levels.2.feed", "The GELU is the sigmoid approximation."),
        "residual_before_norm": Bug("summarise", "The last residual is taken before the norm."),
    },
)
