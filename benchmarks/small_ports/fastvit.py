"""A FastViT whose port merges its branches and folds its norms and layer scales into weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

NARROW, WIDE, HEADS, CLASSES = 24, 48, 3, 20


class ConvNorm(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Branches(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.identity = nn.BatchNorm2d(width)
        self.conv_kxk = ConvNorm(width, width, 3, groups=width)
        self.conv_scale = ConvNorm(width, width, 1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return self.identity(x) + self.conv_scale(x) + self.conv_kxk(x)


class RepMixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mixer = nn.BatchNorm2d(width), Branches(width)
        self.layer_scale = LayerScale(width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer_scale(self.mixer(x) - self.norm(x))


class ConvMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = ConvNorm(width, width, 7, groups=width)
        self.fc1, self.act = nn.Conv2d(width, 3 * width, 1), nn.GELU()
        self.fc2 = nn.Conv2d(3 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.act(self.fc1(self.conv(x))))


class RepMixerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token_mixer, self.mlp = RepMixer(width), ConvMlp(width)
        self.layer_scale = LayerScale(width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.token_mixer(x)
        return x + self.layer_scale(self.mlp(x))


class PatchEmbed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.large_conv = ConvNorm(NARROW, WIDE, 7, 2, NARROW)
        self.small_conv = ConvNorm(NARROW, WIDE, 3, 2, NARROW)
        self.identity, self.proj = nn.BatchNorm2d(WIDE), ConvNorm(WIDE, WIDE, 1)
        self.act = nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        x = self.large_conv(x) + self.small_conv(x)
        return self.act(self.identity(x) + self.proj(x))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(WIDE, 3 * WIDE, bias=False), nn.Linear(WIDE, WIDE)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x.flatten(2).mT).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1)
        return self.proj((weights @ v).transpose(1, 2).flatten(2)).mT.reshape(x.shape)


class AttentionBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.token_mixer, self.mlp = nn.BatchNorm2d(WIDE), Attention(), ConvMlp(WIDE)
        self.layer_scale_1, self.layer_scale_2 = LayerScale(WIDE), LayerScale(WIDE)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.layer_scale_1(self.token_mixer(self.norm(x)))
        return x + self.layer_scale_2(self.mlp(x))


class Reference(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            ConvNorm(3, NARROW, 3, 2), nn.GELU(), ConvNorm(NARROW, NARROW, 3, 2, NARROW), nn.GELU()
        )
        self.blocks = nn.Sequential(RepMixerBlock(NARROW), RepMixerBlock(NARROW))
        self.downsample = PatchEmbed()
        self.pos_emb = nn.Conv2d(WIDE, WIDE, 7, 1, 3, groups=WIDE)
        self.attention_block, self.head = AttentionBlock(), nn.Linear(WIDE, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.downsample(self.blocks(self.stem(images)))
        return self.head(self.attention_block(x + self.pos_emb(x)).mean((2, 3)))


@torch.no_grad()
def make_reference() -> Reference:
    model, random = seeded(Reference, 13001), generator(13002)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight *= 0.7  # Keeps the sums of branches from growing with depth.
        if isinstance(module, LayerScale):
            module.gamma.uniform_(0.2, 0.7, generator=random)
    return model


def folded(source: ConvNorm, size: int = 0) -> tuple[Tensor, Tensor]:
    """The kernel, padded to `size` if that is given, and the bias of a convolution and its norm."""
    gain, shift = gain_and_shift(source.bn)
    kernel = source.conv.weight * gain[:, None, None, None]
    return functional.pad(kernel, [max(size - kernel.shape[-1], 0) // 2] * 4), shift


def centred(values: Tensor, size: int) -> Tensor:
    """The depthwise kernel that multiplies each channel by its value."""
    return functional.pad(values[:, None, None, None], [size // 2] * 4)


class Filter(nn.Module):
    """A convolution of a channels-last image."""

    def __init__(self, kernel: Tensor, bias: Tensor, stride: int = 1) -> None:
        super().__init__()
        self.kernel, self.bias, self.stride = own(kernel.permute(2, 3, 1, 0)), own(bias), stride
        self.margins = [kernel.shape[-1] // 2] * 4

    def forward(self, x: Tensor) -> Tensor:
        groups = x.shape[-1] // self.kernel.shape[2]
        x = functional.pad(x.permute(0, 3, 1, 2), self.margins)
        x = functional.conv2d(
            x, self.kernel.permute(3, 2, 0, 1), self.bias, self.stride, groups=groups
        )
        return x.permute(0, 2, 3, 1)


def merged_mixer(source: RepMixer, subtract: bool) -> Filter:
    (large, first), (small, second) = (
        folded(branch, 3) for branch in (source.mixer.conv_kxk, source.mixer.conv_scale)
    )
    gain, shift = gain_and_shift(source.mixer.identity)
    if subtract:
        other_gain, other_shift = gain_and_shift(source.norm)
        gain, shift = gain - other_gain, shift - other_shift
    scale = source.layer_scale.gamma
    kernel = scale[..., None] * (large + small + centred(gain, 3))
    return Filter(
        kernel + centred(torch.ones_like(gain), 3), scale.flatten() * (first + second + shift)
    )


class Refine(nn.Module):
    def __init__(self, source: ConvMlp, layer_scale: LayerScale) -> None:
        super().__init__()
        scale = layer_scale.gamma.flatten()
        self.local = Filter(*folded(source.conv))
        self.widen = linear(source.fc1.weight.flatten(1), source.fc1.bias)
        self.narrow = linear(source.fc2.weight.flatten(1) * scale[:, None], source.fc2.bias * scale)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.narrow(functional.gelu(self.widen(self.local(x))))


class Shrink(nn.Module):
    def __init__(self, source: PatchEmbed, bug: str | None) -> None:
        super().__init__()
        (large, first), (small, second) = folded(source.large_conv), folded(source.small_conv, 7)
        self.strided = Filter(large + small, first + second, 2)
        (kernel, bias), (gain, shift) = folded(source.proj), gain_and_shift(source.identity)
        self.pointwise = linear(kernel.flatten(1) + gain.diag(), bias + shift)
        self.extra_activation = bug == "extra_activation"

    def forward(self, x: Tensor) -> Tensor:
        x = self.strided(x)
        return functional.gelu(self.pointwise(functional.gelu(x) if self.extra_activation else x))


class Attend(nn.Module):
    def __init__(self, block: AttentionBlock, bug: str | None) -> None:
        super().__init__()
        source, scale = block.token_mixer, block.layer_scale_1.gamma.flatten()
        gain, shift = gain_and_shift(block.norm)
        self.query, self.key, self.value = (
            linear(weight * gain, weight @ shift) for weight in source.qkv.weight.chunk(3)
        )
        self.out = linear(source.proj.weight * scale[:, None], source.proj.bias * scale)
        self.heads = 2 if bug == "wrong_head_count" else HEADS

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(1, 2)
        q, k, v = (
            layer(tokens).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).view(x.shape)


class Deployed(nn.Module):
    def __init__(self, reference: Reference, bug: str | None) -> None:
        super().__init__()
        self.entry = nn.ModuleList(Filter(*folded(layer), 2) for layer in reference.stem[::2])
        self.mixers = nn.ModuleList(
            merged_mixer(block.token_mixer, bug != "norm_not_subtracted")
            for block in reference.blocks
        )
        self.refiners = nn.ModuleList(
            Refine(block.mlp, block.layer_scale) for block in reference.blocks
        )
        self.shrink = Shrink(reference.downsample, bug)
        self.position = Filter(
            reference.pos_emb.weight + centred(torch.ones(WIDE), 7), reference.pos_emb.bias
        )
        last = reference.attention_block
        self.attend, self.last_refiner = Attend(last, bug), Refine(last.mlp, last.layer_scale_2)
        self.score, self.add_again = copy_linear(reference.head), bug == "residual_added_twice"

    def forward(self, images: Tensor) -> Tensor:
        x = images.permute(0, 2, 3, 1)
        for layer in self.entry:
            x = functional.gelu(layer(x))
        for mixer, refiner in zip(self.mixers, self.refiners, strict=True):
            x = refiner(mixer(x))
        x = self.shrink(x)
        x = x + self.position(x) if self.add_again else self.position(x)
        return self.score(self.last_refiner(self.attend(x)).mean((1, 2)))


def make_port(reference: Reference, bug: str | None) -> Deployed:
    port = Deployed(reference, bug)
    if bug == "same_padding":
        port.entry[1].margins = [0, 1, 0, 1]
    if bug == "bias_not_scaled":
        port.refiners[1].narrow.bias = own(reference.blocks[1].mlp.fc2.bias)
    if bug == "kernel_transposed":
        port.last_refiner.local.kernel = own(port.last_refiner.local.kernel.transpose(0, 1))
    if bug == "folded_shift_lost":
        port.attend.value.bias = None
    return port.eval()


PORT = Port(
    "fastvit",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 48, 64, generator=generator(13003))],
    {
        "same_padding": Bug("entry.1", "Only the bottom and right are padded, as in TensorFlow."),
        "norm_not_subtracted": Bug("mixers.0", "No mixer has its norm branch subtracted."),
        "bias_not_scaled": Bug("refiners.1.narrow", "The layer scale is not folded into the bias."),
        "extra_activation": Bug("shrink", "There is a GELU after the strided convolution."),
        "residual_added_twice": Bug("", "The position filter's merged residual is added again."),
        "folded_shift_lost": Bug(
            "attend.value", "The bias that folding the norm gives is dropped."
        ),
        "wrong_head_count": Bug("attend", "There are two heads, not three."),
        "kernel_transposed": Bug(
            "last_refiner.local", "The kernel's height and width are swapped."
        ),
    },
)
