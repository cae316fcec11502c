"""The limit on the kernel calls and the time that one check may spend."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PROGRESS_BAR_DELAY = 1  # seconds; a quick check shows no bar


class OutOfBudgetError(Exception):
    """The check has used up its kernel calls or its time."""


class Budget:
    """The kernel calls and the time that a check has left. There is no limit at first."""

    def __init__(self) -> None:
        self._calls_left = self._deadline = math.inf
        self._on_kernel_call: Callable[[], object] = lambda: None

    @contextmanager
    def limit(self, kernel_calls: int, seconds: float) -> Iterator[None]:
        """Start the limits, and show the calls on a progress bar in a terminal during the block."""
        from tqdm import tqdm

        self._calls_left = kernel_calls
        self._deadline = time.monotonic() + seconds
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        with tqdm(
            desc="check_kernel",
            total=kernel_calls,
            delay=_PROGRESS_BAR_DELAY,
            leave=False,
            unit=" calls",
            disable=not is_terminal,
        ) as bar:
            self._on_kernel_call = bar.update
            yield

    @contextmanager
    def reserve(self, fraction: float) -> Iterator[None]:
        """Hold back this fraction of the remaining calls and time until the block ends."""
        reserved_calls = self._calls_left * fraction
        reserved_seconds = (self._deadline - time.monotonic()) * fraction
        self._calls_left -= reserved_calls
        self._deadline -= reserved_seconds
        try:
            yield
        finally:
            self._calls_left += reserved_calls
            self._deadline += reserved_seconds

    def check_deadline(self) -> None:
        """Raise OutOfBudgetError if the time is up. Calls of the reference cost only time."""
        if time.monotonic() > self._deadline:
            raise OutOfBudgetError

    def spend_kernel_call(self) -> None:
        """Count one call of the kernel, or raise OutOfBudgetError if none is left."""
        self.check_deadline()
        if self._calls_left < 1:
            raise OutOfBudgetError
        self._calls_left -= 1
        self._on_kernel_call()
