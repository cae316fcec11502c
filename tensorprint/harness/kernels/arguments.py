"""Validating the arguments of `check_kernel`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from tensorprint.descriptor import to_integers
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.harness.kernels.inputs import is_input_function
from tensorprint.reports.harness.kernels.variants import FAMILIES, Family


def validate_arguments(
    kernel: object, reference: object, inputs: object, sizes: Any, grad: Any, slack: Any, seed: Any
) -> None:
    """Raise an error that names the first argument of the wrong type or range."""
    for role, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function):
            raise BadTypeError(f"{role} must be a function, not {type(function).__name__}")
    if sizes is not None and not (is_input_function(inputs) and isinstance(sizes, Mapping)):
        raise BadTypeError(
            "sizes= is a mapping of names to integers, and inputs must then be a function of them"
        )
    if grad is not None and not isinstance(grad, bool):
        raise BadTypeError(f"grad={grad!r} is not allowed; use True, False or None")
    if to_integers("seed", [seed])[0] < 0:
        raise BadValueError(f"seed={seed!r} must not be negative")
    if not isinstance(slack, numbers.Real) or not 0 < float(slack) < math.inf:
        raise BadValueError(f"slack={slack!r} is not allowed; use a finite number above 0")


def parse_names(argument: str, names: Any) -> tuple[str, ...]:
    """Return the value of an argument that takes one name or a collection of names."""
    if isinstance(names, str):
        return (names,)
    is_collection = isinstance(names, list | tuple | set | frozenset)
    if not is_collection or not all(isinstance(name, str) for name in names):
        raise BadTypeError(f"{argument}={names!r} is not allowed; give a name, or a list of names")
    return tuple(names)


def parse_explore(explore: Any, *, has_sizes: bool) -> tuple[Family, ...]:
    """Return the families of variants that `explore=` asks for."""
    if explore is False:
        return ()
    if explore is True:
        return tuple(family for family in FAMILIES if has_sizes or family != "sizes")
    names = parse_names("explore", explore)
    for name in names:
        if name not in FAMILIES:
            raise BadValueError(f"explore names {name!r}; use True, or some of {list(FAMILIES)}")
    if "sizes" in names and not has_sizes:
        raise BadValueError("explore='sizes' needs sizes=, and inputs that are a function of them")
    return tuple(family for family in FAMILIES if family in names)
