"""Parts of an input that the reference uses, and that can change with no effect on the kernel's output.

They get other numbers, and not NaN: a correct kernel may multiply a masked NaN by 0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.kernels.probes.altered import reproduces
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.parts import (
    boundary,
    perturbable,
    perturbed,
    replaced,
    subscripted,
)
from tensorprint.harness.kernels.under_test import CannotRunError, Values
from tensorprint.harness.tensors import differing, to_float64
from tensorprint.reports.harness.kernels import Finding


class _Part(NamedTuple):
    name: str
    axis: int
    runs: tuple[range, ...]
    is_all: bool = True  # False if the input has other ignored parts, which the runs do not cover

    @property
    def length(self) -> int:
        return sum(map(len, self.runs))


def probe(output: FailingOutput) -> Finding | None:
    under_test, names = output.under_test, perturbable(output.under_test)
    if output.broken.any():
        return None  # A NaN ignores everything, and that is not the cause.
    ignored = [part for name in names if (part := _ignored(output, name))]
    shapes = {name: under_test.tensors[name].shape for name in names}
    whole = [part for part in ignored if part.length == (shapes[part.name] or (1,))[part.axis]]
    if not ignored or len(whole) == len(names) > 1:
        return None  # So does an output that is stuck.
    # A smaller part of another input is most often idle only because the largest one is.
    largest = max(ignored, key=lambda part: (part in whole, part.length))
    parts = [part for part in ignored if part.runs == largest.runs or part in whole]
    named = [subscripted(p.name, {p.axis: run}, shapes[p.name]) for p in parts for run in p.runs]
    subject = "it" if output.title == "output" else f"its {output.name}"
    statement, is_reproduced = f"{subject} ignores {' and '.join(named)}", False
    statement += "." if all(part.is_all for part in parts) else ", among other parts."
    for fill in (0, -np.inf):
        filled = {
            part.name: _filled(under_test.tensors[part.name], fill, part)
            for part in parts
            if not fill or part.name in under_test.floats
        }
        if is_reproduced := reproduces(output, filled):
            statement += f" With {'those' if named[1:] else 'that'} set to {fill},"
            statement += f" the reference gives its {output.title}."
            break
    ranges = [
        {"input": part.name, "axis": part.axis, "range": [run.start, run.stop, run.step]}
        for part in parts
        for run in part.runs
    ]
    facts = {"parts": ranges, "reproduced": is_reproduced}
    return Finding("ignores", statement, tuple(part.name for part in parts), facts=facts)


def _filled(values: Array, fill: float, part: _Part) -> Array:
    start = np.atleast_1d(to_float64(values) if fill else values)
    return replaced(start, fill, part.axis, *part.runs).reshape(values.shape)


def _ignored(output: FailingOutput, name: str) -> _Part | None:
    shape = output.under_test.tensors[name].shape
    values = np.atleast_1d(output.under_test.tensors[name])
    other = perturbed(values, output.under_test.seed)

    def changed(axis: int, *runs: range) -> Values:
        return {name: replaced(values, other, axis, *runs).reshape(shape)}

    def is_idle(axis: int, run: range) -> bool:
        after = output.from_kernel(changed(axis, run))
        # The same bits, unless the order of its sums varies.
        compare = differing if output.is_repeatable else output.moved
        return not compare(output.actual, after).any()

    def is_used(axis: int, run: range) -> bool:
        return bool(output.moved(output.wide, output.from_reference(changed(axis, run))).any())

    with suppress(CannotRunError):
        if is_idle(0, everything := range(len(values))):
            return _Part(name, 0, (everything,)) if is_used(0, everything) else None
        parts = []
        for axis, length in enumerate(values.shape):
            idle = _idle_runs(functools.partial(is_idle, axis), length) if length > 1 else []
            if runs := tuple(run for run in idle if is_used(axis, run)):
                rest = [at for at in range(length) if not any(at in run for run in idle)]
                spots = (range(at, at + 1) for at in {*rest[1:2], *rest[len(rest) // 2 :][:1]})
                is_all = not any(is_idle(axis, spot) and is_used(axis, spot) for spot in spots)
                parts.append(_Part(name, axis, runs, is_all))
        return max(parts, key=lambda part: part.length / values.shape[part.axis], default=None)
    return None


def _idle_runs(is_idle: Callable[[range], bool], length: int) -> list[range]:
    """Kernels lose a head, a tail, or every other one."""
    runs = []
    if is_idle(range(1)):
        runs.append(range(boundary(lambda stop: is_idle(range(stop)), 1, length)))
    if is_idle(range(length - 1, length)):
        runs.append(
            range(boundary(lambda start: is_idle(range(start, length)), length - 1, 0), length)
        )
    if length > 3 and all(len(run) == 1 for run in runs) and (runs or length % 2):
        alternate = range(runs[0].start % 2 if runs else 1, length, 2)
        if is_idle(alternate):
            return [alternate]
    return runs
