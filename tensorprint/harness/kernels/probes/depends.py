"""For one wrong element: a part of an input that only the kernel's value depends on, or only the
reference's."""

from __future__ import annotations

import functools
from contextlib import suppress

import numpy as np

from tensorprint import nditer
from tensorprint.formatting import text
from tensorprint.harness.kernels.noise import Noise, spacing
from tensorprint.harness.kernels.probes.failing import FailingOutput
from tensorprint.harness.kernels.probes.parts import (
    boundary,
    perturbable,
    perturbed,
    replaced,
    subscripted,
)
from tensorprint.harness.kernels.scores import element_allowance, errors
from tensorprint.harness.kernels.under_test import CannotRunError
from tensorprint.harness.tensors import to_float64
from tensorprint.nditer import Index
from tensorprint.reports.harness.kernels import Finding

_AMONG_WORST = 0.98  # the quantile of the errors from which the element is taken
_SPOT_CHECKS = 3
_UNMOVED = 1e-3  # of its noise: float64's own rounding is far below
_PLAIN = 3  # times its allowance must the reference move, for a kernel that stays to be ignoring the part


def probe(output: FailingOutput) -> Finding | None:
    noise = output.noise
    if noise is None:
        return None
    error = np.abs(errors(output.actual, output.truth)) / element_allowance(noise)
    error = np.where(np.isfinite(error), error, 0).reshape(-1)
    if error.max() <= 1:
        return None
    # Not the very worst, which is often a special case, such as a first row that attends to one key.
    worst = np.flatnonzero(
        error >= min(error.max() / 2, max(np.quantile(error, _AMONG_WORST), _PLAIN))
    )
    index = nditer.unravel(int(worst[worst.size // 2]), noise.typical.shape)
    extra: dict[str, str] = {}
    missed: dict[str, str] = {}
    unused: set[str] = set()
    for name in perturbable(output.under_test):
        with suppress(CannotRunError):
            search = _Search(output, noise, index, name)
            # If it ignores all of the input, no part of that is to blame.
            if not search.kernel_moves(0, range(len(search.values))):
                continue
            shape = search.values.shape
            for parts, find_runs in ((extra, search.extra), (missed, search.missed)):
                for axis in (axis for axis, length in enumerate(shape) if length > 1):
                    if runs := find_runs(axis):
                        if not search.used(axis):
                            unused.add(name)
                        parts[name] = " and ".join(
                            subscripted(name, {axis: r}, shape) for r in runs
                        )
                        break
    # An input that the reference does not use there at all comes in through the others' parts.
    if extra.keys() - unused:
        extra = {name: part for name, part in extra.items() if name not in unused}
    subject, clauses = output.name + (text.bracketed(index) if index else ""), []
    if extra:
        clauses.append(
            f"{subject} depends on {' and '.join(extra.values())}; the reference's does not."
        )
        subject = "It"
    if missed:
        clauses.append(
            f"{subject} ignores {' and '.join(missed.values())}, which the reference's depends on."
        )
    if not clauses:
        return None
    facts = {"output": output.name, "index": index, "depends": extra, "ignores": missed}
    return Finding(
        "depends" if extra else "ignores", " ".join(clauses), tuple(extra | missed), facts=facts
    )


class _Search:
    def __init__(self, output: FailingOutput, noise: Noise, index: Index, name: str) -> None:
        self._output, self._noise, self._index, self._name = output, noise, index, name
        self.values = np.atleast_1d(output.under_test.tensors[name])
        self._other = perturbed(self.values, output.under_test.seed)
        self._allowed = element_allowance(noise)[index]
        self.used = functools.cache(self._used_range)

    def extra(self, axis: int) -> list[range]:
        """One index, outside all that the reference uses, that the kernel depends on."""
        length, used = self.values.shape[axis], self.used(axis)
        for side in (range(used.stop, length), range(used.start)[::-1]):
            if side and self.kernel_moves(axis, _ascending(side)):
                count = boundary(functools.partial(self._moves_with, axis, side), len(side), 0)
                one = _ascending(side[count - 1 : count])
                if self.kernel_moves(axis, one) and not self._reference_moves(axis, one):
                    return [one]
        return []

    def missed(self, axis: int) -> list[range]:
        """The runs, at the ends of what the reference uses, that the kernel does not use."""
        used, runs = self.used(axis), []
        for side in (used, used[::-1]) if len(used) > 1 else ():
            if not self._shift(axis, _ascending(side[:1]), of_kernel=True):
                count = boundary(functools.partial(self._stays_with, axis, side), 1, len(side))
                run, far_end = _ascending(side[:count]), _ascending(side[count - 1 : count])
                runs.append(run if self._reference_moves(axis, far_end) else _ascending(side[:1]))
        shifts = (self._shift(axis, run, of_kernel=False) for run in runs)
        if not any(shift > _PLAIN * self._allowed for shift in shifts):
            return []
        # The runs are the whole story only if the kernel uses what lies between them.
        rest = [at for at in used if not any(at in run for run in runs)]
        for at in {
            rest[nth * (len(rest) - 1) // _SPOT_CHECKS] for nth in range(_SPOT_CHECKS) if rest
        } | set(rest[1:2]):
            one = range(at, at + 1)
            if (
                not self._shift(axis, one, of_kernel=True)
                and self._shift(axis, one, of_kernel=False) > _PLAIN * self._allowed
            ):
                return []
        return runs

    def kernel_moves(self, axis: int, run: range) -> bool:
        own = spacing(to_float64(self._output.actual[self._index]), self._noise.format)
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
        output, shape = self._output, self._output.under_test.tensors[self._name].shape
        changes = {self._name: replaced(self.values, self._other, axis, run).reshape(shape)}
        before, after = (
            (output.actual, output.from_kernel(changes))
            if of_kernel
            else (output.wide, output.from_reference(changes))
        )
        shift = np.abs(to_float64(after[self._index]) - to_float64(before[self._index]))
        if not np.isfinite(shift):  # 0 times a value that overflowed says nothing of a dependence.
            raise CannotRunError("the perturbed value overflowed")
        return float(shift)


def _ascending(run: range) -> range:
    return run if run.step > 0 else run[::-1]
