"""An EfficientNet whose port folds batch norms and keeps channels last."""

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

STEM, TOP, EPS = 32, 96, 1e-3
# Input channels, output channels, expansion, kernel and stride.
BLOCKS = [(32, 24, 1, 3, 1), (24, 32, 4, 5, 2), (32, 32, 4, 5, 1), (32, 48, 4, 3, 2)]


class SameConv(nn.Conv2d):
    """A convolution with TensorFlow's "same" padding."""

    def forward(self, x):
        kernel, stride = self.kernel_size[0], self.stride[0]
        total = max(kernel - (x.shape[-1] % stride or stride), 0)
        return super().forward(functional.pad(x, (total // 2, total - total // 2) * 2))


def conv_norm(inputs, outputs, kernel, stride=1, groups=1, activate=True):
    return nn.Sequential(
        SameConv(inputs, outputs, kernel, stride, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, EPS),
        *([nn.SiLU()] if activate else []),
    )


class SqueezeExcitation(nn.Module):
    def __init__(self, channels, squeezed):
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(channels, squeezed, 1)
        self.activation = nn.SiLU()
        self.fc2 = nn.Conv2d(squeezed, channels, 1)
        self.scale_activation = nn.Sigmoid()

    def forward(self, x):
        return x * self.scale_activation(self.fc2(self.activation(self.fc1(self.avgpool(x)))))


class MobileBlock(nn.Module):
    def __init__(self, inputs, outputs, expansion, kernel, stride):
        super().__init__()
        hidden = inputs * expansion
        self.block = nn.Sequential(
            *([conv_norm(inputs, hidden, 1)] if expansion > 1 else []),
            conv_norm(hidden, hidden, kernel, stride, hidden),
            SqueezeExcitation(hidden, inputs // 4),
            conv_norm(hidden, outputs, 1, activate=False),
        )
        self.use_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + self.block(x) if self.use_residual else self.block(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            conv_norm(3, STEM, 3, 2),
            *(MobileBlock(*settings) for settings in BLOCKS),
            conv_norm(BLOCKS[-1][1], TOP, 1),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(TOP, 25))

    def forward(self, images):
        return self.classifier(self.avgpool(self.features(images)).flatten(1))


def fold(source, eps=EPS):
    """The weight and bias of a convolution together with its batch norm."""
    layer, norm = source[0], source[1]
    gain = norm.weight * (norm.running_var + eps).rsqrt()
    return layer.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


def pointwise(source, eps=EPS):
    weight, bias = fold(source, eps)
    return linear(weight.flatten(1), bias)


class Spatial(nn.Module):
    """A folded convolution and SiLU, on channels-last maps of even size."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = map(own, fold(source))
        self.stride, self.groups = source[0].stride[0], source[0].groups
        total = self.weight.shape[-1] - self.stride
        self.margins = (total // 2, total - total // 2)

    def forward(self, x):
        x = functional.pad(x.permute(0, 3, 1, 2), self.margins * 2)
        x = functional.conv2d(x, self.weight, self.bias, self.stride, groups=self.groups)
        return functional.silu(x).permute(0, 2, 3, 1)


class Gate(nn.Module):
    """Gives one factor for each channel."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.reduce = linear(source.fc1.weight.flatten(1), source.fc1.bias)
        self.restore = linear(source.fc2.weight.flatten(1), source.fc2.bias)
        self.activation = (
            functional.relu if bug == "relu_in_gate" and index == 1 else functional.silu
        )

    def forward(self, x):
        return self.restore(self.activation(self.reduce(x.mean((1, 2))))).sigmoid()


class Bottleneck(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        *expansion, depthwise, excitation, projection = source.block
        eps = 1e-5 if bug == "default_epsilon" and index == 3 else EPS
        self.expand = pointwise(expansion[0]) if expansion else None
        self.filter = Spatial(depthwise)
        self.gate = Gate(excitation, index, bug)
        self.shrink = pointwise(projection, eps)
        self.skip = source.use_residual
        self.keep = 0.9 if bug == "drop_connect_scale" else 1.0

    def forward(self, x):
        hidden = self.filter(x if self.expand is None else functional.silu(self.expand(x)))
        hidden = self.shrink(hidden * self.gate(hidden)[:, None, None])
        return x + hidden / self.keep if self.skip else hidden


class Classifier(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.lift = pointwise(reference.features[-1])
        self.score = copy_linear(reference.classifier[1])
        self.pool_first = bug == "pool_before_activation"

    def forward(self, x):
        x = self.lift(x)
        if self.pool_first:
            return self.score(functional.silu(x.mean((1, 2))))
        return self.score(functional.silu(x).mean((1, 2)))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        stem, *blocks, _ = reference.features
        self.entry = Spatial(stem)
        self.body = nn.Sequential(*(Bottleneck(block, i, bug) for i, block in enumerate(blocks)))
        self.top = Classifier(reference, bug)

    def forward(self, images):
        return self.top(self.body(self.entry(images.permute(0, 2, 3, 1))))


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "symmetric_padding":
        port.entry.margins = (1, 1)
    if bug == "kernel_axes_swapped":
        port.body[2].filter.weight = own(port.body[2].filter.weight.mT)
    if bug == "one_percent":
        scale_output(port.body[1].shrink, 1.01)
    if bug == "one_channel":
        scale_channel(port.body[3].expand, 40, 1.3)
    return port.eval()


PORT = Port(
    "efficientnet",
    lambda: seeded(Reference, 203),
    make_port,
    lambda: [torch.randn(2, 3, 32, 32, generator=generator(303))],
    {
        "symmetric_padding": Bug("entry", "The strided convolution is padded on all sides."),
        "relu_in_gate": Bug("body.1.gate", "The activation is ReLU, not SiLU."),
        "one_percent": Bug("body.1.shrink", "The output is 1% too large."),
        "kernel_axes_swapped": Bug("body.2.filter", "The kernel's height and width are swapped."),
        "drop_connect_scale": Bug("body.2", "The branch is divided by its survival rate."),
        "one_channel": Bug("body.3.expand", "Output channel 40 is 30% too large."),
        "default_epsilon": Bug("body.3.shrink", "The norm is folded with 1e-5, not 1e-3."),
        "pool_before_activation": Bug("top", "The pooling comes before the activation."),
    },
)
