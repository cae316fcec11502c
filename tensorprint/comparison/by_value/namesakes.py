"""Telling which tensor of the other side a name means, by the words that they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tensorprint.comparison.by_value.spelling import spelling
from tensorprint.sources.base import Source

_MOST_RIVALS = 64  # families that are weighed for one word


class Names:
    """Of one side."""

    def __init__(self, tensors: Mapping[str, Source]) -> None:
        self._tensors = tensors
        self._numbered = {spelling(name)[:2]: name for name in tensors}
        self._members: dict[tuple[str, int], list[str]] = defaultdict(list)
        for name in sorted(tensors, key=lambda name: spelling(name).numbers):
            self._members[spelling(name).family, tensors[name].size].append(name)
        self._ranks = {
            name: (nth, len(group))
            for group in self._members.values()
            for nth, name in enumerate(group)
        }
        self._words = {spelling(name).family: set(spelling(name).words) for name in tensors}
        self._families: dict[str, list[str]] = {}  # by each of their words
        for family, words in self._words.items():
            for word in words:
                self._families.setdefault(word, []).append(family)

    def meant_by(self, name: str, own: Names, held: str) -> str | None:
        """The tensor whose name fits `name`, of the side `own`, better than `held` does. It has all the
        words that they share, and more; or it only lacks some that both sides use, and `name` does not."""
        words, held_words = set(spelling(name).words), self._words[spelling(held).family]
        shared = words & held_words
        foreign = {word for word in held_words - words if word in own._families}
        families = [each for word in words - shared for each in self._with({word, *shared})]
        families += [
            each
            for each in (self._with(shared) if foreign and shared else ())
            if held_words - foreign <= self._words[each] < held_words
        ]
        rivals = {
            each: member
            for each in families
            if (member := self._member(each, own._ranks[name], held))
        }

        def likeness(family: str) -> tuple[int, int, str]:
            return len(words & self._words[family]), -len(self._words[family]), family

        return rivals[max(rivals, key=likeness)] if rivals else None

    def _with(self, words: set[str]) -> Iterable[str]:
        rarest = min((self._families.get(word, []) for word in sorted(words)), key=len)
        return (family for family in rarest[:_MOST_RIVALS] if words <= self._words[family])

    def _member(self, family: str, rank: tuple[int, int], held: str) -> str | None:
        """Of the size of `held`: the nth of so many, or else the one with its numbers."""
        size, (nth, count) = self._tensors[held].size, rank
        if len(members := self._members.get((family, size), [])) == count:
            return members[nth]
        member = self._numbered.get((family, spelling(held).numbers))
        return member if member and self._tensors[member].size == size else None
