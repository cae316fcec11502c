"""Printing a tensor's values, or its descriptor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO, Any, SupportsIndex

from tensorprint.api.calls import ignore_caller_settings, parse_named_call, resolve_file, write
from tensorprint.config import TensorPrintConfig
from tensorprint.descriptor import Layout, to_integers
from tensorprint.dtypes import info
from tensorprint.formatting.descriptor import describe_layout, find_layout
from tensorprint.formatting.styles import wants_color
from tensorprint.formatting.table import Table, write_table_text
from tensorprint.nditer import column_major_strides
from tensorprint.sources.resolve import as_source


class TensorDescriptor(Layout):
    """A dtype, lengths and strides (in elements; row-major by default).

    >>> padded = TensorDescriptor("I8", [2, 2], strides=[4, 1])
    >>> padded.space, padded.packed
    (6, False)
    >>> padded.view(bytes(range(8))).tolist()
    [[0, 1], [4, 5]]
    """

    _device: str | None = None

    @classmethod
    def of(cls, tensor: object) -> TensorDescriptor:
        """Return the descriptor of a tensor, with its real strides. No value is read."""
        source = as_source(tensor)
        layout = find_layout(source)
        descriptor = cls(layout.dtype, layout.lengths, layout.strides)
        object.__setattr__(descriptor, "_device", source.device)
        return descriptor

    @classmethod
    def packed_left(cls, dtype: object, lengths: Iterable[SupportsIndex]) -> TensorDescriptor:
        """Return a column-major descriptor, in which the leftmost axis is the fastest."""
        shape = to_integers("lengths", lengths)
        return cls(dtype, shape, column_major_strides(shape))

    def __repr__(self) -> str:
        return f"TensorDescriptor({info(self.dtype).name!r}, {list(self.lengths)}, {list(self.strides)})"


@ignore_caller_settings
def print_tensor(
    *args: Any,
    config: TensorPrintConfig | None = None,
    file: IO[str] | None = None,
    at: Any = None,
    around: Any = None,
    **options: Any,
) -> None:
    """Print a tensor: `print_tensor([name,] tensor[, config])`. Only the shown cells are read.

    `at` takes NumPy basic indexing, and `around` the index of an element to centre on.
    `options` are fields of `TensorPrintConfig`.

    >>> print_tensor("w", np.array([[1.5, -2], [1e-5, np.nan]], ml_dtypes.bfloat16))
    Tensor "w": shape = [2, 2]
       1.500 -2.000
       1e-05    nan
    """
    name, tensor, config = parse_named_call(args, config, options)
    out = resolve_file(file)
    table = Table(name, as_source(tensor), config, at, around)
    write(out, write_table_text(table, wants_color(config, out)))


@ignore_caller_settings
def format_tensor(
    *args: Any,
    config: TensorPrintConfig | None = None,
    at: Any = None,
    around: Any = None,
    **options: Any,
) -> str:
    """Return what `print_tensor` writes, without the last newline.

    >>> format_tensor([1, 20])
    'Tensor: shape = [2]\\n   1 20'
    """
    name, tensor, config = parse_named_call(args, config, options)
    table = Table(name, as_source(tensor), config, at, around)
    return "".join(write_table_text(table, wants_color(config, None)))


def print_descriptor(
    *args: Any, config: TensorPrintConfig | None = None, file: IO[str] | None = None, **options: Any
) -> None:
    """Print the layout of a tensor or descriptor: `print_descriptor([name,] tensor[, config])`.

    >>> print_descriptor("x", np.zeros((4, 6), np.float32)[:, ::2])
    Descriptor "x":
      data type: FP32
      size:      12 elements
      space:     23 elements (92 bytes)
      lengths:   [4, 3]
      strides:   [6, 2]
      packed:    no
    """
    write(resolve_file(file), [format_descriptor(*args, config=config, **options)])


@ignore_caller_settings
def format_descriptor(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> str:
    """Return what `print_descriptor` writes, without the last newline."""
    name, described, config = parse_named_call(args, config, options)
    if isinstance(described, TensorDescriptor):
        return describe_layout(name, described, config, described._device)
    source = as_source(described)
    return describe_layout(name, source, config, source.device)
