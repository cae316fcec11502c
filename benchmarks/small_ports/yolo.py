"""A two-level YOLOv8, ported with folded batch norms, split stages and parallel pooling."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_conv,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

CLASSES, BINS, STRIDES = 10, 8, (4, 8)


class Conv(nn.Module):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Bottleneck(nn.Module):
    def __init__(self, width, shortcut):
        super().__init__()
        self.cv1, self.cv2 = Conv(width, width, 3), Conv(width, width, 3)
        self.add = shortcut

    def forward(self, x):
        hidden = self.cv2(self.cv1(x))
        return x + hidden if self.add else hidden


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs, depth, shortcut):
        super().__init__()
        half = outputs // 2
        self.cv1, self.cv2 = Conv(inputs, outputs), Conv((2 + depth) * half, outputs)
        self.m = nn.ModuleList(Bottleneck(half, shortcut) for _ in range(depth))

    def forward(self, x):
        parts = list(self.cv1(x).chunk(2, 1))
        for bottleneck in self.m:
            parts.append(bottleneck(parts[-1]))
        return self.cv2(torch.cat(parts, 1))


class PyramidPooling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv1, self.cv2 = Conv(width, width // 2), Conv(2 * width, width)
        self.m = nn.MaxPool2d(5, 1, 2)

    def forward(self, x):
        parts = [self.cv1(x)]
        for _ in range(3):
            parts.append(self.m(parts[-1]))
        return self.cv2(torch.cat(parts, 1))


def tower(inputs, outputs):
    return nn.Sequential(Conv(inputs, 32, 3), Conv(32, 32, 3), nn.Conv2d(32, outputs, 1))


class Detect(nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.cv2 = nn.ModuleList(tower(width, 4 * BINS) for width in widths)
        self.cv3 = nn.ModuleList(tower(width, CLASSES) for width in widths)

    def forward(self, features):
        levels, anchors, strides = [], [], []
        for x, box, label, stride in zip(features, self.cv2, self.cv3, STRIDES, strict=True):
            levels.append(torch.cat((box(x), label(x)), 1).flatten(2))
            rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
            anchors.append(torch.stack((columns, rows)).flatten(1).to(x.dtype) + 0.5)
            strides.append(x.new_full((rows.numel(),), stride))
        boxes, labels = torch.cat(levels, 2).split([4 * BINS, CLASSES], 1)
        weights = boxes.unflatten(1, (4, BINS)).softmax(2)
        before, after = (weights * torch.arange(BINS)[:, None]).sum(2).chunk(2, 1)
        low, high = torch.cat(anchors, 1) - before, torch.cat(anchors, 1) + after
        boxes = torch.cat(((low + high) / 2, high - low), 1) * torch.cat(strides)
        return torch.cat((boxes, labels.sigmoid()), 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.ModuleList(
            [
                Conv(3, 16, 3, 2),
                Conv(16, 32, 3, 2),
                CrossStage(32, 32, 1, True),
                Conv(32, 64, 3, 2),
                CrossStage(64, 64, 2, True),
                PyramidPooling(64),
                nn.Upsample(scale_factor=2.0),
                CrossStage(96, 32, 1, False),
                Conv(32, 32, 3, 2),
                CrossStage(96, 64, 1, False),
                Detect((32, 64)),
            ]
        )

    def forward(self, images):
        layers = self.model
        fine = layers[2](layers[1](layers[0](images)))
        coarse = layers[5](layers[4](layers[3](fine)))
        fine = layers[7](torch.cat((layers[6](coarse), fine), 1))
        coarse = layers[9](torch.cat((layers[8](fine), coarse), 1))
        return layers[10]([fine, coarse])


@torch.no_grad()
def make_reference():
    """The seeded network, with kernels enlarged to make up for what SiLU takes away."""
    reference = seeded(Reference, 308)
    for module in reference.modules():
        if isinstance(module, Conv):
            module.conv.weight *= 1.3
    return reference


class Unit(nn.Module):
    """A convolution with its norm folded in, then SiLU; `rows` picks the output channels."""

    def __init__(self, source, rows=None, centre=True):
        super().__init__()
        norm, rows = source.bn, rows or slice(None)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        self.weight = own((source.conv.weight * gain[:, None, None, None])[rows])
        self.bias = own((norm.bias - norm.running_mean * gain if centre else norm.bias)[rows])
        self.stride, self.padding = source.conv.stride, source.conv.padding * 2

    def forward(self, x):
        x = functional.pad(x, self.padding)
        return functional.silu(functional.conv2d(x, self.weight, self.bias, self.stride))


class Stage(nn.Module):
    def __init__(self, source):
        super().__init__()
        half = source.cv1.conv.out_channels // 2
        self.bypass = Unit(source.cv1, slice(half))
        self.enter = Unit(source.cv1, slice(half, None))
        self.pairs = nn.ModuleList(nn.Sequential(Unit(m.cv1), Unit(m.cv2)) for m in source.m)
        self.leave = Unit(source.cv2)
        self.residual = source.m[0].add

    def forward(self, *inputs):
        x = torch.cat(inputs, 1)
        parts = [self.bypass(x), self.enter(x)]
        for pair in self.pairs:
            parts.append(pair(parts[-1]) + parts[-1] if self.residual else pair(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Pools(nn.Module):
    def __init__(self, source, sizes):
        super().__init__()
        self.enter, self.leave, self.sizes = Unit(source.cv1), Unit(source.cv2), sizes

    def forward(self, x):
        x = self.enter(x)
        pooled = [functional.max_pool2d(x, size, 1, size // 2) for size in self.sizes]
        return self.leave(torch.cat((x, *pooled), 1))


class Neck(nn.Module):
    def __init__(self, layers, bug):
        super().__init__()
        self.top_down, self.shrink = Stage(layers[7]), Unit(layers[8])
        self.bottom_up = Stage(layers[9])
        self.swapped = bug == "skip_joined_first"

    def forward(self, fine, coarse):
        enlarged = coarse.repeat_interleave(2, 2).repeat_interleave(2, 3)
        fine = self.top_down(fine, enlarged) if self.swapped else self.top_down(enlarged, fine)
        return fine, self.bottom_up(self.shrink(fine), coarse)


class Boxes(nn.Module):
    """Turns distributions of distances into centres and sizes, in pixels."""

    def __init__(self, stride, offset):
        super().__init__()
        self.stride, self.offset = stride, offset

    def forward(self, x):
        distances = x.unflatten(1, (4, BINS)).movedim(2, -1).softmax(-1) @ torch.arange(BINS).to(x)
        left, top, right, bottom = distances.unbind(1)
        across = torch.arange(x.shape[3]).to(x) + self.offset + (right - left) / 2
        down = torch.arange(x.shape[2]).to(x)[:, None] + self.offset + (bottom - top) / 2
        return torch.stack((across, down, left + right, top + bottom), 1) * self.stride


class Level(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.where, self.what = (
            nn.Sequential(Unit(first), Unit(second), copy_conv(last))
            for first, second, last in (source.cv2[index], source.cv3[index])
        )
        self.boxes = Boxes(STRIDES[index], 0.0 if bug == "anchors_at_corners" else 0.5)

    def forward(self, x):
        return torch.cat((self.boxes(self.where(x)), self.what(x).sigmoid()), 1).flatten(2)


class Detector(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        layers = reference.model
        sizes = (5, 5, 5) if bug == "pools_not_widened" else (5, 9, 13)
        self.shallow = nn.Sequential(Unit(layers[0]), Unit(layers[1]), Stage(layers[2]))
        self.deep = nn.Sequential(Unit(layers[3]), Stage(layers[4]), Pools(layers[5], sizes))
        self.neck = Neck(layers, bug)
        self.levels = nn.ModuleList(Level(layers[10], index, bug) for index in range(2))

    def forward(self, images):
        fine = self.shallow(images)
        features = self.neck(fine, self.deep(fine))
        return torch.cat([level(x) for level, x in zip(self.levels, features, strict=True)], 2)


def make_port(reference, bug):
    port = Detector(reference, bug)
    if bug == "same_padding":
        port.shallow[1].padding = (0, 1, 0, 1)
    if bug == "running_mean_dropped":
        port.deep[1].pairs[1][0] = Unit(reference.model[4].m[1].cv1, centre=False)
    if bug == "shortcut_in_neck":
        port.neck.bottom_up.residual = True
    if bug == "one_percent":
        scale_output(port.levels[1].where[2], 1.01)
    if bug == "one_channel":
        scale_channel(port.shallow[2].leave, 11, 1.3)
    return port.eval()


PORT = Port(
    "yolo",
    make_reference,
    make_port,
    lambda: [torch.rand(2, 3, 48, 48, generator=generator(408))],
    {
        "same_padding": Bug("shallow.1", "It pads only right and below, as TensorFlow does."),
        "one_channel": Bug("shallow.2.leave", "Channel 11 is 30% too large before the activation."),
        "running_mean_dropped": Bug("deep.1.pairs.1.0", "The running mean is dropped in folding."),
        "pools_not_widened": Bug("deep.2", "The parallel pools all have size 5."),
        "skip_joined_first": Bug("neck", "The skip comes before the upsampled map, not after."),
        "shortcut_in_neck": Bug("neck.bottom_up", "The bottleneck adds its input."),
        "anchors_at_corners": Bug("levels.0.boxes", "The anchors lack their half-cell offset."),
        "one_percent": Bug("levels.1.where.2", "The output is 1% too large."),
    },
)
