"""An ESRGAN generator whose port folds residual scales and upsamples by pixel shuffling."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, GROWTH, SLOPE, RESIDUAL = 32, 12, 0.2, 0.2


class ResidualDenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(WIDTH, GROWTH, 3, padding=1)
        self.conv2 = nn.Conv2d(WIDTH + GROWTH, GROWTH, 3, padding=1)
        self.conv3 = nn.Conv2d(WIDTH + 2 * GROWTH, GROWTH, 3, padding=1)
        self.conv4 = nn.Conv2d(WIDTH + 3 * GROWTH, GROWTH, 3, padding=1)
        self.conv5 = nn.Conv2d(WIDTH + 4 * GROWTH, WIDTH, 3, padding=1)
        self.lrelu = nn.LeakyReLU(SLOPE)

    def forward(self, x):
        first = self.lrelu(self.conv1(x))
        second = self.lrelu(self.conv2(torch.cat([x, first], 1)))
        third = self.lrelu(self.conv3(torch.cat([x, first, second], 1)))
        fourth = self.lrelu(self.conv4(torch.cat([x, first, second, third], 1)))
        return self.conv5(torch.cat([x, first, second, third, fourth], 1)) * RESIDUAL + x


class ResidualInResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (ResidualDenseBlock() for _ in range(3))

    def forward(self, x):
        return self.rdb3(self.rdb2(self.rdb1(x))) * RESIDUAL + x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_first = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.body = nn.Sequential(*(ResidualInResidual() for _ in range(3)))
        self.conv_body = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.conv_up1 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.conv_up2 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.conv_hr = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.conv_last = nn.Conv2d(WIDTH, 3, 3, padding=1)
        self.lrelu = nn.LeakyReLU(SLOPE)

    def forward(self, images):
        x = self.conv_first(images)
        x = x + self.conv_body(self.body(x))
        x = self.lrelu(self.conv_up1(functional.interpolate(x, scale_factor=2, mode="nearest")))
        x = self.lrelu(self.conv_up2(functional.interpolate(x, scale_factor=2, mode="nearest")))
        return self.conv_last(self.lrelu(self.conv_hr(x)))


class Grow(nn.Module):
    """Appends new features to those it is given."""

    def __init__(self, source):
        super().__init__()
        self.filter = copy_conv(source)
        self.slope, self.prepend = SLOPE, False

    def forward(self, x):
        new = functional.leaky_relu(self.filter(x), self.slope)
        return torch.cat([new, x] if self.prepend else [x, new], 1)


class Dense(nn.Module):
    def __init__(self, source):
        super().__init__()
        layers = source.conv1, source.conv2, source.conv3, source.conv4
        self.grow = nn.Sequential(*(Grow(layer) for layer in layers))
        self.squeeze = conv(source.conv5.weight * RESIDUAL, source.conv5.bias * RESIDUAL, padding=1)

    def forward(self, x):
        return x + self.squeeze(self.grow(x))


class Trunk(nn.Module):
    """All the dense blocks in one list, with an outer residual around every three."""

    def __init__(self, reference, bug):
        super().__init__()
        self.units = nn.ModuleList(
            Dense(block) for group in reference.body for block in group.children()
        )
        self.close = copy_conv(reference.conv_body)
        self.blend = bug == "outer_residual_blends"

    def forward(self, features):
        x = anchor = features
        for count, unit in enumerate(self.units, 1):
            x = unit(x)
            if count % 3 == 0:
                x = anchor = anchor + RESIDUAL * (x - anchor if self.blend else x)
        return features + self.close(x)


class Double(nn.Module):
    """Nearest upsampling and its convolution, as one small convolution and a pixel shuffle."""

    def __init__(self, source, phases_swapped=False):
        super().__init__()
        taps = functional.one_hot(torch.tensor([[0, 1, 1], [1, 1, 2]]), 3).float()
        weight = torch.einsum("oiyx,pyr,qxc->opqirc", source.weight, taps, taps).flatten(0, 2)
        self.phases = conv(weight, source.bias.repeat_interleave(4), padding=1)
        self.order = (0, 1, 4, 3, 5, 2) if phases_swapped else (0, 1, 4, 2, 5, 3)

    def forward(self, x):
        x = self.phases(x).unflatten(1, (WIDTH, 2, 2)).permute(self.order)
        return functional.leaky_relu(x.flatten(4).flatten(2, 3), SLOPE)


class Upscaler(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.features = copy_conv(reference.conv_first)
        self.trunk = Trunk(reference, bug)
        self.enlarge = nn.Sequential(
            Double(reference.conv_up1), Double(reference.conv_up2, bug == "phases_swapped")
        )
        sharp = reference.conv_hr
        mode = "reflect" if bug == "reflected_padding" else "zeros"
        self.paint = nn.Sequential(
            conv(sharp.weight, sharp.bias, padding=1, padding_mode=mode),
            nn.LeakyReLU(SLOPE),
            copy_conv(reference.conv_last),
        )

    def forward(self, images):
        return self.paint(self.enlarge(self.trunk(self.features(images))))


def make_port(reference, bug):
    port = Upscaler(reference, bug)
    units = port.trunk.units
    if bug == "default_slope":
        units[1].grow[2].slope = 0.01
    if bug == "bias_not_scaled":
        units[4].squeeze.bias = own(reference.body[1].rdb2.conv5.bias)
    if bug == "features_prepended":
        units[6].grow[3].prepend = True
    if bug == "one_percent":
        scale_output(port.trunk.close, 1.01)
    if bug == "one_channel":
        scale_channel(units[2].squeeze, 14, 0.7)
    return port.eval()


PORT = Port(
    "esrgan",
    lambda: seeded(Reference, 806),
    make_port,
    lambda: [torch.rand(2, 3, 8, 10, generator=generator(906))],
    {
        "default_slope": Bug("trunk.units.1.grow.2", "The leaky slope is 0.01, not 0.2."),
        "one_channel": Bug("trunk.units.2.squeeze", "Output channel 14 is 30% too small."),
        "outer_residual_blends": Bug("trunk", "The outer residual keeps 0.8 of its input."),
        "bias_not_scaled": Bug("trunk.units.4.squeeze", "The residual scale misses the bias."),
        "features_prepended": Bug("trunk.units.6.grow.3", "New features go first, not last."),
        "one_percent": Bug("trunk.close", "The output is 1% too large."),
        "phases_swapped": Bug("enlarge.1", "The shuffle swaps the row and column phases."),
        "reflected_padding": Bug("paint.0", "The padding reflects instead of being zeros."),
    },
)
