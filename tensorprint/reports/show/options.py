"""The arguments of `show` that are not print options, and the size of one screen."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from tensorprint.config import TensorPrintConfig

HEIGHT = 24  # lines for one tensor
WIDTH = 100  # columns, where the output is not a terminal
LIMITS = ("slice_limit", "row_limit", "col_limit")
_DEFAULTS = TensorPrintConfig()


class ShowOptions(NamedTuple):
    """Which part of a tensor the caller asked to see."""

    at: Any = None
    around: Any = None
    top: int | None = None
    given: Collection[str] = ()  # the print options that the call named

    @property
    def has_window(self) -> bool:
        """Whether the caller chose a part with `at` or `around`."""
        return self.at is not None or self.around is not None

    def sets(self, config: TensorPrintConfig, *names: str) -> bool:
        """Return whether the user set any of these print options. `show` chooses the others."""
        return any(
            name in self.given or getattr(config, name) != getattr(_DEFAULTS, name)
            for name in names
        )
