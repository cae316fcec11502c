"""The text of one call of `show`, which shares a screen among all of its arguments."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tensorprint import trees
from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadIndexError, BadTypeError, BadValueError
from tensorprint.formatting import text
from tensorprint.formatting.axes import drop_unfit_axis_options
from tensorprint.formatting.styles import Line, Span, clip_line, wrap_fields
from tensorprint.reports.show.options import HEIGHT, WIDTH, ShowOptions
from tensorprint.reports.show.summaries import format_label
from tensorprint.reports.show.tensor import draw_tensor
from tensorprint.reports.show.tree import draw_tree
from tensorprint.reports.show.values import TensorValue, TreeValue, Value, classify
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.unreadable import mark_unreadable
from tensorprint.sources.views import split_fields
from tensorprint.summary.autograd import AutogradState
from tensorprint.summary.inspection import Inspection, inspect_tensor

_TOTAL_HEIGHT = 50  # lines for all the arguments together
_MAX_SEPARATE_VALUES = _TOTAL_HEIGHT // 3  # With more, each would get less than its heading.


class NamedValue(NamedTuple):
    """An argument of `show`, with its label or the name that the call gave it."""

    name: str | None
    value: object


def draw_arguments(
    arguments: Sequence[NamedValue], config: TensorPrintConfig, options: ShowOptions, color: bool
) -> list[Line]:
    """Return the lines that `show` prints. `config.line_width` must be set."""
    if len(arguments) > _MAX_SEPARATE_VALUES:
        arguments = [NamedValue(None, _collect_by_name(arguments))]
    values = [classify(argument.value) for argument in arguments]
    lines: list[Line] = []
    for nth, ((name, _), value) in enumerate(zip(arguments, values, strict=True)):
        later = values[nth + 1 :]
        one_liners = sum(map(_takes_one_line, later))
        height = (_TOTAL_HEIGHT - len(lines) - one_liners) // (1 + len(later) - one_liners)
        if isinstance(value, TensorValue):
            own_config = config
            if len(values) > 1:
                own_config = drop_unfit_axis_options(config, value.source.shape, value.source.dims)
            lines += _draw_tensor_safely(
                name, value, own_config, options, min(height, HEIGHT), color
            )
        elif isinstance(value, TreeValue):
            lines += draw_tree(name, value, config, options, height)
        else:
            lines.append(clip_line([*format_label(name), Span(value)], config.line_width or WIDTH))
    return lines


def _collect_by_name(arguments: Sequence[NamedValue]) -> dict[str, object]:
    """Return the arguments as one dict, by name or else by position, to be shown as a table."""
    tree: dict[str, object] = {}
    for nth, (name, value) in enumerate(arguments):
        tree[trees.unused_path((name or nth,), tree)] = value
    return tree


def _takes_one_line(value: Value) -> bool:
    return isinstance(value, str) or (isinstance(value, TensorValue) and value.source.size < 2)


def _draw_tensor_safely(
    name: str | None,
    tensor: TensorValue,
    config: TensorPrintConfig,
    options: ShowOptions,
    height: int,
    color: bool,
) -> list[Line]:
    """Draw a tensor. If its values cannot be read, say so instead of raising."""
    source, autograd = tensor
    if source.dtype.names and not isinstance(source, Absent) and (fields := split_fields(source)):
        return _draw_records(name, source, fields, config, options, height, color)
    try:
        return draw_tensor(name, inspect_tensor(source), autograd, config, options, height, color)
    except (BadIndexError, BadTypeError, BadValueError):  # The call is wrong, and not the value.
        raise
    except Exception as error:
        inspection = Inspection(mark_unreadable(source, error))
        return draw_tensor(name, inspection, AutogradState(), config, options, height, color)


def _draw_records(
    name: str | None,
    source: Source,
    fields: Mapping[Hashable, Source],
    config: TensorPrintConfig,
    options: ShowOptions,
    height: int,
    color: bool,
) -> list[Line]:
    """Draw a structured array as one tensor for each field, or as a table if there are many."""
    title = [*format_label(name), Span(f"record{text.format_bracketed(source.shape)}")]
    lines = wrap_fields([title], config.line_width or WIDTH)
    if 2 * len(fields) > height - len(lines):
        tree = TreeValue({str(key): TensorValue(field) for key, field in fields.items()})
        lines += draw_tree(None, tree, config, options, height - len(lines))
        return lines if options.sets(config, "row_limit") else lines[: max(height, 1)]
    for nth, (key, field) in enumerate(fields.items()):
        room = (height - len(lines)) // (len(fields) - nth)
        field_config = drop_unfit_axis_options(config, field.shape)
        lines += _draw_tensor_safely(
            f".{key}", TensorValue(field), field_config, options, room, color
        )
    return lines
