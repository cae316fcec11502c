"""A PointNet classifier whose port keeps channels last and folds batch norms into linear layers."""

import torch
from torch import nn

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    generator,
    linear,
    scale_channel,
    scale_output,
    seeded,
)

NARROW, MIDDLE, WIDE, CLASSES = 32, 48, 96, 16


class TransformNet(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size
        self.conv1, self.bn1 = nn.Conv1d(size, NARROW, 1), nn.BatchNorm1d(NARROW)
        self.conv2, self.bn2 = nn.Conv1d(NARROW, MIDDLE, 1), nn.BatchNorm1d(MIDDLE)
        self.conv3, self.bn3 = nn.Conv1d(MIDDLE, WIDE, 1), nn.BatchNorm1d(WIDE)
        self.fc1, self.bn4 = nn.Linear(WIDE, MIDDLE), nn.BatchNorm1d(MIDDLE)
        self.fc2, self.bn5 = nn.Linear(MIDDLE, NARROW), nn.BatchNorm1d(NARROW)
        self.fc3 = nn.Linear(NARROW, size * size)

    def forward(self, x):
        x = self.bn1(self.conv1(x)).relu()
        x = self.bn2(self.conv2(x)).relu()
        x = self.bn3(self.conv3(x)).relu().amax(2)
        x = self.bn4(self.fc1(x)).relu()
        x = self.bn5(self.fc2(x)).relu()
        return self.fc3(x).view(-1, self.size, self.size) + torch.eye(self.size).to(x)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.stn = TransformNet(3)
        self.conv1, self.bn1 = nn.Conv1d(3, NARROW, 1), nn.BatchNorm1d(NARROW)
        self.fstn = TransformNet(NARROW)
        self.conv2, self.bn2 = nn.Conv1d(NARROW, MIDDLE, 1), nn.BatchNorm1d(MIDDLE)
        self.conv3, self.bn3 = nn.Conv1d(MIDDLE, WIDE, 1), nn.BatchNorm1d(WIDE)

    def forward(self, x):
        x = torch.bmm(x.mT, self.stn(x)).mT
        x = self.bn1(self.conv1(x)).relu()
        x = torch.bmm(x.mT, self.fstn(x)).mT
        x = self.bn2(self.conv2(x)).relu()
        return self.bn3(self.conv3(x)).amax(2)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.feat = Features()
        self.fc1, self.bn1 = nn.Linear(WIDE, MIDDLE), nn.BatchNorm1d(MIDDLE)
        self.fc2, self.bn2 = nn.Linear(MIDDLE, NARROW), nn.BatchNorm1d(NARROW)
        self.dropout = nn.Dropout(0.3)
        self.fc3 = nn.Linear(NARROW, CLASSES)

    def forward(self, points):
        x = self.bn1(self.fc1(self.feat(points))).relu()
        x = self.bn2(self.dropout(self.fc2(x))).relu()
        return self.fc3(x).log_softmax(1)


@torch.no_grad()
def make_reference():
    """The seeded reference, with trained-looking batch norms and transforms near the identity."""
    model, source = seeded(Reference, 506), generator(706)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=source)
            module.running_mean.normal_(0, 0.2, generator=source)
            module.running_var.uniform_(0.3, 1.2, generator=source)
        if isinstance(module, TransformNet):
            scale_output(module.fc3, 0.4 * module.size**-0.5)
    return model


def folded(layer, norm, fold_bias=True, root=True):
    """One linear layer that does the work of a pointwise layer and its batch norm."""
    gain = norm.weight / (norm.running_var + norm.eps) ** (0.5 if root else 1)
    bias = layer.bias * gain if fold_bias else layer.bias
    return linear(
        layer.weight.flatten(1) * gain[:, None], bias + norm.bias - norm.running_mean * gain
    )


class Stack(nn.ModuleList):
    """Linear layers, each followed by ReLU; the last one may be left without."""

    def __init__(self, *layers, plain_last=False):
        super().__init__(layers)
        self.activated = len(layers) - plain_last

    def forward(self, x):
        for index, layer in enumerate(self):
            x = layer(x).relu() if index < self.activated else layer(x)
        return x


class Pool(nn.Module):
    def __init__(self, mean=False):
        super().__init__()
        self.mean = mean

    def forward(self, x):
        return x.mean(1) if self.mean else x.amax(1)


class Aligner(nn.Module):
    """Predicts a matrix, whose identity is folded into the last bias, and applies it."""

    def __init__(self, source, identity=True, transposed=False, mean=False):
        super().__init__()
        self.each = Stack(
            folded(source.conv1, source.bn1),
            folded(source.conv2, source.bn2),
            folded(source.conv3, source.bn3),
        )
        self.pool = Pool(mean)
        self.whole = Stack(folded(source.fc1, source.bn4), folded(source.fc2, source.bn5))
        shift = torch.eye(source.size).flatten() if identity else 0
        self.matrix = linear(source.fc3.weight, source.fc3.bias + shift)
        self.equation = "bpi,boi->bpo" if transposed else "bpi,bio->bpo"

    def forward(self, x):
        matrix = self.matrix(self.whole(self.pool(self.each(x))))
        return torch.einsum(self.equation, x, matrix.unflatten(1, (x.shape[2], -1)))


class ChannelsLast(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.feat
        self.align_points = Aligner(source.stn, transposed=bug == "transform_transposed")
        self.lift = Stack(folded(source.conv1, source.bn1, fold_bias=bug != "bias_not_scaled"))
        self.align_features = Aligner(
            source.fstn, identity=bug != "identity_omitted", mean=bug == "mean_for_max"
        )
        self.describe = Stack(
            folded(source.conv2, source.bn2),
            folded(source.conv3, source.bn3),
            plain_last=bug != "relu_before_pooling",
        )
        self.pool = Pool()
        self.classify = Stack(
            folded(reference.fc1, reference.bn1),
            folded(reference.fc2, reference.bn2, root=bug != "variance_for_deviation"),
            copy_linear(reference.fc3),
            plain_last=True,
        )

    def forward(self, points):
        x = self.align_features(self.lift(self.align_points(points.mT)))
        return self.classify(self.pool(self.describe(x))).log_softmax(1)


def make_port(reference, bug):
    port = ChannelsLast(reference, bug)
    if bug == "one_percent":
        scale_output(port.describe[0], 1.01)
    if bug == "one_channel":
        scale_channel(port.align_points.each[1], 11, 1.3)
    return port.eval()


PORT = Port(
    "pointnet",
    make_reference,
    make_port,
    lambda: [torch.randn(2, 3, 24, generator=generator(606))],
    {
        "one_channel": Bug("align_points.each.1", "Output channel 11 is 30% too large."),
        "transform_transposed": Bug("align_points", "The predicted matrix is applied transposed."),
        "bias_not_scaled": Bug("lift.0", "The layer's bias misses the norm's gain in folding."),
        "mean_for_max": Bug("align_features.pool", "Points are pooled by mean, not maximum."),
        "identity_omitted": Bug("align_features.matrix", "The identity is not added."),
        "one_percent": Bug("describe.0", "The output is 1% too large."),
        "relu_before_pooling": Bug("describe", "The last layer is followed by ReLU too."),
        "variance_for_deviation": Bug("classify.1", "Folding divides by the variance itself."),
    },
)
