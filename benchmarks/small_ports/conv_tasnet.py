"""A Conv-TasNet whose port keeps time first, uses linear layers and fuses each block's outputs."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import generator, linear, own, seeded

FILTERS, FRAME, HOP, WIDTH, HIDDEN, SPEAKERS, EPS = 48, 16, 8, 32, 64, 2, 1e-8
# Two stacks of two blocks.
DILATIONS = (1, 2, 1, 2)


class ConvBlock(nn.Module):
    def __init__(self, dilation, last):
        super().__init__()
        self.conv_layers = nn.Sequential(
            nn.Conv1d(WIDTH, HIDDEN, 1),
            nn.PReLU(),
            nn.GroupNorm(1, HIDDEN, EPS),
            nn.Conv1d(HIDDEN, HIDDEN, 3, padding=dilation, dilation=dilation, groups=HIDDEN),
            nn.PReLU(),
            nn.GroupNorm(1, HIDDEN, EPS),
        )
        self.res_out = None if last else nn.Conv1d(HIDDEN, WIDTH, 1)
        self.skip_out = nn.Conv1d(HIDDEN, WIDTH, 1)

    def forward(self, x):
        x = self.conv_layers(x)
        return None if self.res_out is None else self.res_out(x), self.skip_out(x)


class MaskGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_norm, self.input_conv = (
            nn.GroupNorm(1, FILTERS, EPS),
            nn.Conv1d(FILTERS, WIDTH, 1),
        )
        self.conv_layers = nn.ModuleList(
            ConvBlock(dilation, index == len(DILATIONS) - 1)
            for index, dilation in enumerate(DILATIONS)
        )
        self.output_prelu, self.output_conv = nn.PReLU(), nn.Conv1d(WIDTH, SPEAKERS * FILTERS, 1)
        self.mask_activate = nn.Sigmoid()

    def forward(self, x):
        x, total = self.input_conv(self.input_norm(x)), 0
        for layer in self.conv_layers:
            residual, skip = layer(x)
            if residual is not None:
                x = x + residual
            total = total + skip
        masks = self.mask_activate(self.output_conv(self.output_prelu(total)))
        return masks.unflatten(1, (SPEAKERS, FILTERS))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(1, FILTERS, FRAME, HOP, HOP, bias=False)
        self.mask_generator = MaskGenerator()
        self.decoder = nn.ConvTranspose1d(FILTERS, 1, FRAME, HOP, HOP, bias=False)

    def forward(self, mixture):
        features = self.encoder(mixture)
        masked = self.mask_generator(features) * features[:, None]
        return self.decoder(masked.flatten(0, 1)).view(len(mixture), SPEAKERS, -1)


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4601)
    random = generator(4602)
    for module in model.modules():
        if isinstance(module, nn.PReLU):
            module.weight.uniform_(0.1, 0.4, generator=random)
    return model


def dense(*sources):
    """Pointwise convolutions as one linear layer."""
    weight = torch.cat([source.weight.flatten(1) for source in sources])
    return linear(weight, torch.cat([source.bias for source in sources]))


class Leak(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.slope = source.weight.item()

    def forward(self, x):
        return functional.leaky_relu(x, self.slope)


class WholeNorm(nn.Module):
    """Normalises over time and channels together."""

    def __init__(self, source):
        super().__init__()
        self.gain, self.shift = own(source.weight), own(source.bias)
        self.eps, self.axes = EPS, (1, 2)

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), self.axes, correction=0, keepdim=True)
        return ((x - mean) * (variance + self.eps).rsqrt()).type_as(x) * self.gain + self.shift


class Taps(nn.Module):
    """A depthwise convolution as a sum of shifted copies."""

    def __init__(self, source):
        super().__init__()
        self.taps, self.bias = own(source.weight[:, 0].T), own(source.bias)
        self.gap = source.dilation[0]

    def forward(self, x):
        padded, total = functional.pad(x, (0, 0, self.gap, self.gap)), self.bias
        for index, tap in enumerate(self.taps):
            total = total + tap * padded.narrow(1, index * self.gap, x.shape[1])
        return total


class Unit(nn.Module):
    def __init__(self, block):
        super().__init__()
        widen, first_act, first_norm, blur, second_act, second_norm = block.conv_layers
        self.widen = nn.Sequential(dense(widen), Leak(first_act), WholeNorm(first_norm))
        self.blur = nn.Sequential(Taps(blur), Leak(second_act), WholeNorm(second_norm))
        self.last = block.res_out is None
        self.emit = dense(block.skip_out) if self.last else dense(block.skip_out, block.res_out)

    def forward(self, x, total):
        update = self.emit(self.blur(self.widen(x)))
        return x if self.last else x + update[..., WIDTH:], total + update[..., :WIDTH]


class Analyse(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.basis, self.rectified = linear(source.weight[:, 0]), bug == "encoder_rectified"

    def forward(self, mixture):
        x = self.basis(functional.pad(mixture[:, 0], (HOP, HOP)).unfold(1, FRAME, HOP))
        return x.relu() if self.rectified else x


class Masks(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.leak, self.project = Leak(source.output_prelu), dense(source.output_conv)
        self.interleaved = bug == "speakers_interleaved"

    def forward(self, x):
        x = self.project(self.leak(x)).sigmoid()
        if self.interleaved:
            return x.unflatten(2, (FILTERS, SPEAKERS)).mT
        return x.unflatten(2, (SPEAKERS, FILTERS))


class Synthesise(nn.Module):
    """Turns frames into samples, and adds the halves that overlap."""

    def __init__(self, source):
        super().__init__()
        self.basis = linear(source.weight[:, 0].T)

    def forward(self, x):
        early, late = self.basis(x).transpose(1, 2).chunk(2, -1)
        return (late[:, :, :-1] + early[:, :, 1:]).flatten(2)


class Separator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.mask_generator
        self.analyse = Analyse(reference.encoder, bug)
        self.norm, self.narrow = WholeNorm(source.input_norm), dense(source.input_conv)
        self.units = nn.ModuleList(map(Unit, source.conv_layers))
        self.masks, self.synthesise = Masks(source, bug), Synthesise(reference.decoder)
        self.mask_normed = bug == "normed_frames_masked"

    def forward(self, mixture):
        frames = self.analyse(mixture)
        normed = self.norm(frames)
        x = self.narrow(normed)
        total = torch.zeros_like(x)
        for unit in self.units:
            x, total = unit(x, total)
        return self.synthesise(
            self.masks(total) * (normed if self.mask_normed else frames)[:, :, None]
        )


def make_port(reference, bug):
    port = Separator(reference, bug)
    if bug == "default_epsilon":
        for module in port.modules():
            if isinstance(module, WholeNorm):
                module.eps = 1e-5
    if bug == "norm_for_each_frame":
        port.units[0].blur[2].axes = (2,)
    if bug == "skip_and_residual_swapped":
        block = reference.mask_generator.conv_layers[1]
        port.units[1].emit = dense(block.res_out, block.skip_out)
    if bug == "dilation_not_restarted":
        for index, unit in enumerate(port.units):
            unit.blur[0].gap = 2**index
    if bug == "slope_not_loaded":
        port.units[3].widen[1].slope = 0.25
    return port.eval()


PORT = Port(
    "conv_tasnet",
    make_reference,
    make_port,
    lambda: [0.03 * torch.randn(2, 1, 800, generator=generator(5601))],
    {
        "encoder_rectified": Bug("analyse", "The encoder's output goes through a ReLU."),
        "default_epsilon": Bug("norm", "Every norm's epsilon is 1e-5, not 1e-8."),
        "norm_for_each_frame": Bug("units.0.blur.2", "The statistics are not taken over time."),
        "skip_and_residual_swapped": Bug(
            "units.1.emit", "The two weights are fused in the wrong order."
        ),
        "dilation_not_restarted": Bug(
            "units.2.blur.0", "The dilation keeps doubling in the second stack."
        ),
        "slope_not_loaded": Bug("units.3.widen.1", "The slope keeps its default of 0.25."),
        "speakers_interleaved": Bug("masks", "Channels are split by filter first, not by speaker."),
        "normed_frames_masked": Bug("", "The masks are applied to the normalised frames."),
    },
)
