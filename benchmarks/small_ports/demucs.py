"""A Demucs whose port keeps channels last, frames the signal for linear layers and unrolls the LSTM."""

import math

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

WIDTHS, AUDIO, SOURCES, KERNEL, STRIDE, FLOOR = (32, 48, 64), 2, 2, 8, 4, 1e-5
HIDDEN = WIDTHS[-1]


def valid_length(length):
    """The nearest length, not shorter, that the strided convolutions cover exactly."""
    for _ in WIDTHS:
        length = math.ceil((length - KERNEL) / STRIDE) + 1
    for _ in WIDTHS:
        length = (length - 1) * STRIDE + KERNEL
    return length


class BidirectionalLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(HIDDEN, HIDDEN, 2, bidirectional=True)
        self.linear = nn.Linear(2 * HIDDEN, HIDDEN)

    def forward(self, x):
        return self.linear(self.lstm(x.permute(2, 0, 1))[0]).permute(1, 2, 0)


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        for index, (inputs, width) in enumerate(zip((AUDIO, *WIDTHS[:-1]), WIDTHS, strict=True)):
            encode = [nn.Conv1d(inputs, width, KERNEL, STRIDE), nn.ReLU()]
            self.encoder.append(nn.Sequential(*encode, nn.Conv1d(width, 2 * width, 1), nn.GLU(1)))
            decode = [nn.Conv1d(width, 2 * width, 3, padding=1), nn.GLU(1)]
            decode.append(
                nn.ConvTranspose1d(width, inputs if index else SOURCES * AUDIO, KERNEL, STRIDE)
            )
            if index:
                decode.append(nn.ReLU())
            self.decoder.insert(0, nn.Sequential(*decode))
        self.lstm = BidirectionalLSTM()

    def forward(self, mix):
        length, mono = mix.shape[-1], mix.mean(1, keepdim=True)
        mean, deviation = mono.mean(-1, keepdim=True), mono.std(-1, keepdim=True)
        extra = valid_length(length) - length
        x = functional.pad((mix - mean) / (FLOOR + deviation), (extra // 2, extra - extra // 2))
        skips = []
        for encode in self.encoder:
            x = encode(x)
            skips.append(x)
        x = self.lstm(x)
        for decode in self.decoder:
            x = decode(x + skips.pop())
        x = (x * deviation + mean)[..., extra // 2 : extra // 2 + length]
        return x.unflatten(1, (SOURCES, AUDIO))


class Framed(nn.Module):
    """A convolution over time as a matrix product with frames of the signal."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight.flatten(1)), own(source.bias)
        self.size, self.step = source.kernel_size[0], source.stride[0]
        self.margins = source.padding * 2

    def forward(self, x):
        frames = functional.pad(x, (0, 0, *self.margins)).unfold(1, self.size, self.step)
        return functional.linear(frames.flatten(2), self.weight, self.bias)


class OverlapAdd(nn.Module):
    """A transposed convolution whose kernel is two strides long."""

    def __init__(self, source):
        super().__init__()
        self.weight, self.bias = own(source.weight.permute(2, 1, 0)), own(source.bias)

    def forward(self, x):
        early, late = torch.einsum("bti,koi->btko", x, self.weight).chunk(2, 2)
        early = functional.pad(early.flatten(1, 2), (0, 0, 0, STRIDE))
        return early + functional.pad(late.flatten(1, 2), (0, 0, STRIDE, 0)) + self.bias


class Down(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.frame = Framed(source[0])
        self.value, self.gate = map(
            linear, source[2].weight.flatten(1).chunk(2), source[2].bias.chunk(2)
        )
        self.activation = torch.sigmoid

    def forward(self, x):
        x = self.frame(x).relu()
        return self.value(x) * self.activation(self.gate(x))


class Up(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.context, self.spread = Framed(source[0]), OverlapAdd(source[2])
        self.rectify = isinstance(source[-1], nn.ReLU)

    def forward(self, x, skip):
        x = self.spread(functional.glu(self.context(x + skip)))
        return x.relu() if self.rectify else x


class Sweep(nn.Module):
    """One direction of one LSTM layer, with both biases in the input projection."""

    def __init__(self, source, suffix, bug):
        super().__init__()
        weight, recurrent, bias, second_bias = (
            getattr(source, f"{name}_{suffix}")
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        self.drive = linear(
            weight, bias if (bug, suffix) == ("second_bias_dropped", "l0") else bias + second_bias
        )
        self.recurrent, self.forget_offset = own(recurrent.T), 0

    def forward(self, x):
        hidden, cell, outputs = x.new_zeros(len(x), HIDDEN), 0, []
        for drive in self.drive(x).unbind(1):
            write, forget, fresh, read = torch.addmm(drive, hidden, self.recurrent).chunk(4, -1)
            cell = (forget + self.forget_offset).sigmoid() * cell + write.sigmoid() * fresh.tanh()
            hidden = read.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


class BothWays(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.ahead, self.back = (
            Sweep(source, f"l{index}", bug),
            Sweep(source, f"l{index}_reverse", bug),
        )
        self.restore = (bug, index) != ("not_flipped_back", 1)

    def forward(self, x):
        ahead, back = self.ahead(x), self.back(x.flip(1))
        return torch.cat([ahead, back.flip(1) if self.restore else back], -1)


class Separator(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.downs = nn.ModuleList(Down(source) for source in reference.encoder)
        self.middle = nn.Sequential(
            *(BothWays(reference.lstm.lstm, index, bug) for index in range(2)),
            copy_linear(reference.lstm.linear),
        )
        self.ups = nn.ModuleList(Up(source) for source in reference.decoder)
        self.trim_end = bug == "trimmed_at_the_end"

    def forward(self, mix):
        x, length = mix.mT, mix.shape[-1]
        deviation, mean = torch.std_mean(x.mean(2, keepdim=True), 1, keepdim=True)
        extra = valid_length(length) - length
        levels = [
            functional.pad((x - mean) / (FLOOR + deviation), (0, 0, extra // 2, extra - extra // 2))
        ]
        for down in self.downs:
            levels.append(down(levels[-1]))
        x = self.middle(levels[-1])
        for up in self.ups:
            x = up(x, levels.pop())
        x = x.narrow(1, 0 if self.trim_end else extra // 2, length) * deviation + mean
        return x.mT.unflatten(1, (SOURCES, AUDIO))


def make_port(reference, bug):
    port = Separator(reference, bug)
    if bug == "silu_gate":
        port.downs[0].activation = functional.silu
    if bug == "forget_bias_added":
        port.middle[0].back.forget_offset = 1
    if bug == "kernel_reversed":
        port.ups[1].spread.weight = own(port.ups[1].spread.weight.flip(0))
    if bug == "one_percent":
        scale_output(port.downs[1].frame, 1.01)
    if bug == "one_channel":
        scale_channel(port.ups[0].context, 13, 1.3)
    return port.eval()


PORT = Port(
    "demucs",
    lambda: seeded(Reference, 2108),
    make_port,
    lambda: [0.3 * torch.randn(2, AUDIO, 1000, generator=generator(3108))],
    {
        "silu_gate": Bug("downs.0", "The gate is SiLU, not a sigmoid."),
        "one_percent": Bug("downs.1.frame", "The output is 1% too large."),
        "second_bias_dropped": Bug("middle.0.ahead.drive", "The recurrent bias is not added in."),
        "forget_bias_added": Bug("middle.0.back", "One is added to the forget gate."),
        "not_flipped_back": Bug("middle.1", "The backward outputs stay in reverse order."),
        "one_channel": Bug("ups.0.context", "Output channel 13 is 30% too large."),
        "kernel_reversed": Bug("ups.1.spread", "The kernel is reversed in time."),
        "trimmed_at_the_end": Bug("", "The output is cut from the start, not from the centre."),
    },
)
