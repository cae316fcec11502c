"""The record of one call of `check_kernel`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

from tensorprint.reports.comparison.records import Leaf, Record, Tree
from tensorprint.reports.harness.kernels.findings import KernelFinding
from tensorprint.reports.harness.kernels.remarks import Remark
from tensorprint.reports.harness.kernels.variants import Family
from tensorprint.reports.harness.problems import Problem

Verdict: TypeAlias = Literal["correct", "imprecise", "wrong", "undecided"]
GradientStatus: TypeAlias = Literal[
    "checked",
    "turned off",  # by grad=False
    "not applicable",  # No float input is a torch tensor or a JAX array.
    "not asked for",  # JAX's gradients are checked only with grad=True.
    "not required",  # No torch input requires grad.
    "none from kernel",
    "none from reference",
]


class ExploreCounts(NamedTuple):
    """How many of the input variants that `explore` made ended in each way."""

    passed: Mapping[Family, int]
    refused: int  # The kernel raised.
    unsound: int  # The reference raised, or could not be trusted.
    untried: int  # The budget of calls or time ran out.


class KernelRun(NamedTuple):
    """Everything that the report and the JSON of a kernel check are made from."""

    kernel_name: str
    verdict: Verdict
    error_ratio: float | None = None  # the error divided by its tolerance
    slack: float = 1
    sensitivity: float | None = None  # the smallest relative error that would have failed
    is_exact: bool = False  # True if every value equals the reference's own.
    rounding_dtype: str | None = None  # the dtype whose rounding sets the tolerance
    worst_output: str = ""  # the output that the report is about
    outputs: tuple[str, ...] = ()
    failing_outputs: tuple[str, ...] = ()
    gradients: GradientStatus = "not applicable"
    has_sizes: bool = False  # True if the user passed `sizes=`.
    explored: ExploreCounts | None = None
    findings: tuple[KernelFinding, ...] = ()
    remarks: tuple[Remark, ...] = ()
    problems: tuple[Problem, ...] = ()
    comparison: Record | None = None  # of the kernel's outputs with the expected ones

    @property
    def leaf(self) -> Leaf | None:
        """The part of `comparison` that is about the worst output."""
        if isinstance(self.comparison, Tree):
            return self.comparison.leaves.get(self.worst_output)
        return self.comparison
