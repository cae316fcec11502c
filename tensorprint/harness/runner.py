"""Calling users' functions: each on its own copy of the inputs, and watched for stray writes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorprint import trees
from tensorprint.api.paired_tree import PairedTree
from tensorprint.comparison.options import CompareOptions
from tensorprint.comparison.rules import Bitwise
from tensorprint.errors import NoDataError
from tensorprint.harness import memory
from tensorprint.reports.comparison.records import Record
from tensorprint.reports.harness.problems import (
    ChangedInput,
    Frame,
    OutputsDiffer,
    Problem,
    Raised,
    ReturnedNone,
    WroteOutside,
)
from tensorprint.reports.harness.runs import GIVEN_LAYOUT, REFERENCE_CALL, Trial
from tensorprint.sources.resolve import is_tensor

Inputs: TypeAlias = dict[str, Any]  # the arguments of a call, by name
Placements: TypeAlias = Mapping[str, memory.Placement]  # of the tensors that get another layout

_BITWISE = CompareOptions(Bitwise())
# These keep the report of an exception within one screen.
_MAX_FRAMES, _MAX_MESSAGE_LINES = 4, 30


class InputLayout(NamedTuple):
    """How the inputs lie in memory for one call of the test function."""

    name: str
    placements: Placements
    axis_orders: Mapping[str, tuple[int, ...]] = {}  # by input, if the user chose them


GIVEN_INPUT_LAYOUT = InputLayout(GIVEN_LAYOUT, {})


class Side(NamedTuple):
    """One of the two functions that are compared. It takes all its arguments as one dict."""

    name: str  # a noun phrase, such as "the test function"
    function: Callable[[Inputs], Any]

    def call(
        self, inputs: Inputs, placements: Placements | None = None
    ) -> tuple[Any, list[Problem]]:
        """Call the function on copies of `inputs`; return its result and what went wrong.

        The copies lie in buffers whose margins reveal out-of-bounds writes. `placements` gives some
        of them another memory layout.
        """
        originals = memory.collect_tensors(inputs)
        copies = memory.GuardedCopies(originals, placements=placements, fill="nan")
        arguments = memory.substitute_tensors(inputs, originals, copies.tensors)
        returned, raised = self.call_directly(arguments)
        if raised is not None:
            return None, [raised]
        problems: list[Problem] = []
        for name, argument in arguments.items():
            change = find_change(argument, inputs[name])
            if change is not None:
                problems.append(ChangedInput(self.name, name, change))
        problems += [WroteOutside(self.name, *write) for write in copies.find_stray_writes()]
        if returned is None:
            problems.append(ReturnedNone(self.name))
        return returned, problems

    def call_directly(self, arguments: Inputs) -> tuple[Any, Raised | None]:
        """Call the function on `arguments` themselves; return its result or its exception."""
        try:
            return self.function(arguments), None
        except Exception as error:
            return None, _record_exception(self.name, error)


def run_sides(
    test: Side,
    reference: Side,
    inputs: Inputs,
    compare_options: CompareOptions,
    layouts: Sequence[InputLayout] = (GIVEN_INPUT_LAYOUT,),
    check_outputs: Callable[[Any], Iterable[Problem]] = lambda actual: (),
) -> tuple[tuple[Trial, ...], Record | None]:
    """Call the reference once and the test function in each layout, and compare the results.

    Return a trial for each call, and the first comparison that fails, or else the first of all.
    """
    expected, problems = reference.call(inputs)
    # The test function might write to the very buffer that the reference returned.
    expected = trees.map_leaves(expected, memory.copy_tensor, is_tensor)
    trials = [Trial(REFERENCE_CALL, tuple(problems))]
    comparisons = []
    for layout in layouts:
        actual, problems = test.call(inputs, layout.placements)
        if actual is not None:
            problems += check_outputs(actual)
        if actual is not None and expected is not None:
            comparison = PairedTree.of(actual, expected, compare_options).examine(diagnose=True)
            comparisons.append(comparison)
            if not comparison.ok:
                problems.append(OutputsDiffer(comparison))
        trials.append(Trial(layout.name, tuple(problems), layout.axis_orders))
        if problems and layout.name == GIVEN_LAYOUT:
            break  # The other layouts would only repeat this failure.
    failures = [comparison for comparison in comparisons if not comparison.ok]
    return tuple(trials), next(iter(failures or comparisons), None)


def find_change(after: Any, before: Any) -> Record | None:
    """Compare an argument after a call with its value before; return None if no bit has changed."""
    try:
        pair = PairedTree.of(_select_comparable(after), _select_comparable(before), _BITWISE)
    except NoDataError:  # A JAX array that was donated is deleted, which is not a change.
        return None
    if pair.proves_close():
        return None
    comparison = pair.examine(diagnose=False)
    return None if comparison.ok else comparison


def _select_comparable(argument: Any) -> Any:
    """Return the tensors and literals in an argument. Other objects may not equal their own copies."""
    if is_tensor(argument):
        return argument
    leaves = trees.leaves(argument, is_tensor)
    return {
        path: leaf for path, leaf in leaves.items() if is_tensor(leaf) or trees.is_literal(leaf)
    }


def _record_exception(side_name: str, error: Exception) -> Raised:
    """Return an exception's message and the innermost frames that are outside the harness."""
    frames = [
        Frame(frame.filename, frame.lineno, frame.name, frame.line or "")
        for frame in traceback.extract_tb(error.__traceback__)
        if "tensorprint/harness" not in frame.filename.replace("\\", "/")
    ]
    # Unlike str(error), this survives an exception whose __str__ itself raises.
    message = str(traceback.TracebackException(type(error), error, None))
    message_lines = tuple(message.strip().splitlines()[:_MAX_MESSAGE_LINES])
    return Raised(side_name, type(error).__name__, message_lines, tuple(frames[-_MAX_FRAMES:]))
