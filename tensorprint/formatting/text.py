"""Small pieces of text that every view shares: widths, counts, shapes and users' names."""

from __future__ import annotations

from collections.abc import Iterable

from tensorprint.sources.base import Absent, Source

FIRM_SPACE = "\xa0"  # It never comes from a user, as `escaped` spells it out.


def display_width(text: str) -> int:
    """The terminal columns that `text` takes."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # Slow to import, and seldom needed.

    width: int = wcswidth(text)
    return width if width >= 0 else len(text)


def right_aligned(text: str, width: int) -> str:
    return " " * (width - display_width(text)) + text


def left_aligned(text: str, width: int) -> str:
    return text + " " * (width - display_width(text))


def escaped(text: str) -> str:
    """A user's text with nothing left in it that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def shortened(text: str, width: int) -> str:
    """`text` cut to `width` columns by dropping its middle: both ends tell things apart."""
    if display_width(text) <= width:
        return text
    keep = width - 3
    while (
        display_width(cut := f"{text[: keep - keep // 2]}...{text[len(text) - keep // 2 :]}")
        > width
    ):
        keep -= 1
    return cut


def count(number: int, separator: str = "'") -> str:
    return f"{number:,}".replace(",", separator)


def counted(number: int, noun: str, separator: str = "'") -> str:
    """A count with its noun: "1 row", "1'024 rows", "2 mismatches"."""
    plural = noun + ("es" if noun.endswith("ch") else "s")
    return f"{count(number, separator)} {noun if number == 1 else plural}"


def percent(part: int, total: int) -> str:
    """A share that reads as 0% or 100% only when it is."""
    if part in (0, total):
        return "100%" if part else "0%"
    share = 100 * part / total
    if share < 0.1:
        return f"{share:.2g}%" if share >= 1e-4 else "<0.0001%"
    return f"{share:.1f}%" if share < 99.95 else ">99.9%"


def bracketed(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def unbroken(text: str) -> str:
    """`text` with spaces that no line is folded at, so that it can be pasted."""
    return text.replace(" ", FIRM_SPACE)


def index_text(index: Iterable[object]) -> str:
    return shortened(bracketed(index), 60)


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = list(map(str, items))
    return ", ".join(texts[:most] + ["..."] * (len(texts) > most))


def shape_text(source: Source) -> str:
    if isinstance(source, Absent):
        return (
            "[?]" if source.described_shape is None else escaped(bracketed(source.described_shape))
        )
    return bracketed(source.shape)


def titled(noun: str, name: str | None) -> str:
    return noun if name is None else f'{noun} "{escaped(name)}"'
