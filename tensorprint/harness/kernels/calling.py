"""How users' functions are called, and how their arguments and outputs get names."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensorprint import trees
from tensorprint.harness.runner import Inputs, Side
from tensorprint.sources.resolve import is_tensor


def make_side(name: str, function: Callable[..., Any], *, by_keyword: bool) -> Side:
    """Wrap a function, a module or a `torch.autograd.Function` so that it takes a dict of arguments.

    With `by_keyword` they go by keyword if the function accepts their names, and else by position.
    """
    autograd_class = _find_autograd_class(function)
    if autograd_class is not None:
        function, by_keyword = autograd_class.apply, False  # `apply` takes no keywords.
    signature = _get_signature(function) if by_keyword else None

    def call(arguments: Inputs) -> Any:
        with np.errstate(all="ignore"):
            if signature is not None and _accepts_keywords(signature, arguments):
                return function(**arguments)
            return function(*arguments.values())

    return Side(name, call)


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name by which a report calls a function, a callable object or an autograd class."""
    if isinstance(function, functools.partial):
        return get_function_name(function.func)
    named = _find_autograd_class(function) or function
    return str(getattr(named, "__name__", type(named).__name__))


def name_arguments(values: Sequence[Any], functions: Sequence[Callable[..., Any]]) -> Inputs:
    """Name positional arguments after the parameters of the first function that has enough of them."""
    for function in functions:
        signature = _get_signature(function)
        parameters = signature.parameters.values() if signature else ()
        names = [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            and parameter.name != "ctx"  # Autograd supplies this one.
        ]
        if len(names) >= len(values):
            return dict(zip(names, values, strict=False))
    return {f"inputs[{position}]": value for position, value in enumerate(values)}


def name_outputs(returned: object, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the leaves of a function's result, under names such as `out`, `out[1]` or `loss`.

    If an argument is already named `out`, the result is named `result`.
    """
    root = "result" if "out" in arguments else "out"
    if returned is None:
        return {}
    if isinstance(returned, tuple):
        is_leaf = False  # Even a tuple of numbers is several outputs.
    else:
        is_leaf = trees.children(returned, is_tensor, objects=True) is None
    if is_leaf:
        return {root: returned}
    tree = dict(enumerate(returned)) if isinstance(returned, tuple | list) else returned
    outputs = {}
    for path, leaf in trees.leaves(tree, is_tensor, objects=True).items():
        if leaf is not None:
            outputs[root + path if path.startswith("[") else path] = leaf
    return outputs


def _find_autograd_class(function: Any) -> Any:
    """Return the `torch.autograd.Function` subclass that this is, or whose `apply` it is; or None."""
    base_class = getattr(sys.modules.get("torch.autograd"), "Function", ())
    is_apply_method = inspect.ismethod(function) and getattr(function, "__name__", "") == "apply"
    owner = function.__self__ if is_apply_method else function
    return owner if isinstance(owner, type) and issubclass(owner, base_class) else None


def _get_signature(function: Any) -> inspect.Signature | None:
    """Return a function's signature, or None if it has none, as a function from ctypes does not."""
    function = _find_autograd_class(function) or function
    try:
        # A module's own signature is just (*args, **kwargs).
        return inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return None


def _accepts_keywords(signature: inspect.Signature, arguments: Inputs) -> bool:
    try:
        signature.bind(**arguments)
    except TypeError:
        return False
    return True
