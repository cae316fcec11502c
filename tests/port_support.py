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


def judged(judge, name, bug, dtype=torch.float32):
    """Give one of the small ports, with a bug or with None, to `judge`."""
    reference = PORTS[name].make_reference()
    port = PORTS[name].make_port(reference, bug).to(dtype)
    return judge(port, reference, PORTS[name].make_inputs())


def said(result):
    return " ".join(str(result).split())
