"""Small pieces of text that every view shares: widths, counts, shapes and users' names."""

from __future__ import annotations

from collections.abc import Iterable

from tensorprint.sources.base import Absent, Source

# A space at which no line is wrapped. Users' text never holds one, because it is escaped.
FIRM_SPACE = "\xa0"


def display_width(text: str) -> int:
    """Return the number of terminal columns that `text` takes."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # Slow to import, and seldom needed.

    width: int = wcswidth(text)
    return width if width >= 0 else len(text)


def align_right(text: str, width: int) -> str:
    """Pad `text` on the left to `width` terminal columns."""
    return " " * (width - display_width(text)) + text


def align_left(text: str, width: int) -> str:
    """Pad `text` on the right to `width` terminal columns."""
    return text + " " * (width - display_width(text))


def escape_unprintable(text: str) -> str:
    """Return a user's text with escapes for the characters that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    """Cut `text` to `width` columns by dropping its middle, since names differ at both ends."""
    if display_width(text) <= width:
        return text
    for kept in range(width - 3, 0, -1):
        cut = f"{text[: kept - kept // 2]}...{text[len(text) - kept // 2 :]}"
        if display_width(cut) <= width:
            return cut
    return "..."


def format_count(number: int, separator: str = "'") -> str:
    """Return an integer with `separator` between its thousands."""
    return f"{number:,}".replace(",", separator)


def format_count_of(number: int, noun: str, separator: str = "'") -> str:
    """Return a count with its noun: "1 row", "1'024 rows", "2 mismatches"."""
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{format_count(number, separator)} {noun if number == 1 else plural}"


def format_percent(part: int, total: int) -> str:
    """Return a share as a percentage, which reads as 0% or 100% only if that is exact."""
    if part in (0, total):
        return "100%" if part else "0%"
    share = 100 * part / total
    if share < 0.1:
        return f"{share:.2g}%" if share >= 1e-4 else "<0.0001%"
    return f"{share:.1f}%" if share < 99.95 else ">99.9%"


def format_bracketed(items: Iterable[object]) -> str:
    """Return a shape or an index as `[2, 3]`."""
    return f"[{', '.join(map(str, items))}]"


def protect_spaces(text: str) -> str:
    """Return `text` with spaces at which no line is wrapped, so that it can be pasted."""
    return text.replace(" ", FIRM_SPACE)


def format_short_index(index: Iterable[object]) -> str:
    """Return an index in brackets, shortened if the rank is very high."""
    return shorten(format_bracketed(index), 60)


def join_items(items: Iterable[object], most: int = 8) -> str:
    """Join the first `most` items with commas, and add "..." if there are more."""
    texts = list(map(str, items))
    if len(texts) > most:
        texts[most:] = ["..."]
    return ", ".join(texts)


def format_shape_of(source: Source) -> str:
    """Return a tensor's shape in brackets, or "[?]" if it is unknown."""
    if not isinstance(source, Absent):
        return format_bracketed(source.shape)
    if source.described_shape is None:
        return "[?]"
    return escape_unprintable(format_bracketed(source.described_shape))


def format_title(noun: str, name: str | None) -> str:
    """Return a heading such as `Tensor "x"`, or the noun alone if there is no name."""
    return noun if name is None else f'{noun} "{escape_unprintable(name)}"'
