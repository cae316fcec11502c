"""A MobileNet with squeeze-excite whose port passes NHWC tensors between its modules."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import copy_linear, generator, linear, own, scale_channel, scale_output, seeded


def conv_norm(inputs, outputs, kernel, stride=1, groups=1, activation=True):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, eps=1e-3),
        *([nn.Hardswish()] if activation else []),
    )


class SqueezeExcite(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc1 = nn.Conv2d(width, width // 4, 1)
        self.activation = nn.ReLU()
        self.fc2 = nn.Conv2d(width // 4, width, 1)
        self.scale_activation = nn.Hardsigmoid()

    def forward(self, x):
        return x * self.scale_activation(self.fc2(self.activation(self.fc1(self.avgpool(x)))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.block = nn.Sequential(
            conv_norm(inputs, 64, 1),
            conv_norm(64, 64, 3, stride, groups=64),
            SqueezeExcite(64),
            conv_norm(64, outputs, 1, activation=False),
        )
        self.use_residual = stride == 1

    def forward(self, x):
        return x + self.block(x) if self.use_residual else self.block(x)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            conv_norm(3, 32, 3, 2),
            InvertedResidual(32, 32, 1),
            InvertedResidual(32, 48, 2),
            InvertedResidual(48, 48, 1),
        )
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(
            nn.Linear(48, 64), nn.Hardswish(), nn.Dropout(0.2), nn.Linear(64, 20)
        )

    def forward(self, images):
        return self.classifier(self.avgpool(self.features(images)).flatten(1))


class Spatial(nn.Module):
    """A 3x3 convolution from NHWC to NHWC."""

    def __init__(self, source):
        super().__init__()
        self.weight = own(source.weight)
        self.stride, self.groups, self.padding = source.stride, source.groups, (1, 1, 1, 1)

    def forward(self, x):
        x = functional.pad(x, (0, 0, *self.padding)).permute(0, 3, 1, 2)
        x = functional.conv2d(x, self.weight, stride=self.stride, groups=self.groups)
        return x.permute(0, 2, 3, 1).contiguous()


class FrozenNorm(nn.Module):
    """Batch norm over the last axis, computed in float32."""

    def __init__(self, source):
        super().__init__()
        self.gain, self.shift, self.eps = own(source.weight), own(source.bias), source.eps
        self.register_buffer("mean", source.running_mean.clone())
        self.register_buffer("variance", source.running_var.clone())

    def forward(self, x):
        normed = (x.float() - self.mean) * (self.variance.float() + self.eps).rsqrt()
        return (normed * self.gain + self.shift).to(x.dtype)


def pointwise(source):
    return linear(source.weight.flatten(1), source.bias)


class ChannelGate(nn.Module):
    """Returns the gate, which the caller multiplies in."""

    def __init__(self, source):
        super().__init__()
        self.reduce, self.restore = pointwise(source.fc1), pointwise(source.fc2)
        self.squash = functional.hardsigmoid

    def forward(self, x):
        return self.squash(self.restore(self.reduce(x.mean((1, 2), keepdim=True)).relu()))


class Bottleneck(nn.Module):
    def __init__(self, source):
        super().__init__()
        expand, depthwise, excite, project = source.block
        self.widen, self.widen_norm = pointwise(expand[0]), FrozenNorm(expand[1])
        self.spatial, self.spatial_norm = Spatial(depthwise[0]), FrozenNorm(depthwise[1])
        self.gate = ChannelGate(excite)
        self.narrow, self.narrow_norm = pointwise(project[0]), FrozenNorm(project[1])
        self.skip = source.use_residual
        self.activation = functional.hardswish

    def forward(self, x):
        y = self.activation(self.widen_norm(self.widen(x)))
        y = self.activation(self.spatial_norm(self.spatial(y)))
        y = self.narrow_norm(self.narrow(y * self.gate(y)))
        return y + x if self.skip else y


class ChannelsLast(nn.Module):
    def __init__(self, reference):
        super().__init__()
        stem, *blocks = reference.features
        self.entry, self.entry_norm = Spatial(stem[0]), FrozenNorm(stem[1])
        self.stages = nn.ModuleList(Bottleneck(block) for block in blocks)
        self.hidden = copy_linear(reference.classifier[0])
        self.logits = copy_linear(reference.classifier[3])

    def forward(self, images):
        x = images.permute(0, 2, 3, 1).contiguous()
        x = functional.hardswish(self.entry_norm(self.entry(x)))
        for stage in self.stages:
            x = stage(x)
        return self.logits(functional.hardswish(self.hidden(x.mean((1, 2)))))


def make_port(reference, bug):
    port = ChannelsLast(reference)
    if bug == "reversed_colours":
        port.entry.weight = own(port.entry.weight.flip(1))
    if bug == "wrong_eps":
        port.stages[0].spatial_norm.eps = 1e-5
    if bug == "wrong_gate":
        port.stages[0].gate.squash = torch.sigmoid
    if bug == "same_padding":
        port.stages[1].spatial.padding = (0, 1, 0, 1)
    if bug == "wrong_activation":
        port.stages[1].activation = functional.silu
    if bug == "missing_residual":
        port.stages[2].skip = False
    if bug == "dropped_bias":
        port.stages[2].gate.restore.bias = None
    if bug == "one_percent":
        scale_output(port.stages[1].narrow, 1.01)
    if bug == "one_channel":
        scale_channel(port.stages[2].widen, 11, 0.7)
    return port.eval()


PORT = Port(
    "mobilenet",
    lambda: seeded(Reference, 2),
    make_port,
    lambda: [torch.randn(2, 3, 20, 24, generator=generator(102))],
    {
        "reversed_colours": Bug("entry", "The kernel expects BGR images but gets RGB."),
        "wrong_eps": Bug("stages.0.spatial_norm", "The batch norm's eps is 1e-5, not 1e-3."),
        "wrong_gate": Bug("stages.0.gate", "The gate uses a sigmoid, not a hard sigmoid."),
        "same_padding": Bug("stages.1.spatial", "It pads only the bottom and the right."),
        "wrong_activation": Bug("stages.1", "The block uses SiLU, not hard swish."),
        "one_percent": Bug("stages.1.narrow", "The output is 1% too large."),
        "one_channel": Bug("stages.2.widen", "Output channel 11 is 30% too small."),
        "dropped_bias": Bug("stages.2.gate.restore", "The bias is dropped."),
        "missing_residual": Bug("stages.2", "The block's input is not added to its output."),
    },
)
