"""A Swin V2 whose port gathers windows by index and works out position biases when it loads."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.layers import Mlp
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    seeded,
)

WIDTH, SIDE, WINDOW, CLASSES = 24, 8, 4, 20


def partition(x: Tensor) -> Tensor:
    x = x.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW)).transpose(2, 3)
    return x.reshape(-1, WINDOW**2, x.shape[-1])


class WindowAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.logit_scale = nn.Parameter(torch.zeros(heads, 1, 1))
        self.cpb_mlp = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, heads, bias=False))
        self.qkv, self.proj = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.q_bias, self.v_bias = (nn.Parameter(torch.zeros(width)) for _ in range(2))
        offsets = torch.arange(1 - WINDOW, WINDOW) * 8 / (WINDOW - 1)
        table = torch.cartesian_prod(offsets, offsets)
        self.register_buffer("coords_table", table.sign() * (table.abs() + 1).log2() / 3)
        places = torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW))
        rows, columns = (places[:, None] - places + WINDOW - 1).unbind(-1)
        self.register_buffer("position_index", rows * (2 * WINDOW - 1) + columns)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        qkv = self.qkv(x) + torch.cat([self.q_bias, torch.zeros_like(self.v_bias), self.v_bias])
        q, k, v = qkv.unflatten(-1, (3, len(self.logit_scale), -1)).permute(2, 0, 3, 1, 4)
        scores = functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).mT
        bias = self.cpb_mlp(self.coords_table)[self.position_index].permute(2, 0, 1)
        scores = scores * self.logit_scale.clamp(max=math.log(100)).exp() + 16 * bias.sigmoid()
        if mask is not None:
            scores = (scores.unflatten(0, (-1, len(mask))) + mask[:, None]).flatten(0, 1)
        return self.proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class SwinBlock(nn.Module):
    def __init__(self, width: int, heads: int, shift: int) -> None:
        super().__init__()
        self.attn, self.norm1 = WindowAttention(width, heads), nn.LayerNorm(width)
        self.mlp, self.norm2, self.shift = Mlp(width, 4 * width), nn.LayerNorm(width), shift
        mask = None
        if shift:
            bands = (torch.arange(SIDE)[:, None] >= SIDE - torch.tensor([WINDOW, shift])).sum(1)
            regions = partition((3 * bands[:, None] + bands)[None, :, :, None])
            mask = (regions != regions.mT) * -100.0
        self.register_buffer("attn_mask", mask)

    def forward(self, x: Tensor) -> Tensor:
        batch, side, _, width = x.shape
        mixed = self.attn(partition(x.roll((-self.shift, -self.shift), (1, 2))), self.attn_mask)
        mixed = mixed.view(batch, side // WINDOW, -1, WINDOW, WINDOW, width).transpose(2, 3)
        x = x + self.norm1(mixed.reshape(x.shape).roll((self.shift, self.shift), (1, 2)))
        return x + self.norm2(self.mlp(x))


class PatchMerging(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.reduction = nn.Linear(4 * WIDTH, 2 * WIDTH, bias=False)
        self.norm = nn.LayerNorm(2 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.norm(self.reduction(torch.cat(parts, -1)))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_embed, self.patch_norm = nn.Conv2d(3, WIDTH, 4, 4), nn.LayerNorm(WIDTH)
        self.layers = nn.Sequential(
            SwinBlock(WIDTH, 2, 0),
            SwinBlock(WIDTH, 2, WINDOW // 2),
            PatchMerging(),
            SwinBlock(2 * WIDTH, 4, 0),
        )
        self.norm, self.head = nn.LayerNorm(2 * WIDTH), nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patch_norm(self.patch_embed(images).permute(0, 2, 3, 1))
        return self.head(self.norm(self.layers(x)).mean((1, 2)))


@torch.no_grad()
def make_reference() -> Reference:
    model = seeded(Reference, 13021)
    for module in model.modules():
        if isinstance(module, WindowAttention):
            module.logit_scale.mul_(0.3).add_(math.log(10))  # Training starts from log(10).
            module.cpb_mlp[2].weight *= 0.5
    return model


class CosineScores(nn.Module):
    def __init__(self, source: WindowAttention, index: int, bug: str | None) -> None:
        super().__init__()
        scale = source.logit_scale.clamp(max=math.log(100))
        self.sharpness = own(scale if bug == "scale_left_as_logarithm" else scale.exp())
        first, second = source.cpb_mlp[0], source.cpb_mlp[2]
        hidden = functional.linear(source.coords_table, first.weight, first.bias).relu()
        bias = 16 * (second.weight @ hidden.T).sigmoid()[:, source.position_index]
        self.offsets = own(bias.mT if bug == "offsets_reversed" and index == 2 else bias)

    def forward(self, q: Tensor, k: Tensor) -> Tensor:
        q, k = (functional.normalize(part, dim=-1) for part in (q, k))
        return q @ k.mT * self.sharpness + self.offsets


class GatheredAttention(nn.Module):
    def __init__(self, block: SwinBlock, index: int, side: int, bug: str | None) -> None:
        super().__init__()
        source, shift = block.attn, block.shift
        query, key, value = source.qkv.weight.chunk(3)
        self.query, self.key = linear(query, source.q_bias), linear(key)
        self.value, self.scores = linear(value, source.v_bias), CosineScores(source, index, bug)
        self.out, self.heads = copy_linear(source.proj), len(source.logit_scale)
        order = torch.arange(side**2).view(1, side, side, 1).roll((-shift, -shift), (1, 2))
        order = partition(order)[..., 0]
        wrapped = 2 * (order // side < shift) + (order % side < shift)
        if bug == "mask_ignores_columns":
            wrapped = wrapped // 2
        self.register_buffer("order", order)
        self.register_buffer("back", order.flatten().argsort())
        self.register_buffer("apart", (wrapped[:, :, None] != wrapped[:, None])[:, None])

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            layer(x)[:, self.order].unflatten(-1, (self.heads, -1)).transpose(2, 3)
            for layer in (self.query, self.key, self.value)
        )
        weights = self.scores(q, k).masked_fill(self.apart, -torch.inf).softmax(-1)
        return self.out((weights @ v).transpose(2, 3).reshape(x.shape)[:, self.back])


class Unit(nn.Module):
    def __init__(self, source: SwinBlock, index: int, side: int, bug: str | None) -> None:
        super().__init__()
        self.attention = GatheredAttention(source, index, side, bug)
        self.after_attention = copy_layer_norm(source.norm1)
        self.up, self.down = copy_linear(source.mlp.fc1), copy_linear(source.mlp.fc2)
        self.after_feed = copy_layer_norm(source.norm2)
        self.norm_the_sum = bug == "norm_after_sum" and index == 2

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.after_attention(self.attention(x))
        fed = self.down(functional.gelu(self.up(x)))
        return self.after_feed(x + fed) if self.norm_the_sum else x + self.after_feed(fed)


class Merge(nn.Module):
    def __init__(self, source: PatchMerging, bug: str | None) -> None:
        super().__init__()
        kernel = source.reduction.weight.view(-1, 2, 2, WIDTH).permute(0, 3, 2, 1)
        self.strided = conv(kernel.mT if bug == "merged_in_row_order" else kernel, None, stride=2)
        self.norm = copy_layer_norm(source.norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.strided(x.mT.unflatten(2, (SIDE, SIDE))).flatten(2).mT)


class Flat(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        source, layers = reference.patch_embed, reference.layers
        weight = (
            source.weight if bug == "patch_weight_not_permuted" else source.weight.movedim(1, 3)
        )
        self.embed = linear(weight.flatten(1), source.bias)
        self.embed_norm = copy_layer_norm(reference.patch_norm)
        self.fine = nn.Sequential(*(Unit(layers[i], i, SIDE, bug) for i in range(2)))
        self.merge, self.coarse = Merge(layers[2], bug), Unit(layers[3], 2, SIDE // 2, bug)
        self.last_norm, self.score = copy_layer_norm(reference.norm), copy_linear(reference.head)

    def forward(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, 4, 4).unfold(3, 4, 4).movedim(1, -1).flatten(3).flatten(1, 2)
        x = self.coarse(self.merge(self.fine(self.embed_norm(self.embed(patches)))))
        return self.score(self.last_norm(x).mean(1))


def make_port(reference: Reference, bug: str | None) -> Flat:
    port = Flat(reference, bug)
    if bug == "keys_get_query_bias":
        port.fine[1].attention.key.bias = own(reference.layers[1].attn.q_bias)
    if bug == "wrong_norm_copied":
        port.fine[0].after_feed = copy_layer_norm(reference.layers[0].norm1)
    return port.eval()


PORT = Port(
    "swinv2",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 4 * SIDE, 4 * SIDE, generator=generator(13022))],
    {
        "patch_weight_not_permuted": Bug("embed", "The weight is flattened with channels first."),
        "scale_left_as_logarithm": Bug(
            "fine.0.attention.scores", "No block takes the exponential of its logit scale."
        ),
        "wrong_norm_copied": Bug(
            "fine.0.after_feed", "It has the weights of the block's first norm."
        ),
        "keys_get_query_bias": Bug("fine.1.attention.key", "It has the queries' bias, not none."),
        "mask_ignores_columns": Bug("fine.1.attention", "Columns that wrap round are not masked."),
        "merged_in_row_order": Bug(
            "merge.strided", "The four patches are taken by row, not column."
        ),
        "offsets_reversed": Bug("coarse.attention.scores", "The position bias is transposed."),
        "norm_after_sum": Bug("coarse", "The second norm is applied after the residual is added."),
    },
)
