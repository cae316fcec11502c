"""The names of a tensor's axes, and which two of them make the rows and the columns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadIndexError, BadValueError, TensorPrintError
from tensorprint.formatting import text
from tensorprint.nditer import Shape


class Axes(NamedTuple):
    shape: Shape
    names: tuple[str | None, ...]
    plane: tuple[int, int] | None = None  # None for the last two

    @classmethod
    def of(
        cls, shape: Shape, config: TensorPrintConfig, own: Sequence[str | None] | None = None
    ) -> Axes:
        """By the options, or else the tensor's `own` names."""
        if config.dims is not None and len(config.dims) != len(shape):
            raise BadValueError(
                f"dims names {len(config.dims)} axes"
                f" ({text.escaped(' '.join(config.dims))}), but shape {list(shape)} has {len(shape)}"
            )
        axes = cls(shape, tuple(config.dims or own or [None] * len(shape)))
        if config.plane is None:
            return axes
        rows, columns = (axes.number(axis, "plane") for axis in config.plane)
        if rows == columns:
            raise BadValueError(f"plane={config.plane} names one axis twice")
        return axes._replace(plane=(rows, columns))

    @property
    def drawn(self) -> tuple[int, ...]:
        """The axes of the rows, if it has any, and of the columns."""
        return self.plane or tuple(range(len(self.shape))[-2:])

    @property
    def outer(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.drawn)

    def number(self, axis: int | str, option: str) -> int:
        rank = len(self.shape)
        if isinstance(axis, str) and axis in self.names:
            return self.names.index(axis)
        if isinstance(axis, int) and -rank <= axis < rank:
            return axis % rank
        known = [name for name in self.names if name]
        hint = (
            f"; the axes are {', '.join(known)}"
            if known
            else "; name the axes with dims=" * isinstance(axis, str)
        )
        raise BadIndexError(
            text.escaped(f"{option}= has axis {axis!r}, which shape {list(self.shape)} lacks{hint}")
        )

    def positional(self, given: Any, option: str, default: object) -> Any:
        """An index that may be given by axis, as in {"head": 3}, as a plain one."""
        if not isinstance(given, Mapping):
            return given
        entries = {self.number(axis, option): entry for axis, entry in given.items()}
        return tuple(entries.get(axis, default) for axis in range(len(self.shape)))

    def label(self, axis: int) -> str:
        return text.escaped(self.names[axis] or f"axis {axis}")

    def spelled(self, entries: Iterable[object]) -> str:
        """A shape or an index, with the names: `[batch 2, head 8]`."""
        pairs = zip(self.names, entries, strict=False)
        return text.escaped(
            text.bracketed(f"{name} {entry}" if name else entry for name, entry in pairs)
        )


def fitting(
    config: TensorPrintConfig, shape: Shape, own: Sequence[str | None] | None = None
) -> TensorPrintConfig:
    """For one tensor of many: without the names or the plane that do not fit it."""
    if config.dims is not None and len(config.dims) != len(shape):
        config = dataclasses.replace(config, dims=None)
    try:
        Axes.of(shape, config, own)
    except TensorPrintError:
        return dataclasses.replace(config, plane=None)
    return config
