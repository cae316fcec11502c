"""The records that reports are written from, and the spellings of the options that they suggest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.sources.readers.unread import find_blocking_items

if TYPE_CHECKING:
    from tensorprint.comparison.by_value.patterns import Pattern
    from tensorprint.summary.picture import Picture


class Leaf(NamedTuple):
    """The comparison of two tensors."""

    result: TensorResult
    diagnosis: Diagnosis | None = None  # None if the tree's budget for diagnosis had run out
    unread: Mapping[str, str] = {}  # what the files hold besides, and why it was not compared
    picture: Picture | None = None  # the elements that the HTML report draws

    @property
    def ok(self) -> bool:
        return self.result.ok and not (self.unread and find_blocking_items(self.unread))


class Tree(NamedTuple):
    """The comparison of two trees of tensors, leaf by leaf."""

    leaves: Mapping[str, Leaf]
    only_in_actual: tuple[str, ...] = ()
    only_in_expected: tuple[str, ...] = ()
    unread: Mapping[str, str] = {}
    patterns: tuple[Pattern, ...] = ()  # by which leaves were paired, if not by name
    misplaced: Mapping[str, str] = {}  # leaves that break their pattern, and whose values they have

    @property
    def ok(self) -> bool:
        return self.agrees and not find_blocking_items(self.unread)

    @property
    def agrees(self) -> bool:
        """Whether something was compared, every name has a partner, and every leaf passes."""
        if self.only_in_actual or self.only_in_expected or (self.unread and not self.leaves):
            return False
        return all(leaf.ok for leaf in self.leaves.values())

    @property
    def featured(self) -> str | None:
        """The path of the first leaf whose values differ, or else of the first whose dtype does."""
        failing = [path for path, leaf in self.leaves.items() if not leaf.ok]
        return min(failing, key=lambda path: self.leaves[path].result.values_pass, default=None)


Record: TypeAlias = Leaf | Tree


class Vocabulary(NamedTuple):
    """How the user types each option, in Python or on the command line. "" if there is no way."""

    ignore_dtype: str = "check_dtype=False"
    equal_nan: str = "equal_nan=True"
    broadcast: str = "broadcast=True"
    relative_l2: str = "RelativeL2({})"
    rename: str = ""
    check_kernel: str = "tensorprint.harness.check_kernel"
    ignore: str = "ignore={}"
    long_report: str = "long_report=True"


KEYWORDS = Vocabulary()
FLAGS = Vocabulary(
    ignore_dtype="--ignore-dtype",
    equal_nan="--equal-nan",
    broadcast="",
    relative_l2="--rel-l2 {}",
    rename="--rename {}",
    check_kernel="",
    ignore="--ignore {}",
    long_report="--long-report",
)
