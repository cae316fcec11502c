"""A DeepLabV3+ whose port folds batch norms and sums its pyramid instead of concatenating it."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

WIDTH, DETAIL, RATES = 32, 12, (2, 3, 4)


def conv_bn(inputs, outputs, kernel, stride=1, dilation=1):
    padding = dilation * (kernel // 2)
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return [layer, nn.BatchNorm2d(outputs)]


def conv_bn_relu(*sizes, **options):
    return nn.Sequential(*conv_bn(*sizes, **options), nn.ReLU())


def resize(x, size, corners=False):
    return functional.interpolate(x, size, mode="bilinear", align_corners=corners)


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride=1, dilation=1):
        super().__init__()
        inner = outputs // 4
        self.conv1, self.bn1 = conv_bn(inputs, inner, 1)
        self.conv2, self.bn2 = conv_bn(inner, inner, 3, stride, dilation)
        self.conv3, self.bn3 = conv_bn(inner, outputs, 1)
        self.relu = nn.ReLU()
        self.downsample = nn.Sequential(*conv_bn(inputs, outputs, 1, stride))

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        return self.relu(self.bn3(self.conv3(out)) + self.downsample(x))


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = conv_bn(3, WIDTH, 7, 2)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = Bottleneck(WIDTH, 48)
        self.layer2 = Bottleneck(48, 64, stride=2)
        self.layer3 = Bottleneck(64, 96, dilation=2)

    def forward(self, images):
        low = self.layer1(self.maxpool(self.relu(self.bn1(self.conv1(images)))))
        return low, self.layer3(self.layer2(low))


class ImagePooling(nn.Sequential):
    def forward(self, x):
        return resize(super().forward(x), x.shape[2:])


class AtrousPyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            [
                conv_bn_relu(96, WIDTH, 1),
                *(conv_bn_relu(96, WIDTH, 3, dilation=rate) for rate in RATES),
                ImagePooling(nn.AdaptiveAvgPool2d(1), *conv_bn_relu(96, WIDTH, 1)),
            ]
        )
        self.project = conv_bn_relu(5 * WIDTH, WIDTH, 1)

    def forward(self, x):
        return self.project(torch.cat([branch(x) for branch in self.convs], 1))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = conv_bn_relu(48, DETAIL, 1)
        self.aspp = AtrousPyramid()
        self.classifier = nn.Sequential(
            *conv_bn_relu(DETAIL + WIDTH, WIDTH, 3), nn.Conv2d(WIDTH, 11, 1)
        )

    def forward(self, low, high):
        low = self.project(low)
        return self.classifier(torch.cat([low, resize(self.aspp(high), low.shape[2:])], 1))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Backbone()
        self.classifier = Head()

    def forward(self, images):
        return resize(self.classifier(*self.backbone(images)), images.shape[2:])


def fold(layer, norm):
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return layer.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


def folded(layer, norm):
    options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation")}
    return conv(*fold(layer, norm), **options)


class Unit(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.narrow = folded(source.conv1, source.bn1)
        self.spatial = folded(source.conv2, source.bn2)
        self.widen = folded(source.conv3, source.bn3)
        self.shortcut = folded(*source.downsample)

    def forward(self, x):
        return (self.shortcut(x) + self.widen(self.spatial(self.narrow(x).relu()).relu())).relu()


class Context(nn.Module):
    """The pyramid, in which the pooled branch becomes a bias for each image."""

    def __init__(self, source, bug):
        super().__init__()
        *local, pooled = source.convs
        self.scales = nn.ModuleList(folded(branch[0], branch[1]) for branch in local)
        weight, bias = fold(pooled[1], pooled[2])
        self.whole = linear(weight.flatten(1), bias)
        weight, bias = fold(source.project[0], source.project[1])
        self.merge_scales = conv(weight[:, :-WIDTH], bias)
        self.merge_whole = linear(
            weight[:, -WIDTH:].flatten(1), bias if bug == "bias_added_twice" else None
        )
        self.pooled_relu = bug != "pooled_relu_missing"

    def forward(self, x):
        local = self.merge_scales(torch.cat([scale(x) for scale in self.scales], 1).relu())
        whole = self.whole(x.mean((2, 3)))
        whole = self.merge_whole(whole.relu() if self.pooled_relu else whole)
        return (local + whole[..., None, None]).relu()


class Enlarge(nn.Module):
    def __init__(self, factor, corners=False):
        super().__init__()
        self.factor, self.corners = factor, corners

    def forward(self, x):
        return resize(x, [side * self.factor for side in x.shape[2:]], self.corners)


class Refine(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.enlarge = Enlarge(2, corners=bug == "corners_aligned")
        self.detail = folded(source.project[0], source.project[1])
        self.blend = folded(source.classifier[0], source.classifier[1])
        self.classes = copy_conv(source.classifier[3])
        self.swapped = bug == "concatenation_order"

    def forward(self, fine, coarse):
        coarse, fine = self.enlarge(coarse), self.detail(fine).relu()
        both = torch.cat([coarse, fine] if self.swapped else [fine, coarse], 1)
        return self.classes(self.blend(both).relu())


class Segmenter(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        body = reference.backbone
        pool = nn.MaxPool2d(3, 2, ceil_mode=True) if bug == "caffe_pool" else nn.MaxPool2d(3, 2, 1)
        self.early = nn.Sequential(folded(body.conv1, body.bn1), pool, nn.ReLU(), Unit(body.layer1))
        self.late = nn.Sequential(Unit(body.layer2), Unit(body.layer3))
        self.context = Context(reference.classifier.aspp, bug)
        self.refine = Refine(reference.classifier, bug)
        self.full_size = Enlarge(4)

    def forward(self, images):
        fine = self.early(images)
        return self.full_size(self.refine(fine, self.context(self.late(fine))))


def make_port(reference, bug):
    port = Segmenter(reference, bug)
    if bug == "dilation_dropped":
        port.late[1].spatial.dilation = port.late[1].spatial.padding = (1, 1)
    if bug == "one_percent":
        scale_output(port.context.scales[2], 1.01)
    if bug == "one_channel":
        scale_channel(port.late[0].widen, 27, 0.7)
    return port.eval()


PORT = Port(
    "deeplab",
    lambda: seeded(Reference, 706),
    make_port,
    lambda: [torch.randn(2, 3, 48, 48, generator=generator(1706))],
    {
        "caffe_pool": Bug("early.1", "The pool rounds its size up instead of padding."),
        "one_channel": Bug("late.0.widen", "Output channel 27 is 30% too small."),
        "dilation_dropped": Bug("late.1.spatial", "The dilation is 1, not 2."),
        "one_percent": Bug("context.scales.2", "The output is 1% too large."),
        "pooled_relu_missing": Bug("context", "The pooled branch has no ReLU."),
        "bias_added_twice": Bug("context.merge_whole", "Both halves of the split have the bias."),
        "corners_aligned": Bug("refine.enlarge", "The resize aligns corners."),
        "concatenation_order": Bug("refine", "Coarse features come first, not last."),
    },
)
