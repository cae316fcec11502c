"""What can go wrong in one call of a user's function, and how a report says it.

The `side` of a record names the function as a noun phrase, such as "the reference".
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import text
from tensorprint.formatting.styles import Line, Span, wrap_sentence
from tensorprint.reports.comparison import trees
from tensorprint.reports.comparison.failure import report_width
from tensorprint.reports.comparison.records import Record, Vocabulary
from tensorprint.reports.harness import specs

_BUFFER_ADVICE = (
    "If it fills an output buffer, wrap it in a function that allocates and returns that."
)


class Frame(NamedTuple):
    """One frame of a traceback."""

    filename: str
    line_number: int | None
    function: str
    source: str


class Raised(NamedTuple):
    """The function raised an exception."""

    side: str
    error_type: str
    message_lines: tuple[str, ...]
    frames: tuple[Frame, ...]  # the innermost ones in the user's code

    def describe_error(self) -> str:
        """Return the exception's type and the first line of its message."""
        return ": ".join([self.error_type, *self.message_lines[:1]])


class ChangedInput(NamedTuple):
    """The function changed an input that it should only read."""

    side: str
    name: str
    change: Record  # the comparison of the input after the call with the input before it


class WroteOutside(NamedTuple):
    """The function wrote outside an input's elements. `memory.StrayWrite` explains the fields."""

    side: str
    name: str
    where: Literal["before", "between", "after"]
    distance: int
    elements: int


class ReturnedNone(NamedTuple):
    side: str


class OutputsDiffer(NamedTuple):
    comparison: Record


class OutputsBreakSpecs(NamedTuple):
    """The outputs do not have the names, dtypes or shapes that `output_specs` requires."""

    rows: tuple[specs.SpecRow, ...]


class WrongLayout(NamedTuple):
    """An output does not have the axis order that `result_layout` requires."""

    path: str | None  # None if the function returns a single tensor
    actual_order: tuple[int, ...]
    required_order: tuple[int, ...]


Problem: TypeAlias = (
    Raised
    | ChangedInput
    | WroteOutside
    | ReturnedNone
    | OutputsDiffer
    | OutputsBreakSpecs
    | WrongLayout
)


def format_problem(problem: Problem, config: TensorPrintConfig, words: Vocabulary) -> list[Line]:
    """Return the part of a report that describes one problem."""
    match problem:
        case Raised():
            return format_exception(problem, config)
        case ChangedInput():
            advice = format_sentence(_BUFFER_ADVICE, config)
            return [*format_changed_input(problem, config, words), [], *advice]
        case WroteOutside(side=side):
            return format_sentence(f"{_capitalize(side)} {describe_stray_write(problem)}.", config)
        case ReturnedNone(side):
            return format_sentence(f"{_capitalize(side)} returned None. {_BUFFER_ADVICE}", config)
        case OutputsDiffer(comparison):
            return trees.report(comparison, config, words)
        case OutputsBreakSpecs(rows):
            title = format_sentence("The test function's outputs do not fit output_specs:", config)
            return title + specs.report(rows, config)
        case WrongLayout(path, actual, required):
            result = "The result" if path is None else f"Result {path}"
            return format_sentence(
                f"{result} has the layout {actual}, where result_layout requires {required}.",
                config,
            )


def format_exception(raised: Raised, config: TensorPrintConfig) -> list[Line]:
    """Return the exception's message, followed by its traceback."""
    lines = format_sentence(f"{_capitalize(raised.side)} raised {raised.describe_error()}", config)
    for message_line in raised.message_lines[1:]:
        lines += _format_indented(message_line, 2, config)
    for frame in raised.frames:
        place = f'File "{frame.filename}", line {frame.line_number}, in {frame.function}'
        lines += _format_indented(place, 2, config)
        if frame.source:
            lines += _format_indented(frame.source, 4, config)
    return lines


def format_changed_input(
    problem: ChangedInput, config: TensorPrintConfig, words: Vocabulary
) -> list[Line]:
    """Return the comparison of an input after the call with the same input before it."""
    title = (
        f"{_capitalize(problem.side)} changed its input {problem.name!r} (actual is after the call,"
        " expected before):"
    )
    return format_sentence(title, config) + trees.report(problem.change, config, words)


def describe_stray_write(write: WroteOutside) -> str:
    """Return a phrase that starts with "wrote outside"."""
    distance = text.format_count(write.distance)
    places = {
        "before": f"up to {distance} before its start",
        "between": f"in the gaps that its strides leave, the first at offset {distance}",
        "after": f"up to {distance} past its end",
    }
    elements = text.format_count_of(write.elements, "element")
    return f"wrote outside {write.name}: {elements}, {places[write.where]}"


def format_sentence(sentence: str, config: TensorPrintConfig) -> list[Line]:
    """Return the sentence with control characters escaped, wrapped to the width of the report."""
    return wrap_sentence("", text.escape_unprintable(sentence), report_width(config))


def _format_indented(content: str, indent: int, config: TensorPrintConfig) -> list[Line]:
    """Return indented lines. A line that fits keeps its own spacing, which may align a caret."""
    content, width = text.escape_unprintable(content), report_width(config) - indent
    fits = text.display_width(content) <= width
    lines = [[Span(content)]] if fits else wrap_sentence("", content, width)
    return [[Span(" " * indent), *line] for line in lines]


def _capitalize(phrase: str) -> str:
    """Unlike `str.capitalize`, this keeps the capitals in "ONNX Runtime"."""
    return phrase[:1].upper() + phrase[1:]
