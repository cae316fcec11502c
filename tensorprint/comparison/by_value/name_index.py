"""Finding the tensor of one checkpoint whose name shares the most words with a name in another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tensorprint.comparison.by_value.name_parts import parse_name
from tensorprint.sources.base import Source

_MAX_CANDIDATES = 64  # families that are examined for one word, so that the cost stays linear


class NameIndex:
    """The names of one checkpoint, indexed by their words.

    A family is a name without its numbers, such as `layers.*.q_proj`.
    """

    def __init__(self, tensors: Mapping[str, Source]) -> None:
        self._tensors = tensors
        self._by_numbers: dict[tuple[str, tuple[int, ...]], str] = {}
        self._words_of_family: dict[str, set[str]] = {}
        for name in tensors:
            family, numbers, _, words = parse_name(name)
            self._by_numbers[family, numbers] = name
            self._words_of_family[family] = set(words)
        self._families_with_word: dict[str, list[str]] = {}
        for family, family_words in self._words_of_family.items():
            for word in family_words:
                self._families_with_word.setdefault(word, []).append(family)
        # The members of each family that have one size, in the order of their numbers.
        self._members: dict[tuple[str, int], list[str]] = defaultdict(list)
        for name in sorted(tensors, key=lambda name: parse_name(name).numbers):
            self._members[parse_name(name).family, tensors[name].size].append(name)
        # For each name: its position among those members, and their number.
        self._ranks = {
            name: (position, len(members))
            for members in self._members.values()
            for position, name in enumerate(members)
        }

    def find_better_fit(self, name: str, name_side: NameIndex, current: str) -> str | None:
        """Return a tensor of this checkpoint whose name fits `name` better than `current` does.

        `name` belongs to the other checkpoint, whose index is `name_side`. There are two ways to
        fit better:

        - It shares one more word with `name`. For `attn.k`, `attn.k_proj` beats `attn.v_proj`.
        - It lacks a word of `current` that the other checkpoint uses, but not in `name`. For
          `attn.q`, `attn.q_proj` beats `attn.q_proj_norm` if the other side has `attn.q_norm` too.
        """
        words = set(parse_name(name).words)
        current_words = self._words_of_family[parse_name(current).family]
        shared = words & current_words
        families = [
            family for word in words - shared for family in self._families_with({word, *shared})
        ]
        misfits = {word for word in current_words - words if word in name_side._families_with_word}
        if misfits and shared:
            families += [
                family
                for family in self._families_with(shared)
                if current_words - misfits <= self._words_of_family[family] < current_words
            ]
        candidates = {
            family: member
            for family in families
            if (member := self._find_member(family, name_side._ranks[name], current))
        }

        def score(family: str) -> tuple[int, int, str]:
            family_words = self._words_of_family[family]
            return len(words & family_words), -len(family_words), family

        return candidates[max(candidates, key=score)] if candidates else None

    def _families_with(self, words: set[str]) -> Iterable[str]:
        """Return the families whose names contain all of `words`."""
        shortest = min((self._families_with_word.get(word, []) for word in sorted(words)), key=len)
        candidates = shortest[:_MAX_CANDIDATES]
        return (family for family in candidates if words <= self._words_of_family[family])

    def _find_member(self, family: str, rank: tuple[int, int], current: str) -> str | None:
        """Return the member of `family` that could take the place of `current`.

        It has as many elements as `current`. `rank` is (position, count) of the other checkpoint's
        name within its own family. If `family` has that many members, the one at that position is
        chosen, and otherwise the one whose name has the same numbers as `current`.
        """
        size = self._tensors[current].size
        position, count = rank
        members = self._members.get((family, size), [])
        if len(members) == count:
            return members[position]
        member = self._by_numbers.get((family, parse_name(current).numbers))
        return member if member and self._tensors[member].size == size else None
