"""The sentences for what a kernel's check saw without a probe: ties, stray writes, a weak reference."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorprint.formatting import text
from tensorprint.reports.harness.kernels import Finding
from tensorprint.reports.harness.runs import ChangedInput, Problem, WroteOutside, stray_write_text

RANDOM_REFERENCE = (
    "The reference is random: two runs on the same inputs differ by more than rounding. Turn its"
    " dropout off, as with .eval(), or seed it in each call."
)
RAISED_WITH_GRADIENTS = "The forward pass alone ran. grad=False checks only that."
NO_ELEMENTS = "Neither side returns or writes any element."


class TiedElements(NamedTuple):
    """The elements of an output that differ, if all of them are at ties."""

    kind: Literal["step", "equal values"]
    elements: int
    is_excused: bool
    source: str = ""  # the input that holds the equal values


def of_problem(problem: Problem) -> Finding:
    if isinstance(problem, WroteOutside):
        facts = {"where": problem.where, "distance": problem.distance, "elements": problem.elements}
        return Finding("writes", f"it {stray_write_text(problem)}.", (problem.name,), facts=facts)
    assert isinstance(problem, ChangedInput)
    statement = (
        f"it changes {problem.name}, which the reference leaves as it is. If it may, pass"
        f" scratch=({problem.name!r},)."
    )
    return Finding("writes", statement, (problem.name,), facts={"where": "inside"})


def of_ties(output: str, tied: TiedElements) -> Finding:
    elements = f"{text.counted(tied.elements, 'element')} of {output}"
    if tied.kind == "equal values":
        statement = (
            f"it differs only at ties: in {elements}, it picks other, equal values of"
            f" {tied.source}. The reference breaks ties by position, always the same way."
        )
    else:
        statement = (
            f"it differs only at ties: in {elements}, the inputs lie exactly on a step, which the"
            " reference takes the same way in every type. So the rule differs, as > does from >=,"
            " or rounding half away from zero does from half to even."
        )
    inputs = (tied.source,) if tied.source else ()
    return Finding("ties", statement, inputs, facts={"output": output, "elements": tied.elements})


def excused_ties(output: str, tied: TiedElements) -> str:
    elements = f"{text.counted(tied.elements, 'element')} of {output}"
    if tied.kind == "equal values":
        return (
            f"At ties, in {elements}, it picks other, equal values of {tied.source}. The reference's order"
            " among those follows no rule."
        )
    return f"It takes the other side of a tie in {elements}, as rounding may."


def with_trigger(
    findings: list[Finding], family: str, trigger: str, name: str | None
) -> list[Finding]:
    """The findings on a variant that `explore` made, led by what that variant is."""
    if family == "sizes":
        statement = f"it passes at the sizes given, and fails at {trigger}."
    else:
        statement = f"it passes on the inputs given, and fails only when {trigger}."
    first = Finding("trigger", statement, (name,) if name else (), facts={"family": family})
    # The probes of layouts and of values could only find the trigger again.
    repeated = {"layouts": "layout", "values": "values"}.get(family)
    return [first, *(finding for finding in findings if finding.kind != repeated)]


def narrow_reference(reason: str) -> str:
    return f"The reference cannot run in float64 ({reason}), so its own rounding is in the truth."


def missing_output(side: str, output: str) -> str:
    return f"The {side} returns no {output}."


def other_dtype(output: str, actual: str, expected: str) -> str:
    return f"The kernel's {output} is {actual}, where the reference's is {expected}."


def another_formula(output: str, matches_only_float64: bool) -> str:
    remark = (
        f"In float64 the reference's {output} changes by more than rounding: it sums in 16 bits, or"
        " goes by its inputs' dtype, as finfo(x.dtype) or a random draw does."
    )
    if matches_only_float64:
        return remark + " The kernel matches only the float64 run, which may be another formula."
    return remark + " So the kernel was held to the reference's own run."


def not_finite(output: str, count: int, unlike: int) -> str:
    there = (
        f"differs from it in {text.count(unlike)} of those" if unlike else "agrees with it there"
    )
    elements = text.counted(count, "element")
    return f"The reference is itself not finite in {elements} of {output}, and the kernel {there}."


def insensitive(output: str | None) -> str:
    if output is None:
        return "The reference's result is all zeros, so these inputs show little. Try others."
    return (
        f"Rounding alone moves the reference's {output} so far that a gross error would pass. Let the"
        " reference sum in float32, or use inputs on which less cancels."
    )
