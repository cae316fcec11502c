"""Anything at all on one screen: tensors, trees of them, and other objects."""

from __future__ import annotations

import itertools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorprint import nditer, trees
from tensorprint.config import TensorPrintConfig
from tensorprint.errors import BadIndexError, BadTypeError, BadValueError, first_line
from tensorprint.formatting import text
from tensorprint.formatting.axes import fitting
from tensorprint.formatting.cells import CellFormat
from tensorprint.formatting.styles import Line, Span, clipped, stripped
from tensorprint.reports.show.header import exact_text, label, not_read
from tensorprint.reports.show.summaries import tensor_table
from tensorprint.reports.show.tensor import HEIGHT, WIDTH, ShowOptions, brief
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.resolve import as_source, is_tensor
from tensorprint.sources.views import split_fields
from tensorprint.summary.inspection import Inspection, inspect_tensor, reading_cost
from tensorprint.summary.structure import notes

_SHARED_HEIGHT = 50
_LONGEST_REPR = 200  # characters, before it is cut to the line
_FEW = 6  # elements that a tree's row gives in place of their statistics


class NamedValue(NamedTuple):
    name: str | None
    value: object


def lines_of(
    things: Sequence[NamedValue], config: TensorPrintConfig, choice: ShowOptions, color: bool
) -> list[Line]:
    if len(things) > _SHARED_HEIGHT // 3:  # Each would get less than its heading.
        named: dict[str, object] = {}
        for nth, (name, value) in enumerate(things):
            named[trees.unused_path((name or nth,), named)] = value
        things = [NamedValue(None, named)]
    kinds = [resolved(value) for _, value in things]
    is_small = [
        isinstance(kind, str) or (isinstance(kind, Source) and kind.size < 2) for kind in kinds
    ]
    lines: list[Line] = []
    for nth, ((name, value), kind) in enumerate(zip(things, kinds, strict=True)):
        later = is_small[nth + 1 :]
        room = (_SHARED_HEIGHT - len(lines) - sum(later)) // (1 + later.count(False))
        if isinstance(kind, Source):
            own = config if len(things) == 1 else fitting(config, kind.shape, kind.dims)
            lines += _tensor(name, kind, own, choice, min(room, HEIGHT), color)
        elif isinstance(kind, str):
            lines.append(clipped([*label(name), Span(kind)], config.line_width or WIDTH))
        else:
            lines += _tree(name, value, kind, config, choice, room)
    return lines


def resolved(value: object) -> Source | dict[str, object] | str:
    """A tensor, the leaves of a tree, or the text of anything else."""
    try:
        if (
            is_tensor(value)
            or isinstance(value, np.generic)
            or (isinstance(value, list | tuple) and value and trees.is_literal(value))
        ):
            return as_source(value)
        if hasattr(type(value), "named_parameters") and hasattr(type(value), "named_buffers"):
            return _module_leaves(value) or _short_repr(value)
        if trees.children(value, is_tensor, objects=True) and (
            leaves := trees.leaves(value, is_tensor, objects=True)
        ):
            return leaves
    except Exception as error:  # Users' containers and adapters may raise anything.
        return text.escaped(f"<{type(value).__name__}: {first_line(error)}>")
    return _short_repr(value)


def _module_leaves(module: Any) -> dict[str, object]:
    leaves = {}
    for name, parameter in module.named_parameters():
        leaves[name] = parameter
        if parameter.is_leaf and parameter.grad is not None:
            leaves[f"{name}.grad"] = parameter.grad
    return leaves | dict(module.named_buffers())


def _short_repr(value: object) -> str:
    limited = reprlib.Repr()
    limited.maxstring = limited.maxother = limited.maxlong = _LONGEST_REPR
    try:
        return text.escaped(re.sub(r"\n\s*", " ", limited.repr(value)))
    except Exception:
        return text.escaped(f"<{type(value).__name__}>")


def _tensor(
    name: str | None,
    source: Source,
    config: TensorPrintConfig,
    choice: ShowOptions,
    height: int,
    color: bool,
) -> list[Line]:
    if source.dtype.names and not isinstance(source, Absent) and (fields := split_fields(source)):
        lines = (
            brief(name, Inspection(source), config, ShowOptions(), 1, color)[:1]
            if source.size > 1
            else [[*label(name), Span(f"record{text.bracketed(source.shape)}")]]
        )
        if len(fields) > (height - 1) // 2:
            return lines + _tree(
                None,
                None,
                {str(key): each for key, each in fields.items()},
                config,
                choice,
                height - 1,
            )
        for nth, (key, field) in enumerate(fields.items()):
            room = (height - len(lines)) // (len(fields) - nth)
            lines += _tensor(f".{key}", field, fitting(config, field.shape), choice, room, color)
        return lines
    try:
        return brief(
            name, inspect_tensor(source, config.float_precision), config, choice, height, color
        )
    except (BadIndexError, BadTypeError, BadValueError):  # The call is wrong, and not the value.
        raise
    except Exception as error:
        absent = Absent(source.shape, source.dtype, f"reading them failed: {first_line(error)}")
        return brief(name, Inspection(absent), config, choice, height, color)


def _tree(
    name: str | None,
    tree: object,
    leaves: Mapping[str, object],
    config: TensorPrintConfig,
    choice: ShowOptions,
    height: int,
) -> list[Line]:
    kinds = {path: resolved(leaf) for path, leaf in leaves.items()}
    sources = {path: kind for path, kind in kinds.items() if isinstance(kind, Source)}
    texts = {
        path: kind if isinstance(kind, str) else _short_repr(leaves[path])
        for path, kind in kinds.items()
        if path not in sources
    }
    is_too_large = sum(map(reading_cost, sources.values())) > 1
    profiles, masks = {}, set()
    for path, source in sources.items():
        seen = (
            Inspection(source)
            if is_too_large and source.is_lazy
            else inspect_tensor(source, config.float_precision, with_notes=False)
        )
        sources[path] = seen.source
        if (profile := seen.profile) is not None:
            profiles[path] = profile
            if (
                profile.infs
                and not profile.nans
                and notes(source.with_values(), profile, only_faults=True).is_mask
            ):
                masks.add(path)
            if 0 < source.size <= _FEW:
                texts[path] = _all_cells(source, config)
    kind = (
        ""
        if tree is None or type(tree) in (dict, list, tuple)
        else text.escaped(type(tree).__name__)
    )
    title = [stripped([*label(name), Span(kind)])] if name or kind else []
    remarks = [[Span(not_read(sum(s.nbytes for s in sources.values())), "faint")]] * is_too_large
    remarks += [
        [Span(text.escaped(each), "bad")]
        for each in (tree._remarks() if isinstance(tree, Remarked) else ())
    ]
    most = (
        (config.row_limit or len(kinds))
        if choice.sets(config, "row_limit")
        else height - len(title) - len(remarks) - 2
    )
    broken = [
        path
        for path, each in profiles.items()
        if each.first_nonfinite is not None and path not in masks
    ]
    table = tensor_table(
        sources,
        profiles,
        config,
        sizes=False,
        texts=texts,
        shown=_chosen(list(kinds), broken, most),
        masks=masks,
    )
    return [
        clipped(line, config.line_width or WIDTH)
        for line in (*title, *(table if sources else table[1:-1]), *remarks)
    ]


def _all_cells(source: Source, config: TensorPrintConfig) -> str:
    values = source.read(nditer.whole(source.shape)).reshape(-1)
    return (
        " ".join(CellFormat(config, lambda: [values]).texts(values))
        if source.size > 1
        else exact_text(values)
    )


class Remarked:
    """Base of a tree of ours that has more to say of itself than its leaves do."""

    def _remarks(self) -> list[str]:
        raise NotImplementedError


def _chosen(paths: list[str], broken: list[str], most: int) -> list[str | int]:
    """The first and the last, and the first with NaN or inf with those before it; and the gaps' sizes."""
    if len(paths) <= most:
        return list(paths)
    centre = paths.index(broken[0]) if broken else len(paths)
    middle = (
        range(max(centre - min(2, most // 6), 0), min(centre + max(most // 3, 1), len(paths)))
        if broken
        else range(0)
    )
    ends = max(most - len(middle) - 1 - bool(middle), 0)
    kept = sorted({*range((ends + 1) // 2), *middle, *range(len(paths) - ends // 2, len(paths))})
    shown: list[str | int] = []
    for before, at in itertools.pairwise([-1, *kept, len(paths)]):
        shown += [*[at - before - 1] * (at - before > 1), *paths[at : at + 1]]
    return shown
