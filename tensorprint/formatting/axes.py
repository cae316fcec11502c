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
    """A tensor's shape, the names of its axes, and which two are shown as rows and columns."""

    shape: Shape
    names: tuple[str | None, ...]
    plane: tuple[int, int] | None = None  # the axes of the rows and columns; None for the last two

    @classmethod
    def of(
        cls, shape: Shape, config: TensorPrintConfig, own: Sequence[str | None] | None = None
    ) -> Axes:
        """Build the axes from the options `dims` and `plane`, or else the tensor's `own` names."""
        if config.dims is not None and len(config.dims) != len(shape):
            raise BadValueError(
                f"dims names {len(config.dims)} axes"
                f" ({text.escape_unprintable(' '.join(config.dims))}), but shape {list(shape)} has {len(shape)}"
            )
        axes = cls(shape, tuple(config.dims or own or [None] * len(shape)))
        if config.plane is None:
            return axes
        rows, columns = (axes.find_axis(axis, "plane") for axis in config.plane)
        if rows == columns:
            raise BadValueError(f"plane={config.plane} names one axis twice")
        return axes._replace(plane=(rows, columns))

    @property
    def drawn(self) -> tuple[int, ...]:
        """The axis of the rows and the axis of the columns. A vector has only the second."""
        return self.plane or tuple(range(len(self.shape))[-2:])

    @property
    def outer(self) -> tuple[int, ...]:
        """The axes that are not drawn. Each index into them picks one slice."""
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.drawn)

    def skip_unit_axes(self) -> Axes:
        """Return a copy whose rows and columns are the last two axes that are longer than 1.

        A `plane` that is already set is kept.
        """
        if self.plane is not None or len(self.shape) < 2:
            return self
        *_, rows, columns = sorted(range(len(self.shape)), key=lambda axis: self.shape[axis] > 1)
        return self._replace(plane=(rows, columns))

    def find_axis(self, axis: int | str, option: str) -> int:
        """Return the number of an axis that the user gave in `option` by name or by number."""
        rank = len(self.shape)
        if isinstance(axis, str) and axis in self.names:
            return self.names.index(axis)
        if isinstance(axis, int) and -rank <= axis < rank:
            return axis % rank
        message = f"{option}= has axis {axis!r}, which shape {list(self.shape)} lacks"
        if names := [name for name in self.names if name]:
            message += f"; the axes are {', '.join(names)}"
        elif isinstance(axis, str):
            message += "; name the axes with dims="
        raise BadIndexError(text.escape_unprintable(message))

    def to_positional(self, index: Any, option: str, default: object) -> Any:
        """Turn an index by axis, such as {"head": 3}, into a tuple. Return any other unchanged.

        Axes that it leaves out get `default`. `option` names the argument in an error message.
        """
        if not isinstance(index, Mapping):
            return index
        entries = {self.find_axis(axis, option): entry for axis, entry in index.items()}
        return tuple(entries.get(axis, default) for axis in range(len(self.shape)))

    def label(self, axis: int) -> str:
        """Return the name of an axis, or "axis 2" if it has none."""
        return text.escape_unprintable(self.names[axis] or f"axis {axis}")

    def format_index(self, entries: Iterable[object]) -> str:
        """Return a shape or an index with the names of the axes, as in `[batch 2, head 8]`."""
        pairs = zip(self.names, entries, strict=False)
        return text.escape_unprintable(
            text.format_bracketed(f"{name} {entry}" if name else entry for name, entry in pairs)
        )


def drop_unfit_axis_options(
    config: TensorPrintConfig, shape: Shape, own: Sequence[str | None] | None = None
) -> TensorPrintConfig:
    """Return `config` without a `dims` or `plane` that does not fit this shape.

    When one call covers several tensors, those options are meant only for the tensors they fit.
    """
    if config.dims is not None and len(config.dims) != len(shape):
        config = dataclasses.replace(config, dims=None)
    try:
        Axes.of(shape, config, own)
    except TensorPrintError:
        return dataclasses.replace(config, plane=None)
    return config
