"""For one wrong element: a part of an input that only the kernel's value depends on, or only the
reference's."""

from __future__ import annotations

import functools
from contextlib import suppress

import numpy as np

from tensorprint import nditer
from tensorprint.formatting import text
from tensorprint.harness.kernels.noise import spacing
from tensorprint.harness.kernels.probes.parts import (
    boundary,
    bumpable,
    bumped,
    replaced,
    subscripted,
)
from tensorprint.harness.kernels.scores import element_allowance, errors
from tensorprint.harness.kernels.subject import CannotRunError, wide
from tensorprint.harness.kernels.trial import KernelTrial
from tensorprint.nditer import Index
from tensorprint.reports.kernels import Probed

_AMONG_WORST = 0.98  # the quantile of the errors from which the element is taken
_UNMOVED = 1e-3  # of its noise: float64's own rounding is far below
_PLAIN = 3  # times its allowance must the reference move, for a kernel that stays to be ignoring the part


def probe(trial: KernelTrial) -> Probed | None:
    output = trial.worst
    if output not in trial.noise:
        return None
    noise = trial.noise[output]
    error = np.abs(
        errors(trial.actual[output], trial.truth[output], noise.format)
    ) / element_allowance(noise)
    error = np.where(np.isfinite(error), error, 0).reshape(-1)
    # Not the very worst, which is often a special case, such as a first row that attends to one key.
    worst = np.flatnonzero(
        error >= min(error.max() / 2, max(np.quantile(error, _AMONG_WORST), _PLAIN))
    )
    index = nditer.unravel(int(worst[worst.size // 2]), noise.typical.shape)
    if error.max() <= 1:
        return None
    element = f"{output}{text.bracketed(index) if index else ''}"
    found: dict[str, dict[str, str]] = {"depends": {}, "ignores": {}}
    unused: set[str] = set()
    for name in bumpable(trial.subject):
        with suppress(CannotRunError):
            search = _Search(trial, output, index, name)
            # If it ignores all of the input, no part of that is to blame.
            kinds = (
                ["depends", "ignores"] if search.kernel_moves(0, range(len(search.values))) else []
            )
            for kind in kinds:
                for axis in (axis for axis, length in enumerate(search.values.shape) if length > 1):
                    if run := (search.extra if kind == "depends" else search.missed)(axis):
                        unused |= set() if search.used(axis) else {name}
                        found[kind][name] = subscripted(name, {axis: run}, search.values.shape)
                        break
    # An input that the reference does not use there at all comes in through the others' parts.
    if found["depends"].keys() - unused:
        found["depends"] = {
            name: part for name, part in found["depends"].items() if name not in unused
        }
    extra, missed = (" and ".join(found[kind].values()) for kind in ("depends", "ignores"))
    if not (extra or missed):
        return None
    clauses = [f"{element} depends on {extra}; the reference's does not."] * bool(extra)
    clauses += [
        f"{'It' if extra else element} ignores {missed}, which the reference's depends on."
    ] * bool(missed)
    facts = {"output": output, "index": index, **found}
    return Probed(
        "depends" if extra else "ignores",
        " ".join(clauses),
        tuple(found["depends"] | found["ignores"]),
        facts=facts,
    )


class _Search:
    def __init__(self, trial: KernelTrial, output: str, index: Index, name: str) -> None:
        self._trial, self._output, self._index, self._name = trial, output, index, name
        self.values = np.atleast_1d(trial.subject.tensors[name])
        self._other, self._noise = bumped(self.values, trial.seed), trial.noise[output]
        self._allowed = element_allowance(self._noise)[index]
        self.used = functools.cache(self._used_range)

    def extra(self, axis: int) -> range | None:
        """One index, outside all that the reference uses, that the kernel depends on."""
        length, used = self.values.shape[axis], self.used(axis)
        for side in (range(used.stop, length), range(used.start)[::-1]):
            if side and self.kernel_moves(axis, _ascending(side)):
                count = boundary(functools.partial(self._moves_with, axis, side), len(side), 0)
                one = _ascending(side[count - 1 : count])
                if self.kernel_moves(axis, one) and not self._reference_moves(axis, one):
                    return one
        return None

    def missed(self, axis: int) -> range | None:
        """A run, at an end of what the reference uses, that the kernel does not."""
        used = self.used(axis)
        for side in (used[::-1], used) if len(used) > 1 else ():
            if not self._shift(axis, _ascending(side[:1]), of_kernel=True):
                count = boundary(functools.partial(self._stays_with, axis, side), 1, len(side))
                if (
                    self._shift(axis, run := _ascending(side[:count]), of_kernel=False)
                    > _PLAIN * self._allowed
                ):
                    far_end = _ascending(side[count - 1 : count])
                    return run if self._reference_moves(axis, far_end) else _ascending(side[:1])
        return None

    def kernel_moves(self, axis: int, run: range) -> bool:
        own = spacing(wide(self._trial.actual[self._output][self._index]), self._noise.format)
        return bool(self._shift(axis, run, of_kernel=True) > max(self._allowed, 2 * float(own)))

    def _moves_with(self, axis: int, side: range, count: int) -> bool:
        return self.kernel_moves(axis, _ascending(side[:count]))

    def _stays_with(self, axis: int, side: range, count: int) -> bool:
        return not self._shift(axis, _ascending(side[:count]), of_kernel=True)

    def _reference_moves(self, axis: int, run: range) -> bool:
        return bool(
            self._shift(axis, run, of_kernel=False) > _UNMOVED * self._noise.typical[self._index]
        )

    def _used_range(self, axis: int) -> range:
        length = self.values.shape[axis]

        def is_unused(run: range) -> bool:
            return not self._reference_moves(axis, run)

        start = boundary(lambda n: is_unused(range(n)), 1, length + 1) if is_unused(range(1)) else 0
        if start == length:
            return range(0)
        last = range(length - 1, length)
        return range(
            start,
            boundary(lambda n: is_unused(range(n, length)), length - 1, start)
            if is_unused(last)
            else length,
        )

    def _shift(self, axis: int, run: range, *, of_kernel: bool) -> float:
        subject, shape = self._trial.subject, self._trial.subject.tensors[self._name].shape
        changes = {self._name: replaced(self.values, self._other, axis, run).reshape(shape)}
        before, after = (
            (self._trial.actual, subject.kernel(changes))
            if of_kernel
            else (self._trial.truth, subject.reference(changes))
        )
        if after[self._output].shape != before[self._output].shape:
            raise CannotRunError("the shape of its result changed")
        shift = np.abs(
            wide(after[self._output][self._index]) - wide(before[self._output][self._index])
        )
        if not np.isfinite(shift):  # 0 times a bump that overflowed says nothing of a dependence.
            raise CannotRunError("the bump overflowed")
        return float(shift)


def _ascending(run: range) -> range:
    return run if run.step > 0 else run[::-1]
