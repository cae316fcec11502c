"""What the tests of `check_port` and `compare_traces` share."""

import torch
from torch import nn

from benchmarks.small_ports import PORTS


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Net(nn.Module):
    """Two seeded linear layers and any other parts. `function(net, *inputs)` is its forward pass."""

    def __init__(self, function, **parts):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.first, self.second = function, nn.Linear(64, 64), nn.Linear(64, 64)
        for name, part in parts.items():
            self.add_module(name, part)

    def body(self, x):
        return self.second(self.first(x).tanh())

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def judged(judge, name, bug, dtype=torch.float32):
    """Give one of the small ports, with a bug or with None, to `judge`."""
    reference = PORTS[name].make_reference()
    port = PORTS[name].make_port(reference, bug).to(dtype)
    return judge(port, reference, PORTS[name].make_inputs())


def said(result):
    return " ".join(str(result).split())
