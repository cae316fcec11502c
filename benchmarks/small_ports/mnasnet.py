"""An MnasNet-A1 whose port folds batch norms and activations into functional convolutions."""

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

# For each block: input and output channels, expansion, kernel, stride, squeeze and excitation.
BLOCKS = (
    (16, 32, 6, 3, 2, False),
    (32, 32, 3, 3, 1, False),
    (32, 40, 3, 5, 2, True),
    (40, 40, 3, 5, 1, True),
)


def convolution(inputs, outputs, kernel=1, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class SqueezeExcite(nn.Module):
    def __init__(self, width, reduced):
        super().__init__()
        self.conv_reduce = nn.Conv2d(width, reduced, 1)
        self.act1 = nn.ReLU()
        self.conv_expand = nn.Conv2d(reduced, width, 1)
        self.gate = nn.Sigmoid()

    def forward(self, x):
        pooled = x.mean((2, 3), keepdim=True)
        return x * self.gate(self.conv_expand(self.act1(self.conv_reduce(pooled))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, expansion, kernel, stride, excite):
        super().__init__()
        wide = inputs * expansion
        self.layers = nn.Sequential(
            convolution(inputs, wide),
            nn.BatchNorm2d(wide),
            nn.ReLU(inplace=True),
            convolution(wide, wide, kernel, stride, wide),
            nn.BatchNorm2d(wide),
            nn.ReLU(inplace=True),
            SqueezeExcite(wide, inputs // 4) if excite else nn.Identity(),
            convolution(wide, outputs),
            nn.BatchNorm2d(outputs),
        )
        self.apply_residual = inputs == outputs and stride == 1

    def forward(self, x):
        return self.layers(x) + x if self.apply_residual else self.layers(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            convolution(3, 32, 3, 2),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            convolution(32, 32, 3, 1, 32),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            convolution(32, 16),
            nn.BatchNorm2d(16),
            nn.Sequential(*(InvertedResidual(*settings) for settings in BLOCKS[:2])),
            nn.Sequential(*(InvertedResidual(*settings) for settings in BLOCKS[2:])),
            convolution(40, 96),
            nn.BatchNorm2d(96),
            nn.ReLU(inplace=True),
        )
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(96, 20))

    def forward(self, images):
        return self.classifier(self.layers(images).mean((2, 3)))


class Fused(nn.Module):
    """A convolution, its batch norm and an optional ReLU."""

    def __init__(self, layer, norm, rectify=True, eps=None):
        super().__init__()
        gain = norm.weight / (norm.running_var + (eps or norm.eps)).sqrt()
        self.weight = own(layer.weight * gain.view(-1, 1, 1, 1))
        self.bias = own(norm.bias - norm.running_mean * gain)
        self.options = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
        self.rectify = rectify

    def forward(self, x):
        x = x.contiguous(memory_format=torch.channels_last)
        x = functional.conv2d(x, self.weight, self.bias, **self.options)
        return x.relu() if self.rectify else x


class ChannelWeights(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.squeeze = linear(source.conv_reduce.weight.flatten(1), source.conv_reduce.bias)
        self.excite = linear(source.conv_expand.weight.flatten(1), source.conv_expand.bias)
        self.squash = torch.sigmoid

    def forward(self, x):
        return self.squash(self.excite(self.squeeze(x.flatten(2).mean(2)).relu()))


class Cell(nn.Module):
    def __init__(self, source):
        super().__init__()
        layers = source.layers
        self.widen, self.spatial = Fused(*layers[0:2]), Fused(*layers[3:5])
        self.weigh = ChannelWeights(layers[6]) if isinstance(layers[6], SqueezeExcite) else None
        self.narrow = Fused(*layers[7:9], rectify=False)
        self.skip = source.apply_residual

    def forward(self, x):
        wide = self.spatial(self.widen(x))
        if self.weigh is not None:
            wide = wide * self.weigh(wide)[:, :, None, None]
        return x + self.narrow(wide) if self.skip else self.narrow(wide)


class Head(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.features = Fused(*reference.layers[10:12])
        self.classes = copy_linear(reference.classifier[1])
        self.pool_first = bug == "pooled_too_early"

    def forward(self, x):
        if self.pool_first:
            x = x.mean((2, 3), keepdim=True)
        return self.classes(self.features(x).mean((2, 3)))


class Deployed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layers = reference.layers
        self.entry = nn.Sequential(
            Fused(*layers[0:2]),
            Fused(*layers[3:5], eps=1e-3 if bug == "batch_norm_epsilon" else None),
            Fused(*layers[6:8], rectify=False),
        )
        self.cells = nn.Sequential(*(Cell(block) for block in (*layers[8], *layers[9])))
        self.head = Head(reference, bug)

    def forward(self, images):
        return self.head(self.cells(self.entry(images)))


def make_port(reference, bug):
    port = Deployed(reference, bug)
    cells = port.cells
    if bug == "relu_after_projection":
        cells[0].narrow.rectify = True
    if bug == "missing_skip":
        cells[1].skip = False
    if bug == "kernel_transposed":
        cells[2].spatial.weight = own(cells[2].spatial.weight.mT)
    if bug == "hard_sigmoid":
        cells[3].weigh.squash = functional.hardsigmoid
    if bug == "one_percent":
        scale_output(cells[2].widen, 1.01)
    if bug == "one_channel":
        scale_channel(cells[1].narrow, 13, 1.3)
    return port.eval()


PORT = Port(
    "mnasnet",
    lambda: seeded(Reference, 903),
    make_port,
    lambda: [torch.randn(2, 3, 40, 40, generator=generator(1903))],
    {
        "batch_norm_epsilon": Bug("entry.1", "The norm is folded with epsilon 1e-3, not 1e-5."),
        "relu_after_projection": Bug("cells.0.narrow", "The linear bottleneck has a ReLU."),
        "one_channel": Bug("cells.1.narrow", "Output channel 13 is 30% too large."),
        "missing_skip": Bug("cells.1", "The residual is left out."),
        "one_percent": Bug("cells.2.widen", "The output is 1% too large."),
        "kernel_transposed": Bug("cells.2.spatial", "The kernel's rows and columns are swapped."),
        "hard_sigmoid": Bug("cells.3.weigh", "The gate is a hard sigmoid."),
        "pooled_too_early": Bug("head", "It pools before the last convolution, not after it."),
    },
)
