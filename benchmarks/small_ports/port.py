"""What a benchmark case consists of."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Bug:
    """A mistake in a port.

    `culprit` is the path, as in `port.named_modules()` and "" for the root, of the first, innermost
    module of the port whose output is wrong although its inputs are right. A mistake in the code
    between a module's children therefore belongs to that module. `truth` says what is wrong.
    """

    culprit: str
    truth: str


@dataclass(frozen=True)
class Port:
    """A reference network, a port of it, and the bugs that the port can be given.

    `make_reference()` is seeded. `make_port(reference, bug)` copies the reference's weights and leaves
    the reference unchanged; `bug` is a key of `bugs`, or None for the correct port. Both return float32
    modules in eval mode. `make_inputs()` gives the seeded positional inputs of both.
    """

    name: str
    make_reference: Callable[[], nn.Module]
    make_port: Callable[[nn.Module, str | None], nn.Module]
    make_inputs: Callable[[], list]
    bugs: dict[str, Bug]
