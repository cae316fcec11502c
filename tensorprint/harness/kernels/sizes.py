"""The named sizes, such as M and N, from which a user's function builds a kernel's inputs.

The check varies these sizes, and this module says which values it may try.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tensorprint.descriptor import to_integers
from tensorprint.errors import BadValueError

Sizes: TypeAlias = Mapping[str, int]
_MAX_ALIGNMENT = 16  # elements; no vector load or tensor core needs more
_MAX_LISTED_VALUES = 12  # From a longer list or range, only a sample is tried.


class SizeChoices(NamedTuple):
    """The user's `sizes=`, and the other values that the check may try for them."""

    given: Sizes  # the values of the first check
    listed: Mapping[str, Sequence[int]]  # for a size given as a list or a range, its only values
    # If True, the other sizes stay as aligned as their given values. A kernel may crash on a size
    # that it was not written for.
    keeps_alignment: bool

    @classmethod
    def parse(cls, sizes: Mapping[str, Any], *, keeps_alignment: bool) -> SizeChoices:
        """Validate the user's `sizes=`, in which each value is an integer, a list or a range."""
        given: dict[str, int] = {}
        listed: dict[str, Sequence[int]] = {}
        for name, size in sizes.items():
            values: Sequence[int]
            if isinstance(size, range):
                values = listed[name] = size  # It may be too long to turn into a list.
            elif isinstance(size, list | tuple):
                values = listed[name] = to_integers("sizes", size)
            else:
                values = to_integers("sizes", [size])
            if not values or min(values[-1], *values[:_MAX_LISTED_VALUES]) < 0:
                raise BadValueError(
                    f"size {name!r} is {size!r}; give one or more values, of 0 or more"
                )
            given[name] = values[0]
        return cls(given, listed, keeps_alignment)

    def get_step(self, name: str) -> int:
        """Return the number that every value tried for this size is a multiple of."""
        if name in self.listed:
            return math.gcd(*self.listed[name][:_MAX_LISTED_VALUES]) or 1
        return math.gcd(self.given[name], _MAX_ALIGNMENT) if self.keeps_alignment else 1

    def allows(self, name: str, value: int) -> bool:
        """Return whether the check may try this value for the size."""
        if name in self.listed:
            return value in self.listed[name]
        return value == self.given[name] or (value > 0 and value % self.get_step(name) == 0)

    def sample_listed(self, name: str) -> list[int]:
        """Return all values of a short list, or the first two and an even sample of a long one."""
        values = self.listed[name]
        last = len(values) - 1
        positions = [
            round(count * last / (_MAX_LISTED_VALUES - 1)) for count in range(_MAX_LISTED_VALUES)
        ]
        return list(dict.fromkeys([*values[:2], *(values[position] for position in positions)]))
