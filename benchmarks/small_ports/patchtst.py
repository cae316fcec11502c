"""A PatchTST whose port patches by convolution, keeps a series axis and fuses projections."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_linear,
    filled,
    gain_and_shift,
    generator,
    linear,
    own,
    seeded,
)

SERIES, LENGTH, HORIZON, PATCH, STRIDE = 5, 96, 24, 16, 8
WIDTH, HEADS, HEAD, HIDDEN, DEPTH, EPS = 48, 4, 12, 96, 3, 1e-5
# The end is padded by one stride, which gives one more patch.
PATCHES = (LENGTH - PATCH) // STRIDE + 2


class RevIN(nn.Module):
    def __init__(self):
        super().__init__()
        self.affine_weight = nn.Parameter(torch.ones(SERIES))
        self.affine_bias = nn.Parameter(torch.zeros(SERIES))

    def forward(self, x):
        mean, stdev = x.mean(1, keepdim=True), (x.var(1, correction=0, keepdim=True) + EPS).sqrt()
        return (x - mean) / stdev * self.affine_weight + self.affine_bias, mean, stdev

    def denormalize(self, x, mean, stdev):
        return (x - self.affine_bias) / self.affine_weight * stdev + mean


class MultiheadAttention(nn.Module):
    """Residual attention: each layer adds its scores to those of the layer before."""

    def __init__(self):
        super().__init__()
        self.W_Q, self.W_K, self.W_V, self.to_out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, previous):
        query, key, value = (
            layer(x).unflatten(2, (HEADS, HEAD)).transpose(1, 2)
            for layer in (self.W_Q, self.W_K, self.W_V)
        )
        scores = query @ key.mT * HEAD**-0.5
        if previous is not None:
            scores = scores + previous
        return self.to_out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2)), scores


class EncoderLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.norm_attn = MultiheadAttention(), nn.BatchNorm1d(WIDTH)
        self.ff = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.norm_ffn = nn.BatchNorm1d(WIDTH)

    def forward(self, x, previous):
        update, scores = self.self_attn(x, previous)
        x = self.norm_attn((x + update).mT).mT
        return self.norm_ffn((x + self.ff(x)).mT).mT, scores


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.revin_layer, self.padding_patch_layer = RevIN(), nn.ReplicationPad1d((0, STRIDE))
        self.W_P, self.W_pos = nn.Linear(PATCH, WIDTH), nn.Parameter(torch.zeros(PATCHES, WIDTH))
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(DEPTH))
        self.head = nn.Sequential(nn.Flatten(-2), nn.Linear(WIDTH * PATCHES, HORIZON))

    def forward(self, history):
        x, mean, stdev = self.revin_layer(history)
        patches = self.padding_patch_layer(x.mT).unfold(-1, PATCH, STRIDE)
        x, scores = self.W_P(patches).flatten(0, 1) + self.W_pos, None
        for layer in self.layers:
            x, scores = layer(x, scores)
        forecast = self.head(x.unflatten(0, (-1, SERIES)).mT)
        return self.revin_layer.denormalize(forecast.mT, mean, stdev)


@torch.no_grad()
def make_reference():
    model = seeded(Reference, 4701)
    random = generator(4702)
    model.revin_layer.affine_weight.uniform_(0.7, 1.3, generator=random)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.weight.uniform_(0.6, 1.4, generator=random)
            module.running_mean.normal_(0, 0.2, generator=random)
            module.running_var.uniform_(1, 2.5, generator=random)
    return model


def make_inputs():
    """Random walks, each with a level of its own."""
    random = generator(5701)
    steps = 0.3 * torch.randn(3, LENGTH, SERIES, generator=random)
    return [steps.cumsum(1) + torch.randn(3, 1, SERIES, generator=random)]


class Moments(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.correction = 1 if bug == "sample_variance" else 0

    def forward(self, x):
        variance, mean = torch.var_mean(x, -1, correction=self.correction, keepdim=True)
        return mean, (variance + EPS).sqrt()


class Tokens(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.W_P
        layer = nn.Conv1d(1, WIDTH, PATCH, STRIDE, device="meta")
        self.slide, self.places = (
            filled(layer, source.weight[:, None], source.bias),
            own(reference.W_pos),
        )
        self.mode = "constant" if bug == "padded_with_zeros" else "replicate"

    def forward(self, x):
        padded = functional.pad(x.reshape(-1, 1, LENGTH), (0, STRIDE), self.mode)
        return self.slide(padded).mT.unflatten(0, x.shape[:2]) + self.places


class AddAndScale(nn.Module):
    """A residual sum and a frozen batch norm."""

    def __init__(self, norm):
        super().__init__()
        self.gain, self.shift = map(own, gain_and_shift(norm))

    def forward(self, x, update):
        return (x + update) * self.gain + self.shift


class Attend(nn.Module):
    """The scale of the scores is folded into the queries."""

    def __init__(self, source, scale_bias):
        super().__init__()
        scale = HEAD**-0.5
        query_bias = source.W_Q.bias * scale if scale_bias else source.W_Q.bias
        self.project = linear(
            torch.cat([source.W_Q.weight * scale, source.W_K.weight, source.W_V.weight]),
            torch.cat([query_bias, source.W_K.bias, source.W_V.bias]),
        )
        self.merge, self.carry_weights = copy_linear(source.to_out), False

    def forward(self, x, carried):
        queries, keys, values = self.project(x).unflatten(-1, (3, HEADS, HEAD)).unbind(-3)
        scores = carried + torch.einsum("bsqhc,bskhc->bshqk", queries, keys)
        weights = scores.softmax(-1)
        mixed = torch.einsum("bshqk,bskhc->bsqhc", weights, values)
        return self.merge(mixed.flatten(-2)), weights if self.carry_weights else scores


class Level(nn.Module):
    def __init__(self, layer, index, bug):
        super().__init__()
        self.attend = Attend(layer.self_attn, (bug, index) != ("query_bias_not_scaled", 1))
        self.first_sum = AddAndScale(layer.norm_attn)
        self.widen, self.narrow = copy_linear(layer.ff[0]), copy_linear(layer.ff[2])
        self.second_sum, self.activation = AddAndScale(layer.norm_ffn), functional.gelu

    def forward(self, x, carried):
        update, carried = self.attend(x, carried)
        x = self.first_sum(x, update)
        return self.second_sum(x, self.narrow(self.activation(self.widen(x)))), carried


class Forecaster(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        revin, head = reference.revin_layer, reference.head[1]
        self.gain, self.shift = own(revin.affine_weight[:, None]), own(revin.affine_bias[:, None])
        self.moments, self.tokens = Moments(bug), Tokens(reference, bug)
        self.levels = nn.ModuleList(
            Level(layer, index, bug) for index, layer in enumerate(reference.layers)
        )
        by_patch = head.weight.unflatten(1, (WIDTH, PATCHES)).mT.flatten(1)
        self.predict = linear(head.weight if bug == "head_not_relaid" else by_patch, head.bias)
        self.divide_first = bug == "affine_undone_in_wrong_order"

    def forward(self, history):
        series = history.mT
        mean, spread = self.moments(series)
        x = self.tokens((series - mean) / spread * self.gain + self.shift)
        carried = x.new_zeros(*x.shape[:2], HEADS, PATCHES, PATCHES)
        for level in self.levels:
            x, carried = level(x, carried)
        x = self.predict(x.flatten(2))
        x = x / self.gain - self.shift if self.divide_first else (x - self.shift) / self.gain
        return (x * spread + mean).mT


def make_port(reference, bug):
    port = Forecaster(reference, bug)
    if bug == "weights_carried":
        for level in port.levels:
            level.attend.carry_weights = True
    if bug == "running_mean_ignored":
        port.levels[1].second_sum.shift = own(reference.layers[1].norm_ffn.bias)
    if bug == "relu_for_gelu":
        port.levels[2].activation = functional.relu
    return port.eval()


PORT = Port(
    "patchtst",
    make_reference,
    make_port,
    make_inputs,
    {
        "sample_variance": Bug("moments", "The variance divides by one less than the length."),
        "padded_with_zeros": Bug("tokens", "The end is padded with zeros, not the last value."),
        "weights_carried": Bug(
            "levels.0.attend", "The next layer gets the scores after the softmax."
        ),
        "query_bias_not_scaled": Bug(
            "levels.1.attend.project", "The scale is not folded into the queries' bias."
        ),
        "running_mean_ignored": Bug("levels.1.second_sum", "The running mean is not subtracted."),
        "relu_for_gelu": Bug("levels.2", "The activation is ReLU, not GELU."),
        "head_not_relaid": Bug("predict", "The weight's inputs are ordered by channel, not patch."),
        "affine_undone_in_wrong_order": Bug(
            "", "The forecast is divided by the gain before the shift is removed."
        ),
    },
)
