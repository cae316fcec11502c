"""An HRNet whose port folds batch norms and splits the head's convolution by branch."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    conv,
    copy_conv,
    generator,
    scale_channel,
    scale_output,
    seeded,
)

WIDTHS, HEAD, CLASSES = (32, 48, 64), 64, 11


def conv_norm(inputs, outputs, kernel, stride=1, relu=True):
    layers = [
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]
    return nn.Sequential(*layers, nn.ReLU()) if relu else nn.Sequential(*layers)


class BasicBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + x)


def fuse_layer(target, source):
    if source == target:
        return nn.Identity()
    if source > target:
        layers = conv_norm(WIDTHS[source], WIDTHS[target], 1, relu=False)
        return layers.append(nn.Upsample(scale_factor=2 ** (source - target)))
    steps = [conv_norm(WIDTHS[source], WIDTHS[source], 3, 2) for _ in range(target - source - 1)]
    return nn.Sequential(*steps, conv_norm(WIDTHS[source], WIDTHS[target], 3, 2, relu=False))


class HighResolutionModule(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.branches = nn.ModuleList(BasicBlock(width) for width in WIDTHS[:count])
        self.fuse_layers = nn.ModuleList(
            nn.ModuleList(fuse_layer(target, source) for source in range(count))
            for target in range(count)
        )
        self.fuse_act = nn.ReLU()

    def forward(self, maps):
        maps = [branch(x) for branch, x in zip(self.branches, maps, strict=True)]
        return [
            self.fuse_act(sum(layer(x) for layer, x in zip(row, maps, strict=True)))
            for row in self.fuse_layers
        ]


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv_norm(3, 32, 3, 2), conv_norm(32, WIDTHS[0], 3, 2))
        self.layer1 = BasicBlock(WIDTHS[0])
        self.transition1 = conv_norm(WIDTHS[0], WIDTHS[1], 3, 2)
        self.stage2 = HighResolutionModule(2)
        self.transition2 = conv_norm(WIDTHS[1], WIDTHS[2], 3, 2)
        self.stage3 = HighResolutionModule(3)
        self.last_layer = conv_norm(sum(WIDTHS), HEAD, 1).append(nn.Conv2d(HEAD, CLASSES, 1))

    def forward(self, images):
        x = self.layer1(self.stem(images))
        maps = self.stage2([x, self.transition1(x)])
        first, *rest = self.stage3([*maps, self.transition2(maps[-1])])
        rest = [
            functional.interpolate(x, first.shape[2:], mode="bilinear", align_corners=True)
            for x in rest
        ]
        return self.last_layer(torch.cat([first, *rest], 1))


def folded(layer, norm, *_, eps=None):
    """One convolution for a convolution and its batch norm."""
    gain = norm.weight / (norm.running_var + (eps or norm.eps)).sqrt()
    weight, bias = layer.weight * gain[:, None, None, None], norm.bias - gain * norm.running_mean
    return conv(weight, bias, stride=layer.stride, padding=layer.padding)


class Residual(nn.Module):
    def __init__(self, source, eps=None):
        super().__init__()
        self.first = folded(source.conv1, source.bn1)
        self.second = folded(source.conv2, source.bn2, eps=eps)
        self.early = False

    def forward(self, x):
        update = self.second(self.first(x).relu())
        return x + update.relu() if self.early else (x + update).relu()


class Raise(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.match, self.factor, self.mode = folded(*source), source[2].scale_factor, "nearest"

    def forward(self, x):
        return functional.interpolate(self.match(x), scale_factor=self.factor, mode=self.mode)


class Lower(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.steps, self.rectify = nn.ModuleList(folded(*step) for step in source), True

    def forward(self, x):
        for step in self.steps[:-1]:
            x = step(x).relu() if self.rectify else step(x)
        return self.steps[-1](x)


class Exchange(nn.Module):
    """Each resolution adds its map to every other."""

    def __init__(self, rows):
        super().__init__()
        self.routes = nn.ModuleDict(
            {
                f"{source}_to_{target}": (Raise if source > target else Lower)(rows[target][source])
                for source in range(len(rows))
                for target in range(len(rows))
                if source != target
            }
        )
        self.overwrite = False

    def forward(self, *maps):
        totals = list(maps)
        for name, route in self.routes.items():
            source, target = map(int, name.split("_to_"))
            totals[target] = totals[target] + route((totals if self.overwrite else maps)[source])
        return tuple(total.relu() for total in totals)


class Level(nn.Module):
    def __init__(self, transition, stage):
        super().__init__()
        self.spawn = folded(*transition)
        self.lanes = nn.ModuleList(Residual(branch) for branch in stage.branches)
        self.exchange = Exchange(stage.fuse_layers)

    def forward(self, *maps):
        maps = (*maps, self.spawn(maps[-1]).relu())
        return self.exchange(*(lane(x) for lane, x in zip(self.lanes, maps, strict=True)))


class Segment(nn.Module):
    """Projects each branch at its own size, then enlarges and adds."""

    def __init__(self, source, bug):
        super().__init__()
        whole = folded(*source)
        self.parts = nn.ModuleList(
            conv(weight, None if index else whole.bias)
            for index, weight in enumerate(whole.weight.split(WIDTHS, 1))
        )
        self.classify, self.corners = copy_conv(source[3]), bug != "corners_not_aligned"

    def forward(self, *maps):
        total = self.parts[0](maps[0])
        for part, x in zip(self.parts[1:], maps[1:], strict=True):
            total = total + functional.interpolate(
                part(x), total.shape[2:], mode="bilinear", align_corners=self.corners
            )
        return self.classify(total.relu())


class Folded(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.entry = nn.Sequential(
            folded(*reference.stem[0]),
            nn.ReLU(),
            folded(*reference.stem[1]),
            nn.ReLU(),
            Residual(reference.layer1, 1e-3 if bug == "other_epsilon" else None),
        )
        self.levels = nn.ModuleList(
            [
                Level(reference.transition1, reference.stage2),
                Level(reference.transition2, reference.stage3),
            ]
        )
        self.segment = Segment(reference.last_layer, bug)

    def forward(self, images):
        maps = (self.entry(images.contiguous(memory_format=torch.channels_last)),)
        for level in self.levels:
            maps = level(*maps)
        return self.segment(*maps).contiguous()


def make_port(reference, bug):
    port = Folded(reference, bug)
    if bug == "maps_overwritten":
        port.levels[0].exchange.overwrite = True
    if bug == "relu_before_sum":
        port.levels[1].lanes[1].early = True
    if bug == "relu_missing":
        port.levels[1].exchange.routes["0_to_2"].rectify = False
    if bug == "bilinear_for_nearest":
        port.levels[1].exchange.routes["2_to_0"].mode = "bilinear"
    if bug == "one_percent":
        scale_output(port.levels[0].lanes[1].first, 1.01)
    if bug == "one_channel":
        scale_channel(port.levels[1].spawn, 29, 1.3)
    return port.eval()


PORT = Port(
    "hrnet",
    lambda: seeded(Reference, 2005),
    make_port,
    lambda: [torch.randn(2, 3, 48, 64, generator=generator(3005))],
    {
        "other_epsilon": Bug("entry.4.second", "The norm is folded with an epsilon of 1e-3."),
        "one_percent": Bug("levels.0.lanes.1.first", "The output is 1% too large."),
        "maps_overwritten": Bug("levels.0.exchange", "A route reads a map that is already fused."),
        "one_channel": Bug("levels.1.spawn", "Output channel 29 is 30% too large."),
        "relu_before_sum": Bug("levels.1.lanes.1", "The ReLU comes before the residual sum."),
        "relu_missing": Bug("levels.1.exchange.routes.0_to_2", "No ReLU lies between the steps."),
        "bilinear_for_nearest": Bug(
            "levels.1.exchange.routes.2_to_0", "It enlarges bilinearly, not by the nearest cell."
        ),
        "corners_not_aligned": Bug("segment", "The maps are enlarged without aligned corners."),
    },
)
