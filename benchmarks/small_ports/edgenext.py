"""An EdgeNeXt whose port stays channels-first, with 1x1 convolutions for its linear layers."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import Mlp
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    filled,
    generator,
    own,
    seeded,
)

NARROW, WIDE, HEADS, SPLITS, WAVES, CLASSES, EPS = 24, 48, 4, 3, 16, 20, 1e-6
ROWS, COLUMNS = 4, 6  # The size of the second stage's grid.


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvBlock(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(width, width, size, padding=size // 2, groups=width)
        self.norm, self.mlp = nn.LayerNorm(width, EPS), Mlp(width, 4 * width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        fed = self.gamma * self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1)))
        return x + fed.permute(0, 3, 1, 2)


def fourier_features(start: int = 1) -> Tensor:
    rates = 10000 ** -(torch.arange(0, WAVES, 2) / WAVES)
    parts = []
    for length in (ROWS, COLUMNS):
        angles = ((torch.arange(length) + start) / (length + EPS) * math.tau)[:, None] * rates
        parts.append(torch.stack([angles.sin(), angles.cos()], -1).flatten(1).T)
    return torch.cat(torch.broadcast_tensors(parts[0][:, :, None], parts[1][:, None]))[None]


class CrossCovarianceAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(HEADS, 1, 1))
        self.qkv, self.proj = nn.Linear(WIDE, 3 * WIDE), nn.Linear(WIDE, WIDE)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 4, 1)
        scores = functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).mT
        return self.proj(((scores * self.temperature).softmax(-1) @ v).flatten(1, 2).mT)


class SplitTransposeBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        part = WIDE // SPLITS
        self.convs = nn.ModuleList(
            nn.Conv2d(part, part, 3, padding=1, groups=part) for _ in range(SPLITS - 1)
        )
        self.token_projection = nn.Conv2d(2 * WAVES, WIDE, 1)
        self.norm_xca, self.xca = nn.LayerNorm(WIDE, EPS), CrossCovarianceAttention()
        self.norm, self.mlp = nn.LayerNorm(WIDE, EPS), Mlp(WIDE, 4 * WIDE)
        self.gamma_xca, self.gamma = (nn.Parameter(torch.ones(WIDE)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        parts, done = x.chunk(SPLITS, 1), []
        for index, layer in enumerate(self.convs):
            done.append(layer(done[-1] + parts[index] if done else parts[index]))
        positions = self.token_projection(fourier_features().to(x.dtype))
        tokens = (torch.cat([*done, parts[-1]], 1) + positions).flatten(2).mT
        tokens = tokens + self.gamma_xca * self.xca(self.norm_xca(tokens))
        return x + (self.gamma * self.mlp(self.norm(tokens))).mT.reshape(x.shape)


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, NARROW, 4, 4), LayerNorm2d(NARROW, EPS))
        self.stage0 = ConvBlock(NARROW, 3)
        self.downsample = nn.Sequential(LayerNorm2d(NARROW, EPS), nn.Conv2d(NARROW, WIDE, 2, 2))
        self.stage1 = nn.Sequential(ConvBlock(WIDE, 5), SplitTransposeBlock())
        self.norm, self.head = nn.LayerNorm(WIDE, EPS), nn.Linear(WIDE, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stage1(self.downsample(self.stage0(self.stem(images))))
        return self.head(self.norm(x.mean((2, 3))))


@torch.no_grad()
def make_reference() -> Reference:
    model, random = seeded(Reference, 13031), generator(13032)
    for name, weight in model.named_parameters():
        if "gamma" in name:
            weight.uniform_(0.4, 1.0, generator=random)
        if "temperature" in name:
            weight.uniform_(1.5, 5.0, generator=random)
    return model


class ChannelNorm(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        self.gain, self.shift = own(source.weight[:, None, None]), own(source.bias[:, None, None])
        self.axes, self.correction = (1,), 0

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(
            x.float(), self.axes, correction=self.correction, keepdim=True
        )
        return ((x - mean) * (variance + EPS).rsqrt()).to(x.dtype) * self.gain + self.shift


def pointwise(source: nn.Linear, scale: Tensor | None = None) -> nn.Conv2d:
    weight, bias = source.weight, source.bias
    if scale is not None:
        weight, bias = weight * scale[:, None], bias * scale
    return conv(weight[:, :, None, None], bias)


def depthwise(source: nn.Conv2d) -> nn.Conv2d:
    layer = nn.Conv2d(
        source.groups,
        source.groups,
        source.kernel_size,
        padding="same",
        groups=source.groups,
        device="meta",
    )
    return filled(layer, source.weight, source.bias)


class Bottleneck(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.norm, self.expand = ChannelNorm(block.norm), pointwise(block.mlp.fc1)
        self.activation, self.contract = nn.GELU(), pointwise(block.mlp.fc2, block.gamma)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.activation(self.expand(self.norm(x))))


class Local(nn.Module):
    def __init__(self, source: ConvBlock) -> None:
        super().__init__()
        self.spatial, self.feed = depthwise(source.conv_dw), Bottleneck(source)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.feed(self.spatial(x))


class Cascade(nn.Module):
    def __init__(self, source: SplitTransposeBlock, bug: str | None) -> None:
        super().__init__()
        self.first, self.second = map(depthwise, source.convs)
        self.chained = bug != "splits_not_chained"

    def forward(self, x: Tensor) -> Tensor:
        low, middle, high = x.chunk(SPLITS, 1)
        low = self.first(low)
        return torch.cat([low, self.second(middle + low if self.chained else middle), high], 1)


class AddPositions(nn.Module):
    def __init__(self, source: nn.Conv2d, bug: str | None) -> None:
        super().__init__()
        features = fourier_features(0 if bug == "positions_from_zero" else 1)
        self.table = own(functional.conv2d(features, source.weight, source.bias))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table


class ChannelAttention(nn.Module):
    def __init__(self, block: SplitTransposeBlock, bug: str | None) -> None:
        super().__init__()
        self.project, self.out = (
            pointwise(block.xca.qkv),
            pointwise(block.xca.proj, block.gamma_xca),
        )
        self.sharpness = own(block.xca.temperature)
        self.axis = -2 if bug == "normalised_over_channels" else -1

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).flatten(2).unflatten(1, (3, HEADS, -1)).unbind(1)
        q, k = (functional.normalize(part, dim=self.axis) for part in (q, k))
        mixed = functional.scaled_dot_product_attention(q * self.sharpness, k, v, scale=1.0)
        return self.out(mixed.reshape(x.shape))


class Global(nn.Module):
    def __init__(self, source: SplitTransposeBlock, bug: str | None) -> None:
        super().__init__()
        self.cascade, self.place = Cascade(source, bug), AddPositions(source.token_projection, bug)
        self.norm, self.attention = ChannelNorm(source.norm_xca), ChannelAttention(source, bug)
        self.feed, self.inner_residual = Bottleneck(source), bug == "residual_from_attention"

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.place(self.cascade(x))
        mixed = mixed + self.attention(self.norm(mixed))
        return (mixed if self.inner_residual else x) + self.feed(mixed)


class ChannelsFirst(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.patches, self.patch_norm = copy_conv(reference.stem[0]), ChannelNorm(reference.stem[1])
        self.early = Local(reference.stage0)
        self.shrink_norm = ChannelNorm(reference.downsample[0])
        self.shrink = copy_conv(reference.downsample[1])
        self.middle, self.late = Local(reference.stage1[0]), Global(reference.stage1[1], bug)
        self.last_norm, self.score = ChannelNorm(reference.norm), pointwise(reference.head)

    def forward(self, images: Tensor) -> Tensor:
        x = self.early(self.patch_norm(self.patches(images)))
        x = self.late(self.middle(self.shrink(self.shrink_norm(x))))
        return self.score(self.last_norm(x.mean((2, 3), keepdim=True))).flatten(1)


def make_port(reference: Reference, bug: str | None) -> ChannelsFirst:
    port = ChannelsFirst(reference, bug)
    if bug == "unbiased_variance":
        for module in port.modules():
            if isinstance(module, ChannelNorm):
                module.correction = 1
    if bug == "norm_over_whole_image":
        port.shrink_norm.axes = (1, 2, 3)
    if bug == "hard_swish":
        port.middle.feed.activation = nn.Hardswish()
    if bug == "wrong_layer_scale":
        block = reference.stage1[1]
        port.late.attention.out = pointwise(block.xca.proj, block.gamma)
    return port.eval()


PORT = Port(
    "edgenext",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 8 * ROWS, 8 * COLUMNS, generator=generator(13033))],
    {
        "unbiased_variance": Bug("patch_norm", "Every norm divides its variance by n - 1."),
        "norm_over_whole_image": Bug("shrink_norm", "The statistics span height and width too."),
        "hard_swish": Bug("middle.feed.activation", "It is a hard swish, not a GELU."),
        "splits_not_chained": Bug("late.cascade", "The first split is not added to the second."),
        "positions_from_zero": Bug("late.place", "Rows and columns are counted from 0, not 1."),
        "normalised_over_channels": Bug(
            "late.attention", "Queries and keys have unit length over channels, not tokens."
        ),
        "wrong_layer_scale": Bug(
            "late.attention.out", "The feed-forward's layer scale is folded in."
        ),
        "residual_from_attention": Bug("late", "The last residual is not the block's input."),
    },
)
