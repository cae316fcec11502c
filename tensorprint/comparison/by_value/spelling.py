"""What a tensor's name says: the words for its role, and the numbers for its place."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_WORD = re.compile(r"\b[A-Za-z][0-9]+\b|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
# The words for the roles whose tensors have one shape, and so get swapped.
_SYNONYMS = {
    "query": "q", "wq": "q", "key": "k", "wk": "k", "value": "v", "wv": "v",
    "out": "o", "output": "o", "wo": "o", "qkv": "q k v", "wqkv": "q k v", "kv": "k v", "qk": "q k",
    "kernel": "weight", "gamma": "weight", "scale": "weight", "beta": "bias", "variance": "var",
}  # fmt: skip


class Spelling(NamedTuple):
    family: str  # the name, with a star for each of its numbers
    numbers: tuple[int, ...]
    labels: tuple[str, ...]  # the word before each number
    words: tuple[str, ...]


@functools.lru_cache(2**16)
def spelling(name: str) -> Spelling:
    family, numbers, labels, end = "", [], [], 0
    for digits in re.finditer(r"[0-9]+", name):
        before = re.search(r"([A-Za-z]*)([^A-Za-z]*)$", name[end : digits.start()])
        assert before is not None
        # As in w1, w3 and w2, a digit on one letter names a role, and gives no order.
        if len(before[1]) == 1 and not before[2] and digits.start() != _layer_digits(name).start():
            continue
        family += f"{name[end : digits.start()]}*"
        numbers.append(int(digits[0]))
        labels.append(before[1].lower().removesuffix("s"))
        end = digits.end()
    family += name[end:]
    words = (each.lower() for each in _WORD.findall(family.replace("_", " ")))
    meant = tuple(each for word in words for each in _SYNONYMS.get(word, word).split())
    return Spelling(family, tuple(numbers), tuple(labels), meant)


def _layer_digits(name: str) -> re.Match[str]:
    digits = re.search(r"(?<![^._/\[])[0-9]+(?![^._/\]])", name) or re.search(r"[0-9]+", name)
    assert digits is not None
    return digits


def layer_of(name: str) -> tuple[str, int | None]:
    """The name with a star for its layer's number, and that number."""
    if not spelling(name).numbers:
        return name, None
    digits = _layer_digits(name)
    return f"{name[: digits.start()]}*{name[digits.end() :]}", int(digits[0])
