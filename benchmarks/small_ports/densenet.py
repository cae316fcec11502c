"""A DenseNet whose port folds batch norms into convolutions, or into a scale and a shift."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    copy_linear,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)


class DenseLayer(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.norm1 = nn.BatchNorm2d(inputs)
        self.relu1 = nn.ReLU(inplace=True)
        self.conv1 = nn.Conv2d(inputs, 48, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(48)
        self.relu2 = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(48, 16, 3, padding=1, bias=False)

    def forward(self, features):
        x = self.conv1(self.relu1(self.norm1(torch.cat(features, 1))))
        return self.conv2(self.relu2(self.norm2(x)))


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.denselayer1 = DenseLayer(32)
        self.denselayer2 = DenseLayer(48)

    def forward(self, x):
        features = [x]
        for layer in self.children():
            features.append(layer(features))
        return torch.cat(features, 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv0 = nn.Conv2d(3, 32, 5, 2, 2, bias=False)
        self.norm0 = nn.BatchNorm2d(32)
        self.relu0 = nn.ReLU(inplace=True)
        self.denseblock1 = DenseBlock()
        self.transition = nn.Sequential(
            nn.BatchNorm2d(64),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 32, 1, bias=False),
            nn.AvgPool2d(2),
        )
        self.denseblock2 = DenseBlock()
        self.norm5 = nn.BatchNorm2d(64)
        self.classifier = nn.Linear(64, 20)

    def forward(self, images):
        x = self.denseblock1(self.relu0(self.norm0(self.conv0(images))))
        x = self.norm5(self.denseblock2(self.transition(x)))
        return self.classifier(x.relu().mean((2, 3)))


@torch.no_grad()
def make_reference():
    """Weight decay leaves small weights, and so small variances, before a batch norm."""
    reference = seeded(Reference, 22)
    for layer in reference.modules():
        if isinstance(layer, DenseLayer):
            layer.conv1.weight *= 0.2
            layer.norm2.running_mean *= 0.2
            layer.norm2.running_var *= 0.04
    return reference


def gain_and_shift(norm, eps=1e-5):
    gain = norm.weight / (norm.running_var + eps).sqrt()
    return gain, norm.bias - norm.running_mean * gain


def fold(source, norm, eps=1e-5):
    """One convolution that computes `norm(source(x))`."""
    gain, shift = gain_and_shift(norm, eps)
    weight = source.weight * gain[:, None, None, None]
    return conv(weight, shift, stride=source.stride, padding=source.padding)


class Affine(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.gain, self.shift = (own(part[:, None, None]) for part in gain_and_shift(norm))

    def forward(self, x):
        return torch.addcmul(self.shift, x, self.gain)


class Grow(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        eps = 1e-3 if bug == "wrong_eps" and index == 2 else 1e-5
        self.affine = Affine(source.norm1)
        self.bottleneck = fold(source.conv1, source.norm2, eps)
        self.features = copy_conv(source.conv2)
        self.new_first = bug == "concatenation_order" and index == 1

    def forward(self, x):
        new = self.features(self.bottleneck(self.affine(x).relu()).relu())
        return torch.cat([new, x] if self.new_first else [x, new], 1)


class Compress(nn.Module):
    """Pools before the pointwise convolution, which gives the same result for less work."""

    def __init__(self, source, bug):
        super().__init__()
        self.affine = Affine(source[0])
        self.project = copy_conv(source[2])
        self.pool = functional.max_pool2d if bug == "max_for_average" else functional.avg_pool2d

    def forward(self, x):
        return self.project(self.pool(self.affine(x).relu(), 2))


class Head(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.affine = Affine(reference.norm5)
        self.logits = copy_linear(reference.classifier)
        self.skip_relu = bug == "omitted_relu"

    def forward(self, x):
        x = self.affine(x)
        return self.logits((x if self.skip_relu else x.relu()).mean((2, 3)))


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.stem = fold(reference.conv0, reference.norm0)
        layers = [*reference.denseblock1.children(), *reference.denseblock2.children()]
        steps = [Grow(layer, i, bug) for i, layer in enumerate(layers)]
        self.trunk = nn.Sequential(*steps[:2], Compress(reference.transition, bug), *steps[2:])
        self.head = Head(reference, bug)

    def forward(self, images):
        return self.head(self.trunk(self.stem(images).relu()))


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "flipped_input_channels":
        port.stem.weight = own(port.stem.weight.flip(1))
    if bug == "mean_not_subtracted":
        port.trunk[4].affine.shift = own(
            reference.denseblock2.denselayer2.norm1.bias[:, None, None]
        )
    if bug == "one_percent":
        scale_output(port.trunk[0].features, 1.01)
    if bug == "one_channel":
        scale_channel(port.trunk[4].bottleneck, 12, 1.3)
    return port.eval()


PORT = Port(
    "densenet",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 24, 24, generator=generator(122))],
    {
        "flipped_input_channels": Bug("stem", "The weights expect BGR images, not RGB."),
        "one_percent": Bug("trunk.0.features", "The output is 1% too large."),
        "concatenation_order": Bug("trunk.1", "The new features come before the old ones."),
        "max_for_average": Bug("trunk.2", "The pool takes the maximum, not the average."),
        "wrong_eps": Bug("trunk.3.bottleneck", "The batch norm is folded with eps 1e-3, not 1e-5."),
        "mean_not_subtracted": Bug("trunk.4.affine", "The shift leaves out the running mean."),
        "one_channel": Bug("trunk.4.bottleneck", "Output channel 12 is 30% too large."),
        "omitted_relu": Bug("head", "The ReLU before the global pool is missing."),
    },
)
