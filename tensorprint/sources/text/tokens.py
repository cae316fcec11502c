"""What all the text parsers share: the spelling of numbers, size limits, records and errors."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorprint.dtypes import DType
from tensorprint.errors import BadValueError
from tensorprint.nditer import Shape

MAX_CHARACTERS = 2**28  # Text is held whole, and parsing needs several times its size.
MAX_ELEMENTS = MAX_CHARACTERS // 2  # Each takes at least a digit and a separator.
_MAX_QUOTE = 40  # characters

DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_SPECIAL = r"(?i:inf(?:inity)?|nan(?:\(\w*\))?)"  # MSVC and XLA add a payload: nan(ind)
HEX_FLOAT = r"0[xX][0-9a-fA-F]+(?:\.[0-9a-fA-F]*)?[pP][+-]?\d+"
HEX = r"0[xX][0-9a-fA-F]+"
UNSIGNED = rf"(?:{HEX_FLOAT}|{DECIMAL}|{_SPECIAL})"
NUMBER = rf"(?:{HEX}(?![.\w])|[+-]?{UNSIGNED}(?:j|[+-]{UNSIGNED}j)?|(?i:true|false))"
ELLIPSIS = re.compile(r"\.\.\.|…")


class Cells(NamedTuple):
    """A tensor's numbers in row-major order, separated by white space and on their original lines."""

    text: str
    line: int  # the number of the first line

    def find_line(self, word: str) -> int:
        """Return the number of the first line on which `word` appears."""
        match = re.search(rf"(?<!\S){re.escape(word)}(?!\S)", self.text)
        return self.line + self.text.count("\n", 0, match.start() if match else 0)


class TensorText(NamedTuple):
    """One tensor that has been cut out of a text, with its numbers not yet converted."""

    cells: Cells
    shape: Shape
    rest: str  # the text that follows it
    dtype: DType | None = None  # the dtype that the text names, if any


class ParseError(BadValueError):
    """A text cannot be read as a tensor, because of something on a certain line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)

    def __str__(self) -> str:
        line, cause = self.args
        return f"line {line}: {cause}"


def elision_error(line: int) -> ParseError:
    """Build the error for a text in which "..." stands for some of the values."""
    return ParseError(
        line,
        "the text is elided with '...', so values are missing; print it in full, as with"
        " np.set_printoptions(threshold=sys.maxsize), torch.set_printoptions(profile='full')"
        " or tensorprint's --all",
    )


def several_tensors_error(first: int, second: int) -> ParseError:
    """Build the error for numbers on line `second` that are outside the tensor on line `first`."""
    return ParseError(
        second,
        f"these numbers are no part of the tensor at line {first}, so there may be several; keep one",
    )


def quote(word: str) -> str:
    """Quote a word for an error message, and shorten it if it is long."""
    return repr(word if len(word) <= _MAX_QUOTE else f"{word[:_MAX_QUOTE]}[cut]")
