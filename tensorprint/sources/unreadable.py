"""The stand-in for a tensor whose values could not be read. Printing must not crash a program."""

from tensorprint.errors import first_line
from tensorprint.sources.base import Absent, Source


def mark_unreadable(source: Source, error: Exception) -> Absent:
    """Return a tensor of the same shape and type with no values, and `error` as the reason."""
    reason = f"reading them failed: {first_line(error)}"
    return Absent(source.shape, source.dtype, reason, device=source.device)
