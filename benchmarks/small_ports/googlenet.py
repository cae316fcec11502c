"""GoogLeNet, ported with folded batch norms and each block's pointwise convolutions fused."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    generator,
    own,
    scale_channel,
    scale_output,
    seeded,
)

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class BasicConv(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)

    def forward(self, x):
        return functional.relu(self.bn(self.conv(x)))


class Inception(nn.Module):
    def __init__(self, inputs, point, near_in, near, far_in, far, pooled):
        super().__init__()
        self.branch1 = BasicConv(inputs, point, 1)
        self.branch2 = nn.Sequential(BasicConv(inputs, near_in, 1), BasicConv(near_in, near, 3))
        self.branch3 = nn.Sequential(BasicConv(inputs, far_in, 1), BasicConv(far_in, far, 5))
        self.branch4 = nn.Sequential(nn.MaxPool2d(3, 1, 1), BasicConv(inputs, pooled, 1))

    def forward(self, x):
        return torch.cat((self.branch1(x), self.branch2(x), self.branch3(x), self.branch4(x)), 1)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = BasicConv(3, 16, 7, 2)
        self.maxpool1 = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.conv2 = BasicConv(16, 16, 1)
        self.conv3 = BasicConv(16, 32, 3)
        self.maxpool2 = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.inception3a = Inception(32, 12, 16, 20, 6, 8, 8)
        self.inception3b = Inception(48, 16, 16, 24, 8, 12, 12)
        self.maxpool3 = nn.MaxPool2d(3, 2, ceil_mode=True)
        self.inception4a = Inception(64, 24, 18, 32, 8, 12, 12)
        self.inception4b = Inception(80, 28, 20, 36, 10, 16, 16)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(0.2)
        self.fc = nn.Linear(96, 40)

    def forward(self, images):
        colours = zip(images.unbind(1), MEAN, DEVIATION, strict=True)
        x = torch.stack([(c * spread + mean - 0.5) / 0.5 for c, mean, spread in colours], 1)
        x = self.maxpool2(self.conv3(self.conv2(self.maxpool1(self.conv1(x)))))
        x = self.maxpool3(self.inception3b(self.inception3a(x)))
        x = self.avgpool(self.inception4b(self.inception4a(x)))
        return self.fc(self.dropout(x.flatten(1)))


def folded(*sources, eps=1e-3):
    """One convolution for several that read the same input, with their norms folded in."""
    weights, biases = [], []
    for source in sources:
        gain = source.bn.weight / (source.bn.running_var + eps).sqrt()
        weights.append(source.conv.weight * gain[:, None, None, None])
        biases.append(source.bn.bias - source.bn.running_mean * gain)
    first = sources[0].conv
    return conv(torch.cat(weights), torch.cat(biases), stride=first.stride, padding=first.padding)


class Halve(nn.Module):
    def __init__(self, centred=False):
        super().__init__()
        self.padding = (1, 1, 1, 1) if centred else (0, 1, 0, 1)

    def forward(self, x):
        return functional.max_pool2d(functional.pad(x, self.padding, value=-math.inf), 3, 2)


class Entry(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.register_buffer("gain", 2 * torch.tensor(DEVIATION)[:, None, None])
        self.register_buffer("shift", 2 * torch.tensor(MEAN)[:, None, None] - 1)
        self.wide = folded(source.conv1)
        self.point = folded(source.conv2)
        self.local = folded(source.conv3, eps=1e-5 if bug == "default_epsilon" else 1e-3)
        self.rescale = bug != "input_not_rescaled"

    def forward(self, images):
        x = images * self.gain + self.shift if self.rescale else images
        x = self.wide(x.contiguous(memory_format=torch.channels_last))
        x = functional.max_pool2d(x, 3, 2, ceil_mode=True).relu()
        return self.local(self.point(x).relu()).relu()


class Mixed(nn.Module):
    def __init__(self, source):
        super().__init__()
        starts = source.branch1, source.branch2[0], source.branch3[0]
        self.sizes = [start.conv.out_channels for start in starts]
        self.reduce = folded(*starts)
        self.near = folded(source.branch2[1])
        self.far = folded(source.branch3[1])
        self.pooled = folded(source.branch4[1])
        self.pool, self.order = functional.max_pool2d, (0, 1, 2, 3)

    def forward(self, x):
        point, near, far = self.reduce(x).relu().split(self.sizes, 1)
        parts = point, self.near(near), self.far(far), self.pooled(self.pool(x, 3, 1, 1))
        return torch.cat([parts[index] for index in self.order], 1).relu()


class Deployed(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = Entry(reference, bug)
        self.stages = nn.Sequential(
            nn.Sequential(Halve(), Mixed(reference.inception3a), Mixed(reference.inception3b)),
            nn.Sequential(
                Halve(bug == "pool_padded_on_both_sides"),
                Mixed(reference.inception4a),
                Mixed(reference.inception4b),
            ),
        )
        self.classes = conv(reference.fc.weight[..., None, None], reference.fc.bias)

    def forward(self, images):
        return self.classes(self.stages(self.entry(images)).mean((2, 3), keepdim=True)).flatten(1)


def make_port(reference, bug):
    port = Deployed(reference, bug)
    early, late = port.stages
    if bug == "kernel_axes_swapped":
        early[1].far.weight = own(early[1].far.weight.mT)
    if bug == "average_pool_branch":
        early[2].pool = functional.avg_pool2d
    if bug == "branch_order":
        late[2].order = (0, 1, 3, 2)
    if bug == "one_percent":
        scale_output(late[1].near, 1.01)
    if bug == "one_channel":
        scale_channel(early[2].reduce, 3, 1.3)
    return port.eval()


PORT = Port(
    "googlenet",
    lambda: seeded(Reference, 305),
    make_port,
    lambda: [torch.randn(2, 3, 64, 64, generator=generator(405))],
    {
        "input_not_rescaled": Bug("entry", "The image is not moved to the network's own range."),
        "default_epsilon": Bug("entry.local", "The norm is folded with epsilon 1e-5, not 1e-3."),
        "kernel_axes_swapped": Bug("stages.0.1.far", "The kernel's height and width are swapped."),
        "one_channel": Bug("stages.0.2.reduce", "Output channel 3 is 30% too large."),
        "average_pool_branch": Bug("stages.0.2", "The pooling branch averages."),
        "pool_padded_on_both_sides": Bug("stages.1.0", "The windows start one pixel early."),
        "one_percent": Bug("stages.1.1.near", "The output is 1% too large."),
        "branch_order": Bug("stages.1.2", "The last two branches are joined in the wrong order."),
    },
)
