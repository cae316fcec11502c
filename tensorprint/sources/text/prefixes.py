"""What a log writes at the start of each line."""

from __future__ import annotations

import re

from tensorprint.sources.text.words import NUMBER

LONGEST = 300  # characters
_MOST_WORDS = 24
# A clock with any date before it, or a simulator's time. Only these digits may vary by line:
# another rank's or another tensor's lines must not pass for this one's.
TIME = (
    r"(?:\d{2,4}[-/.]\d\d[-/.]\d{2,4}[T ,_]{1,2}|(?<=[IWEF])\d{4} )?\d\d?:\d\d:\d\d(?:[.,]\d+)?"
    r"|(?<![\w.])\d+(?:\.\d+)? ?[fpnum]?s\b|(?<=@)\d+|(?<=@ )\d+"
)
_PARTS = re.compile(rf"({TIME})|([ \t]+)|(\w+?(?=\d{{4}} )|\w+|.)", re.ASCII)
_WORD = re.compile(rf"[ \t]*(?:{TIME}|\S)+", re.ASCII)
_STARTS_WITH_NUMBER = re.compile(rf"\s*{NUMBER}(?:[\s,]|$)", re.ASCII)


def pattern_of(prefix: str) -> str:
    """Matches `prefix` as it would stand at another time."""
    parts = []
    for time, space, other in _PARTS.findall(prefix):
        if time:
            parts.append("[ ]*" + re.sub(r"\d+", r"\\d+", re.escape(time)))
        else:
            parts.append(r"[ \t]*" if space else re.escape(other))
    return "".join(parts)


def stripped(text: str, head: str) -> str:
    """`text` without the words that its lines share with the start of `head`."""
    if not head.strip() or _STARTS_WITH_NUMBER.match(head):
        return text
    pattern = ""
    for word in reversed(_WORD.findall(head[:LONGEST])[:_MOST_WORDS]):
        if pattern or not _STARTS_WITH_NUMBER.match(word):
            # A number counts only with the word after it, since it may be the line's first value.
            rest = pattern if _STARTS_WITH_NUMBER.match(word) else f"(?:{pattern})?"
            pattern = pattern_of(word) + r"(?:(?<!\w)|(?!\w))" + rest
    return re.sub(rf"\n{pattern}", "\n", text, flags=re.ASCII)
