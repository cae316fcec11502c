"""A Mamba whose port splits its projections, merges the low-rank step and convolves by shifts."""

import math

import torch
from torch import nn
from torch.nn import functional

from benchmarks.small_ports.port import Bug, Port
from benchmarks.small_ports.weights import (
    copy_embedding,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

VOCABULARY, WIDTH, INNER, STATE, RANK, TAPS, EPS = 100, 44, 88, 8, 3, 4, 1e-5


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = nn.Linear(WIDTH, 2 * INNER, bias=False)
        self.conv1d = nn.Conv1d(INNER, INNER, TAPS, padding=TAPS - 1, groups=INNER)
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(INNER, RANK + 2 * STATE, bias=False)
        self.dt_proj = nn.Linear(RANK, INNER)
        self.A_log = nn.Parameter(torch.zeros(INNER, STATE))
        self.D = nn.Parameter(torch.ones(INNER))
        self.out_proj = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, hidden):
        length = hidden.shape[1]
        x, gate = self.in_proj(hidden).mT.chunk(2, 1)
        x = self.act(self.conv1d(x)[..., :length])
        step, write, read = self.x_proj(x.mT).split([RANK, STATE, STATE], -1)
        step = functional.softplus(self.dt_proj(step)).mT
        decay = torch.exp(-self.A_log.exp()[:, None] * step[..., None])
        update = step[..., None] * write[:, None] * x[..., None]
        state, outputs = x.new_zeros(len(x), INNER, STATE), []
        for time in range(length):
            state = decay[:, :, time] * state + update[:, :, time]
            outputs.append(state @ read[:, time, :, None])
        scanned = torch.cat(outputs, -1) + x * self.D[:, None]
        return self.out_proj((scanned * self.act(gate)).mT)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, EPS)
        self.mixer = Mixer()

    def forward(self, x):
        return x + self.mixer(self.norm(x))


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(4)))
        self.norm_f = nn.RMSNorm(WIDTH, EPS)

    def forward(self, tokens):
        return self.norm_f(self.layers(self.embeddings(tokens)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Backbone()
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.backbone.embeddings.weight

    def forward(self, tokens):
        return self.lm_head(self.backbone(tokens))


@torch.no_grad()
def make_reference():
    """A seeded reference whose decay rates, steps and skips have their usual ranges."""
    reference, random = seeded(Reference, 204), generator(404)
    for block in reference.backbone.layers:
        block.mixer.A_log += torch.arange(1, STATE + 1).log()
        block.mixer.D.uniform_(0.6, 1.4, generator=random)
        block.mixer.dt_proj.bias.uniform_(math.log(0.01), math.log(0.5), generator=random)
    return reference


class RootMeanSquare(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.centre = own(source.weight), False

    def forward(self, x):
        wide = x.float()
        if self.centre:
            wide = wide - wide.mean(-1, keepdim=True)
        return self.gain * (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype)


class ShortFilter(nn.Module):
    """A causal depthwise convolution, as a sum of delayed copies."""

    def __init__(self, source, index, bug):
        super().__init__()
        taps = source.weight[:, 0].T
        self.taps = own(taps if bug == "taps_reversed" and index == 1 else taps.flip(0))
        self.bias = own(source.bias)

    def forward(self, x):
        total = self.bias
        for delay, tap in enumerate(self.taps):
            total = total + tap * functional.pad(x, (0, 0, delay, -delay))
        return total


class Recurrence(nn.Module):
    """The selective scan, with its state in float32."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.rates, self.skip = own(-source.A_log.exp()), own(source.D)
        self.late = bug == "read_before_update" and index == 3

    def forward(self, x, step, write, read):
        state, outputs = torch.zeros(len(x), INNER, STATE), []
        for time in range(x.shape[1]):
            size, previous = step[:, time, :, None].float(), state
            update = size * x[:, time, :, None] * write[:, time, None]
            state = (size * self.rates).exp() * state + update
            outputs.append(((previous if self.late else state) * read[:, time, None]).sum(-1))
        return torch.stack(outputs, 1).to(x.dtype) + self.skip * x


class StateSpace(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        low_rank, write, read = source.x_proj.weight.split([RANK, STATE, STATE])
        bias = source.dt_proj.bias * (2 if bug == "step_bias_twice" and index == 2 else 1)
        self.step = linear(source.dt_proj.weight @ low_rank, bias)
        self.ports = linear(torch.cat([write, read]))
        self.scan = Recurrence(source, index, bug)
        self.swapped = bug == "read_and_write_swapped" and index == 0

    def forward(self, x):
        step = functional.softplus(self.step(x))
        write, read = self.ports(x).chunk(2, -1)
        if self.swapped:
            write, read = read, write
        return self.scan(x, step, write, read)


class Cell(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        signal, gate = source.mixer.in_proj.weight.chunk(2)
        self.rescale = RootMeanSquare(source.norm)
        self.signal, self.gate = linear(signal), linear(gate)
        self.smooth = ShortFilter(source.mixer.conv1d, index, bug)
        self.memory = StateSpace(source.mixer, index, bug)
        self.back = copy_linear(source.mixer.out_proj)
        self.opening = torch.sigmoid if bug == "sigmoid_gate" and index == 2 else functional.silu

    def forward(self, x):
        normed = self.rescale(x)
        remembered = self.memory(functional.silu(self.smooth(self.signal(normed))))
        return x + self.back(remembered * self.opening(self.gate(normed)))


class Recurrent(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        source = reference.backbone
        self.tokens = copy_embedding(source.embeddings)
        self.cells = nn.Sequential(*(Cell(layer, i, bug) for i, layer in enumerate(source.layers)))
        self.rescale = RootMeanSquare(source.norm_f)
        self.logits = copy_linear(reference.lm_head)

    def forward(self, tokens):
        return self.logits(self.rescale(self.cells(self.tokens(tokens))))


def make_port(reference, bug):
    port = Recurrent(reference, bug)
    port.rescale.centre = bug == "final_norm_centred"
    if bug == "one_percent":
        scale_output(port.cells[1].gate, 1.01)
    if bug == "one_channel":
        scale_channel(port.cells[2].back, 17, 0.7)
    return port.eval()


PORT = Port(
    "mamba",
    make_reference,
    make_port,
    lambda: [torch.randint(VOCABULARY, (2, 18), generator=generator(304))],
    {
        "read_and_write_swapped": Bug("cells.0.memory", "The matrices B and C are swapped."),
        "taps_reversed": Bug("cells.1.smooth", "The kernel runs backwards in time."),
        "one_percent": Bug("cells.1.gate", "The output is 1% too large."),
        "step_bias_twice": Bug("cells.2.memory.step", "The step's bias is counted twice."),
        "sigmoid_gate": Bug("cells.2", "The gate uses a sigmoid, not SiLU."),
        "one_channel": Bug("cells.2.back", "Output channel 17 is 30% too small."),
        "read_before_update": Bug("cells.3.memory.scan", "The state is read before its update."),
        "final_norm_centred": Bug("rescale", "The RMS norm subtracts the mean."),
    },
)
