"""A DaViT whose port lists its sublayers flat, folds norm gains and packs projections by head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import Mlp
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

# For each stage: inputs, width, heads, and the kernel size, stride and padding of its embedding.
STAGES = ((3, 24, 2, 7, 4, 3), (24, 48, 4, 2, 2, 0))
WINDOW, CLASSES = 4, 20


class ConvPosEnc(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(width, width, 3, 1, 1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.proj(x)


class WindowAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            heads,
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(self.mix(q, k, v).transpose(1, 2).flatten(2))

    def mix(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


class ChannelAttention(WindowAttention):
    def mix(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (((k * k.shape[-1] ** -0.5).mT @ v).softmax(-1) @ q.mT).mT


class DualBlock(nn.Module):
    def __init__(self, width: int, heads: int, spatial: bool) -> None:
        super().__init__()
        self.cpe1, self.norm1, self.spatial = ConvPosEnc(width), nn.LayerNorm(width), spatial
        self.attn = (WindowAttention if spatial else ChannelAttention)(width, heads)
        self.cpe2, self.norm2, self.mlp = (
            ConvPosEnc(width),
            nn.LayerNorm(width),
            Mlp(width, 3 * width),
        )

    def windowed(self, x: Tensor) -> Tensor:
        rows, columns = x.shape[1:3]
        x = functional.pad(x, (0, 0, 0, -columns % WINDOW, 0, -rows % WINDOW))
        windows = x.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW)).transpose(2, 3)
        mixed = self.attn(windows.reshape(-1, WINDOW**2, x.shape[-1])).view(windows.shape)
        return mixed.transpose(2, 3).reshape(x.shape)[:, :rows, :columns]

    def forward(self, x: Tensor) -> Tensor:
        batch, width, rows, columns = x.shape
        x = self.cpe1(x).flatten(2).mT
        normed = self.norm1(x)
        if self.spatial:
            x = x + self.windowed(normed.view(batch, rows, columns, width)).flatten(1, 2)
        else:
            x = x + self.attn(normed)
        x = self.cpe2(x.mT.reshape(batch, width, rows, columns)).flatten(2).mT
        return (x + self.mlp(self.norm2(x))).mT.reshape(batch, width, rows, columns)


class Stage(nn.Module):
    def __init__(
        self, inputs: int, width: int, heads: int, size: int, stride: int, padding: int
    ) -> None:
        super().__init__()
        self.conv, self.pre_norm = nn.Conv2d(inputs, width, size, stride, padding), inputs > 3
        self.norm = nn.LayerNorm(inputs if self.pre_norm else width)
        self.blocks = nn.Sequential(DualBlock(width, heads, True), DualBlock(width, heads, False))

    def forward(self, x: Tensor) -> Tensor:
        if self.pre_norm:
            return self.blocks(self.conv(self.norm(x.movedim(1, 3)).movedim(3, 1)))
        return self.blocks(self.norm(self.conv(x).movedim(1, 3)).movedim(3, 1))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(*(Stage(*sizes) for sizes in STAGES))
        self.norm, self.head = nn.LayerNorm(STAGES[-1][1]), nn.Linear(STAGES[-1][1], CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.stages(images).mean((2, 3))))


@torch.no_grad()
def make_reference() -> Reference:
    model = seeded(Reference, 13041)
    for module in model.modules():
        if isinstance(module, ConvPosEnc):
            module.proj.weight *= 0.4  # Keeps the stream from growing with depth.
    return model


class Convolve(nn.Module):
    """A convolution of a channels-last image; `residual` adds the input by way of the kernel."""

    def __init__(self, source: nn.Conv2d, residual: bool = False) -> None:
        super().__init__()
        kernel = source.weight
        if residual:
            kernel = kernel + functional.pad(torch.ones(1, 1), (1, 1, 1, 1))
        self.kernel, self.bias = own(kernel), own(source.bias)
        self.stride, self.padding, self.groups = source.stride, source.padding, source.groups

    def forward(self, x: Tensor) -> Tensor:
        x = functional.conv2d(
            x.movedim(3, 1), self.kernel, self.bias, self.stride, self.padding, groups=self.groups
        )
        return x.movedim(1, 3)


def packed_by_head(source: nn.Module) -> nn.Linear:
    """The projection with its rows ordered as (head, query or key or value, channel)."""
    weight, bias = (
        part.unflatten(0, (3, source.heads, -1)).transpose(0, 1).flatten(0, 2)
        for part in (source.qkv.weight, source.qkv.bias)
    )
    return linear(weight, bias)


class AcrossWindow(nn.Module):
    def __init__(self, source: WindowAttention, bug: str | None) -> None:
        super().__init__()
        self.packed, self.out = packed_by_head(source), copy_linear(source.proj)
        self.heads, self.pad_before = source.heads, bug == "padded_at_start"

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = x.shape[1:3]
        extra_rows, extra_columns = -rows % WINDOW, -columns % WINDOW
        top, left = (extra_rows, extra_columns) if self.pad_before else (0, 0)
        x = functional.pad(x, (0, 0, left, extra_columns - left, top, extra_rows - top))
        tiles = self.packed(x).unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW))
        q, k, v = tiles.unflatten(-1, (self.heads, 3, -1)).unbind(-2)
        scores = torch.einsum("byixjhc,bykxlhc->byxhijkl", q, k) * q.shape[-1] ** -0.5
        weights = scores.flatten(-2).softmax(-1).view(scores.shape)
        mixed = torch.einsum("byxhijkl,bykxlhc->byixjhc", weights, v).reshape(x.shape)
        return self.out(mixed[:, top : top + rows, left : left + columns])


class AcrossChannels(nn.Module):
    def __init__(self, source: ChannelAttention, bug: str | None) -> None:
        super().__init__()
        self.packed, self.out = packed_by_head(source), copy_linear(source.proj)
        self.heads, self.by_tokens = source.heads, bug == "scale_from_token_count"
        self.softmax = nn.Softmax(-1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.packed(x).flatten(1, 2).unflatten(-1, (self.heads, 3, -1)).unbind(-2)
        scale = k.shape[1 if self.by_tokens else -1] ** -0.5
        weights = self.softmax(torch.einsum("bnhc,bnhd->bhcd", k, v) * scale)
        return self.out(torch.einsum("bhcd,bnhd->bnhc", weights, q).reshape(x.shape))


class Feed(nn.Module):
    """Has the gain and bias of the norm before it folded into its first layer."""

    def __init__(self, source: Mlp, norm: nn.LayerNorm) -> None:
        super().__init__()
        weight = source.fc1.weight
        self.up = linear(weight * norm.weight, source.fc1.bias + weight @ norm.bias)
        self.down = copy_linear(source.fc2)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(x)))


class Sublayer(nn.Module):
    def __init__(self, position: ConvPosEnc, norm: nn.LayerNorm, branch: nn.Module) -> None:
        super().__init__()
        self.position, self.norm, self.branch = Convolve(position.proj, True), norm, branch
        self.early_residual = False

    def forward(self, x: Tensor) -> Tensor:
        placed = self.position(x)
        return (x if self.early_residual else placed) + self.branch(self.norm(placed))


def sublayers(stage: Stage, bug: str | None) -> nn.Sequential:
    layers = []
    for block in stage.blocks:
        attention = (AcrossWindow if block.spatial else AcrossChannels)(block.attn, bug)
        plain = nn.LayerNorm(block.norm2.normalized_shape, elementwise_affine=False)
        layers.append(Sublayer(block.cpe1, copy_layer_norm(block.norm1), attention))
        layers.append(Sublayer(block.cpe2, plain, Feed(block.mlp, block.norm2)))
    return nn.Sequential(*layers)


class Listed(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        first, second = reference.stages
        self.entry = nn.Sequential(Convolve(first.conv), copy_layer_norm(first.norm))
        self.fine = sublayers(first, bug)
        self.shrink = nn.Sequential(copy_layer_norm(second.norm), Convolve(second.conv))
        self.coarse = sublayers(second, bug)
        self.last_norm, self.score = copy_layer_norm(reference.norm), copy_linear(reference.head)

    def forward(self, images: Tensor) -> Tensor:
        x = self.coarse(self.shrink(self.fine(self.entry(images.movedim(1, 3)))))
        return self.score(self.last_norm(x.mean((1, 2))))


def make_port(reference: Reference, bug: str | None) -> Listed:
    port, (first, second) = Listed(reference, bug), reference.stages
    if bug == "kernel_flipped":
        port.shrink[1].kernel = own(second.conv.weight.flip(2, 3))
    if bug == "position_shared":
        port.fine[3].position = Convolve(first.blocks[1].cpe1.proj, True)
    if bug == "norm_bias_not_folded":
        port.fine[1].branch.up.bias = own(first.blocks[0].mlp.fc1.bias)
    if bug == "bias_not_packed":
        port.coarse[0].branch.packed.bias = own(second.blocks[0].attn.qkv.bias)
    if bug == "softmax_over_wrong_axis":
        port.coarse[2].branch.softmax = nn.Softmax(-2)
    if bug == "residual_before_position":
        port.coarse[3].early_residual = True
    return port.eval()


PORT = Port(
    "davit",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 32, 48, generator=generator(13042))],
    {
        "norm_bias_not_folded": Bug("fine.1.branch.up", "The norm's bias is not folded in."),
        "scale_from_token_count": Bug(
            "fine.2.branch", "Channel attention is scaled by the token count, not the head size."
        ),
        "position_shared": Bug(
            "fine.3.position", "It has the weights of the block's first filter."
        ),
        "kernel_flipped": Bug("shrink.1", "The kernel is flipped in height and width."),
        "padded_at_start": Bug("coarse.0.branch", "Windows are padded on the left, not the right."),
        "bias_not_packed": Bug(
            "coarse.0.branch.packed", "The weight is reordered but not the bias."
        ),
        "softmax_over_wrong_axis": Bug("coarse.2.branch.softmax", "It runs over the wrong axis."),
        "residual_before_position": Bug(
            "coarse.3", "The residual is taken before the position filter."
        ),
    },
)
