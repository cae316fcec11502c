"""A PoolFormer whose port keeps channels last and folds the layer scales into other weights."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.layers import Pooling
from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

FIRST, SECOND, EPS = 32, 64, 1e-5


class PatchEmbed(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride, padding):
        super().__init__()
        self.proj = nn.Conv2d(inputs, outputs, kernel, stride, padding)

    def forward(self, x):
        return self.proj(x)


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc1 = nn.Conv2d(width, 4 * width, 1)
        self.act = nn.GELU()
        self.fc2 = nn.Conv2d(4 * width, width, 1)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1 = nn.GroupNorm(1, width, EPS)
        self.token_mixer = Pooling()
        self.norm2 = nn.GroupNorm(1, width, EPS)
        self.mlp = FeedForward(width)
        self.layer_scale_1 = nn.Parameter(torch.empty(width))
        self.layer_scale_2 = nn.Parameter(torch.empty(width))

    def forward(self, x):
        x = x + self.layer_scale_1[:, None, None] * self.token_mixer(self.norm1(x))
        return x + self.layer_scale_2[:, None, None] * self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch_embed = PatchEmbed(3, FIRST, 7, 4, 2)
        self.network = nn.Sequential(
            nn.Sequential(Block(FIRST), Block(FIRST)),
            PatchEmbed(FIRST, SECOND, 3, 2, 1),
            nn.Sequential(Block(SECOND), Block(SECOND)),
        )
        self.norm = nn.GroupNorm(1, SECOND, EPS)
        self.head = nn.Linear(SECOND, 30)

    def forward(self, images):
        return self.head(self.norm(self.network(self.patch_embed(images))).mean((2, 3)))


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 206), generator(406)
    for name, weight in reference.named_parameters():
        if "layer_scale" in name:
            weight.uniform_(0.2, 0.8, generator=random)
    return reference


class ImageNorm(nn.Module):
    """Normalises each channels-last image as a whole."""

    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias, self.axes = own(weight), own(bias), (1, 2, 3)

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), self.axes, correction=0, keepdim=True)
        return ((x - mean) * (variance + EPS).rsqrt()).to(x.dtype) * self.weight + self.bias


def box_sum(x):
    x = functional.pad(x, (0, 0, 1, 1, 1, 1))
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]


class LocalMean(nn.Module):
    def __init__(self, counts_padding):
        super().__init__()
        self.counts_padding = counts_padding

    def forward(self, x):
        return box_sum(x) / (9 if self.counts_padding else box_sum(torch.ones_like(x[..., :1])))


class Smooth(nn.Module):
    """The pooling step, with its layer scale folded into the norm."""

    def __init__(self, source, index, bug):
        super().__init__()
        scale = source.layer_scale_1
        self.norm = ImageNorm(source.norm1.weight * scale, source.norm1.bias * scale)
        self.mean = LocalMean(bug == "padding_counted" and index == 1)
        self.subtracts = not (bug == "input_not_subtracted" and index == 3)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.mean(normed) - (normed if self.subtracts else 0)


class Expand(nn.Module):
    """The feed-forward step, with its layer scale folded into the last projection."""

    def __init__(self, source, index, bug):
        super().__init__()
        first, second, scale = source.mlp.fc1, source.mlp.fc2, source.layer_scale_2
        bias = second.bias if bug == "bias_not_scaled" and index == 2 else second.bias * scale
        self.norm = ImageNorm(source.norm2.weight, source.norm2.bias)
        self.up = linear(first.weight.flatten(1), first.bias)
        self.down = linear(second.weight.flatten(1) * scale[:, None], bias)
        self.quick = bug == "quick_gelu" and index == 1

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = hidden * (1.702 * hidden).sigmoid() if self.quick else functional.gelu(hidden)
        return x + self.down(hidden)


class Level(nn.Module):
    def __init__(self, embed, blocks, start, bug):
        super().__init__()
        self.shrink = copy_conv(embed.proj)
        self.steps = nn.Sequential()
        for index, block in enumerate(blocks, start):
            self.steps.extend([Smooth(block, index, bug), Expand(block, index, bug)])

    def forward(self, x):
        return self.steps(self.shrink(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Classify(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.norm = ImageNorm(reference.norm.weight, reference.norm.bias)
        self.classes = copy_linear(reference.head)
        self.pools_first = bug == "mean_before_norm"

    def forward(self, x):
        if self.pools_first:
            x = x.mean((1, 2), keepdim=True)
        return self.classes(self.norm(x).mean((1, 2)))


class Pyramid(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.fine = Level(reference.patch_embed, reference.network[0], 0, bug)
        self.coarse = Level(reference.network[1], reference.network[2], 2, bug)
        self.classify = Classify(reference, bug)

    def forward(self, images):
        return self.classify(self.coarse(self.fine(images.permute(0, 2, 3, 1))))


def make_port(reference, bug):
    port = Pyramid(reference, bug)
    if bug == "norm_per_pixel":
        port.fine.steps[1].norm.axes = (3,)
    if bug == "one_percent":
        scale_output(port.coarse.shrink, 1.01)
    if bug == "one_channel":
        scale_channel(port.coarse.steps[3].up, 77, 1.3)
    return port.eval()


PORT = Port(
    "poolformer",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 40, 40, generator=generator(306))],
    {
        "norm_per_pixel": Bug("fine.steps.1.norm", "It normalises each pixel, not each image."),
        "padding_counted": Bug("fine.steps.2.mean", "The mean counts the padding at the borders."),
        "quick_gelu": Bug("fine.steps.3", "The activation is the sigmoid approximation of GELU."),
        "one_percent": Bug("coarse.shrink", "The output is 1% too large."),
        "bias_not_scaled": Bug("coarse.steps.1.down", "The layer scale misses the bias."),
        "input_not_subtracted": Bug("coarse.steps.2", "The pooling's input is not subtracted."),
        "one_channel": Bug("coarse.steps.3.up", "Output channel 77 is 30% too large."),
        "mean_before_norm": Bug("classify", "The mean over pixels comes before the last norm."),
    },
)
