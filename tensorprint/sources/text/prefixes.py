"""Recognising and removing the prefix, such as a time stamp, that a log writes on each line."""

from __future__ import annotations

import re

from tensorprint.sources.text.tokens import NUMBER

MAX_LENGTH = 300  # the characters in a prefix
_MAX_WORDS = 24
# A time of day with an optional date, or a simulator's time. Only these digits may vary from line to
# line, so that the lines of another rank or tensor are not taken for this one's.
TIME = (
    r"(?:\d{2,4}[-/.]\d\d[-/.]\d{2,4}[T ,_]{1,2}|(?<=[IWEF])\d{4} )?\d\d?:\d\d:\d\d(?:[.,]\d+)?"
    r"|(?<![\w.])\d+(?:\.\d+)? ?[fpnum]?s\b|(?<=@)\d+|(?<=@ )\d+"
)
_PARTS = re.compile(rf"({TIME})|([ \t]+)|(\w+?(?=\d{{4}} )|\w+|.)", re.ASCII)
_WORD = re.compile(rf"[ \t]*(?:{TIME}|\S)+", re.ASCII)
_STARTS_WITH_NUMBER = re.compile(rf"\s*{NUMBER}(?:[\s,]|$)", re.ASCII)


def to_pattern(prefix: str) -> str:
    """Return a regular expression that matches `prefix` with any time stamp in place of its own."""
    parts = []
    for time, space, other in _PARTS.findall(prefix):
        if time:
            parts.append("[ ]*" + re.sub(r"\d+", r"\\d+", re.escape(time)))
        else:
            parts.append(r"[ \t]*" if space else re.escape(other))
    return "".join(parts)


def strip_prefixes(text: str, head: str) -> str:
    """Remove from each line of `text`, after the first, the leading words that it shares with
    `head`.
    """
    if not head.strip() or _STARTS_WITH_NUMBER.match(head):
        return text
    pattern = ""
    for word in reversed(_WORD.findall(head[:MAX_LENGTH])[:_MAX_WORDS]):
        if pattern or not _STARTS_WITH_NUMBER.match(word):
            # A number counts only with the word after it, since it may be the line's first value.
            rest = pattern if _STARTS_WITH_NUMBER.match(word) else f"(?:{pattern})?"
            pattern = to_pattern(word) + r"(?:(?<!\w)|(?!\w))" + rest
    return re.sub(rf"\n{pattern}", "\n", text, flags=re.ASCII)
