"""A latent diffusion decoder, ported channels-last with the latent scale folded in."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

LATENT, WIDE, NARROW, GROUPS, EPS, SCALING = 4, 64, 32, 8, 1e-6, 0.18215


class ResnetBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm1 = nn.GroupNorm(GROUPS, inputs, EPS)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2 = nn.GroupNorm(GROUPS, outputs, EPS)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.nonlinearity = nn.SiLU()
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x):
        hidden = self.conv1(self.nonlinearity(self.norm1(x)))
        hidden = self.conv2(self.nonlinearity(self.norm2(hidden)))
        return (x if self.conv_shortcut is None else self.conv_shortcut(x)) + hidden


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.group_norm = nn.GroupNorm(GROUPS, WIDE, EPS)
        self.to_q = nn.Linear(WIDE, WIDE)
        self.to_k = nn.Linear(WIDE, WIDE)
        self.to_v = nn.Linear(WIDE, WIDE)
        self.to_out = nn.Linear(WIDE, WIDE)

    def forward(self, x):
        tokens = self.group_norm(x.flatten(2)).mT
        weights = (self.to_q(tokens) @ self.to_k(tokens).mT * WIDE**-0.5).softmax(-1)
        return x + self.to_out(weights @ self.to_v(tokens)).mT.reshape(x.shape)


class MidBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attentions = nn.ModuleList([Attention()])
        self.resnets = nn.ModuleList(ResnetBlock(WIDE, WIDE) for _ in range(2))

    def forward(self, x):
        return self.resnets[1](self.attentions[0](self.resnets[0](x)))


class Upsample(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return self.conv(functional.interpolate(x, scale_factor=2.0))


class UpBlock(nn.Module):
    def __init__(self, inputs, outputs, upsample):
        super().__init__()
        self.resnets = nn.ModuleList([ResnetBlock(inputs, outputs), ResnetBlock(outputs, outputs)])
        self.upsamplers = nn.ModuleList([Upsample(outputs)] if upsample else [])

    def forward(self, x):
        for layer in (*self.resnets, *self.upsamplers):
            x = layer(x)
        return x


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_in = nn.Conv2d(LATENT, WIDE, 3, padding=1)
        self.mid_block = MidBlock()
        self.up_blocks = nn.ModuleList(
            [UpBlock(WIDE, WIDE, True), UpBlock(WIDE, NARROW, True), UpBlock(NARROW, NARROW, False)]
        )
        self.conv_norm_out = nn.GroupNorm(GROUPS, NARROW, EPS)
        self.conv_act = nn.SiLU()
        self.conv_out = nn.Conv2d(NARROW, 3, 3, padding=1)

    def forward(self, x):
        x = self.mid_block(self.conv_in(x))
        for block in self.up_blocks:
            x = block(x)
        return self.conv_out(self.conv_act(self.conv_norm_out(x)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.post_quant_conv = nn.Conv2d(LATENT, LATENT, 1)
        self.decoder = Decoder()

    def forward(self, latents):
        return self.decoder(self.post_quant_conv(latents / SCALING))


class Filter(nn.Module):
    """A 3 by 3 convolution of a channels-last image."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight.permute(0, 2, 3, 1)), own(source.bias)
        self.border = "constant"

    def forward(self, x):
        x = functional.pad(x.permute(0, 3, 1, 2), (1, 1, 1, 1), self.border)
        return functional.conv2d(x, self.weight.permute(0, 3, 1, 2), self.bias).permute(0, 2, 3, 1)


class Standardise(nn.Module):
    """A group norm of a channels-last image, followed by SiLU if `activate` is set."""

    def __init__(self, source, activate=True):
        super().__init__()
        self.gain, self.shift = own(source.weight), own(source.bias)
        self.groups, self.activate, self.correction = GROUPS, activate, 0

    def forward(self, x):
        grouped = x.float().unflatten(-1, (self.groups, -1))
        variance, mean = torch.var_mean(
            grouped, (1, 2, 4), correction=self.correction, keepdim=True
        )
        normed = ((grouped - mean) * (variance + EPS).rsqrt()).flatten(3).to(x.dtype)
        normed = normed * self.gain + self.shift
        return functional.silu(normed) if self.activate else normed


class Refine(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.path = nn.Sequential(
            Standardise(source.norm1),
            Filter(source.conv1),
            Standardise(source.norm2),
            Filter(source.conv2),
        )
        skip = source.conv_shortcut
        self.skip = None if skip is None else linear(skip.weight.flatten(1), skip.bias)

    def forward(self, x):
        return self.path(x) + (x if self.skip is None else self.skip(x))


class Glance(nn.Module):
    def __init__(self, source, heads):
        super().__init__()
        parts = source.to_q, source.to_k, source.to_v
        self.norm = Standardise(source.group_norm, activate=False)
        self.packed = linear(
            torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])
        )
        self.project = copy_linear(source.to_out)
        self.heads = heads

    def forward(self, x):
        packed = self.packed(self.norm(x)).flatten(1, 2).unflatten(-1, (3, self.heads, -1))
        mixed = functional.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4))
        return x + self.project(mixed.transpose(1, 2).reshape(x.shape))


class Enlarge(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.smooth, self.mode = Filter(source.conv), "nearest"

    def forward(self, x):
        x = functional.interpolate(x.permute(0, 3, 1, 2), scale_factor=2.0, mode=self.mode)
        return self.smooth(x.permute(0, 2, 3, 1))


class Painter(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        decoder, first = reference.decoder, reference.post_quant_conv
        middle = decoder.mid_block
        bias = first.bias / SCALING if bug == "scale_folded_into_bias" else first.bias
        self.unscale = linear(first.weight.flatten(1) / SCALING, bias)
        self.lift = Filter(decoder.conv_in)
        self.body = nn.Sequential(
            Refine(middle.resnets[0]),
            Glance(middle.attentions[0], 8 if bug == "eight_heads" else 1),
            Refine(middle.resnets[1]),
        )
        for block in decoder.up_blocks:
            self.body.extend([*map(Refine, block.resnets), *map(Enlarge, block.upsamplers)])
        self.colours = nn.Sequential(Standardise(decoder.conv_norm_out), Filter(decoder.conv_out))

    def forward(self, latents):
        x = self.lift(self.unscale(latents.permute(0, 2, 3, 1)))
        return self.colours(self.body(x)).permute(0, 3, 1, 2)


def make_port(reference, bug):
    port = Painter(reference, bug)
    if bug == "unbiased_variance":
        port.body[2].path[2].correction = 1
    if bug == "bilinear_upsampling":
        port.body[5].mode = "bilinear"
    if bug == "group_size_for_count":
        port.body[7].path[0].groups = NARROW // GROUPS
    if bug == "replicated_border":
        port.body[10].path[1].border = "replicate"
    if bug == "one_percent":
        scale_output(port.body[6].skip, 1.01)
    if bug == "one_channel":
        scale_channel(port.body[3].path[1], 17, 0.7)
    return port.eval()


PORT = Port(
    "vae_decoder",
    lambda: seeded(Reference, 306),
    make_port,
    lambda: [SCALING * torch.randn(2, LATENT, 5, 5, generator=generator(406))],
    {
        "scale_folded_into_bias": Bug("unscale", "The latent scale is folded into the bias too."),
        "eight_heads": Bug("body.1", "Attention has eight heads, not one."),
        "unbiased_variance": Bug("body.2.path.2", "The variance divides by n - 1."),
        "one_channel": Bug("body.3.path.1", "Output channel 17 is 30% too small."),
        "bilinear_upsampling": Bug("body.5", "Upsampling is bilinear, not nearest."),
        "one_percent": Bug("body.6.skip", "The output is 1% too large."),
        "group_size_for_count": Bug("body.7.path.0", "The groups' size is used as their number."),
        "replicated_border": Bug("body.10.path.1", "The border is replicated, not zero."),
    },
)
