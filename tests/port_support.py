"""What the tests of `check_port` and `compare_traces` share."""

from torch import nn


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def said(result):
    return " ".join(str(result).split())
