"""The one place where users' code is run: each side on its own copy of the inputs, and watched."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tensorprint import trees
from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Bitwise
from tensorprint.errors import NoDataError
from tensorprint.harness import memory
from tensorprint.reports.comparison.records import Record
from tensorprint.reports.harness.runs import (
    ChangedInput,
    Differs,
    Problem,
    Raised,
    ReturnedNone,
    Trial,
    WroteOutside,
)
from tensorprint.sources.resolve import is_tensor

Inputs = dict[str, Any]
Placements = Mapping[str, memory.Placement]  # of the tensors that are to lie otherwise than given
_UNCHANGED = CompareOptions(Bitwise())
_MOST_FRAMES, _MOST_LINES = 4, 40  # of a traceback


class Side(NamedTuple):
    title: str  # as a sentence starts: "The test function"
    function: Callable[[Inputs], Any]

    def call(
        self, given: Inputs, placements: Placements | None = None
    ) -> tuple[Any, list[Problem]]:
        """What it returns for its own copies of `given`, and what went wrong."""
        originals = memory.collect_tensors(given)
        copies = memory.Copies(originals, placements=placements, fill="nan")
        arguments = memory.substitute_tensors(given, originals, copies.tensors)
        returned, raised = self.attempt(arguments)
        if raised is not None:
            return None, [raised]
        problems: list[Problem] = [
            ChangedInput(self.title, name, change)
            for name, argument in arguments.items()
            if (change := find_change(argument, given[name]))
        ]
        problems += [WroteOutside(self.title, *write) for write in copies.stray_writes()]
        if returned is None:
            problems.append(ReturnedNone(self.title))
        return returned, problems

    def attempt(self, arguments: Inputs) -> tuple[Any, Raised | None]:
        """The same unwatched, for arguments that are made for this call."""
        try:
            return self.function(arguments), None
        except Exception as error:
            return None, _raised(self.title, error)


def run_sides(
    test: Side,
    reference: Side,
    given: Inputs,
    compare_options: CompareOptions,
    layouts: Mapping[str, Placements] | None = None,
    requirements: Callable[[Any], Iterable[Problem]] = lambda actual: (),
) -> tuple[tuple[Trial, ...], Record | None]:
    """The reference's trial, the test's in each layout, and the first comparison that fails or else any."""
    expected, problems = reference.call(given)
    # A copy, in case the test function writes to the buffer that the reference returned.
    expected = trees.mapped(expected, memory.copy_tensor, is_tensor)
    trials, records = [Trial("", tuple(problems))], []
    for layout, placements in (layouts or {"given": {}}).items():
        actual, problems = test.call(given, placements)
        if actual is not None:
            problems += requirements(actual)
        if actual is not None and expected is not None:
            records.append(PairedTree.of(actual, expected, compare_options).examined(diagnose=True))
            problems += [] if records[-1].ok else [Differs(records[-1])]
        trials.append(Trial(layout, tuple(problems)))
        if problems and layout == "given":
            break
    return tuple(trials), min(records, key=lambda record: record.ok, default=None)


def find_change(after: Any, before: Any) -> Record | None:
    """The comparison of an argument with what it was before the call, if a bit has changed."""
    try:
        prepared = PairedTree.of(_watched(after), _watched(before), _UNCHANGED)
    except NoDataError:  # It was donated, as JAX allows: gone, but not changed.
        return None
    change = None if prepared.surely_passes() else prepared.examined(diagnose=False)
    return None if change is None or change.ok else change


def _watched(argument: Any) -> Any:
    """Its tensors and numbers. Other objects need not equal their own copies."""
    if is_tensor(argument):
        return argument
    leaves = trees.leaves(argument, is_tensor).items()
    return {path: leaf for path, leaf in leaves if is_tensor(leaf) or trees.is_literal(leaf)}


def _raised(side: str, error: BaseException) -> Raised:
    """With the last frames of its traceback that are not ours."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if "tensorprint/harness" not in f.filename.replace("\\", "/")]
    parts = [
        *traceback.format_list(theirs[-_MOST_FRAMES:]),
        *traceback.format_exception_only(error),
    ]
    return Raised(side, type(error).__name__, tuple("".join(parts).splitlines()[:_MOST_LINES]))
