"""A U-Net with group norm and a time embedding; the port has its own norm and other nesting."""

import math

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import copy_conv, copy_linear, generator, own, scale_channel, scale_output, seeded

WIDTH, TIME_WIDTH, GROUPS = 32, 64, 8


class Timesteps(nn.Module):
    def forward(self, steps):
        half = WIDTH // 2
        rates = (-math.log(10_000) * torch.arange(half, device=steps.device) / half).exp()
        angles = steps[:, None] * rates
        return torch.cat([angles.cos(), angles.sin()], -1)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_layers = nn.Sequential(
            nn.GroupNorm(GROUPS, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(TIME_WIDTH, outputs))
        self.out_layers = nn.Sequential(
            nn.GroupNorm(GROUPS, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1)
        )
        self.skip_connection = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        y = self.in_layers(x) + self.emb_layers(time)[..., None, None]
        return self.out_layers(y) + self.skip_connection(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.time_proj = Timesteps()
        self.time_embed = nn.Sequential(
            nn.Linear(WIDTH, TIME_WIDTH), nn.SiLU(), nn.Linear(TIME_WIDTH, TIME_WIDTH)
        )
        self.conv_in = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.down_block = ResidualBlock(WIDTH, WIDTH)
        self.downsample = nn.Conv2d(WIDTH, WIDTH, 3, 2, 1)
        self.middle_block = ResidualBlock(WIDTH, 2 * WIDTH)
        self.upsample = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.Conv2d(2 * WIDTH, WIDTH, 3, padding=1)
        )
        self.up_block = ResidualBlock(2 * WIDTH, WIDTH)
        self.out = nn.Sequential(
            nn.GroupNorm(GROUPS, WIDTH), nn.SiLU(), nn.Conv2d(WIDTH, 3, 3, padding=1)
        )

    def forward(self, images, steps):
        time = self.time_embed(self.time_proj(steps).to(images.dtype))
        skip = self.down_block(self.conv_in(images), time)
        x = self.upsample(self.middle_block(self.downsample(skip), time))
        return self.out(self.up_block(torch.cat([x, skip], 1), time))


class Clock(nn.Module):
    """The time embedding, with the SiLU that every block of the reference applies to it."""

    def __init__(self, source, bug):
        super().__init__()
        self.first, self.second = copy_linear(source[0]), copy_linear(source[2])
        self.sines_first = bug == "swapped_waves"

    def forward(self, steps):
        exponents = torch.arange(0, WIDTH, 2, device=steps.device) / WIDTH
        angles = torch.outer(steps.float(), (exponents * -math.log(10_000)).exp())
        waves = [angles.sin(), angles.cos()] if self.sines_first else [angles.cos(), angles.sin()]
        x = self.first(torch.cat(waves, 1).to(self.first.weight.dtype))
        return functional.silu(self.second(functional.silu(x)))


class NormActivate(nn.Module):
    """Group norm and SiLU in one step, computed in float32."""

    def __init__(self, source):
        super().__init__()
        self.gain, self.shift = own(source.weight[:, None, None]), own(source.bias[:, None, None])
        self.groups, self.eps = source.num_groups, source.eps

    def forward(self, x):
        grouped = x.float().reshape(len(x), self.groups, -1)
        variance, mean = torch.var_mean(grouped, -1, correction=0, keepdim=True)
        normed = ((grouped - mean) * (variance + self.eps).rsqrt()).view(x.shape)
        return functional.silu(normed * self.gain + self.shift).to(x.dtype)


class Unit(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.norm1, self.conv1 = NormActivate(source.in_layers[0]), copy_conv(source.in_layers[2])
        self.time = copy_linear(source.emb_layers[1])
        self.norm2, self.conv2 = NormActivate(source.out_layers[0]), copy_conv(source.out_layers[2])
        skip = source.skip_connection
        self.shortcut = copy_conv(skip) if isinstance(skip, nn.Conv2d) else None
        self.timed = True

    def forward(self, x, time):
        skip = x if self.shortcut is None else self.shortcut(x)
        y = self.conv1(self.norm1(x))
        if self.timed:
            y = y + self.time(time)[:, :, None, None]
        return skip + self.conv2(self.norm2(y))


class Descend(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.entry = copy_conv(reference.conv_in)
        self.unit = Unit(reference.down_block)
        self.shrink = copy_conv(reference.downsample)

    def forward(self, images, time):
        skip = self.unit(self.entry(images), time)
        return self.shrink(skip), skip


class Ascend(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.smooth = copy_conv(reference.upsample[1])
        self.unit = Unit(reference.up_block)
        self.mode = "bilinear" if bug == "bilinear_upsampling" else "nearest"
        self.skip_first = bug == "swapped_skip"

    def forward(self, x, skip, time):
        x = self.smooth(functional.interpolate(x, scale_factor=2, mode=self.mode))
        return self.unit(torch.cat([skip, x] if self.skip_first else [x, skip], 1), time)


class Denoiser(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.clock = Clock(reference.time_embed, bug)
        self.descend = Descend(reference)
        self.bottom = Unit(reference.middle_block)
        self.ascend = Ascend(reference, bug)
        self.last_norm, self.noise = NormActivate(reference.out[0]), copy_conv(reference.out[2])

    def forward(self, images, steps):
        time = self.clock(steps)
        x, skip = self.descend(images, time)
        return self.noise(self.last_norm(self.ascend(self.bottom(x, time), skip, time)))


def make_port(reference, bug):
    port = Denoiser(reference, bug)
    if bug == "transposed_weight":
        port.clock.second.weight = own(port.clock.second.weight.T)
    if bug == "reflected_padding":
        port.descend.shrink.padding_mode = "reflect"
    if bug == "missing_time":
        port.bottom.timed = False
    if bug == "wrong_groups":
        port.ascend.unit.norm2.groups = 4
    if bug == "one_percent":
        scale_output(port.bottom.conv2, 1.01)
    if bug == "one_channel":
        scale_channel(port.descend.unit.conv1, 3, 1.3)
    return port.eval()


PORT = Port(
    "unet",
    lambda: seeded(Reference, 9),
    make_port,
    lambda: [torch.randn(2, 3, 12, 12, generator=generator(109)), torch.tensor([37, 640])],
    {
        "swapped_waves": Bug("clock", "The time embedding has its sines before its cosines."),
        "transposed_weight": Bug("clock.second", "The square weight is transposed."),
        "one_channel": Bug("descend.unit.conv1", "Output channel 3 is 30% too large."),
        "reflected_padding": Bug("descend.shrink", "It pads by reflection, not with zeros."),
        "missing_time": Bug("bottom", "The time embedding is not added."),
        "one_percent": Bug("bottom.conv2", "The output is 1% too large."),
        "bilinear_upsampling": Bug("ascend", "Upsampling is bilinear, not nearest-neighbour."),
        "swapped_skip": Bug("ascend", "The skip tensor is concatenated first, not last."),
        "wrong_groups": Bug("ascend.unit.norm2", "The group norm has 4 groups, not 8."),
    },
)
