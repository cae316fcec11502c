"""`show` inside JAX's transformations, where arrays are tracers and their values come later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorprint.reports.show.objects import NamedValue
from tensorprint.reports.show.values import find_leaves


class _Template(NamedTuple):
    """An argument with its tracers taken out. A callback must not hold a tracer."""

    name: str | None
    leaves: Mapping[str, object] | None  # by path; None if the argument is itself a tracer
    traced_paths: Sequence[str] = ()

    def fill(self, arrays: Sequence[object]) -> NamedValue:
        """Return the argument with `arrays` in the places of its tracers."""
        if self.leaves is None:
            return NamedValue(self.name, arrays[0])
        arrays_by_path = dict(zip(self.traced_paths, arrays, strict=True))
        return NamedValue(self.name, {**self.leaves, **arrays_by_path})


def has_tracers(arguments: Sequence[NamedValue]) -> bool:
    """Return whether any argument is a tracer, or a tree that holds one."""
    return any(_split(argument)[1] for argument in arguments)


def stage(
    arguments: Sequence[NamedValue],
    format_argument: Callable[[NamedValue], str],
    write_text: Callable[[str], None],
) -> None:
    """Have JAX write the text of the arguments whenever it has computed their values.

    An argument with no tracers is formatted now, so that the compiled function keeps only its text.
    """
    parts: list[str | _Template] = []
    operands: list[list[Any]] = []
    for argument in arguments:
        template, tracers = _split(argument)
        parts.append(template if tracers else format_argument(argument))
        operands.append(list(map(_unwrap_key, tracers)))
    jax.debug.callback(
        functools.partial(_write_parts, parts, format_argument, write_text), operands
    )


def concretize(arguments: Sequence[NamedValue]) -> list[NamedValue]:
    """Replace each tracer by its value where that already exists, as under `grad` without `jit`."""
    concrete = []
    for argument in arguments:
        template, tracers = _split(argument)
        values = [tracer.to_concrete_value() for tracer in tracers]
        is_known = bool(values) and all(value is not None for value in values)
        concrete.append(template.fill(values) if is_known else argument)
    return concrete


def _split(argument: NamedValue) -> tuple[_Template, list[Any]]:
    """Return an argument without its tracers, and the tracers."""
    name, value = argument
    if isinstance(value, jax.core.Tracer):
        return _Template(name, None), [value]
    try:
        leaves = find_leaves(value)
    except Exception:  # Users' containers may raise anything. `show` reports that by itself.
        leaves = {}
    tracers = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, jax.core.Tracer)}
    return _Template(name, leaves | dict.fromkeys(tracers), list(tracers)), list(tracers.values())


def _unwrap_key(tracer: Any) -> Any:
    """Return the raw data of a random key, which NumPy cannot hold, or any other tracer as it is."""
    is_key = jax.dtypes.issubdtype(tracer.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(tracer) if is_key else tracer


def _write_parts(
    parts: Sequence[str | _Template],
    format_argument: Callable[[NamedValue], str],
    write_text: Callable[[str], None],
    operands: Sequence[Sequence[Any]],
) -> None:
    """Format the arguments whose values JAX has now computed, and write the text of them all."""
    # The arrays go to NumPy first, since calling back into JAX from a callback can deadlock.
    texts = [
        part if isinstance(part, str) else format_argument(part.fill(list(map(np.asarray, arrays))))
        for part, arrays in zip(parts, operands, strict=True)
    ]
    write_text("\n".join(texts))
