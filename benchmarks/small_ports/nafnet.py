"""A NAFNet whose port keeps channels last, uses linear layers and folds the residual scales."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_layer_norm,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, EPS = 32, 1e-6


class LayerNorm2d(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        normed = centred / (centred.square().mean(1, keepdim=True) + self.eps).sqrt()
        return self.weight[:, None, None] * normed + self.bias[:, None, None]


class SimpleGate(nn.Module):
    def forward(self, x):
        first, second = x.chunk(2, 1)
        return first * second


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = LayerNorm2d(width, EPS), LayerNorm2d(width, EPS)
        self.conv1 = nn.Conv2d(width, 2 * width, 1)
        self.conv2 = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width)
        self.sg = SimpleGate()
        self.sca = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1))
        self.conv3 = nn.Conv2d(width, width, 1)
        self.conv4, self.conv5 = nn.Conv2d(width, 2 * width, 1), nn.Conv2d(width, width, 1)
        self.beta, self.gamma = (nn.Parameter(torch.zeros(1, width, 1, 1)) for _ in range(2))

    def forward(self, x):
        gated = self.sg(self.conv2(self.conv1(self.norm1(x))))
        x = x + self.conv3(gated * self.sca(gated)) * self.beta
        return x + self.conv5(self.sg(self.conv4(self.norm2(x)))) * self.gamma


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.intro = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.encoders = nn.ModuleList([nn.Sequential(Block(WIDTH))])
        self.downs = nn.ModuleList([nn.Conv2d(WIDTH, 2 * WIDTH, 2, 2)])
        self.middle_blks = nn.Sequential(Block(2 * WIDTH), Block(2 * WIDTH))
        self.ups = nn.ModuleList(
            [nn.Sequential(nn.Conv2d(2 * WIDTH, 4 * WIDTH, 1, bias=False), nn.PixelShuffle(2))]
        )
        self.decoders = nn.ModuleList([nn.Sequential(Block(WIDTH))])
        self.ending = nn.Conv2d(WIDTH, 3, 3, padding=1)

    def forward(self, images):
        rows, columns = images.shape[2:]
        images = functional.pad(images, (0, columns % 2, 0, rows % 2))
        x, skips = self.intro(images), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle_blks(x)
        for decoder, up in zip(self.decoders, self.ups, strict=True):
            x = decoder(up(x) + skips.pop())
        return (self.ending(x) + images)[..., :rows, :columns]


def make_reference():
    reference = seeded(Reference, 2106)
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            if name.endswith(("beta", "gamma")):
                weight *= 3  # So that the branches are not negligible beside the residual.
    return reference


def dense(source, gain=None):
    """A pointwise convolution as a linear layer, with a gain for each output folded in."""
    weight, bias = source.weight.flatten(1), source.bias
    if gain is not None:
        weight, bias = weight * gain.view(-1, 1), bias * gain.flatten()
    return linear(weight, bias)


class Filter(nn.Module):
    """A 3 by 3 convolution on a grid with channels last."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight), own(source.bias)
        self.groups, self.border = source.groups, "constant"

    def forward(self, grid):
        x = functional.pad(grid.permute(0, 3, 1, 2), (1, 1, 1, 1), self.border)
        return functional.conv2d(x, self.weight, self.bias, groups=self.groups).permute(0, 2, 3, 1)


class Weigh(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.score, self.squash = dense(source), False

    def forward(self, grid):
        weights = self.score(grid.mean((1, 2)))[:, None, None]
        return grid * (weights.sigmoid() if self.squash else weights)


class Spatial(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.norm, self.widen = copy_layer_norm(block.norm1), dense(block.conv1)
        self.filter, self.weigh = Filter(block.conv2), Weigh(block.sca[1])
        self.emit = dense(block.conv3, block.beta)

    def forward(self, grid):
        left, right = self.filter(self.widen(self.norm(grid))).chunk(2, -1)
        return self.emit(self.weigh(left * right))


class Channel(nn.Module):
    def __init__(self, block, gain):
        super().__init__()
        self.norm = copy_layer_norm(block.norm2)
        whole = block.conv4
        self.left, self.right = map(linear, whole.weight.flatten(1).chunk(2), whole.bias.chunk(2))
        self.emit = dense(block.conv5, gain)

    def forward(self, grid):
        normed = self.norm(grid)
        return self.emit(self.left(normed) * self.right(normed))


class Unit(nn.Module):
    def __init__(self, block, index, bug):
        super().__init__()
        gain = block.beta if (bug, index) == ("beta_for_gamma", 3) else block.gamma
        self.spatial, self.channel = Spatial(block), Channel(block, gain)

    def forward(self, grid):
        grid = grid + self.spatial(grid)
        return grid + self.channel(grid)


class Shrink(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.project = linear(source.weight.permute(0, 2, 3, 1).flatten(1), source.bias)

    def forward(self, grid):
        cells = [grid[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
        return self.project(torch.cat(cells, -1))


class Grow(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.project, self.channels_inside = dense(source), bug == "depth_to_space_order"

    def forward(self, grid):
        x = self.project(grid)
        if self.channels_inside:
            x = x.unflatten(-1, (2, 2, WIDTH)).transpose(2, 3)
        else:
            x = x.unflatten(-1, (WIDTH, 2, 2)).permute(0, 1, 4, 2, 5, 3)
        return x.flatten(3, 4).flatten(1, 2)


class Restorer(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        blocks = [*reference.encoders[0], *reference.middle_blks, *reference.decoders[0]]
        self.first = Filter(reference.intro)
        self.units = nn.ModuleList(Unit(block, index, bug) for index, block in enumerate(blocks))
        self.shrink, self.grow = Shrink(reference.downs[0]), Grow(reference.ups[0][0], bug)
        self.last = Filter(reference.ending)
        self.early_skip = bug == "skip_before_the_block"

    def forward(self, images):
        rows, columns = images.shape[2:]
        grid = functional.pad(images.permute(0, 2, 3, 1), (0, 0, 0, columns % 2, 0, rows % 2))
        start = self.first(grid)
        fine = self.units[0](start)
        coarse = self.units[2](self.units[1](self.shrink(fine)))
        fine = self.units[3](self.grow(coarse) + (start if self.early_skip else fine))
        return images + self.last(fine)[:, :rows, :columns].permute(0, 3, 1, 2)


def make_port(reference, bug):
    port = Restorer(reference, bug)
    if bug == "reflected_border":
        port.units[0].spatial.filter.border = "reflect"
    if bug == "bias_not_loaded":
        port.shrink.project.bias = None
    if bug == "sigmoid_in_channel_attention":
        port.units[1].spatial.weigh.squash = True
    if bug == "one_percent":
        scale_output(port.units[2].spatial.filter, 1.01)
    if bug == "one_channel":
        scale_channel(port.units[1].channel.right, 50, 0.7)
    return port.eval()


PORT = Port(
    "nafnet",
    make_reference,
    make_port,
    lambda: [torch.rand(2, 3, 19, 24, generator=generator(3106))],
    {
        "reflected_border": Bug("units.0.spatial.filter", "It pads by reflection, not with zeros."),
        "bias_not_loaded": Bug("shrink.project", "The bias is missing."),
        "sigmoid_in_channel_attention": Bug("units.1.spatial.weigh", "The weights pass a sigmoid."),
        "one_channel": Bug("units.1.channel.right", "Output channel 50 is 30% too small."),
        "one_percent": Bug("units.2.spatial.filter", "The output is 1% too large."),
        "depth_to_space_order": Bug("grow", "Channels are unpacked in TensorFlow's order."),
        "skip_before_the_block": Bug("", "The skip is taken before the encoder's block."),
        "beta_for_gamma": Bug("units.3.channel.emit", "The other branch's scale is folded in."),
    },
)
