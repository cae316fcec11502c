"""Tensors in a notebook: `view`, what `show` displays there, and the IPython extension."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tensorprint.api.calls import named_arguments, untraced
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.formatting import html, styles
from tensorprint.formatting.axes import fitting
from tensorprint.formatting.styles import Line
from tensorprint.formatting.table import Table, table_text
from tensorprint.reports.page.tensor import limit_table, write_tensor_page
from tensorprint.reports.page.tree import write_tree_page
from tensorprint.reports.show.objects import NamedValue, lines_of
from tensorprint.reports.show.options import WIDTH, ShowOptions
from tensorprint.reports.show.values import unwrap
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source
from tensorprint.summary.inspection import inspect_tensor

# The types that the extension displays. They are given by name, so that no framework is imported.
_DISPLAYED_TYPES = (
    "numpy.ndarray",
    "torch.Tensor",
    "jaxlib._jax.ArrayImpl",
    "tensorprint.api.loading.LoadedTensor",
)
# For each shell, the formatters that ours replaced.
_previous_formatters: dict[object, dict[str, object]] = {}


class View:
    """A tensor or a tree as it was when `view` was called. It holds text only, and no tensor."""

    def __init__(self, page: str, text: str) -> None:
        self._page, self._text = page, text

    def _repr_html_(self) -> str:
        return self._page

    def __repr__(self) -> str:
        return self._text


@untraced
def view(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> View:
    """Return a tensor, a module or a tree to explore in a notebook: `view([name,] x[, config])`.

    It reads all the values, also those of a lazy tensor.

    >>> "<table>" in view(np.eye(3))._repr_html_()
    True
    """
    name, value, config = named_arguments(args, config, options)
    show_options = ShowOptions(given=options.keys())
    leaves = unwrap(value)
    if isinstance(leaves, dict):
        lines = _write_text(NamedValue(name, value), config, show_options)
        page = _write_tree_page(NamedValue(name, value), leaves, config, read_all=True)
        return View(page, styles.to_text(lines, color=False))
    source = leaves if isinstance(leaves, Source) else as_source(value)
    inspection = inspect_tensor(source, read_all=True)
    page = write_tensor_page(name, inspection, config, show_options)
    text_config = dataclasses.replace(limit_table(source, config), show_indices=config.show_indices)
    return View(page, "".join(table_text(Table(name, source, text_config), color=False)))


def is_open() -> bool:
    """Return whether IPython is running, with a front end that shows HTML."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell is not None and "text/html" in shell.display_formatter.active_types


def display(values: Sequence[NamedValue], config: TensorPrintConfig, options: ShowOptions) -> None:
    """Display each of the values that `show` was given as an output of its own."""
    from IPython.display import display

    for named in values:
        source = unwrap(named.value)
        own_config = config
        if len(values) > 1 and isinstance(source, Source):
            own_config = fitting(config, source.shape, source.dims)
        display(_make_view(named, own_config, options))


def load_extension(shell: Any) -> None:
    """Make a view the display of every NumPy, torch and JAX tensor in this IPython shell."""
    formatter = shell.display_formatter.mimebundle_formatter
    _previous_formatters[shell] = {
        type_name: formatter.for_type(type_name, _make_mime_bundle)
        for type_name in _DISPLAYED_TYPES
    }


def unload_extension(shell: Any) -> None:
    """Give the shell back the formatters that it had before `load_extension`."""
    formatter = shell.display_formatter.mimebundle_formatter
    for type_name, previous in _previous_formatters.pop(shell, {}).items():
        formatter.pop(type_name, None)
        if previous is not None:
            formatter.for_type(type_name, previous)


@untraced
def _make_mime_bundle(tensor: object) -> dict[str, str]:
    config, source = resolve(None, {}), unwrap(tensor)
    if isinstance(source, Source):
        config = fitting(config, source.shape, source.dims)
    tensor_view = _make_view(NamedValue(None, tensor), config, ShowOptions())
    return {"text/plain": repr(tensor_view), "text/html": tensor_view._repr_html_()}


def _make_view(named: NamedValue, config: TensorPrintConfig, options: ShowOptions) -> View:
    """Return what `show` displays. Unlike `view`, it leaves large lazy tensors unread."""
    lines = _write_text(named, config, options)
    content = unwrap(named.value)
    if isinstance(content, dict):
        page = _write_tree_page(named, content, config, read_all=False)
    elif isinstance(content, str) or content.size < 2 or content.dtype.names or options.top:
        page = html.write_fragment(html.write_lines(lines), has_script=False)
    else:
        inspection = inspect_tensor(content)
        page = write_tensor_page(named.name, inspection, config, options)
    return View(page, styles.to_text(lines, color=False))


def _write_text(named: NamedValue, config: TensorPrintConfig, options: ShowOptions) -> list[Line]:
    config = dataclasses.replace(config, line_width=config.line_width or WIDTH)
    return lines_of([named], config, options, color=False)


def _write_tree_page(
    tree: NamedValue, leaves: Mapping[str, object], config: TensorPrintConfig, *, read_all: bool
) -> str:
    contents: dict[str, Source | str] = {}
    for path, leaf in leaves.items():
        content = unwrap(leaf)
        contents[path] = type(leaf).__name__ if isinstance(content, dict) else content
    is_plain = type(tree.value) in (dict, list, tuple)
    title_parts = [tree.name, None if is_plain else type(tree.value).__name__]
    return write_tree_page(" ".join(filter(None, title_parts)), contents, config, read_all=read_all)
