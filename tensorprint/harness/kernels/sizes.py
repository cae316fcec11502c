"""The sizes from which a function makes a kernel's inputs, and the values that each may take."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorprint.descriptor import integers
from tensorprint.errors import BadValueError

Sizes: TypeAlias = Mapping[str, int]
_MOST_ALIGNMENT = 16  # elements: no vector load or tensor core needs more
_MOST_LISTED = 12  # values of one size that are tried in turn


class SizeChoices(NamedTuple):
    given: Sizes
    listed: Mapping[str, Sequence[int]]  # the only values of the sizes that were given as lists
    keeps_alignment: bool  # of the others: a kernel may crash on sizes that it was not written for

    @classmethod
    def checked(cls, sizes: Mapping[str, Any], *, keeps_alignment: bool) -> SizeChoices:
        given, listed = {}, {}
        for name, size in sizes.items():
            is_listed = isinstance(size, list | tuple | range)
            values = (
                size
                if isinstance(size, range)
                else integers("sizes", size if is_listed else [size])
            )
            if not values or min(values[0], values[-1], *values[:_MOST_LISTED]) < 0:
                raise BadValueError(
                    f"size {name!r} is {size!r}; give one or more values, of 0 or more"
                )
            given[name] = values[0]
            if is_listed:
                listed[name] = values
        return cls(given, listed, keeps_alignment)

    def step(self, name: str) -> int:
        """What every value that is tried is a multiple of."""
        if name in self.listed:
            return math.gcd(*self.listed[name][:_MOST_LISTED]) or 1
        return math.gcd(self.given[name], _MOST_ALIGNMENT) if self.keeps_alignment else 1

    def allows(self, name: str, size: int) -> bool:
        if name in self.listed:
            return size in self.listed[name]
        return size == self.given[name] or (size > 0 and size % self.step(name) == 0)

    def some_listed(self, name: str) -> list[int]:
        """All of a short list; of a long one, values from its start to its end."""
        values = self.listed[name]
        places = (
            round(nth * (len(values) - 1) / (_MOST_LISTED - 1)) for nth in range(_MOST_LISTED)
        )
        return list(dict.fromkeys([*values[:2], *(values[place] for place in places)]))


def sizes_text(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
