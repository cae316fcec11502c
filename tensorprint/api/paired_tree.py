"""Comparing two tensors or trees: pair their leaves, measure each pair, and diagnose failures."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorprint.api.calls import ignore_caller_settings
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
from tensorprint.sources.readers.unread import find_blocking_items

if TYPE_CHECKING:
    from tensorprint.comparison.by_value.patterns import Pattern

# The cost of diagnosing a tensor, counted in elements: a fixed part, and its size up to a limit.
_FIXED_COST, _LARGEST_COST = 2**15, 2**15 + 2**17
_DIAGNOSIS_BUDGET = 16 * _LARGEST_COST  # for one tree; under a second
# Once half of the budget is spent, a leaf needs this many times the smallest error so far.
_OUTSTANDING_ERROR_RATIO = 4


class PairedTree(NamedTuple):
    """The leaves of two trees in pairs, each with the tolerance rule that will judge it.

    Two single tensors make one pair, whose path is None.
    """

    tensor_pairs: dict[str | None, TensorPair]
    only_in_actual: tuple[str, ...] = ()
    only_in_expected: tuple[str, ...] = ()
    unread: Mapping[str, str] = {}  # the other contents of the files: name -> why it was not read
    patterns: tuple[Pattern, ...] = ()  # how the names correspond, for leaves paired by value
    misplaced: Mapping[str, str] = {}  # leaves that break their pattern -> whose values they have

    @classmethod
    def of(
        cls, actual: object, expected: object, options: CompareOptions, ignore: Sequence[str] = ()
    ) -> PairedTree:
        """Pair the leaves by their names."""
        return cls.of_paired(pair(actual, expected, ignore), options)

    @classmethod
    def of_paired(cls, match: TreeMatch, options: CompareOptions) -> PairedTree:
        """Build from leaves that are already paired, and choose the tolerance rule of each pair."""
        tensor_pairs = {
            path: pair_tensors(*sides, options, path) for path, sides in match.leaves.items()
        }
        only_in = tuple(match.only_in_actual), tuple(match.only_in_expected)
        return cls(tensor_pairs, *only_in, match.unread)

    @classmethod
    def by_value(
        cls, actual: object, expected: object, options: CompareOptions, ignore: Sequence[str] = ()
    ) -> PairedTree:
        """Pair the leaves by their names, and those that are left over by their values."""
        from tensorprint.comparison.by_value.checkpoints import pair_by_value

        by_name = pair(actual, expected, ignore)
        match, rules, patterns, misplaced = pair_by_value(actual, expected, by_name)
        tensor_pairs = {}
        for path, sides in match.leaves.items():
            leaf_options = options
            # Converters change dtypes, so a tensor that is paired by value or quantised may have any.
            if path in rules:
                leaf_options = options._replace(rule=options.rule or rules[path], check_dtype=False)
            tensor_pairs[path] = pair_tensors(*sides, leaf_options, path)
        only_in = tuple(match.only_in_actual), tuple(match.only_in_expected)
        return cls(tensor_pairs, *only_in, match.unread, patterns, misplaced)

    def proves_close(self) -> bool:
        """Run a quick check. True means that nothing differs; after False, call `examine`."""
        if self.only_in_actual or self.only_in_expected or find_blocking_items(self.unread):
            return False
        verdicts = map(proves_close, self.tensor_pairs.values())
        return bool(self.tensor_pairs) and in_standard_mode(all, verdicts)

    @ignore_caller_settings
    def examine(
        self, *, diagnose: bool, diagnose_all: bool = False, pictures: PictureMode = "auto"
    ) -> Record:
        """Compare every pair in full, and with `diagnose` look for the causes of each failure.

        In a tree with many failures, only some are diagnosed, unless `diagnose_all` is set.
        """
        record = self._examine_leaves(diagnose, diagnose_all)
        return add_pictures(record, self.tensor_pairs, pictures if diagnose else "never")

    def _examine_leaves(self, diagnose: bool, diagnose_all: bool) -> Record:
        budget, leaves = _DiagnosisBudget(), {}
        for path, tensor_pair in self.tensor_pairs.items():
            result, measurement = examine(tensor_pair)
            diagnosis: Diagnosis | None = Diagnosis()
            if diagnose and not result.values_pass:
                # Imported here, so that only a failure pays for loading the detectors.
                from tensorprint.diagnosis.search import find_causes

                diagnosis = None
                if diagnose_all or budget.try_to_spend(result):
                    diagnosis = find_causes(tensor_pair, result, measurement)
            if path is None:
                return Leaf(result, diagnosis, self.unread)
            leaves[path] = Leaf(result, diagnosis)
        return Tree(
            leaves,
            self.only_in_actual,
            self.only_in_expected,
            self.unread,
            self.patterns,
            self.misplaced,
        )


class _DiagnosisBudget:
    """Limits the time that is spent on diagnosing the failing leaves of one tree.

    The first half goes to leaves in their order. The second half goes only to leaves whose error is
    several times the smallest error among those first ones.
    """

    def __init__(self) -> None:
        self._remaining = _DIAGNOSIS_BUDGET
        self._smallest_error = 0.0  # of the first leaves: a relative L2 error

    def try_to_spend(self, result: TensorResult) -> bool:
        """Return whether this leaf is to be diagnosed, and if so, deduct its cost."""
        error = result.norms.relative_error
        if error is None or result.nonfinite_mismatches:
            error = math.inf
        if self._remaining > _DIAGNOSIS_BUDGET / 2:
            if error < math.inf:
                self._smallest_error = min(self._smallest_error or error, error)
        elif self._remaining <= 0 or error <= _OUTSTANDING_ERROR_RATIO * self._smallest_error:
            return False
        self._remaining -= min(_FIXED_COST + result.actual.size, _LARGEST_COST)
        return True
