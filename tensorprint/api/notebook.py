"""Tensors in a notebook: `view`, what `show` displays there, and the IPython extension."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

from tensorprint.api.calls import named_arguments, untraced
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.formatting import html, styles, text
from tensorprint.formatting.axes import Axes, fitting
from tensorprint.formatting.table import Table, table_text
from tensorprint.formatting.window import Window
from tensorprint.reports.page import explorer
from tensorprint.reports.show.header import heading
from tensorprint.reports.show.objects import NamedValue, lines_of, resolved
from tensorprint.reports.show.tensor import WIDTH, ShowOptions
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.resolve import as_source
from tensorprint.summary.inspection import Inspection, channel_axis, inspect_tensor

_MOST_CELLS = 2500  # A page with more is slow, and bloats the saved notebook.
_MOST_SLICES = 32
# By name, so that no framework is imported.
_DISPLAYED = (
    "numpy.ndarray",
    "torch.Tensor",
    "jaxlib._jax.ArrayImpl",
    "tensorprint.api.loading.LoadedTensor",
)
_replaced: dict[object, dict[str, object]] = {}  # by shell: the formatters from before ours


class View:
    """A tensor as it was when `view` was called. It holds text only, not the tensor."""

    def __init__(self, page: str, text: str) -> None:
        self._page, self._text = page, text

    def _repr_html_(self) -> str:
        return self._page

    def __repr__(self) -> str:
        return self._text


@untraced
def view(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> View:
    """A tensor to explore in a notebook: `view([name,] tensor[, config])`. It reads all of it.

    >>> "<table>" in view(np.eye(3))._repr_html_()
    True
    """
    name, tensor, config = named_arguments(args, config, options)
    source = as_source(tensor)
    page = _page(
        name,
        inspect_tensor(source, config.float_precision, read_all=True),
        config,
        ShowOptions(given=options.keys()),
    )
    plain = dataclasses.replace(_bounded(source, config), show_indices=config.show_indices)
    return View(page, "".join(table_text(Table(name, source, plain), color=False)))


def _page(
    name: str | None, seen: Inspection, config: TensorPrintConfig, choice: ShowOptions
) -> str:
    source = seen.source
    if isinstance(source, Absent):
        return html.fragment(html.preformatted(heading(name, seen, None, config), wrap=True))
    axes, bounded = Axes.of(source.shape, config, source.dims), config
    if not choice.sets(config, "slice_limit"):
        bounded = dataclasses.replace(bounded, slice_limit=1)
    if not axes.plane and (channel := channel_axis(source)) is not None:
        bounded = dataclasses.replace(
            bounded, plane=[k for k in range(len(axes.shape))[-3:] if k != channel]
        )
    around = seen.notes.first_fault if choice.at is choice.around is None else choice.around
    table = Table(name, source, _bounded(source, bounded), choice.at, around, brief=True)
    table.title = text.escaped(name or "Tensor")
    return html.fragment(
        html.preformatted(heading(name, seen, axes, config), wrap=True),
        explorer.of_tensor(seen, axes, config),
        "" if table.remark else html.table_html(table),
    )


def _shown(thing: NamedValue, config: TensorPrintConfig, choice: ShowOptions) -> View:
    config = dataclasses.replace(config, line_width=config.line_width or WIDTH)
    lines, source = lines_of([thing], config, choice, color=False), resolved(thing.value)
    page = html.fragment(html.preformatted(lines))
    if isinstance(source, Source) and source.size > 1 and not (choice.top or source.dtype.names):
        page = _page(thing.name, inspect_tensor(source, config.float_precision), config, choice)
    return View(page, styles.to_text(lines, color=False))


def is_open() -> bool:
    """Whether IPython is running, with a front end that shows HTML."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell is not None and "text/html" in shell.display_formatter.active_types


def display(things: Sequence[NamedValue], config: TensorPrintConfig, choice: ShowOptions) -> None:
    from IPython.display import display

    for thing in things:
        kind = resolved(thing.value)
        is_one_of_many = len(things) > 1 and isinstance(kind, Source)
        own = fitting(config, kind.shape, kind.dims) if is_one_of_many else config  # type: ignore[union-attr]
        display(_shown(thing, own, choice))


def load_extension(shell: Any) -> None:
    formatter = shell.display_formatter.mimebundle_formatter
    _replaced[shell] = {kind: formatter.for_type(kind, _bundle) for kind in _DISPLAYED}


def unload_extension(shell: Any) -> None:
    formatter = shell.display_formatter.mimebundle_formatter
    for kind, before in _replaced.pop(shell, {}).items():
        formatter.pop(kind, None)
        if before is not None:
            formatter.for_type(kind, before)


@untraced
def _bundle(tensor: object) -> dict[str, str]:
    config, source = resolve(None, {}), resolved(tensor)
    own = fitting(config, source.shape, source.dims) if isinstance(source, Source) else config
    shown = _shown(NamedValue(None, tensor), own, ShowOptions())
    return {"text/plain": repr(shown), "text/html": shown._repr_html_()}


def _bounded(source: Source, config: TensorPrintConfig) -> TensorPrintConfig:
    if isinstance(source, Absent):
        return config
    limits = [max(length, 1) for length in Window(source, config).shape]
    limits[0] = min(limits[0], _MOST_SLICES)
    while math.prod(limits) > _MOST_CELLS:
        limits[limits.index(max(limits))] //= 2
    return dataclasses.replace(
        config, show_indices=True, slice_limit=limits[0], row_limit=limits[1], col_limit=limits[2]
    )
