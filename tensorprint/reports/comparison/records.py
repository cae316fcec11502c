"""A comparison as the reports take it, and the words in which its reader gives options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tensorprint.comparison.result import TensorResult
from tensorprint.diagnosis.findings import Diagnosis
from tensorprint.sources.readers.unread import obstacles

if TYPE_CHECKING:
    from tensorprint.comparison.by_value.patterns import Pattern


class Leaf(NamedTuple):
    outcome: TensorResult
    diagnosis: Diagnosis | None = None  # None where a tree's budget for it had run out
    unread: Mapping[str, str] = {}  # what the files hold besides, and why it was not compared

    @property
    def ok(self) -> bool:
        return self.outcome.ok and not obstacles(self.unread)


class Tree(NamedTuple):
    leaves: Mapping[str, Leaf]
    only_in_actual: tuple[str, ...] = ()
    only_in_expected: tuple[str, ...] = ()
    unread: Mapping[str, str] = {}
    patterns: tuple[Pattern, ...] = ()  # by which leaves were paired, if not by name
    misplaced: Mapping[str, str] = {}  # leaves that break their pattern, and whose values they have

    @property
    def ok(self) -> bool:
        return self.agrees and not obstacles(self.unread)

    @property
    def agrees(self) -> bool:
        """Whether all that was read passes."""
        is_all_unread = self.unread and not self.leaves
        return self.featured is None and not (
            self.only_in_actual or self.only_in_expected or is_all_unread
        )

    @property
    def featured(self) -> str | None:
        """The first leaf that differs, passing over those that differ only in dtype if it can."""
        failing = [path for path, leaf in self.leaves.items() if not leaf.ok]
        return min(failing, key=lambda path: self.leaves[path].outcome.values_pass, default=None)


Record: TypeAlias = Leaf | Tree


class Vocabulary(NamedTuple):
    """How to ask for each option. One that is empty cannot be asked for."""

    ignore_dtype: str = "check_dtype=False"
    equal_nan: str = "equal_nan=True"
    broadcast: str = "broadcast=True"
    relative_l2: str = "RelativeL2({})"
    rename: str = ""
    check_kernel: str = "tensorprint.harness.check_kernel"
    ignore: str = "ignore={}"


KEYWORDS = Vocabulary()
FLAGS = Vocabulary(
    "--ignore-dtype", "--equal-nan", "", "--rel-l2 {}", "--rename {}", "", "--ignore {}"
)
