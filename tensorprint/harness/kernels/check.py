"""`check_kernel`: the order of its steps, and its arguments."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.descriptor import integers
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.harness.kernels import gradients, noise, sensitivity
from tensorprint.harness.kernels.baseline import establish
from tensorprint.harness.kernels.calling import name_of
from tensorprint.harness.kernels.caveats import find_caveats
from tensorprint.harness.kernels.explore import explore as explore_variants
from tensorprint.harness.kernels.inputs import Setup, is_maker
from tensorprint.harness.kernels.probes.sizes import Sweep
from tensorprint.harness.kernels.result import KernelCheck
from tensorprint.harness.kernels.run_probes import explain
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes
from tensorprint.harness.kernels.trial import Trial, pick_worse
from tensorprint.harness.kernels.under_test import Budget, CannotRunError, KernelUnderTest
from tensorprint.harness.kernels.variants import FAMILIES, Family, Variant
from tensorprint.harness.kernels.verdict import compare_outputs
from tensorprint.harness.tensors import differing
from tensorprint.reports.harness import kernel_findings as words
from tensorprint.reports.harness.kernels import KernelRun

_MOST_FINDINGS = 4
# For exploring and probing together. The first check has made up to three calls.
_KERNEL_CALLS, _SECONDS = 197, 110
_BAR_DELAY = 1  # second
_EXPLORING_SHARE = 0.7  # The rest is kept to explain what is found.


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] | Callable[..., Any],
    *,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    explore: bool | str | Sequence[str] = False,
    grad: bool | None = None,
    scratch: Sequence[str] = (),
    slack: float = 1,
    probe: bool = True,
    seed: int = 0,
) -> KernelCheck:
    """Say whether a kernel's error is rounding or a bug, with no tolerance to choose; and if a bug, which.

    It judges what the call returns, what it writes, and the gradients of torch inputs that require
    them. With `sizes`, `inputs` is a function of them. `explore` also tries other "sizes",
    "layouts" and "values". `scratch` names inputs that the kernel may overwrite. `slack` multiplies
    the allowance. `probe=False` spares a failure its further calls.

    >>> x = np.linspace(-1, 1, 1000, dtype=np.float32)
    >>> check_kernel(lambda x: x * x * x, lambda x: x**3, [x]).verdict
    'correct'
    """
    _check_arguments(kernel, reference, inputs, sizes, grad, slack, seed)
    families = _families(explore, sizes)
    choices = SizeChoices.checked(sizes or {}, keeps_alignment="sizes" not in families)
    setup = Setup((kernel, reference), inputs, choices.given, _names("scratch", scratch), seed)
    check = _Check(setup, choices, KernelRun(name_of(kernel), "undecided", slack=slack), probe)
    with np.errstate(all="ignore"):
        check.run(grad, families)
    return KernelCheck._of(check.record, check.failing_inputs)


class _Check:
    """Fills in `record` step by step."""

    def __init__(self, setup: Setup, choices: SizeChoices, record: KernelRun, probe: bool) -> None:
        self._setup, self._choices, self._probe = setup, choices, probe
        self._budget = setup.forward.budget
        self.record = record
        self.failing_inputs: Any = None

    def run(self, grad: bool | None, families: Sequence[Family]) -> None:
        given = Variant("sizes", "", self._choices.given)
        try:
            trial = self._first_trial(grad)
        except CannotRunError as error:
            is_kernel = error.is_from(self._setup.forward.kernel)
            self._update(verdict="wrong" if is_kernel else "undecided", problems=(error.problem,))
            if self.record.gradients == "checked":
                self._update(remarks=(words.RAISED_WITH_GRADIENTS,))
            trial = None
        if trial is not None:
            with _progress_bar(self._budget):
                self._budget.limit(_KERNEL_CALLS, _SECONDS)
                self._judge(trial, given)
                if self.record.verdict == "correct":
                    self._test_the_judge(trial)
                if self.record.verdict == "correct" and families:
                    self._explore(trial, families)
        if self.record.verdict != "correct" and self.failing_inputs is None:
            self.failing_inputs = self._setup.as_given(self._setup.forward, with_upstream=False)

    def _first_trial(self, grad: bool | None) -> Trial | None:
        """None if there is nothing to judge, or nothing to judge it by."""
        self._setup.gradients = gradients.plan(self._setup.forward, grad)
        self._update(gradients=self._setup.gradients.status, has_sizes=bool(self._choices.given))
        baseline = establish(self._setup.make(self._choices.given))
        if baseline.is_random:
            self._update(remarks=(words.RANDOM_REFERENCE,))
            return None
        # Once just as the user would call it, and once with new memory poisoned.
        calls = [baseline.under_test.run_kernel(empty=fill) for fill in (None, "nan")]
        call = pick_worse(calls, baseline)
        if not any(x.size for x in (*call.outputs.values(), *baseline.stored.values())):
            self._update(remarks=(words.NO_ELEMENTS,))
            return None
        return Trial(baseline, call, noise.FULL, self.record.slack)

    def _judge(self, trial: Trial, variant: Variant) -> None:
        remarks, is_undecided = find_caveats(trial)
        problems = trial.call.problems
        record = compare_outputs(trial, diagnose=bool(trial.failing) and not is_undecided)
        worst = trial.noise.get(trial.worst) if trial.scores else None
        formats = dtypes.FLOAT_FORMATS.items()
        self._update(
            verdict="undecided" if is_undecided and not problems else "correct",
            ratio=trial.ratio,
            is_exact=trial.is_alike
            and not any(
                differing(x, trial.baseline.stored[n]).any() for n, x in trial.actual.items()
            ),
            dtype=next(
                (name for name, fmt in formats if worst and fmt == worst.format), "its type"
            ),
            output=trial.worst if trial.scores else "",
            outputs=tuple(trial.scores),
            failing=tuple(trial.failing),
            remarks=remarks,
            problems=problems,
            record=record,
        )
        if not problems and (is_undecided or not trial.failing):
            return

        def make(sizes: Sizes) -> KernelUnderTest:
            return variant.change(self._setup.make(sizes))

        sweep = Sweep(make, self._choices, variant.sizes, trial) if variant.sizes else None
        findings, is_bug = explain(trial, record, sweep, probe=self._probe)
        if variant.trigger:
            findings = words.with_trigger(findings, variant.family, variant.trigger, variant.input)
        self._update(
            verdict="wrong" if is_bug else "imprecise",
            findings=tuple(findings[:_MOST_FINDINGS]),
            sensitivity=None,
        )
        smallest = trial.under_test
        if sweep is not None and sweep.smallest != variant.sizes:
            with suppress(CannotRunError):
                smallest = make(sweep.smallest)
        with_upstream = (variant.input or "").startswith(gradients.UPSTREAM)
        self.failing_inputs = self._setup.as_given(smallest, with_upstream=with_upstream)

    def _test_the_judge(self, trial: Trial) -> None:
        """A pass stands only if a gross error would have failed, and all that was asked was checked."""
        by_output = sensitivity.measure(trial)
        name = max(by_output, key=by_output.__getitem__, default=None)
        self._update(sensitivity=math.inf if name is None else by_output[name])
        is_gross = name is None or by_output[name] > sensitivity.GROSS
        if is_gross:
            self._update(remarks=(*self.record.remarks, words.insensitive(name)))
        status, is_forced = self._setup.gradients.status, self._setup.gradients.is_forced
        if (is_gross and not self.record.is_exact) or (is_forced and status != "checked"):
            self._update(verdict="undecided")

    def _explore(self, passed: Trial, families: Sequence[Family]) -> None:
        with self._budget.share(_EXPLORING_SHARE):
            explored, failure = explore_variants(passed, self._setup.make, self._choices, families)
        self._update(explored=explored)
        if failure is not None:
            self._judge(failure.trial, failure.variant)

    def _update(self, **fields: Any) -> None:
        self.record = self.record._replace(**fields)


@contextmanager
def _progress_bar(budget: Budget) -> Iterator[None]:
    """On a terminal, for a search that takes over a second."""
    from tqdm import tqdm

    is_shown = sys.stderr is not None and sys.stderr.isatty()
    with tqdm(
        desc="check_kernel",
        total=_KERNEL_CALLS,
        delay=_BAR_DELAY,
        leave=False,
        unit=" calls",
        disable=not is_shown,
    ) as bar:
        budget.on_call = bar.update
        yield


def _names(what: str, names: Any) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(n, str) for n in names
    ):
        raise BadTypeError(f"{what}={names!r} is not allowed; give a name, or a list of names")
    return tuple(names)


def _families(explore: Any, sizes: object) -> tuple[Family, ...]:
    if isinstance(explore, bool):
        return tuple(family for family in FAMILIES if explore and (sizes or family != "sizes"))
    names = _names("explore", explore)
    for name in names:
        if name not in FAMILIES:
            raise BadValueError(f"explore names {name!r}; use True, or some of {list(FAMILIES)}")
    if "sizes" in names and not sizes:
        raise BadValueError("explore='sizes' needs sizes=, and inputs that are a function of them")
    return tuple(family for family in FAMILIES if family in names)


def _check_arguments(
    kernel: object, reference: object, inputs: object, sizes: Any, grad: Any, slack: Any, seed: Any
) -> None:
    for role, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function):
            raise BadTypeError(f"{role} must be a function, not {type(function).__name__}")
    if sizes is not None and not (is_maker(inputs) and isinstance(sizes, Mapping)):
        raise BadTypeError(
            "sizes= is a mapping of names to integers, and inputs must then be a function of them"
        )
    if grad is not None and not isinstance(grad, bool):
        raise BadTypeError(f"grad={grad!r} is not allowed; use True, False or None")
    if integers("seed", [seed])[0] < 0:
        raise BadValueError(f"seed={seed!r} must not be negative")
    if not isinstance(slack, numbers.Real) or not 0 < float(slack) < math.inf:
        raise BadValueError(f"slack={slack!r} is not allowed; use a finite number above 0")
