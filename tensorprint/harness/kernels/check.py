"""`check_kernel`, and what it returns."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.api.results import Comparison, Finding, raise_unless, report_html
from tensorprint.config import resolve
from tensorprint.descriptor import integers
from tensorprint.errors import BadTypeError, BadValueError, first_line
from tensorprint.formatting import styles, text
from tensorprint.harness.differential import function_name, realised
from tensorprint.harness.kernels.inquiry import findings
from tensorprint.harness.kernels.probes import altered
from tensorprint.harness.kernels.probes.sizes import Sweep
from tensorprint.harness.kernels.subject import (
    Budget,
    CannotRunError,
    OutOfBudgetError,
    Subject,
    outputs_of,
    side,
    wide,
)
from tensorprint.harness.kernels.trial import KernelTrial, differing
from tensorprint.harness.kernels.verdict import NEAR_MISS, compared, looks_like_rounding
from tensorprint.harness.runner import Inputs
from tensorprint.reports import json, kernels
from tensorprint.reports.kernels import KernelRun, Probed, Verdict
from tensorprint.reports.records import Tree
from tensorprint.sources.resolve import is_tensor

_MOST_FINDINGS = 4
# These show a bug, even if the errors look like rounding.
_PROOFS = ("unstable", "ignores", "depends", "altered", "unwritten")
_FAR_OFF = 10  # times the allowance: a fast approximation of a function stays below
_PROBE_CALLS, _PROBE_SECONDS = 195, 120


@dataclasses.dataclass(frozen=True, repr=False)
class KernelCheck:
    """`str()` is the report. `error_ratio` and `comparison` are None if a side raised before there was one."""

    verdict: Verdict
    error_ratio: float | None
    findings: tuple[Finding, ...]
    comparison: Comparison | None
    _run: KernelRun

    @classmethod
    def _of(cls, run: KernelRun) -> KernelCheck:
        findings = tuple(
            Finding(
                each.kind,
                each.statement.replace(text.FIRM_SPACE, " "),
                json.strict({**each.facts, "inputs": each.inputs, "sizes": each.sizes}),
            )
            for each in run.findings
        )
        return cls(run.verdict, run.ratio, findings, run.record and Comparison._of(run.record), run)

    @property
    def ok(self) -> bool:
        return self.verdict == "correct"

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        raise_unless(self.ok, str(self), self.comparison)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {
            "version": json.FORMAT_VERSION,
            "verdict": self.verdict,
            "ok": self.ok,
            "error_ratio": json.strict(self.error_ratio),
            "findings": [dict(vars(each)) for each in self.findings],
            "remarks": list(self._run.remarks),
            "comparison": None if self.comparison is None else self.comparison.to_dict(),
        }

    def to_html(self) -> str:
        """The report with heatmaps to explore, as self-contained HTML."""
        record = self._run.record
        leaf = record.leaves.get(self._run.output or "") if isinstance(record, Tree) else record
        return report_html(kernels.report(self._run, resolve(None, {})), leaf, resolve(None, {}))

    _repr_html_ = to_html

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return styles.to_text(kernels.report(self._run, resolve(None, {})), color=False)

    def __repr__(self) -> str:
        return f"<KernelCheck {str(self).splitlines()[0]}>"


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any] | Callable[..., Any],
    *,
    sizes: Mapping[str, int] | None = None,
    slack: float = 1,
    probe: bool = True,
    seed: int = 0,
) -> KernelCheck:
    """Say whether a kernel's error is rounding or a bug, with no tolerance to choose; and if a bug, which.

    With `sizes`, `inputs` is a function of them that makes the inputs. `slack` multiplies the
    allowance. `probe=False` spares a failure its further calls.

    >>> x = np.linspace(-1, 1, 1000, dtype=np.float32)
    >>> check_kernel(lambda x: x * x * x, lambda x: x**3, [x]).verdict
    'correct'
    """
    _check_arguments(kernel, reference, inputs, sizes, slack, seed)
    maker: Any = inputs
    made = _made(maker, sizes) if sizes is not None or _is_maker(inputs) else inputs
    sides = [
        side(title, function, isinstance(made, Mapping))
        for title, function in (("The kernel", kernel), ("The reference", reference))
    ]
    subject = Subject(sides[0], sides[1], _named(made, reference, seed), Budget())

    def subject_at(other: Mapping[str, int]) -> Subject:
        try:
            given = _named(_made(maker, other), reference, seed)
        except Exception as error:
            raise CannotRunError(first_line(error)) from None
        resized = Subject(sides[0], sides[1], given, subject.budget)
        resized.widest, resized.uses_mode = subject.widest, subject.uses_mode
        return resized

    with np.errstate(all="ignore"):
        run = _checked(
            KernelRun(function_name(kernel), "undecided", slack=slack),
            subject,
            seed,
            probe,
            lambda trial: Sweep(subject_at, sizes, trial, slack) if sizes else None,
        )
    return KernelCheck._of(run)


def _checked(
    run: KernelRun,
    subject: Subject,
    seed: int,
    probe: bool,
    sweep: Callable[[KernelTrial], Sweep | None],
) -> KernelRun:
    stored, problems = subject.sides[1].call(subject.given)
    if problems:
        return run._replace(problems=tuple(problems))
    stored = outputs_of(stored)  # Now, in case the kernel writes to the same buffer.
    returned, problems = subject.sides[0].call(subject.given)
    if returned is None:
        return run._replace(verdict="wrong", problems=tuple(problems))
    actual = outputs_of(returned)
    if not any(each.size for each in (*actual.values(), *stored.values())):
        return run._replace(remarks=("Neither side returns any element.",))
    truth, refusal = subject.truth(stored)
    trial = KernelTrial(subject, actual, truth, stored, {}, seed)
    remarks, is_doubtful = _caveats(trial, refusal, run.slack)
    fails = trial.ratio > run.slack
    record = compared(trial, run.slack, diagnose=fails and not is_doubtful)
    leaf = record.leaves.get(trial.worst) if isinstance(record, Tree) else record
    noise = trial.noise.get(trial.worst)
    run = run._replace(
        ratio=trial.ratio,
        has_ties=bool(trial.ties),
        dtype=next(
            (name for name, fmt in dtypes.FLOAT_FORMATS.items() if noise and fmt == noise.format),
            "its type",
        ),
        output=trial.worst if isinstance(record, Tree) else None,
        beyond=leaf.outcome.mismatches if leaf else 0,
        size=leaf.outcome.actual.size if leaf else 0,
        remarks=remarks,
        problems=tuple(problems),
        record=record,
    )
    if problems:
        return run._replace(verdict="wrong", ratio=trial.ratio if fails else None)
    if is_doubtful or not fails:
        return run._replace(verdict="undecided" if is_doubtful else "correct")
    subject.budget = Budget(_PROBE_CALLS, _PROBE_SECONDS)
    rounding = None
    with suppress(OutOfBudgetError):
        rounding = altered.rounding(trial) if trial.is_alike else None
    is_noise = rounding.is_rounding if rounding else looks_like_rounding(trial)
    found = findings(trial, record, rounding, sweep(trial), probe=probe, is_noise=is_noise)
    is_bug = not is_noise or any(_proves_a_bug(each, trial.ratio) for each in found)
    return run._replace(
        verdict="wrong" if is_bug else "imprecise", findings=tuple(found[:_MOST_FINDINGS])
    )


def _proves_a_bug(finding: Probed, ratio: float) -> bool:
    follows_tiles = any("%" in rule for rule in finding.facts.get("rules", ()))
    is_formula = finding.kind == "formula" and ratio > _FAR_OFF
    return (
        (finding.kind in _PROOFS and not finding.is_rounding)
        or is_formula
        or (follows_tiles and ratio > NEAR_MISS)
    )


def _caveats(trial: KernelTrial, refusal: str | None, slack: float) -> tuple[tuple[str, ...], bool]:
    """What weakens the reference, and whether that leaves the kernel's result open."""
    remarks, is_doubtful = [], False
    if refusal is not None:
        instead = "its inputs' own types" if trial.subject.widest is None else "float32"
        remarks.append(f"The reference cannot run in float64 ({refusal}), so it ran in {instead}.")
        is_doubtful = trial.ratio > slack
    if trial.ties:
        ties = text.counted(trial.ties, "element")
        remarks.append(f"It takes the other side of a tie in {ties}, as float32 may.")
    for side_name, lacking in (
        ("kernel", trial.truth.keys() - trial.actual.keys()),
        ("reference", trial.actual.keys() - trial.truth.keys()),
    ):
        remarks += [f"The {side_name} returns no {name}." for name in sorted(lacking)]
    for name in trial.noise:
        truth = wide(trial.truth[name])
        if count := int(np.count_nonzero(odd := ~np.isfinite(truth))):
            unlike = int(np.count_nonzero(differing(trial.actual[name], truth) & odd))
            there = (
                f"the kernel differs from it in {unlike} of those"
                if unlike
                else "the kernel agrees with it there"
            )
            remarks.append(
                f"The reference is itself not finite in {text.counted(count, 'element')} of"
                f" {name}, and {there}."
            )
            is_doubtful |= trial.ratio <= slack and (unlike > 0 or count == truth.size)
    return tuple(remarks), is_doubtful


def _is_maker(inputs: object) -> bool:
    return callable(inputs) and not is_tensor(inputs)


def _made(maker: Callable[..., Any], sizes: Mapping[str, int] | None) -> Any:
    return side("", maker, by_keyword=True).function(dict(sizes or {}))


def _named(inputs: Any, reference: Callable[..., Any], seed: int) -> Inputs:
    """Those of a list take the names of the reference's parameters."""
    given = realised(inputs, seed)
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(reference, "forward", reference)).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if isinstance(inputs, Mapping):
        return given
    names = names if len(names) >= len(given) else [f"inputs[{nth}]" for nth in range(len(given))]
    return dict(zip(names, given.values(), strict=False))


def _check_arguments(
    kernel: object, reference: object, inputs: object, sizes: Any, slack: Any, seed: Any
) -> None:
    for role, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function):
            raise BadTypeError(f"{role} must be a function, not {type(function).__name__}")
    if sizes is not None and not (_is_maker(inputs) and isinstance(sizes, Mapping)):
        raise BadTypeError(
            "sizes= is a mapping of names to integers, and inputs must then be a function of them"
        )
    if (
        min(integers("sizes", (sizes or {}).values()), default=0) < 0
        or integers("seed", [seed])[0] < 0
    ):
        raise BadValueError(f"sizes={sizes!r} and seed={seed!r} must not be negative")
    if not isinstance(slack, numbers.Real) or not 0 < float(slack) < math.inf:
        raise BadValueError(f"slack={slack!r} is not allowed; use a finite number above 0")
