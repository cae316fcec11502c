"""How users' functions are called, and how their inputs and outputs get their names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import trees
from tensorprint.harness.runner import Inputs, Side
from tensorprint.sources.resolve import is_tensor


def make_side(title: str, function: Callable[..., Any], *, by_keyword: bool) -> Side:
    """With `by_keyword`, the arguments still go by position if the function has no such names."""
    autograd_class = _autograd_class(function)
    signature = None if autograd_class or not by_keyword else _signature(function)
    function = autograd_class.apply if autograd_class else function

    def call(arguments: Inputs) -> Any:
        with np.errstate(all="ignore"):
            if signature is not None and _accepts(signature, arguments):
                return function(**arguments)
            return function(*arguments.values())

    return Side(title, call)


def name_of(function: Callable[..., Any]) -> str:
    named = _autograd_class(function) or function
    return str(getattr(named, "__name__", type(named).__name__))


def name_arguments(values: Sequence[Any], functions: Sequence[Callable[..., Any]]) -> Inputs:
    """They take the names of the parameters of the first function that has enough."""
    for function in functions:
        signature = _signature(function)
        parameters = signature.parameters.values() if signature else ()
        names = [
            p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name != "ctx"
        ]
        if len(names) >= len(values):
            return dict(zip(names, values, strict=False))
    return {f"inputs[{nth}]": value for nth, value in enumerate(values)}


def name_outputs(returned: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What a function returned, by name: `out` or `out[1]`, or `result` if an argument is `out`."""
    root = "result" if "out" in arguments else "out"
    if returned is None:
        return {}
    if trees.children(returned, is_tensor, objects=True) is None and not isinstance(
        returned, tuple
    ):
        return {root: returned}
    tree = dict(enumerate(returned)) if isinstance(returned, tuple | list) else returned
    return {
        root + path if path.startswith("[") else path: leaf
        for path, leaf in trees.leaves(tree, is_tensor, objects=True).items()
        if leaf is not None
    }


def _autograd_class(function: Any) -> Any:
    """The `torch.autograd.Function` that this is, or whose `apply` it is."""
    base = getattr(sys.modules.get("torch.autograd"), "Function", ())
    owner = (
        function.__self__
        if getattr(function, "__name__", "") == "apply" and inspect.ismethod(function)
        else function
    )
    return owner if isinstance(owner, type) and issubclass(owner, base) else None


def _signature(function: Any) -> inspect.Signature | None:
    function = _autograd_class(function) or function
    try:  # A module's own signature takes anything.
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return None


def _accepts(signature: inspect.Signature, arguments: Inputs) -> bool:
    try:
        signature.bind(**arguments)
    except TypeError:
        return False
    return True
