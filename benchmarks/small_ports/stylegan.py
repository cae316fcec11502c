"""A StyleGAN2 generator whose port modulates activations, not weights, and folds runtime gains."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

LATENT, WIDTHS, TRUNCATION, EPS = 48, (64, 64, 48, 32), 0.7, 1e-8


def smooth(x, padding):
    """Blur each channel, with the gain that makes up for zeros inserted in upsampling."""
    taps = x.new_tensor([1, 3, 3, 1]) / 4
    kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 4, 4)
    return functional.conv2d(functional.pad(x, padding * 2), kernel, groups=x.shape[1])


class PixelNorm(nn.Module):
    def forward(self, x):
        return x * (x.square().mean(1, keepdim=True) + EPS).rsqrt()


class EqualLinear(nn.Module):
    def __init__(self, outputs, rate=1.0, activated=False):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, LATENT))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.scale, self.rate, self.activated = rate / math.sqrt(LATENT), rate, activated

    def forward(self, x):
        x = functional.linear(x, self.weight * self.scale, self.bias * self.rate)
        return functional.leaky_relu(x, 0.2) * math.sqrt(2) if self.activated else x


class Blur(nn.Module):
    def forward(self, x):
        return smooth(x, (1, 1))


class Upsample(nn.Module):
    def forward(self, x):
        spread = x.new_zeros(*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        spread[..., ::2, ::2] = x
        return smooth(spread, (2, 1))


class ModulatedConv(nn.Module):
    def __init__(self, inputs, outputs, kernel, demodulate=True, upsample=False):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, kernel, kernel))
        self.modulation = EqualLinear(inputs)
        self.blur = Blur() if upsample else None
        self.scale, self.demodulate = (inputs * kernel**2) ** -0.5, demodulate

    def forward(self, x, latent):
        batch = len(x)
        weight = self.scale * self.weight * self.modulation(latent)[:, None, :, None, None]
        if self.demodulate:
            weight = weight * (weight.square().sum((2, 3, 4), keepdim=True) + EPS).rsqrt()
        x = x.flatten(0, 1)[None]
        if self.blur is None:
            x = functional.conv2d(x, weight.flatten(0, 1), padding="same", groups=batch)
            return x[0].unflatten(0, (batch, -1))
        weight = weight.transpose(1, 2).flatten(0, 1)
        x = functional.conv_transpose2d(x, weight, stride=2, groups=batch)
        return self.blur(x[0].unflatten(0, (batch, -1)))


class NoiseInjection(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1))
        self.register_buffer("noise", torch.randn(size, size))

    def forward(self, x):
        return x + self.weight * self.noise


class BiasedLeakyReLU(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(torch.empty(width))

    def forward(self, x):
        return functional.leaky_relu(x + self.bias[:, None, None], 0.2) * math.sqrt(2)


class StyledConv(nn.Module):
    def __init__(self, inputs, outputs, size, upsample=False):
        super().__init__()
        self.conv = ModulatedConv(inputs, outputs, 3, upsample=upsample)
        self.noise = NoiseInjection(size)
        self.activate = BiasedLeakyReLU(outputs)

    def forward(self, x, latent):
        return self.activate(self.noise(self.conv(x, latent)))


class ToColour(nn.Module):
    def __init__(self, width, upsample=True):
        super().__init__()
        self.conv = ModulatedConv(width, 3, 1, demodulate=False)
        self.bias = nn.Parameter(torch.empty(3))
        self.upsample = Upsample() if upsample else None

    def forward(self, x, latent, skip=None):
        image = self.conv(x, latent) + self.bias[:, None, None]
        return image if skip is None else image + self.upsample(skip)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.style = nn.Sequential(
            PixelNorm(), *(EqualLinear(LATENT, 0.01, activated=True) for _ in range(3))
        )
        self.register_buffer("mean_latent", 0.3 * torch.randn(LATENT))
        self.register_buffer("input", torch.randn(1, WIDTHS[0], 4, 4))
        self.conv1 = StyledConv(WIDTHS[0], WIDTHS[0], 4)
        self.to_rgb1 = ToColour(WIDTHS[0], upsample=False)
        self.convs, self.to_rgbs = nn.ModuleList(), nn.ModuleList()
        for index, width in enumerate(WIDTHS[1:]):
            self.convs.append(StyledConv(WIDTHS[index], width, 8 << index, upsample=True))
            self.convs.append(StyledConv(width, width, 8 << index))
            self.to_rgbs.append(ToColour(width))

    def forward(self, codes):
        latent = self.mean_latent + TRUNCATION * (self.style(codes) - self.mean_latent)
        x = self.conv1(self.input.repeat(len(codes), 1, 1, 1), latent)
        image = self.to_rgb1(x, latent)
        for index, to_colour in enumerate(self.to_rgbs):
            x = self.convs[2 * index + 1](self.convs[2 * index](x, latent), latent)
            image = to_colour(x, latent, image)
        return image


@torch.no_grad()
def make_reference():
    """The seeded network, with weights stored as the equalised learning rate leaves them."""
    reference, random = seeded(Reference, 908), generator(908)
    for module in reference.modules():
        if isinstance(module, EqualLinear | ModulatedConv):
            module.weight /= module.scale
        if isinstance(module, EqualLinear):
            module.bias.div_(module.rate).add_(0 if module.activated else 1)
        if isinstance(module, NoiseInjection):
            module.weight.uniform_(0.05, 0.2, generator=random)
    return reference


def baked(source):
    return linear(source.weight * source.scale, source.bias * source.rate)


class Mapping(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.layers = nn.ModuleList(baked(layer) for layer in reference.style[1:])
        self.centre = own(reference.mean_latent * (bug != "truncated_to_zero"))

    def forward(self, codes):
        x = functional.rms_norm(codes, (LATENT,), eps=EPS)
        for layer in self.layers:
            x = functional.leaky_relu(layer(x), 0.2) * math.sqrt(2)
        return torch.lerp(self.centre, x, TRUNCATION)


class Enlarge(nn.Module):
    """A transposed convolution of stride two, then a blur."""

    def __init__(self, weight):
        super().__init__()
        self.weight = own(weight.transpose(0, 1))

    def forward(self, x):
        return smooth(functional.conv_transpose2d(x, self.weight, stride=2), (1, 1))


class Styled(nn.Module):
    """Scales the input by the style, convolves with shared weights, and rescales the output."""

    def __init__(self, source):
        super().__init__()
        weight = source.conv.weight * source.conv.scale
        self.style = baked(source.conv.modulation)
        self.filter = conv(weight, None, padding=1) if source.conv.blur is None else Enlarge(weight)
        self.energy = own(weight.square().sum((2, 3)).T)
        self.noise = own(source.noise.weight * source.noise.noise)
        self.shift = own(source.activate.bias[:, None, None])
        self.slope = 0.2

    def forward(self, x, latent):
        style = self.style(latent)
        x = self.filter(x * style[..., None, None])
        x = x * (style.square() @ self.energy + EPS).rsqrt()[..., None, None]
        return functional.leaky_relu(x + self.noise + self.shift, self.slope) * math.sqrt(2)


class Paint(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.style = baked(source.conv.modulation)
        self.colours = conv(source.conv.weight * source.conv.scale, source.bias)

    def forward(self, x, latent):
        return self.colours(x * self.style(latent)[..., None, None])


class Level(nn.Module):
    """The layers of one resolution."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(Styled(layer) for layer in layers)

    def forward(self, x, latent):
        for layer in self.layers:
            x = layer(x, latent)
        return x


class Painter(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.mapping = Mapping(reference, bug)
        self.start = own(reference.input)
        self.levels = nn.ModuleList([Level(reference.conv1)])
        self.levels.extend(Level(*reference.convs[index : index + 2]) for index in (0, 2, 4))
        self.paints = nn.ModuleList(
            Paint(layer) for layer in (reference.to_rgb1, *reference.to_rgbs)
        )
        self.mode = "nearest" if bug == "nearest_upsampling" else "bilinear"

    def double(self, image):
        """Upsample as though the image were surrounded by zeros."""
        padded = functional.pad(image, (1, 1, 1, 1))
        return functional.interpolate(padded, scale_factor=2, mode=self.mode)[..., 2:-2, 2:-2]

    def forward(self, codes):
        latent = self.mapping(codes)
        x, image = self.start.expand(len(codes), -1, -1, -1), None
        for level, paint in zip(self.levels, self.paints, strict=True):
            x = level(x, latent)
            detail = paint(x, latent)
            image = detail if image is None else detail + self.double(image)
        return image


@torch.no_grad()
def make_port(reference, bug):
    port = Painter(reference, bug)
    if bug == "default_leak":
        port.levels[0].layers[0].slope = 0.01
    if bug == "kernel_flipped":
        layer = port.levels[2].layers[0].filter
        layer.weight = own(layer.weight.flip(2, 3))
    if bug == "style_offset_twice":
        port.levels[2].layers[1].style.bias += 1
    if bug == "noise_left_out":
        port.levels[3].layers[1].noise.zero_()
    if bug == "one_percent":
        scale_output(port.levels[1].layers[1].filter, 1.01)
    if bug == "one_channel":
        scale_channel(port.paints[2].style, 14, 0.7)
    return port.eval()


PORT = Port(
    "stylegan",
    make_reference,
    make_port,
    lambda: [torch.randn(2, LATENT, generator=generator(1908))],
    {
        "truncated_to_zero": Bug("mapping", "Truncation pulls towards zero, not the mean latent."),
        "default_leak": Bug("levels.0.layers.0", "The leaky ReLU's slope is 0.01, not 0.2."),
        "one_percent": Bug("levels.1.layers.1.filter", "The output is 1% too large."),
        "kernel_flipped": Bug("levels.2.layers.0.filter", "The transposed kernel is flipped."),
        "style_offset_twice": Bug(
            "levels.2.layers.1.style", "One is added to a bias that already holds it."
        ),
        "one_channel": Bug("paints.2.style", "Output channel 14 is 30% too small."),
        "noise_left_out": Bug("levels.3.layers.1", "The fixed noise is not added."),
        "nearest_upsampling": Bug("", "The running image is doubled by repeating pixels."),
    },
)
