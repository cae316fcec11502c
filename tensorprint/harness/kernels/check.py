"""`check_kernel`, and the order of its steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.harness.kernels.arguments import parse_explore, parse_names, validate_arguments
from tensorprint.harness.kernels.baseline import run_baseline
from tensorprint.harness.kernels.calling import get_function_name
from tensorprint.harness.kernels.caveats import find_caveats
from tensorprint.harness.kernels.comparison import compare_outputs
from tensorprint.harness.kernels.evaluation import Evaluation, pick_worst_call
from tensorprint.harness.kernels.explore import explore_variants
from tensorprint.harness.kernels.gradients import GradientPlan, plan_gradients
from tensorprint.harness.kernels.inputs import InputFactory
from tensorprint.harness.kernels.noise import FULL_SAMPLES
from tensorprint.harness.kernels.probes.sizes import SizeSweep
from tensorprint.harness.kernels.result import KernelCheck
from tensorprint.harness.kernels.run_probes import explain_failure
from tensorprint.harness.kernels.sensitivity import GROSS_ERROR, measure_sensitivities
from tensorprint.harness.kernels.sizes import SizeChoices, Sizes
from tensorprint.harness.kernels.under_test import CannotRunError, KernelUnderTest
from tensorprint.harness.kernels.variants import Variant
from tensorprint.reports.comparison.records import Record
from tensorprint.reports.harness.kernels import remarks
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.run import KernelRun
from tensorprint.reports.harness.kernels.variants import Family, Trigger

_MAX_FINDINGS = 4
# The budget for exploring and probing together. With the first evaluation, which makes up to three
# calls, a check stays within the 200 calls and two minutes that the manual promises.
_MAX_KERNEL_CALLS, _MAX_SECONDS = 197, 110
_FRACTION_KEPT_FOR_PROBES = 0.3  # Exploring leaves this much to explain what it finds.
# When `explore` causes a failure by changing the layouts or the values (the key), the report says
# so first. A finding of this kind (the value) would only repeat that.
_KIND_THAT_REPEATS_TRIGGER = {"layouts": "layout", "values": "values"}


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
    """Say whether a kernel's error is rounding or a bug, and look for the bug. It needs no tolerance.

    It judges what the kernel returns, what it writes, and the gradients of torch inputs that
    require them. With `sizes`, `inputs` is a function of those sizes. `explore` also tries other
    "sizes", "layouts" and "values". `scratch` names inputs that the kernel may overwrite. `slack`
    multiplies the tolerance. `probe=False` skips the further calls that explain a failure.

    >>> x = np.linspace(-1, 1, 1000, dtype=np.float32)
    >>> check_kernel(lambda x: x * x * x, lambda x: x**3, [x]).verdict
    'correct'
    """
    validate_arguments(kernel, reference, inputs, sizes, grad, slack, seed)
    families = parse_explore(explore, has_sizes=bool(sizes))
    choices = SizeChoices.parse(sizes or {}, keeps_alignment="sizes" not in families)
    scratch = parse_names("scratch", scratch)
    factory = InputFactory(kernel, reference, inputs, choices.given, scratch, seed)
    checker = _Checker(get_function_name(kernel), factory, choices, slack, probe)
    with np.errstate(all="ignore"):
        return checker.check(grad, families)


class _Checker:
    """Runs the steps of one check. Each step adds what it learns to the record `_run`."""

    def __init__(
        self, name: str, factory: InputFactory, choices: SizeChoices, slack: float, probe: bool
    ) -> None:
        self._factory, self._choices, self._probe = factory, choices, probe
        self._budget = factory.forward_only.budget
        self._gradients = GradientPlan("not applicable")
        self._run = KernelRun(name, "undecided", slack=slack, has_sizes=bool(choices.given))
        self._failing_inputs: Any = None

    def check(self, grad: bool | None, families: Sequence[Family]) -> KernelCheck:
        """Judge the given inputs; if they pass, test the tolerance and then explore other inputs."""
        try:
            evaluation = self._evaluate_given_inputs(grad)
        except CannotRunError as error:
            self._record_exception(error)
            evaluation = None
        if evaluation is not None:
            with self._budget.limit(_MAX_KERNEL_CALLS, _MAX_SECONDS):
                self._judge(evaluation, Variant(self._choices.given))
                if self._run.verdict == "correct":
                    self._check_sensitivity(evaluation)
                if self._run.verdict == "correct" and families:
                    self._explore(evaluation, families)
        if self._run.verdict != "correct" and self._failing_inputs is None:
            self._failing_inputs = self._factory.export_inputs(self._factory.forward_only)
        return KernelCheck._of(self._run, self._failing_inputs)

    def _evaluate_given_inputs(self, grad: bool | None) -> Evaluation | None:
        """Return the evaluation, or None if the reference is random or there are no outputs."""
        self._gradients = plan_gradients(self._factory.forward_only, grad)
        self._update(gradients=self._gradients.status)
        baseline = run_baseline(self._build(self._choices.given))
        if baseline.is_random:
            self._add_remark(remarks.RandomReference())
            return None
        # Filling new memory turns on torch's deterministic algorithms, so also call it without.
        calls = [baseline.under_test.run_kernel(new_memory=fill) for fill in (None, "nan")]
        call = pick_worst_call(calls, baseline)
        if not any(values.size for values in (*call.outputs.values(), *baseline.native.values())):
            self._add_remark(remarks.NoElements())
            return None
        return Evaluation(baseline, call, FULL_SAMPLES, self._run.slack)

    def _record_exception(self, error: CannotRunError) -> None:
        """Record that a function failed on the given inputs. If it was the kernel, that is wrong."""
        is_kernels_fault = error.was_raised_by(self._factory.forward_only.kernel)
        self._update(
            verdict="wrong" if is_kernels_fault else "undecided", problems=(error.problem,)
        )
        if (
            self._gradients.status == "checked"
        ):  # Planning them has already run both forward passes.
            self._add_remark(remarks.RaisedInBackward())

    def _judge(self, evaluation: Evaluation, variant: Variant) -> None:
        """Record an evaluation and its verdict, and explain it if it is a failure."""
        caveats = list(find_caveats(evaluation))
        is_undecided = any(caveat.prevents_verdict for caveat in caveats)
        has_wrong_values = bool(evaluation.failing_outputs) and not is_undecided
        comparison = compare_outputs(evaluation, diagnose=has_wrong_values)
        self._update(
            error_ratio=evaluation.error_ratio,
            is_exact=evaluation.is_exact,
            rounding_dtype=_name_rounding_dtype(evaluation),
            worst_output=evaluation.worst_output,
            outputs=tuple(evaluation.scores),
            failing_outputs=tuple(evaluation.failing_outputs),
            remarks=tuple(caveat.remark for caveat in caveats),
            problems=evaluation.problems,
            comparison=comparison,
        )
        if has_wrong_values or evaluation.problems:
            self._explain(evaluation, variant, comparison)
        else:
            self._update(verdict="undecided" if is_undecided else "correct")

    def _explain(self, evaluation: Evaluation, variant: Variant, comparison: Record) -> None:
        """Probe a failure, and record the findings and the smallest inputs that reproduce it."""

        def build_variant(sizes: Sizes) -> KernelUnderTest:
            return variant.apply(self._build(sizes))

        sweep = None
        if variant.sizes:
            sweep = SizeSweep(build_variant, self._choices, variant.sizes, evaluation)
        findings, is_bug = explain_failure(evaluation, comparison, sweep, probe=self._probe)
        if variant.trigger is not None:
            findings = _lead_with_trigger(variant.trigger, findings)
        self._update(
            verdict="wrong" if is_bug else "imprecise",
            findings=tuple(findings[:_MAX_FINDINGS]),
            sensitivity=None,
        )
        smallest = evaluation.under_test
        if sweep is not None and sweep.smallest_failure != variant.sizes:
            with suppress(CannotRunError):
                smallest = build_variant(sweep.smallest_failure)
        self._failing_inputs = self._factory.export_inputs(
            smallest, with_upstream=variant.changes_upstream
        )

    def _check_sensitivity(self, evaluation: Evaluation) -> None:
        """Withdraw a pass if a gross error would also have passed, or if grad=True was not honoured."""
        sensitivities = measure_sensitivities(evaluation)
        sensitivity = max(sensitivities.values(), default=math.inf)
        self._update(sensitivity=sensitivity)
        if sensitivity > GROSS_ERROR:
            if sensitivities:
                least_sensitive = max(sensitivities, key=lambda name: sensitivities[name])
                self._add_remark(remarks.IllConditioned(least_sensitive))
            else:
                self._add_remark(remarks.AllZeroReference())
            if not self._run.is_exact:
                self._update(verdict="undecided")
        if self._gradients.is_forced and self._gradients.status != "checked":
            self._update(verdict="undecided")

    def _explore(self, passed: Evaluation, families: Sequence[Family]) -> None:
        """Try other sizes, layouts or values, and judge the first inputs that fail."""
        with self._budget.reserve(_FRACTION_KEPT_FOR_PROBES):
            counts, failure = explore_variants(passed, self._build, self._choices, families)
        self._update(explored=counts)
        if failure is not None:
            self._judge(failure.evaluation, failure.variant)

    def _build(self, sizes: Sizes) -> KernelUnderTest:
        return self._factory.build(sizes, self._gradients)

    def _add_remark(self, remark: remarks.Remark) -> None:
        self._update(remarks=(*self._run.remarks, remark))

    def _update(self, **fields: Any) -> None:
        self._run = self._run._replace(**fields)


def _name_rounding_dtype(evaluation: Evaluation) -> str | None:
    """Return the name of the dtype whose rounding sets the worst output's tolerance, if it has one."""
    noise = evaluation.noise.get(evaluation.worst_output)
    for name, fmt in dtypes.FLOAT_FORMATS.items():
        if noise is not None and fmt == noise.format:
            return name
    return None


def _lead_with_trigger(trigger: Trigger, findings: list[KernelFinding]) -> list[KernelFinding]:
    """Put `trigger` first, and drop the findings that only repeat it.

    The trigger is the change to the user's inputs with which `explore` made the kernel fail.
    """
    repeating_kind = _KIND_THAT_REPEATS_TRIGGER.get(trigger.family)
    return [trigger, *(finding for finding in findings if finding.kind != repeating_kind)]
