"""A causal EnCodec whose port folds weight norms, unrolls the LSTM and upsamples by overlap-add."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

WIDTHS, RATIOS, LATENT, CODES, BOOKS = (16, 32, 64), (2, 4), 32, 16, 3


class CausalConv(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride=1):
        super().__init__()
        self.conv = weight_norm(nn.Conv1d(inputs, outputs, kernel, stride))
        self.margin, self.stride = kernel - stride, stride

    def forward(self, x):
        return self.conv(functional.pad(x, (self.margin, -x.shape[-1] % self.stride), "reflect"))


class CausalConvTranspose(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv = weight_norm(nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride))
        self.stride = stride

    def forward(self, x):
        return self.conv(x)[..., : -self.stride]


class ResnetBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.block = nn.Sequential(
            nn.ELU(), CausalConv(width, width // 2, 3), nn.ELU(), CausalConv(width // 2, width, 1)
        )
        self.shortcut = CausalConv(width, width, 1)

    def forward(self, x):
        return self.shortcut(x) + self.block(x)


class SkipLSTM(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2)

    def forward(self, x):
        x = x.permute(2, 0, 1)
        return (self.lstm(x)[0] + x).permute(1, 2, 0)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Parameter(torch.zeros(CODES, LATENT))

    def forward(self, x):
        distances = (x.mT[:, :, None] - self.embed).square().sum(-1)
        return functional.embedding(distances.argmin(-1), self.embed).mT


class ResidualQuantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Codebook() for _ in range(BOOKS))

    def forward(self, x):
        total = 0
        for layer in self.layers:
            quantized = layer(x)
            x, total = x - quantized, total + quantized
        return total


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        levels = list(zip(WIDTHS[:-1], WIDTHS[1:], RATIOS, strict=True))
        top = WIDTHS[-1]
        self.encoder = nn.Sequential(CausalConv(1, WIDTHS[0], 7))
        for narrow, wide, ratio in levels:
            self.encoder.extend(
                [ResnetBlock(narrow), nn.ELU(), CausalConv(narrow, wide, 2 * ratio, ratio)]
            )
        self.encoder.extend([SkipLSTM(top), nn.ELU(), CausalConv(top, LATENT, 7)])
        self.quantizer = ResidualQuantizer()
        self.decoder = nn.Sequential(CausalConv(LATENT, top, 7), SkipLSTM(top))
        for narrow, wide, ratio in reversed(levels):
            self.decoder.extend(
                [nn.ELU(), CausalConvTranspose(wide, narrow, ratio), ResnetBlock(narrow)]
            )
        self.decoder.extend([nn.ELU(), CausalConv(WIDTHS[0], 1, 7)])

    def forward(self, audio):
        return self.decoder(self.quantizer(self.encoder(audio)))


@torch.no_grad()
def make_reference():
    reference, random = seeded(Reference, 904), generator(2904)
    for name, weight in reference.named_parameters():
        if name.endswith("original0"):
            weight.uniform_(0.8, 1.3, generator=random)
    for depth, book in enumerate(reference.quantizer.layers):
        book.embed.normal_(0, 0.5 * 0.7**depth, generator=random)
    return reference


def folded_weight(source):
    parts = source.conv.parametrizations.weight
    return parts.original0 * functional.normalize(parts.original1, dim=(1, 2))


class Window(nn.Module):
    """A causal convolution, with time before channels, as a product with sliding windows."""

    def __init__(self, source):
        super().__init__()
        weight = folded_weight(source)
        self.weight, self.bias = own(weight.flatten(1)), own(source.conv.bias)
        self.kernel, self.stride, self.mode = weight.shape[-1], source.stride, "reflect"

    def forward(self, x):
        margins = (0, 0, self.kernel - self.stride, -x.shape[1] % self.stride)
        windows = functional.pad(x, margins, self.mode).unfold(1, self.kernel, self.stride)
        return functional.linear(windows.flatten(2), self.weight, self.bias)


class OverlapAdd(nn.Module):
    """A causal transposed convolution whose kernel is twice its stride."""

    def __init__(self, source):
        super().__init__()
        self.weight = own(folded_weight(source).permute(2, 1, 0))
        self.bias = own(source.conv.bias)
        self.trim_start = False

    def forward(self, x):
        now, later = torch.einsum("bti,koi->btko", x, self.weight).chunk(2, 2)
        frames = functional.pad(now, (0, 0, 0, 0, 0, 1)) + functional.pad(later, (0, 0, 0, 0, 1, 0))
        return (frames[:, 1:] if self.trim_start else frames[:, :-1]).flatten(1, 2) + self.bias


class Refine(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.inner, self.outer = Window(source.block[1]), Window(source.block[3])
        self.bypass = Window(source.shortcut)
        self.in_place = False

    def forward(self, x):
        active = functional.elu(x)
        change = self.outer(functional.elu(self.inner(active)))
        return change + self.bypass(active if self.in_place else x)


class Recurrence(nn.Module):
    def __init__(self, source, depth, one_bias):
        super().__init__()
        input_weight, state_weight, input_bias, state_bias = source.all_weights[depth]
        self.drive = linear(input_weight, input_bias if one_bias else input_bias + state_bias)
        self.feedback = own(state_weight.T)

    def forward(self, x):
        state = cell = torch.zeros_like(x[:, 0])
        states = []
        for drive in self.drive(x).unbind(1):
            admit, keep, content, emit = torch.addmm(drive, state, self.feedback).chunk(4, -1)
            cell = keep.sigmoid() * cell + admit.sigmoid() * content.tanh()
            state = emit.sigmoid() * cell.tanh()
            states.append(state)
        return torch.stack(states, 1)


class Memory(nn.Module):
    def __init__(self, source, one_bias=False):
        super().__init__()
        self.lower = Recurrence(source.lstm, 0, one_bias)
        self.upper = Recurrence(source.lstm, 1, one_bias)
        self.skip = True

    def forward(self, x):
        recalled = self.upper(self.lower(x))
        return x + recalled if self.skip else recalled


class Analyse(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first = Window(source[0])
        self.refine = nn.ModuleList(Refine(source[index]) for index in (1, 4))
        self.down = nn.ModuleList(Window(source[index]) for index in (3, 6))
        self.memory, self.last = Memory(source[7]), Window(source[9])

    def forward(self, x):
        x = self.first(x)
        for refine, down in zip(self.refine, self.down, strict=True):
            x = down(functional.elu(refine(x)))
        return self.last(functional.elu(self.memory(x)))


class Snap(nn.Module):
    """Replaces each frame by a sum of nearest codes."""

    def __init__(self, source):
        super().__init__()
        self.books = own(torch.stack([layer.embed for layer in source.layers]))
        self.subtract = True

    def forward(self, x):
        total = torch.zeros_like(x, dtype=torch.float32)
        for book in self.books.float():
            rest = x.float() - total if self.subtract else x.float()
            total = total + book[(2 * rest @ book.T - book.square().sum(-1)).argmax(-1)]
        return total.type_as(x)


class Synthesise(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.first, self.memory = Window(source[0]), Memory(source[1], bug == "one_lstm_bias")
        self.up = nn.ModuleList(OverlapAdd(source[index]) for index in (3, 6))
        self.refine = nn.ModuleList(Refine(source[index]) for index in (4, 7))
        self.last = Window(source[9])

    def forward(self, x):
        x = self.memory(self.first(x))
        for up, refine in zip(self.up, self.refine, strict=True):
            x = refine(up(functional.elu(x)))
        return self.last(functional.elu(x))


class Codec(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.analyse = Analyse(reference.encoder)
        self.snap = Snap(reference.quantizer)
        self.synthesise = Synthesise(reference.decoder, bug)

    def forward(self, audio):
        return self.synthesise(self.snap(self.analyse(audio.mT))).mT


def make_port(reference, bug):
    port = Codec(reference, bug)
    if bug == "zero_padding":
        port.analyse.down[1].mode = "constant"
    if bug == "missing_lstm_skip":
        port.analyse.memory.skip = False
    if bug == "residual_not_updated":
        port.snap.subtract = False
    if bug == "trimmed_at_the_start":
        port.synthesise.up[1].trim_start = True
    if bug == "activation_in_place":
        port.synthesise.refine[1].in_place = True
    if bug == "one_percent":
        scale_output(port.synthesise.refine[0].outer, 1.01)
    if bug == "one_channel":
        scale_channel(port.synthesise.first, 37, 0.7)
    return port.eval()


PORT = Port(
    "encodec",
    make_reference,
    make_port,
    lambda: [0.5 * torch.randn(2, 1, 96, generator=generator(1904))],
    {
        "zero_padding": Bug("analyse.down.1", "It pads with zeros, not by reflection."),
        "missing_lstm_skip": Bug("analyse.memory", "The skip around the LSTM is left out."),
        "residual_not_updated": Bug("snap", "Every codebook sees the latent, not the remainder."),
        "one_channel": Bug("synthesise.first", "Output channel 37 is 30% too small."),
        "one_lstm_bias": Bug("synthesise.memory.lower.drive", "The recurrent bias is dropped."),
        "one_percent": Bug("synthesise.refine.0.outer", "The output is 1% too large."),
        "trimmed_at_the_start": Bug("synthesise.up.1", "It trims the start, not the end."),
        "activation_in_place": Bug(
            "synthesise.refine.1", "The shortcut reads the activated input."
        ),
    },
)
