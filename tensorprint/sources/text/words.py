"""What every form shares: how a number is spelt, the limits, and the wording of a refusal."""

from __future__ import annotations

import re
from typing import NamedTuple

from tensorprint.dtypes import DType
from tensorprint.errors import BadValueError
from tensorprint.nditer import Shape

MOST_CHARACTERS = 2**28  # Text is held whole, and parsing needs several times its size.
MOST_ELEMENTS = MOST_CHARACTERS // 2  # as many as that could spell out
_LONGEST_QUOTE = 40  # characters

DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_SPECIAL = r"(?i:inf(?:inity)?|nan(?:\(\w*\))?)"  # MSVC and XLA add a payload: nan(ind)
HEX_FLOAT = r"0[xX][0-9a-fA-F]+(?:\.[0-9a-fA-F]*)?[pP][+-]?\d+"
HEX = r"0[xX][0-9a-fA-F]+"
SIZE = rf"(?:{HEX_FLOAT}|{DECIMAL}|{_SPECIAL})"
NUMBER = rf"(?:{HEX}(?![.\w])|[+-]?{SIZE}(?:j|[+-]{SIZE}j)?|(?i:true|false))"
ELLIPSIS = re.compile(r"\.\.\.|…")


class Cells(NamedTuple):
    """A tensor's numbers in row-major order, parted by white space and still on their lines."""

    text: str
    line: int  # the number of the first

    def line_of(self, word: str) -> int:
        found = re.search(rf"(?<!\S){re.escape(word)}(?!\S)", self.text)
        return self.line + self.text.count("\n", 0, found.start() if found else 0)


class Found(NamedTuple):
    """One tensor, as a form has cut it out of a text."""

    cells: Cells
    shape: Shape
    rest: str  # the text that follows it
    dtype: DType | None = None  # if the text names one


class ParseError(BadValueError):
    """A text cannot be read as a tensor, because of something on a certain line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)

    def __str__(self) -> str:
        line, cause = self.args
        return f"line {line}: {cause}"


def refusal(line: int, cause: str) -> BadValueError:
    return ParseError(line, cause)


def elided(line: int) -> BadValueError:
    return refusal(
        line,
        "the text is elided with '...', so values are missing; print it in full, as with"
        " np.set_printoptions(threshold=sys.maxsize), torch.set_printoptions(profile='full')"
        " or tensorprint's --all",
    )


def several(first: int, second: int) -> BadValueError:
    return refusal(
        second,
        f"these numbers are no part of the tensor at line {first}, so there may be several; keep one",
    )


def quoted(word: str) -> str:
    return repr(word if len(word) <= _LONGEST_QUOTE else f"{word[:_LONGEST_QUOTE]}[cut]")
