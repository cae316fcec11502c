"""Parts of an input that the reference uses, and that can change with no effect on the kernel's output.

They are bumped, not poisoned: a correct kernel may multiply a masked NaN by 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorprint.dtypes import Array
from tensorprint.harness.kernels.probes.altered import reproduces
from tensorprint.harness.kernels.probes.parts import (
    boundary,
    bumpable,
    bumped,
    replaced,
    subscripted,
)
from tensorprint.harness.kernels.subject import CannotRunError, Values, wide
from tensorprint.harness.kernels.trial import KernelTrial, differing
from tensorprint.reports.kernels import Probed


class _Part(NamedTuple):
    name: str
    axis: int
    run: range


def probe(trial: KernelTrial) -> Probed | None:
    subject = trial.subject
    if not all(
        np.isfinite(wide(each)).all()
        for name, each in trial.actual.items()
        if name in trial.noise and trial.ratio == math.inf
    ):
        return None  # A NaN ignores everything, and that is not the cause.
    found = [part for name in bumpable(subject) if (part := _ignored(trial, name))]
    whole = [
        part
        for part in found
        if len(part.run) == (subject.tensors[part.name].shape or (1,))[part.axis]
    ]
    if not found or len(whole) == len(bumpable(subject)) > 1:
        return None  # So does an output that is stuck.
    # A smaller part of another input is most often idle only because the largest one is.
    largest = max(found, key=lambda part: (part in whole, len(part.run)))
    parts = [part for part in found if part.run == largest.run or part in whole]
    shapes = {part.name: subject.tensors[part.name].shape for part in parts}
    named = [subscripted(name, {axis: run}, shapes[name]) for name, axis, run in parts]
    statement, is_reproduced = f"it ignores {' and '.join(named)}.", False
    for fill in (0, -np.inf):
        filled = {
            name: _filled(subject.tensors[name], fill, axis, run)
            for name, axis, run in parts
            if not fill or name in subject.floats
        }
        if is_reproduced := reproduces(trial, filled):
            statement += f" With {'those' if parts[1:] else 'that'} set to {fill},"
            statement += " the reference gives its output."
            break
    facts = {
        "parts": [
            {"input": n, "axis": axis, "range": [run.start, run.stop, run.step]}
            for n, axis, run in parts
        ]
    }
    return Probed("ignores", statement, tuple(shapes), facts=facts | {"reproduced": is_reproduced})


def _filled(values: Array, fill: float, axis: int, run: range) -> Array:
    return replaced(np.atleast_1d(wide(values) if fill else values), fill, axis, run).reshape(
        values.shape
    )


def _ignored(trial: KernelTrial, name: str) -> _Part | None:
    subject, shape = trial.subject, trial.subject.tensors[name].shape
    values = np.atleast_1d(subject.tensors[name])
    other = bumped(values, trial.seed)

    def changed(axis: int, run: range) -> Values:
        return {name: replaced(values, other, axis, run).reshape(shape)}

    def is_idle(axis: int, run: range) -> bool:
        after = subject.kernel(changed(axis, run))
        # The same bits, unless the order of its sums varies.
        if trial.is_repeatable:
            return not any(differing(trial.actual[out], after[out]).any() for out in after)
        return not any(trial.moved(out, trial.actual, after).any() for out in after)

    def is_used(axis: int, run: range) -> bool:
        after = subject.reference(changed(axis, run))
        return any(trial.moved(out, trial.truth, after).any() for out in after)

    with suppress(CannotRunError):
        if is_idle(0, range(len(values))):
            return _Part(name, 0, range(len(values))) if is_used(0, range(len(values))) else None
        found = []
        for axis, length in enumerate(values.shape):
            run = _idle_run(functools.partial(is_idle, axis), length) if length > 1 else None
            found += [_Part(name, axis, run)] if run and is_used(axis, run) else []
        return max(found, key=lambda part: len(part.run) / values.shape[part.axis], default=None)
    return None


def _idle_run(is_idle: Callable[[range], bool], length: int) -> range | None:
    """Kernels lose a tail, a head, or every other one."""
    if is_idle(range(length - 1, length)):
        tail = range(boundary(lambda start: is_idle(range(start, length)), length - 1, 0), length)
        odd = range((length - 1) % 2, length, 2)
        return odd if len(tail) == 1 and len(odd) > 1 and is_idle(odd) else tail
    if is_idle(range(1)):
        return range(boundary(lambda stop: is_idle(range(stop)), 1, length))
    return (
        range(1, length, 2) if length % 2 and length > 3 and is_idle(range(1, length, 2)) else None
    )
