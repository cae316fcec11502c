"""The errors that a caller's input can cause. Each is also the fitting built-in."""

from __future__ import annotations

from collections.abc import Iterable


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
    """A path leads nowhere."""


class UnreadableFileError(TensorPrintError, OSError):
    """The operating system will not let us use a file."""


class MissingExtraError(TensorPrintError, ImportError):
    """A format needs a library that is not installed."""


class NoDataError(TensorPrintError, ValueError):
    """Values were needed from a tensor that has none."""


def did_you_mean(name: str, known: Iterable[str], most: int = 1) -> str:
    """A clause that lists the near matches of `name`, or "" if there are none."""
    import difflib

    known = list(known)
    near = difflib.get_close_matches(name, known, most)
    near += [candidate for candidate in known if name in candidate and candidate not in near]
    return f"; did you mean {' or '.join(map(repr, near[:most]))}?" if near else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
