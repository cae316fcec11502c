"""The errors that a caller's input can cause. Each also subclasses the matching built-in."""

from __future__ import annotations

import re
from collections.abc import Iterable

# The least similarity of a suggested name. One wrong letter in four gives 0.75.
_MIN_SIMILARITY = 0.72
# A shorter name occurs inside other names by chance.
_MIN_SUBSTRING_LENGTH = 3
_MAX_QUOTED_LENGTH = 200  # characters


class TensorPrintError(Exception):
    """Something that the caller passed cannot be used. The message says what and why."""


class BadValueError(TensorPrintError, ValueError):
    """An argument has the right type and a wrong value."""


class BadTypeError(TensorPrintError, TypeError):
    """An argument has the wrong type, or is not an argument at all."""


class BadIndexError(TensorPrintError, IndexError):
    """An index does not fit the tensor."""


class BadFileError(TensorPrintError, ValueError):
    """A file is damaged, unsafe or not what its name says."""


class NeedsPickleError(BadFileError):
    """A file holds Python objects in place of tensors."""


class UnknownNameError(TensorPrintError, KeyError):
    """An archive has no tensor of that name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would wrap the sentence in quotes.


class MissingFileError(TensorPrintError, FileNotFoundError):
    """No file exists at a path."""


class UnreadableFileError(TensorPrintError, OSError):
    """The operating system refuses to read or write a file."""


class MissingExtraError(TensorPrintError, ImportError):
    """A format needs a library that is not installed."""


class NoDataError(TensorPrintError, ValueError):
    """Values were needed from a tensor that has none."""


def did_you_mean(name: str, known: Iterable[str], most: int = 1) -> str:
    """Return a clause that suggests up to `most` known names near `name`, or "" if none is near."""
    import difflib

    # Leading dashes are dropped, because they would make any two short flags look alike.
    stem = name.lstrip("-").lower()
    by_stem = {candidate.lstrip("-").lower(): candidate for candidate in known}
    near = difflib.get_close_matches(stem, by_stem, most, cutoff=_MIN_SIMILARITY)
    if len(stem) >= _MIN_SUBSTRING_LENGTH:
        at_word_start = re.compile(rf"(?<![a-z]){re.escape(stem)}")
        near += [other for other in by_stem if other not in near and at_word_start.search(other)]
    if not near:
        return ""
    suggestions = " or ".join(repr(by_stem[other]) for other in near[:most])
    return f"; did you mean {suggestions}?"


def first_line(error: BaseException) -> str:
    """Return the first line of another library's error, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:_MAX_QUOTED_LENGTH] or type(error).__name__
