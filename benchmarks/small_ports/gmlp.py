"""A gMLP image classifier whose port keeps tokens last and splits the gate's projection."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    copy_linear,
    filled,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

PATCH, TOKENS, WIDTH, HIDDEN = 4, 20, 48, 144


class PatchEmbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Conv2d(3, WIDTH, PATCH, PATCH)

    def forward(self, images):
        return self.proj(images).flatten(2).transpose(1, 2)


class SpatialGatingUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.proj = nn.Linear(TOKENS, TOKENS)

    def forward(self, x):
        content, gate = x.chunk(2, -1)
        return content * self.proj(self.norm(gate).transpose(1, 2)).transpose(1, 2)


class GatedFeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, 2 * HIDDEN)
        self.act = nn.GELU()
        self.gate = SpatialGatingUnit()
        self.fc2 = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.fc2(self.gate(self.act(self.fc1(x))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, 1e-6)
        self.mlp_channels = GatedFeedForward()

    def forward(self, x):
        return x + self.mlp_channels(self.norm(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = PatchEmbed()
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.norm = nn.LayerNorm(WIDTH, 1e-6)
        self.head = nn.Linear(WIDTH, 26)

    def forward(self, images):
        return self.head(self.norm(self.blocks(self.stem(images))).mean(1))


@torch.no_grad()
def make_reference():
    """The seeded network, with the gates' biases near one as in a trained gMLP."""
    reference = seeded(Reference, 902)
    for block in reference.blocks:
        block.mlp_channels.gate.proj.bias += 1
    return reference


def pointwise(weight, bias):
    outputs, inputs = weight.shape
    return filled(nn.Conv1d(inputs, outputs, 1, device="meta"), weight[..., None], bias)


class ChannelNorm(nn.Module):
    """A layer norm for tensors laid out as batch, channels, tokens."""

    def __init__(self, source):
        super().__init__()
        self.gain, self.shift = own(source.weight[:, None]), own(source.bias[:, None])
        self.eps, self.axis, self.correction = source.eps, 1, 0

    def forward(self, x):
        variance, mean = torch.var_mean(x, self.axis, correction=self.correction, keepdim=True)
        return (x - mean) * (variance + self.eps).rsqrt() * self.gain + self.shift


class Gate(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.project = pointwise(source.fc1.weight[HIDDEN:], source.fc1.bias[HIDDEN:])
        self.norm = ChannelNorm(source.gate.norm)
        weight = source.gate.proj.weight
        transposed = bug == "spatial_transposed" and index == 2
        self.spatial = linear(weight.T if transposed else weight, source.gate.proj.bias)
        self.activated = not (bug == "gate_not_activated" and index == 3)

    def forward(self, x):
        x = self.project(x)
        return self.spatial(self.norm(functional.gelu(x) if self.activated else x))


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        layers = source.mlp_channels
        self.before = ChannelNorm(source.norm)
        self.content = pointwise(layers.fc1.weight[:HIDDEN], layers.fc1.bias[:HIDDEN])
        self.gate = Gate(layers, index, bug)
        self.back = pointwise(layers.fc2.weight, layers.fc2.bias)
        self.offset = 1 if bug == "gate_offset_twice" and index == 1 else 0

    def forward(self, x):
        normed = self.before(x)
        content = functional.gelu(self.content(normed))
        return x + self.back(content * (self.gate(normed) + self.offset))


class Classifier(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.norm = ChannelNorm(reference.norm)
        self.classes = copy_linear(reference.head)

    def forward(self, x):
        return self.classes(self.norm(x).mean(2))


class TokensLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.patches = copy_conv(reference.stem.proj)
        self.units = nn.Sequential(
            *(Unit(block, index, bug) for index, block in enumerate(reference.blocks))
        )
        self.classifier = Classifier(reference)
        self.by_column = bug == "patches_by_column"

    def forward(self, images):
        x = self.patches(images)
        return self.classifier(self.units((x.mT if self.by_column else x).flatten(2)))


def make_port(reference, bug):
    port = TokensLast(reference, bug)
    if bug == "norm_over_tokens":
        port.units[0].gate.norm.axis = 2
    if bug == "unbiased_variance":
        port.units[2].before.correction = 1
    if bug == "one_percent":
        scale_output(port.units[1].gate.spatial, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[3].back, 17, 0.7)
    return port.eval()


PORT = Port(
    "gmlp",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 16, 20, generator=generator(1902))],
    {
        "patches_by_column": Bug("", "The patches are ordered by column, not by row."),
        "norm_over_tokens": Bug("units.0.gate.norm", "It normalises over tokens, not channels."),
        "one_percent": Bug("units.1.gate.spatial", "The output is 1% too large."),
        "gate_offset_twice": Bug("units.1", "One is added to a gate whose bias already holds it."),
        "unbiased_variance": Bug("units.2.before", "The variance has Bessel's correction."),
        "spatial_transposed": Bug("units.2.gate.spatial", "The square weight is transposed."),
        "gate_not_activated": Bug("units.3.gate", "The gate's half skips the GELU."),
        "one_channel": Bug("units.3.back", "Output channel 17 is 30% too small."),
    },
)
