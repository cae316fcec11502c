"""`compare_traces`, and what it returns."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorprint import dtypes
from tensorprint.api.calls import untraced
from tensorprint.api.examining import Prepared
from tensorprint.api.results import Comparison, Finding, raise_unless, report_html
from tensorprint.comparison.criteria import Criteria
from tensorprint.comparison.rules import Tolerance
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.errors import BadValueError
from tensorprint.formatting import styles
from tensorprint.formatting.numbers import rounded_up
from tensorprint.harness.traces import doubts
from tensorprint.harness.traces.agreement import Agreement, Measured
from tensorprint.harness.traces.blame import Blame, Fault
from tensorprint.harness.traces.counterparts import Counterparts
from tensorprint.harness.traces.links import Link
from tensorprint.harness.traces.trace import Trace
from tensorprint.harness.traces.values import Flow, Value, forget_loaded
from tensorprint.reports import json, traces
from tensorprint.reports.records import KEYWORDS, Leaf
from tensorprint.reports.traces import Culprit, Pairing, TraceRun
from tensorprint.summary.overview import drawable


@dataclasses.dataclass(frozen=True, repr=False)
class TraceComparison:
    """`str()` is the report. `culprit` is a path in actual: "" for the root, None if no step is to blame."""

    ok: bool
    culprit: str | None
    pairs: tuple[Pairing, ...]
    findings: tuple[Finding, ...]
    _run: TraceRun

    @classmethod
    def _of(cls, run: TraceRun) -> TraceComparison:
        findings = () if run.leaf is None else Comparison._of(run.leaf).findings
        if (culprit := run.culprit) is not None:
            facts = {
                "path": culprit.path,
                "step": culprit.number,
                "after": culprit.after,
                "before": culprit.before,
                "unchecked": list(culprit.unchecked),
            }
            message = f"The port goes wrong {' '.join(traces.fault_sentences(run, culprit))}"
            findings = (*findings, Finding("step", message, facts))
        return cls(run.ok, culprit and culprit.path, run.pairs, findings, run)

    def assert_ok(self) -> None:
        """Raise AssertionError with the report unless `ok`: a `MismatchError` if values differ."""
        __tracebackhide__ = True
        raise_unless(self.ok, str(self), self._run.leaf and Comparison._of(self._run.leaf))

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, in the format that `docs/formats.md` describes."""
        return {
            "version": json.FORMAT_VERSION,
            "ok": self.ok,
            "culprit": self.culprit,
            "pairs": json.strict([pair._asdict() for pair in self.pairs]),
            "findings": [dict(vars(each)) for each in self.findings],
        }

    def to_html(self) -> str:
        """The report with heatmaps of the culprit's tensor, as self-contained HTML."""
        return self._html(resolve(None, {}))

    def _html(self, config: TensorPrintConfig) -> str:
        return report_html(traces.report(self._run, config, KEYWORDS), self._run.leaf, config)

    _repr_html_ = to_html

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return styles.to_text(traces.report(self._run, resolve(None, {}), KEYWORDS), color=False)

    def __repr__(self) -> str:
        return f"<TraceComparison {str(self).splitlines()[0]}>"


def compare_traces(actual: Any, expected: Any, *, noise: float = 0) -> TraceComparison:
    """Pair two runs' tensors by value, and name the first step that errs by more than rounding explains.

    Each is a `Trace`, a saved one, or any ordered collection of tensors. `noise` is the relative error
    that one sound step may add, where the tensors do not show it, as with dumps of a quantised model.

    >>> x = np.linspace(1, 2, 64)
    >>> compare_traces({"a": x, "b": x**2, "c": x**3}, [x, x**2, x**4]).culprit
    'c'
    """
    return TraceComparison._of(judged(actual, expected, noise))


@untraced
def judged(actual: Any, expected: Any, noise: float = 0) -> TraceRun:
    if not isinstance(noise, numbers.Real) or not 0 <= noise < 1:
        raise BadValueError(f"noise={noise!r} is not allowed; use a share from 0 to below 1")
    try:
        return _judged(Agreement(Flow(Trace._of(actual)), Flow(Trace._of(expected)), float(noise)))
    finally:
        forget_loaded()


def _judged(agreement: Agreement) -> TraceRun:
    actual, known = agreement.actual, Counterparts(agreement)
    blame, doubt = Blame(known), doubts.before_blame(known)
    fault = None if doubt else blame.fault()
    if fault is None and not doubt:
        doubt = doubts.before_a_pass(known)
    pairs = {value: _pairing(value, parts, True) for value, parts in agreement.sound.items()}
    if fault is not None:
        later = (
            value for value in actual.values[fault.value.number :] if agreement.near.get(value)
        )
        pairs |= {value: _pairing(value, agreement.near[value][:1], False) for value in later}
    links = (each.link for parts in agreement.sound.values() for each in parts)
    formats = (value.format for link in links for value in (link.actual, link.expected))
    epsilon = max([agreement.epsilon, *(fmt.epsilon for fmt in formats if fmt)])
    names = (name for name, fmt in dtypes.FLOAT_FORMATS.items() if fmt.epsilon >= epsilon)
    precision = "quantised" if agreement.noise > epsilon else next(names, "8-bit")
    run = TraceRun(
        len(actual.steps),
        len(actual.values),
        (),
        precision,
        doubt=doubt,
        uncompared=doubts.uncompared(known),
        rerouted=len(agreement.rerouted),
        unseen=float(
            np.median([agreement.allowances[v].levels[0] for v in agreement.sound] or [0])
        ),
    )
    if fault is not None:
        parts = _in_order(fault.parts) if fault.swapped and fault.parts[1:] else fault.parts
        pairing = _pairing(fault.value, parts, False) if parts else None
        pairs |= {fault.value: pairing} if pairing else {}
        unchecked = tuple(dict.fromkeys(actual.steps[step].path for step in blame.unchecked(fault)))
        run = run._replace(
            culprit=_culprit(agreement, fault, pairing, parts)._replace(unchecked=unchecked),
            leaf=_compared(agreement, fault.value, parts),
        )
    return run._replace(pairs=tuple(pairs[value] for value in actual.values if value in pairs))


def _pairing(value: Value, parts: Sequence[Measured], is_ok: bool) -> Pairing:
    names = [link.expected.name + link.expected_view.subscript() for link, _ in parts]
    owner = os.path.commonprefix(names).rpartition(".")[0] if len(names) > 1 else ""  # noqa: RUF071
    names[1:] = [name.removeprefix(f"{owner}.") for name in names[1:]]
    covered = sum(link.size for link, _ in parts)
    error = math.sqrt(
        sum(min(error.overall, 1e150) ** 2 * link.size for link, error in parts) / covered
    )
    own = value.name + parts[0].link.actual_view.subscript() * (
        covered < value.size and len(parts) == 1
    )
    return Pairing(own, " | ".join(names), error if error < 1e100 else math.inf, is_ok)


def _in_order(parts: Sequence[Measured]) -> list[Measured]:
    """The parts of a fused value, each against what the reference makes at that place."""
    links, start = list[Link](), 0
    for link, _ in sorted(parts, key=lambda each: each.link.expected.number):
        view = link.actual_view
        assert view.run is not None
        run = range(start, start + len(view.run))
        links.append(link._replace(actual_view=view._replace(run=run)))
        start = run.stop
    return [Measured(link, link.error()) for link in links]


def _culprit(
    agreement: Agreement,
    fault: Fault,
    pairing: Pairing | None,
    parts: Sequence[Measured],
) -> Culprit:
    steps, value = agreement.actual.steps, fault.value
    number = value.first_step if fault.step is None else fault.step
    inputs = agreement.actual.named(steps[number].inputs)
    given = min(
        (each for each in inputs if each in agreement.sound),
        key=lambda each: each.is_plain,
        default=None,
    )
    tensor = (
        "Its output"
        if value.name in steps[number].outputs or fault.before is None
        else f"The tensor {value.name}"
    )
    moved = [
        link.actual_view
        for (link, _), (wanted, _) in zip(fault.parts, parts, strict=True)
        if link.expected is not wanted.expected
    ]
    runs = " and ".join(view._replace(axis=0).subscript().strip("[]") for view in moved)
    noun = "columns" if moved and moved[0].axis == len(value.shape) - 1 else "parts"
    swapped = f"{noun} {runs} are {'swapped' if len(moved) == 2 else 'out of order'}" * bool(moved)
    return Culprit(
        steps[number].path,
        number + 1,
        pairing,
        tensor,
        max((error.usual for _, error in parts), default=0),
        None if given is None else _pairing(given, agreement.sound[given], True),
        None if fault.after is None else steps[fault.after].path,
        None if fault.before is None else steps[fault.before].path,
        swapped=swapped
        or "its parts are laid out otherwise than in earlier layers" * fault.swapped,
        wanted=fault.wanted.name if fault.wanted else "",
        call=sum(step.path == steps[number].path for step in steps[: number + 1]),
    )


def _compared(agreement: Agreement, value: Value, parts: Sequence[Measured]) -> Leaf | None:
    """By the rule that each element is within what a sound row may be off by."""
    if not parts:
        return None
    axis = parts[0].link.actual_view.axis
    actual, expected = (
        np.concatenate(side, axis)
        for side in zip(*(link.arrays() for link, _ in parts), strict=True)
    )
    sizes = np.abs(drawable(expected))
    finite, allowed = (
        sizes[np.isfinite(sizes)],
        agreement.allowances[value].levels[0] * (value.format is not None),
    )
    rtol = float(rounded_up(allowed)) if allowed else 0
    atol = (
        float(rounded_up(allowed * np.median(finite)))
        if allowed and finite.size and np.median(finite)
        else 0
    )
    record = Prepared.of(actual, expected, Criteria(Tolerance(rtol, atol), True, False)).examined(
        diagnose=True
    )
    assert isinstance(record, Leaf)
    # No tolerance was chosen, so none is to be suggested.
    return (
        None
        if record.ok
        else record._replace(outcome=dataclasses.replace(record.outcome, suggests_tolerance=False))
    )
