"""The text that `print_descriptor` writes: a tensor's dtype, lengths and strides."""

from __future__ import annotations

from tensorprint import dtypes
from tensorprint.config import TensorPrintConfig
from tensorprint.descriptor import Layout
from tensorprint.errors import BadValueError
from tensorprint.formatting import text
from tensorprint.sources.base import Absent, Source


def find_layout(source: Source) -> Layout:
    """Return a tensor's layout: with its real strides, or row-major ones if it has none."""
    strides = source.strides
    if strides is not None and any(step % 1 for step in strides):
        in_bytes = [round(step * source.dtype.itemsize) for step in strides]
        raise BadValueError(
            f"byte strides {in_bytes} are not whole {source.dtype_name} elements, so no descriptor"
            " can express them; copy the array first"
        )
    return Layout(source.dtype, source.shape, None if strides is None else map(int, strides))


def describe_layout(
    name: str | None, described: Layout | Source, config: TensorPrintConfig, device: str | None
) -> str:
    """Return the text that `print_descriptor` writes for a layout or a tensor."""
    source = described if isinstance(described, Source) else None
    layout = find_layout(described) if isinstance(described, Source) else described

    def count(number: int) -> str:
        return text.format_count(number, config.thousands_sep)

    facts = {
        "data type": dtypes.info(layout.dtype).short_name,
        "size": f"{count(layout.size)} elements",
        "space": f"{count(layout.space)} elements ({count(layout.nbytes)} bytes)",
        "lengths": text.format_bracketed(layout.lengths),
        "strides": text.format_bracketed(layout.strides),
        "packed": "yes" if layout.packed else "no",
    }
    if isinstance(source, Absent):
        if source.described_shape != source.shape or not layout.dtype.itemsize:
            facts = {"data type": source.dtype_name, "lengths": text.format_shape_of(source)}
        facts["no values"] = source.reason
    if source is not None and source.storage:
        facts["stored as"] = source.storage
    if device:
        facts["device"] = device
    lines = [
        f"  {label + ':':<10} {text.escape_unprintable(fact)}" for label, fact in facts.items()
    ]
    return "\n".join([f"{text.format_title('Descriptor', name)}:", *lines])
