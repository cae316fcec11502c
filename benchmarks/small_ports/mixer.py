"""An MLP-Mixer whose port mixes tokens without transposing and folds norm gains into the next layer."""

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

PATCH, TOKENS, WIDTH, EPS = 4, 25, 40, 1e-6


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, EPS)
        self.mlp_tokens = FeedForward(TOKENS, WIDTH // 2)
        self.norm2 = nn.LayerNorm(WIDTH, EPS)
        self.mlp_channels = FeedForward(WIDTH, 4 * WIDTH)

    def forward(self, x):
        x = x + self.mlp_tokens(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.mlp_channels(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.norm = nn.LayerNorm(WIDTH, EPS)
        self.head = nn.Linear(WIDTH, 30)

    def forward(self, images):
        x = self.blocks(self.stem(images).flatten(2).transpose(1, 2))
        return self.head(self.norm(x).mean(1))


class Patches(nn.Module):
    """Cuts the image into patches, with colours last, and projects them."""

    def __init__(self, source, bug):
        super().__init__()
        weight = source.weight if bug == "patch_layout" else source.weight.permute(0, 2, 3, 1)
        self.project = linear(weight.flatten(1), source.bias)

    def forward(self, images):
        patches = images.unfold(2, PATCH, PATCH).unfold(3, PATCH, PATCH).permute(0, 2, 3, 4, 5, 1)
        return self.project(patches.flatten(3).flatten(1, 2))


class LeftProduct(nn.Module):
    """A linear layer over the token axis."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight), own(source.bias)

    def forward(self, x):
        return torch.baddbmm(self.bias[:, None], self.weight.expand(len(x), -1, -1), x)


class AcrossTokens(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.norm = copy_layer_norm(source.norm1)
        self.gather = LeftProduct(source.mlp_tokens.fc1)
        self.spread = LeftProduct(source.mlp_tokens.fc2)
        self.normed_skip = bug == "residual_after_norm" and index == 1

    def forward(self, x):
        normed = self.norm(x)
        return (normed if self.normed_skip else x) + self.spread(
            functional.gelu(self.gather(normed))
        )


class AcrossChannels(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        norm, first = source.norm2, source.mlp_channels.fc1
        shift = 0 if bug == "norm_bias_not_folded" and index == 2 else first.weight @ norm.bias
        self.up = linear(first.weight * norm.weight, first.bias + shift)
        self.down = copy_linear(source.mlp_channels.fc2)
        self.activation = (
            functional.silu if bug == "silu_for_gelu" and index == 3 else functional.gelu
        )

    def forward(self, x):
        return x + self.down(self.activation(self.up(functional.layer_norm(x, (WIDTH,), eps=EPS))))


class Flat(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.patches = Patches(reference.stem, bug)
        self.steps = nn.Sequential()
        for index, block in enumerate(reference.blocks):
            self.steps.extend([AcrossTokens(block, index, bug), AcrossChannels(block, index, bug)])
        self.last_norm = copy_layer_norm(reference.norm)
        self.classes = copy_linear(reference.head)
        self.first_token = bug == "first_token_for_mean"

    def forward(self, images):
        x = self.last_norm(self.steps(self.patches(images)))
        return self.classes(x[:, 0] if self.first_token else x.mean(1))


def make_port(reference, bug):
    port = Flat(reference, bug)
    if bug == "neighbour_weights":
        port.steps[4].norm = copy_layer_norm(reference.blocks[2].norm2)
    if bug == "one_percent":
        scale_output(port.steps[6].spread, 1.01)
    if bug == "one_channel":
        scale_channel(port.steps[1].down, 9, 0.7)
    return port.eval()


PORT = Port(
    "mixer",
    lambda: seeded(Reference, 35),
    make_port,
    lambda: [torch.randn(2, 3, 20, 20, generator=generator(135))],
    {
        "patch_layout": Bug(
            "patches.project", "The kernel is flattened with colours first, not last."
        ),
        "one_channel": Bug("steps.1.down", "Output channel 9 is 30% too small."),
        "residual_after_norm": Bug("steps.2", "The residual is taken after the norm."),
        "neighbour_weights": Bug("steps.4.norm", "It has the weights of the block's other norm."),
        "norm_bias_not_folded": Bug("steps.5.up", "The norm's bias is dropped in folding."),
        "one_percent": Bug("steps.6.spread", "The output is 1% too large."),
        "silu_for_gelu": Bug("steps.7", "The activation is SiLU, not GELU."),
        "first_token_for_mean": Bug("", "The head reads the first token, not the mean."),
    },
)
