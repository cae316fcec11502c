"""From paired tensors to the record of their comparison: the path that every caller shares."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorprint.api.calls import untraced
from tensorprint.api.pictures import PictureMode, add_pictures
from tensorprint.api.tensor_pairs import pair_tensors
from tensorprint.comparison.examine import examine
from tensorprint.comparison.measure import proves_close
from tensorprint.comparison.options import CompareOptions, TensorPair
from tensorprint.comparison.pairing import TreeMatch, pair
from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.reports.comparison.records import Leaf, Record, Tree
from tensorprint.sources.float_mode import in_standard_mode
from tensorprint.sources.readers.unread import obstacles

if TYPE_CHECKING:
    from tensorprint.comparison.by_value.patterns import Pattern

# A diagnosis costs about as much as looking at this many elements, and at up to 2^17 more.
_FIXED_COST, _LARGEST_COST = 2**15, 2**15 + 2**17
_BUDGET = 16 * _LARGEST_COST  # about a second
# A leaf with this many times the mildest error so far is worth the second half of the budget.
_UNLIKE = 4


class PairedTree(NamedTuple):
    """Every leaf with its bound rule. Two tensors are one leaf, with the path None."""

    tensor_pairs: dict[str | None, TensorPair]
    only_in_actual: tuple[str, ...] = ()
    only_in_expected: tuple[str, ...] = ()
    unread: Mapping[str, str] = {}
    patterns: tuple[Pattern, ...] = ()
    misplaced: Mapping[str, str] = {}

    @classmethod
    def of(
        cls,
        actual: object,
        expected: object,
        compare_options: CompareOptions,
        ignore: Sequence[str] = (),
    ) -> PairedTree:
        return cls.of_paired(pair(actual, expected, ignore), compare_options)

    @classmethod
    def of_paired(cls, paired: TreeMatch, compare_options: CompareOptions) -> PairedTree:
        tensor_pairs = {
            path: pair_tensors(*sides, compare_options, path)
            for path, sides in paired.leaves.items()
        }
        return cls(
            tensor_pairs,
            tuple(paired.only_in_actual),
            tuple(paired.only_in_expected),
            paired.unread,
        )

    @classmethod
    def by_value(
        cls,
        actual: object,
        expected: object,
        compare_options: CompareOptions,
        ignore: Sequence[str] = (),
    ) -> PairedTree:
        """Converters change types, so a tensor that was paired by value or quantised may have any."""
        from tensorprint.comparison.by_value.checkpoints import pair_by_value

        by_name = pair(actual, expected, ignore)
        paired, rules, patterns, misplaced = pair_by_value(actual, expected, by_name)
        tensor_pairs = {
            path: pair_tensors(
                *sides,
                compare_options._replace(
                    rule=compare_options.rule or rules[path], check_dtype=False
                )
                if path in rules
                else compare_options,
                path,
            )
            for path, sides in paired.leaves.items()
        }
        return cls(
            tensor_pairs,
            tuple(paired.only_in_actual),
            tuple(paired.only_in_expected),
            paired.unread,
            patterns,
            misplaced,
        )

    def surely_passes(self) -> bool:
        if self.only_in_actual or self.only_in_expected or obstacles(self.unread):
            return False
        return bool(self.tensor_pairs) and in_standard_mode(
            all, map(proves_close, self.tensor_pairs.values())
        )

    @untraced
    def examined(
        self, *, diagnose: bool, diagnose_all: bool = False, pictures: PictureMode = "auto"
    ) -> Record:
        """Compare every leaf in full. `diagnose_all` lifts the tree's budget for diagnosis."""
        record = self._examine_leaves(diagnose, diagnose_all)
        return add_pictures(record, self.tensor_pairs, pictures if diagnose else "never")

    def _examine_leaves(self, diagnose: bool, diagnose_all: bool) -> Record:
        budget, leaves = _Budget(), {}
        for path, tensor_pair in self.tensor_pairs.items():
            outcome, measurement = examine(tensor_pair)
            diagnosis: Diagnosis | None = Diagnosis()
            if diagnose and not outcome.values_pass:
                from tensorprint.diagnosis.search import (
                    find_causes,  # Only a failure pays for the import.
                )

                diagnosis = (
                    find_causes(tensor_pair, outcome, measurement)
                    if diagnose_all or budget.spent_on(outcome)
                    else None
                )
            if path is None:
                return Leaf(outcome, diagnosis, self.unread)
            leaves[path] = Leaf(outcome, diagnosis)
        return Tree(
            leaves,
            self.only_in_actual,
            self.only_in_expected,
            self.unread,
            self.patterns,
            self.misplaced,
        )


class _Budget:
    """For all the diagnoses of one tree. Half is kept for leaves that are worse than the others."""

    def __init__(self) -> None:
        self._left, self._usual_error = _BUDGET, 0.0

    def spent_on(self, outcome: TensorResult) -> bool:
        error = outcome.norms.relative_error
        error = math.inf if outcome.hard or error is None else error
        is_early = self._left > _BUDGET / 2
        if not is_early and (self._left <= 0 or error <= _UNLIKE * self._usual_error):
            return False
        if is_early and error < math.inf:
            self._usual_error = min(self._usual_error or error, error)
        self._left -= min(_FIXED_COST + outcome.actual.size, _LARGEST_COST)
        return True
