"""A HiFi-GAN generator whose port folds weight norms and upsamples with plain convolutions."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    filled,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

BANDS, WIDTH, RATES, KERNELS, DILATIONS, SLOPE = 20, 96, (4, 2, 2), (3, 7), (1, 3, 5), 0.1


def normed_conv(inputs, outputs, kernel, dilation=1):
    padding = dilation * (kernel - 1) // 2
    return weight_norm(nn.Conv1d(inputs, outputs, kernel, padding=padding, dilation=dilation))


class ResidualBlock(nn.Module):
    def __init__(self, width, kernel):
        super().__init__()
        self.convs1 = nn.ModuleList(normed_conv(width, width, kernel, step) for step in DILATIONS)
        self.convs2 = nn.ModuleList(normed_conv(width, width, kernel) for _ in DILATIONS)

    def forward(self, x):
        for first, second in zip(self.convs1, self.convs2, strict=True):
            x = x + second(functional.leaky_relu(first(functional.leaky_relu(x, SLOPE)), SLOPE))
        return x


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_pre = normed_conv(BANDS, WIDTH, 7)
        self.ups, self.resblocks, width = nn.ModuleList(), nn.ModuleList(), WIDTH
        for rate in RATES:
            up = nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2)
            self.ups.append(weight_norm(up))
            width //= 2
            self.resblocks.extend(ResidualBlock(width, kernel) for kernel in KERNELS)
        self.conv_post = normed_conv(width, 1, 7)

    def forward(self, mel):
        x, count = self.conv_pre(mel), len(KERNELS)
        for index, up in enumerate(self.ups):
            x = up(functional.leaky_relu(x, SLOPE))
            x = sum(self.resblocks[index * count + at](x) for at in range(count)) / count
        return self.conv_post(functional.leaky_relu(x)).tanh()


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 406), generator(606)
    for name, weight in reference.named_parameters():
        if name.endswith("original0"):
            weight.uniform_(0.6, 1.2, generator=random)
    return reference


def plain_weight(source, axes=(1, 2)):
    """The weight that a weight-normed layer applies."""
    stored = source.parametrizations.weight
    size = torch.linalg.vector_norm(stored.original1, dim=axes, keepdim=True)
    return stored.original0 * stored.original1 / size


def plain_conv(source):
    layer = nn.Conv1d(
        source.in_channels,
        source.out_channels,
        source.kernel_size,
        padding="same",
        dilation=source.dilation,
        device="meta",
    )
    return filled(layer, plain_weight(source), source.bias)


class Stretch(nn.Module):
    """A transposed convolution, as zeros between the samples and then a plain convolution."""

    def __init__(self, source, index, bug):
        super().__init__()
        axes = (0, 2) if bug == "weight_norm_axis" and index == 2 else (1, 2)
        weight = plain_weight(source, axes).transpose(0, 1)
        self.weight = own(weight if bug == "kernel_not_flipped" and index == 1 else weight.flip(2))
        self.bias, self.rate = own(source.bias), source.stride[0]

    def forward(self, x):
        spread = functional.pad(x[..., None], (0, self.rate - 1)).flatten(2)
        spread = functional.pad(spread, (3 * self.rate // 2 - 1, self.rate // 2))
        return functional.conv1d(spread, self.weight, self.bias)


class Refine(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.dilated, self.dense = plain_conv(first), plain_conv(second)
        self.activated_skip = False

    def forward(self, x):
        active = functional.leaky_relu(x, SLOPE)
        change = self.dense(functional.leaky_relu(self.dilated(active), SLOPE))
        return (active if self.activated_skip else x) + change


class Scale(nn.Module):
    def __init__(self, reference, index, bug):
        super().__init__()
        blocks = reference.resblocks[index * len(KERNELS) : (index + 1) * len(KERNELS)]
        self.stretch = Stretch(reference.ups[index], index, bug)
        self.paths = nn.ModuleList(
            nn.Sequential(*map(Refine, block.convs1, block.convs2)) for block in blocks
        )
        self.sums = bug == "sum_for_mean" and index == 1

    def forward(self, x):
        x = self.stretch(functional.leaky_relu(x, SLOPE))
        results = torch.stack([path(x) for path in self.paths])
        return results.sum(0) if self.sums else results.mean(0)


class Vocoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.read = plain_conv(reference.conv_pre)
        self.scales = nn.Sequential(*(Scale(reference, index, bug) for index in range(len(RATES))))
        self.wave = nn.Sequential(
            nn.LeakyReLU(SLOPE if bug == "last_slope" else 0.01),
            plain_conv(reference.conv_post),
            nn.Tanh(),
        )

    def forward(self, mel):
        return self.wave(self.scales(self.read(mel)))


def make_port(reference, bug):
    port = Vocoder(reference, bug)
    if bug == "dilation_as_power_of_two":
        port.scales[0].paths[1][2].dilated.dilation = (4,)
    if bug == "activated_skip":
        port.scales[2].paths[0][1].activated_skip = True
    if bug == "one_percent":
        scale_output(port.scales[1].paths[0][1].dense, 1.01)
    if bug == "one_channel":
        scale_channel(port.scales[0].stretch, 13, 0.7)
    return port.eval()


PORT = Port(
    "hifigan",
    make_reference,
    make_port,
    lambda: [torch.randn(2, BANDS, 14, generator=generator(506))],
    {
        "one_channel": Bug("scales.0.stretch", "Output channel 13 is 30% too small."),
        "dilation_as_power_of_two": Bug("scales.0.paths.1.2.dilated", "It dilates by 4, not 5."),
        "kernel_not_flipped": Bug("scales.1.stretch", "The kernel is not reversed in time."),
        "one_percent": Bug("scales.1.paths.0.1.dense", "The output is 1% too large."),
        "sum_for_mean": Bug("scales.1", "The parallel paths are summed, not averaged."),
        "weight_norm_axis": Bug("scales.2.stretch", "Weights are normed by output, not by input."),
        "activated_skip": Bug("scales.2.paths.0.1", "The residual is taken after the activation."),
        "last_slope": Bug("wave.0", "The last leaky ReLU has slope 0.1, not 0.01."),
    },
)
