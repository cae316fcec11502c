"""A Visual Attention Network whose port keeps channels last and folds norms and layer scales."""

import copy

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    gain_and_shift,
    generator,
    linear,
    own,
    scale_output,
    seeded,
)

# For each stage: input channels, width, kernel and stride. Each has two blocks.
STAGES, CLASSES = ((3, 24, 7, 4), (24, 48, 3, 2)), 20


class OverlapPatchEmbed(nn.Module):
    def __init__(self, inputs, width, size, stride):
        super().__init__()
        self.proj, self.norm = (
            nn.Conv2d(inputs, width, size, stride, size // 2),
            nn.BatchNorm2d(width),
        )

    def forward(self, x):
        return self.norm(self.proj(x))


class LKA(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv0 = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.conv_spatial = nn.Conv2d(width, width, 7, padding=9, groups=width, dilation=3)
        self.conv1 = nn.Conv2d(width, width, 1)

    def forward(self, x):
        return x * self.conv1(self.conv_spatial(self.conv0(x)))


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.proj_1, self.activation = nn.Conv2d(width, width, 1), nn.GELU()
        self.spatial_gating_unit, self.proj_2 = LKA(width), nn.Conv2d(width, width, 1)

    def forward(self, x):
        return self.proj_2(self.spatial_gating_unit(self.activation(self.proj_1(x)))) + x


class Mlp(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.fc1 = nn.Conv2d(width, hidden, 1)
        self.dwconv = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.act, self.fc2 = nn.GELU(), nn.Conv2d(hidden, width, 1)

    def forward(self, x):
        return self.fc2(self.act(self.dwconv(self.fc1(x))))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attn = nn.BatchNorm2d(width), Attention(width)
        self.norm2, self.mlp = nn.BatchNorm2d(width), Mlp(width, 3 * width)
        self.layer_scale_1, self.layer_scale_2 = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x):
        x = x + self.layer_scale_1[:, None, None] * self.attn(self.norm1(x))
        return x + self.layer_scale_2[:, None, None] * self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embeds = nn.ModuleList(OverlapPatchEmbed(*stage) for stage in STAGES)
        self.blocks = nn.ModuleList(
            nn.Sequential(Block(stage[1]), Block(stage[1])) for stage in STAGES
        )
        self.norms = nn.ModuleList(nn.LayerNorm(stage[1], 1e-6) for stage in STAGES)
        self.head = nn.Linear(STAGES[-1][1], CLASSES)

    def forward(self, x):
        for embed, blocks, norm in zip(self.patch_embeds, self.blocks, self.norms, strict=True):
            x = blocks(embed(x))
            tokens = norm(x.flatten(2).mT)
            x = tokens.mT.reshape(x.shape)
        return self.head(tokens.mean(1))


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4401)
    random = generator(4402)
    for name, weight in model.named_parameters():
        if "layer_scale" in name:
            weight.uniform_(0.1, 0.5, generator=random)
    # A trained stem has small weights, and so small statistics.
    stem = model.patch_embeds[0]
    scale_output(stem.proj, 0.3)
    stem.norm.running_mean *= 0.3
    stem.norm.running_var *= 0.3**2
    return model


def dense(source):
    return linear(source.weight.flatten(1), source.bias)


class Filter(nn.Module):
    """A convolution on channels last, with its kernel as rows, columns, inputs and outputs."""

    def __init__(self, source, norm=None):
        super().__init__()
        weight, bias = source.weight.permute(2, 3, 1, 0), source.bias
        if norm is not None:
            gain, shift = gain_and_shift(norm)
            weight, bias = weight * gain, bias * gain + shift
        self.kernel, self.bias = own(weight), own(bias)
        self.stride, self.spacing, self.groups = source.stride, source.dilation[0], source.groups

    def forward(self, x):
        margin = self.spacing * (len(self.kernel) // 2)
        weight = self.kernel.permute(3, 2, 0, 1)
        x = functional.conv2d(
            x.movedim(3, 1), weight, self.bias, self.stride, margin, self.spacing, self.groups
        )
        return x.movedim(1, 3)


class Affine(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.gain, self.shift = map(own, gain_and_shift(norm))

    def forward(self, x):
        return torch.addcmul(self.shift, x, self.gain)


class Gate(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.near, self.far = Filter(source.conv0), Filter(source.conv_spatial)
        self.across, self.squashed = dense(source.conv1), bug == "gate_squashed"

    def forward(self, x):
        gate = self.across(self.far(self.near(x)))
        return x * (gate.sigmoid() if self.squashed else gate)


class Spatial(nn.Module):
    def __init__(self, block, bug):
        super().__init__()
        source = block.attn
        self.norm, self.enter = Affine(block.norm1), dense(source.proj_1)
        self.gate, self.leave = Gate(source.spatial_gating_unit, bug), dense(source.proj_2)
        self.gain, self.raw_shortcut = own(block.layer_scale_1), bug == "inner_shortcut_not_normed"

    def forward(self, x):
        normed = self.norm(x)
        update = self.leave(self.gate(functional.gelu(self.enter(normed))))
        return x + self.gain * (update + (x if self.raw_shortcut else normed))


class Feed(nn.Module):
    """The norm is folded into the first layer and the layer scale into the last."""

    def __init__(self, block):
        super().__init__()
        source, scale = block.mlp, block.layer_scale_2
        weight, (gain, shift) = source.fc1.weight.flatten(1), gain_and_shift(block.norm2)
        self.widen = linear(weight * gain, source.fc1.bias + weight @ shift)
        self.blur = Filter(source.dwconv)
        self.narrow = linear(source.fc2.weight.flatten(1) * scale[:, None], source.fc2.bias * scale)
        self.activate_first = False

    def forward(self, x):
        wide = self.widen(x)
        if self.activate_first:
            return x + self.narrow(self.blur(functional.gelu(wide)))
        return x + self.narrow(functional.gelu(self.blur(wide)))


class Scale(nn.Module):
    def __init__(self, embed, blocks, norm, bug):
        super().__init__()
        self.shrink = Filter(embed.proj, embed.norm)
        self.steps = nn.Sequential(
            *(step for block in blocks for step in (Spatial(block, bug), Feed(block)))
        )
        self.norm = copy_layer_norm(norm)

    def forward(self, x):
        return self.norm(self.steps(self.shrink(x)))


class Pyramid(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        parts = zip(reference.patch_embeds, reference.blocks, reference.norms, strict=True)
        self.fine, self.coarse = (Scale(*part, bug) for part in parts)
        self.score = copy_linear(reference.head)

    def forward(self, images):
        return self.score(self.coarse(self.fine(images.movedim(1, 3))).mean((1, 2)))


def make_port(reference, bug):
    port = Pyramid(reference, bug)
    if bug == "dilation_lost":
        port.fine.steps[2].gate.far.spacing = 1
    if bug == "shift_not_folded":
        port.fine.steps[3].widen.bias = own(reference.blocks[0][1].mlp.fc1.bias)
    if bug == "convolution_bias_not_scaled":
        embed = reference.patch_embeds[1]
        port.coarse.shrink.bias = own(embed.proj.bias + gain_and_shift(embed.norm)[1])
    if bug == "square_weight_transposed":
        layer = port.coarse.steps[0].gate.across
        layer.weight = own(layer.weight.T)
    if bug == "activation_before_blur":
        port.coarse.steps[1].activate_first = True
    if bug == "keras_epsilon":
        stem = copy.deepcopy(reference.patch_embeds[0])
        stem.norm.eps = 1e-3
        port.fine.shrink = Filter(stem.proj, stem.norm)
    return port.eval()


PORT = Port(
    "van",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 64, 80, generator=generator(5401))],
    {
        "gate_squashed": Bug("fine.steps.0.gate", "The gate goes through a sigmoid."),
        "inner_shortcut_not_normed": Bug(
            "fine.steps.0", "The inner shortcut adds the input from before the norm."
        ),
        "dilation_lost": Bug("fine.steps.2.gate.far", "The dilation is 1, not 3."),
        "shift_not_folded": Bug("fine.steps.3.widen", "The norm's shift is not in the bias."),
        "convolution_bias_not_scaled": Bug(
            "coarse.shrink", "The convolution's bias is not multiplied by the norm's gain."
        ),
        "square_weight_transposed": Bug("coarse.steps.0.gate.across", "The weight is transposed."),
        "activation_before_blur": Bug(
            "coarse.steps.1", "The GELU comes before the depthwise convolution."
        ),
        "keras_epsilon": Bug("fine.shrink", "The norm is folded with epsilon 1e-3, not 1e-5."),
    },
)
