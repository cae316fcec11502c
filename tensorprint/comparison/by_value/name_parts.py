"""Splitting a tensor's name into the words for its role and the numbers for its position."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_WORD = re.compile(r"\b[A-Za-z][0-9]+\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
# Other spellings of the roles whose tensors have equal shapes, and so can be swapped by mistake.
_SYNONYMS = {
    "query": "q", "wq": "q", "key": "k", "wk": "k", "value": "v", "wv": "v",
    "out": "o", "output": "o", "wo": "o", "qkv": "q k v", "wqkv": "q k v", "kv": "k v", "qk": "q k",
    "kernel": "weight", "gamma": "weight", "scale": "weight", "beta": "bias", "variance": "var",
}  # fmt: skip


class NameParts(NamedTuple):
    """The words and the numbers in a tensor's name."""

    family: str  # the name, with a star in place of each number
    numbers: tuple[int, ...]
    labels: tuple[str, ...]  # the word before each number, in the singular
    words: tuple[str, ...]  # in lower case, with synonyms replaced


@functools.lru_cache(2**16)
def parse_name(name: str) -> NameParts:
    """Split a name into its words and numbers.

    >>> parse_name("layers.5.wq")
    NameParts(family='layers.*.wq', numbers=(5,), labels=('layer',), words=('layers', 'q'))
    """
    family = ""
    numbers = []
    labels = []
    end = 0
    for digits in re.finditer(r"[0-9]+", name):
        preceding = re.search(r"([A-Za-z]*)([^A-Za-z]*)$", name[end : digits.start()])
        assert preceding is not None
        label, separator = preceding.groups()
        # In w1, w3 and w2, a digit after a single letter names a role, and implies no order.
        if len(label) == 1 and not separator and digits.start() != _find_layer_digits(name).start():
            continue
        family += f"{name[end : digits.start()]}*"
        numbers.append(int(digits[0]))
        labels.append(label.lower().removesuffix("s"))
        end = digits.end()
    family += name[end:]
    words: list[str] = []
    for word in map(str.lower, _WORD.findall(family.replace("_", " "))):
        words += _SYNONYMS.get(word, word).split()
    return NameParts(family, tuple(numbers), tuple(labels), tuple(words))


def split_layer(name: str) -> tuple[str, int | None]:
    """Return the name with a star in place of its layer's number, and that number, if it has one."""
    if not parse_name(name).numbers:
        return name, None
    digits = _find_layer_digits(name)
    return f"{name[: digits.start()]}*{name[digits.end() :]}", int(digits[0])


def _find_layer_digits(name: str) -> re.Match[str]:
    """Find the first number that stands alone between separators, or else the first of any."""
    digits = re.search(r"(?<![^._/\[])[0-9]+(?![^._/\]])", name) or re.search(r"[0-9]+", name)
    assert digits is not None
    return digits
