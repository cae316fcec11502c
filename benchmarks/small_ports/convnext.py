"""A ConvNeXt whose port folds each layer scale into a linear layer and stays channels-last."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dwconv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.pwconv1 = nn.Linear(width, 4 * width)
        self.act = nn.GELU()
        self.pwconv2 = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x):
        y = self.norm(self.dwconv(x).permute(0, 2, 3, 1))
        y = self.gamma * self.pwconv2(self.act(self.pwconv1(y)))
        return x + y.permute(0, 3, 1, 2)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.downsample_layers = nn.ModuleList(
            [
                nn.Sequential(nn.Conv2d(3, 32, 4, 4), LayerNorm2d(32, 1e-6)),
                nn.Sequential(LayerNorm2d(32, 1e-6), nn.Conv2d(32, 64, 2, 2)),
            ]
        )
        self.stages = nn.ModuleList(nn.Sequential(Block(n), Block(n)) for n in (32, 64))
        self.norm = nn.LayerNorm(64, 1e-6)
        self.head = nn.Linear(64, 20)

    def forward(self, images):
        x = images
        for downsample, stage in zip(self.downsample_layers, self.stages, strict=True):
            x = stage(downsample(x))
        return self.head(self.norm(x.mean((2, 3))))


@torch.no_grad()
def make_reference():
    reference = seeded(Reference, 21)
    random = generator(221)
    for module in reference.modules():
        if isinstance(module, Block):
            module.gamma.uniform_(0.1, 0.8, generator=random)
    return reference


class ChannelsLastConv(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight), own(source.bias)
        self.stride, self.padding, self.groups = source.stride, source.padding, source.groups
        self.pad_mode = "constant"

    def forward(self, x):
        x = functional.pad(x.movedim(-1, 1), self.padding * 2, self.pad_mode)
        x = functional.conv2d(x, self.weight, self.bias, self.stride, groups=self.groups)
        return x.movedim(1, -1)


class Unit(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.spatial = ChannelsLastConv(source.dwconv)
        self.normalize = copy_layer_norm(source.norm)
        self.widen = copy_linear(source.pwconv1)
        bias = source.pwconv2.bias * source.gamma
        if bug == "bias_not_scaled" and index == 1:
            bias = source.pwconv2.bias
        self.narrow = linear(source.pwconv2.weight * source.gamma[:, None], bias)
        self.activation = (
            functional.silu if bug == "silu_for_gelu" and index == 2 else functional.gelu
        )
        self.late_skip = bug == "residual_after_conv" and index == 3

    def forward(self, x):
        mixed = self.spatial(x)
        branch = self.narrow(self.activation(self.widen(self.normalize(mixed))))
        return (mixed if self.late_skip else x) + branch


class Shrink(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.normalize = copy_layer_norm(source[0])
        self.reduce = ChannelsLastConv(source[1])
        self.skip_norm = bug == "omitted_norm"

    def forward(self, x):
        return self.reduce(x if self.skip_norm else self.normalize(x))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        stem, shrink = reference.downsample_layers
        self.stem = nn.Sequential(ChannelsLastConv(stem[0]), copy_layer_norm(stem[1]))
        blocks = [*reference.stages[0], *reference.stages[1]]
        units = [Unit(block, i, bug) for i, block in enumerate(blocks)]
        self.body = nn.Sequential(*units[:2], Shrink(shrink, bug), *units[2:])
        self.final_norm = copy_layer_norm(reference.norm)
        self.classifier = copy_linear(reference.head)

    def forward(self, images):
        x = self.body(self.stem(images.movedim(1, -1)))
        return self.classifier(self.final_norm(x.mean((1, 2))))


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "replicate_padding":
        port.body[0].spatial.pad_mode = "replicate"
    if bug == "neighbour_norm":
        port.body[4].normalize = copy_layer_norm(reference.stages[1][0].norm)
    if bug == "one_percent":
        scale_output(port.body[1].widen, 1.01)
    if bug == "one_channel":
        scale_channel(port.body[3].narrow, 9, 1.3)
    return port.eval()


PORT = Port(
    "convnext",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 32, 32, generator=generator(121))],
    {
        "replicate_padding": Bug("body.0.spatial", "It pads with the edge values, not with zeros."),
        "one_percent": Bug("body.1.widen", "The output is 1% too large."),
        "bias_not_scaled": Bug("body.1.narrow", "The layer scale is folded into the weight only."),
        "omitted_norm": Bug("body.2", "The norm before the downsampling is skipped."),
        "silu_for_gelu": Bug("body.3", "The activation is SiLU, not GELU."),
        "one_channel": Bug("body.3.narrow", "Output channel 9 is 30% too large."),
        "neighbour_norm": Bug("body.4.normalize", "It has the previous block's weights."),
        "residual_after_conv": Bug(
            "body.4", "The residual starts after the depthwise convolution."
        ),
    },
)
