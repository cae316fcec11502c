"""A causal convolution and residual GRU blocks; the port unrolls both by hand."""

import torch
from torch import nn
from torch.nn import functional

from .port import Bug, Port
from .weights import (
    copy_layer_norm,
    copy_linear,
    generator,
    linear,
    own,
    scale_channel,
    scale_output,
    seeded,
)

FEATURES, WIDTH, KERNEL = 16, 40, 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.proj(self.gru(self.norm(x))[0])


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.frontend = nn.Sequential(
            nn.ConstantPad1d((KERNEL - 1, 0), 0), nn.Conv1d(FEATURES, WIDTH, KERNEL), nn.GELU()
        )
        self.layers = nn.Sequential(*(Layer() for _ in range(3)))
        self.norm = nn.LayerNorm(WIDTH)
        self.classifier = nn.Linear(WIDTH, 24)

    def forward(self, frames):
        return self.classifier(self.norm(self.layers(self.frontend(frames.mT).mT)))


class Window(nn.Module):
    """The convolution as a linear layer over the latest frames, then GELU."""

    def __init__(self, source, bug):
        super().__init__()
        self.taps = linear(source.weight.flatten(1), source.bias)
        self.padding = (1, 1) if bug == "centred_padding" else (KERNEL - 1, 0)

    def forward(self, frames):
        windows = functional.pad(frames, (0, 0, *self.padding)).unfold(1, KERNEL, 1)
        return functional.gelu(self.taps(windows.flatten(2)))


class Cell(nn.Module):
    """One time step, given the projected input; the gates are computed in float32."""

    def __init__(self, source, index, bug):
        super().__init__()
        self.from_state = linear(source.weight_hh_l0, source.bias_hh_l0)
        self.flipped = bug == "flipped_update" and index == 1
        self.reset_spares_bias = bug == "bias_outside_reset"

    def forward(self, drive, state):
        reset, update, candidate = drive.float().chunk(3, -1)
        old_reset, old_update, old_candidate = self.from_state(state).float().chunk(3, -1)
        reset, keep = (reset + old_reset).sigmoid(), (update + old_update).sigmoid()
        if self.flipped:
            keep = 1 - keep
        if self.reset_spares_bias:
            bias = self.from_state.bias[2 * WIDTH :]
            candidate, old_candidate = candidate + bias, old_candidate - bias
        candidate = (candidate + reset * old_candidate).tanh()
        return (keep * state + (1 - keep) * candidate).to(state.dtype)


class Scan(nn.Module):
    def __init__(self, source, index, bug):
        super().__init__()
        self.from_input = linear(source.weight_ih_l0, source.bias_ih_l0)
        self.cell = Cell(source, index, bug)
        self.late = bug == "late_states" and index == 2

    def forward(self, x):
        states = [x.new_zeros(len(x), WIDTH)]
        for drive in self.from_input(x).unbind(1):
            states.append(self.cell(drive, states[-1]))
        return torch.stack(states[:-1] if self.late else states[1:], 1)


class Unrolled(nn.Module):
    def __init__(self, reference, bug):
        super().__init__()
        self.window = Window(reference.frontend[1], bug)
        self.branches = nn.ModuleList(
            nn.ModuleDict(
                {
                    "before": copy_layer_norm(layer.norm),
                    "scan": Scan(layer.gru, index, bug),
                    "after": copy_linear(layer.proj),
                }
            )
            for index, layer in enumerate(reference.layers)
        )
        self.head = nn.Sequential(
            copy_layer_norm(reference.norm), copy_linear(reference.classifier)
        )

    def forward(self, frames):
        x = self.window(frames)
        for branch in self.branches:
            x = x + branch.after(branch.scan(branch.before(x)))
        return self.head(x)


def swap_gates(stacked):
    reset, update, candidate = stacked.chunk(3)
    return torch.cat([update, reset, candidate])


def make_port(reference, bug):
    port = Unrolled(reference, bug)
    first, second, third = port.branches
    if bug == "transposed_weight":
        first.after.weight = own(first.after.weight.T)
    if bug == "gate_order":
        for layer in (second.scan.from_input, second.scan.cell.from_state):
            layer.weight, layer.bias = own(swap_gates(layer.weight)), own(swap_gates(layer.bias))
    if bug == "dropped_bias":
        third.scan.cell.from_state.bias = None
    if bug == "one_percent":
        scale_output(second.scan.from_input, 1.01)
    if bug == "one_channel":
        scale_channel(third.after, 21, 0.7)
    return port.eval()


PORT = Port(
    "gru",
    lambda: seeded(Reference, 10),
    make_port,
    lambda: [torch.randn(2, 10, FEATURES, generator=generator(110))],
    {
        "centred_padding": Bug("window", "The convolution is centred, not causal."),
        "bias_outside_reset": Bug("branches.0.scan.cell", "No cell's reset gate scales the bias."),
        "transposed_weight": Bug("branches.0.after", "The square weight is transposed."),
        "gate_order": Bug(
            "branches.1.scan.from_input", "Both weights have the reset and update gates swapped."
        ),
        "one_percent": Bug("branches.1.scan.from_input", "The output is 1% too large."),
        "flipped_update": Bug("branches.1.scan.cell", "The update gate is used as 1 minus itself."),
        "dropped_bias": Bug("branches.2.scan.cell.from_state", "The recurrent bias is dropped."),
        "late_states": Bug("branches.2.scan", "Each step reports the state before it."),
        "one_channel": Bug("branches.2.after", "Output channel 21 is 30% too small."),
    },
)
