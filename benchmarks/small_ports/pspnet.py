"""A PSPNet whose port folds batch norms and splits the fusing convolution in two."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

# For each block: input and output channels, stride, dilation.
BLOCKS = ((32, 48, 1, 1), (48, 64, 2, 1), (64, 96, 1, 2), (96, 96, 1, 4))
BINS, WIDTH, CLASSES = (1, 2, 3, 6), 96, 7


def convolution(inputs, outputs, kernel=1, stride=1, dilation=1):
    padding = dilation * (kernel // 2)
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)


def rectified(inputs, outputs, *geometry):
    return convolution(inputs, outputs, *geometry), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride, dilation):
        super().__init__()
        inner = outputs // 4
        self.conv1, self.bn1 = convolution(inputs, inner), nn.BatchNorm2d(inner)
        self.conv2, self.bn2 = convolution(inner, inner, 3, stride, dilation), nn.BatchNorm2d(inner)
        self.conv3, self.bn3 = convolution(inner, outputs), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(
                convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
            )

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(out)))))
        return self.relu(out + (x if self.downsample is None else self.downsample(x)))


class PyramidPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), *rectified(WIDTH, WIDTH // len(BINS)))
            for size in BINS
        )

    def forward(self, x):
        levels = [
            functional.interpolate(level(x), x.shape[2:], mode="bilinear", align_corners=True)
            for level in self.features
        ]
        return torch.cat([x, *levels], 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer0 = nn.Sequential(
            *rectified(3, 16, 3, 2),
            *rectified(16, 16, 3),
            *rectified(16, 32, 3),
            nn.MaxPool2d(3, 2, 1),
        )
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Bottleneck(*settings)) for settings in BLOCKS
        )
        self.ppm = PyramidPooling()
        self.cls = nn.Sequential(
            *rectified(2 * WIDTH, 40, 3), nn.Dropout2d(0.1), nn.Conv2d(40, CLASSES, 1)
        )

    def forward(self, images):
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.layer0(images)))))
        x = self.cls(self.ppm(x))
        return functional.interpolate(x, images.shape[2:], mode="bilinear", align_corners=True)


def fold(layer, norm):
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return conv(
        layer.weight * gain[:, None, None, None],
        norm.bias - gain * norm.running_mean,
        stride=layer.stride,
        padding=layer.padding,
        dilation=layer.dilation,
    )


class Stem(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.filters = nn.ModuleList(fold(source[index], source[index + 1]) for index in (0, 3, 6))
        self.pool = functional.avg_pool2d if bug == "average_for_max" else functional.max_pool2d

    def forward(self, x):
        for layer in self.filters:
            x = layer(x).relu()
        return self.pool(x, 3, 2, 1)


class Residual(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.reduce = fold(source.conv1, source.bn1)
        self.spatial = fold(source.conv2, source.bn2)
        self.expand = fold(source.conv3, source.bn3)
        self.bypass = None if source.downsample is None else fold(*source.downsample)
        self.early_relu = False

    def forward(self, x):
        change = self.expand(self.spatial(self.reduce(x).relu()).relu())
        if self.bypass is not None:
            x = self.bypass(x)
        return x + change.relu() if self.early_relu else (x + change).relu()


class Resize(nn.Module):
    def __init__(self):
        super().__init__()
        self.corners = True

    def forward(self, x, size):
        return functional.interpolate(x, size, mode="bilinear", align_corners=self.corners)


class Level(nn.Module):
    """One level of the pyramid; it projects with channels last."""

    def __init__(self, source, bug):
        super().__init__()
        layer = fold(source[1], source[2])
        self.project = linear(layer.weight.flatten(1), layer.bias)
        self.resize = Resize()
        self.bins, self.fixed = source[0].output_size, bug == "fixed_pooling_windows"

    def forward(self, x):
        if self.fixed:
            strides = [side // self.bins for side in x.shape[2:]]
            kernel = [side // self.bins + side % self.bins for side in x.shape[2:]]
            pooled = functional.avg_pool2d(x, kernel, strides)
        else:
            pooled = functional.adaptive_avg_pool2d(x, self.bins)
        return self.resize(self.project(pooled.movedim(1, -1)).relu().movedim(-1, 1), x.shape[2:])


class Decoder(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.levels = nn.ModuleList(Level(level, bug) for level in reference.ppm.features)
        fuse = fold(reference.cls[0], reference.cls[1])
        self.detail = conv(fuse.weight[:, :WIDTH], fuse.bias, padding=1)
        self.context = conv(
            fuse.weight[:, WIDTH:], fuse.bias if bug == "bias_in_both_halves" else None, padding=1
        )
        self.labels = conv(reference.cls[4].weight, reference.cls[4].bias)

    def forward(self, x):
        pyramid = torch.cat([level(x) for level in self.levels], 1)
        return self.labels((self.detail(x) + self.context(pyramid)).relu())


class Segmenter(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layers = (reference.layer1, reference.layer2, reference.layer3, reference.layer4)
        self.stem = Stem(reference.layer0, bug)
        self.trunk = nn.Sequential(*(Residual(layer[0]) for layer in layers))
        self.decoder = Decoder(reference, bug)
        self.enlarge = Resize()

    def forward(self, images):
        return self.enlarge(self.decoder(self.trunk(self.stem(images))), images.shape[2:])


def make_port(reference, bug):
    port = Segmenter(reference, bug)
    if bug == "relu_before_sum":
        port.trunk[1].early_relu = True
    if bug == "wrong_dilation":
        port.trunk[3].spatial.dilation = port.trunk[3].spatial.padding = (2, 2)
    if bug == "corners_not_aligned":
        port.decoder.levels[3].resize.corners = False
    if bug == "one_percent":
        scale_output(port.trunk[2].expand, 1.01)
    if bug == "one_channel":
        scale_channel(port.trunk[0].bypass, 5, 0.7)
    return port.eval()


PORT = Port(
    "pspnet",
    lambda: seeded(Reference, 906),
    make_port,
    lambda: [torch.randn(2, 3, 57, 57, generator=generator(1906))],
    {
        "average_for_max": Bug("stem", "The pooling takes the mean, not the maximum."),
        "one_channel": Bug("trunk.0.bypass", "Output channel 5 is 30% too small."),
        "relu_before_sum": Bug("trunk.1", "The ReLU comes before the residual sum."),
        "one_percent": Bug("trunk.2.expand", "The output is 1% too large."),
        "wrong_dilation": Bug("trunk.3.spatial", "The dilation is 2, not 4."),
        "fixed_pooling_windows": Bug(
            "decoder.levels.2", "Fixed windows differ from adaptive ones where bins are uneven."
        ),
        "corners_not_aligned": Bug("decoder.levels.3.resize", "Corners are not aligned."),
        "bias_in_both_halves": Bug("decoder.context", "The split layer's bias is added twice."),
    },
)
