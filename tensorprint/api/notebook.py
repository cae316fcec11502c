"""Tensors in a notebook: `view`, what `show` displays there, and the IPython extension."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from tensorprint.api.calls import ignore_caller_settings, parse_named_call
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.formatting import html, styles
from tensorprint.formatting.axes import drop_unfit_axis_options
from tensorprint.formatting.styles import Line
from tensorprint.formatting.table import Table, write_table_text
from tensorprint.reports.page.tensor import limit_table, write_tensor_page
from tensorprint.reports.page.tree import write_tree_page
from tensorprint.reports.show.objects import NamedValue, draw_arguments
from tensorprint.reports.show.options import WIDTH, ShowOptions
from tensorprint.reports.show.values import TensorValue, TreeValue, classify
from tensorprint.sources.base import Source
from tensorprint.sources.resolve import as_source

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


@ignore_caller_settings
def view(*args: Any, config: TensorPrintConfig | None = None, **options: Any) -> View:
    """Return a tensor, a module or a tree to explore in a notebook: `view([name,] x[, config])`.

    It reads all the values, also those of a lazy tensor.

    >>> "<table>" in view(np.eye(3))._repr_html_()
    True
    """
    name, value, config = parse_named_call(args, config, options)
    show_options = ShowOptions(given=options.keys())
    content = classify(value)
    if isinstance(content, TreeValue):
        lines = _write_text(NamedValue(name, value), config, show_options)
        page = write_tree_page(name, content, config, read_all=True)
        return View(page, styles.to_text(lines, color=False))
    tensor = content if isinstance(content, TensorValue) else TensorValue(as_source(value))
    page = write_tensor_page(name, tensor, config, show_options, read_all=True)
    source = tensor.source
    text_config = dataclasses.replace(limit_table(source, config), show_indices=config.show_indices)
    return View(page, "".join(write_table_text(Table(name, source, text_config), color=False)))


def is_open() -> bool:
    """Return whether IPython is running, with a front end that shows HTML."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell is not None and "text/html" in shell.display_formatter.active_types


def display(values: Sequence[NamedValue], config: TensorPrintConfig, options: ShowOptions) -> None:
    """Display each of the values that `show` was given as an output of its own."""
    from IPython.display import display

    for named in values:
        own_config = _fit_config(config, named.value) if len(values) > 1 else config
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


@ignore_caller_settings
def _make_mime_bundle(tensor: object) -> dict[str, str]:
    config = _fit_config(resolve(None, {}), tensor)
    tensor_view = _make_view(NamedValue(None, tensor), config, ShowOptions())
    return {"text/plain": repr(tensor_view), "text/html": tensor_view._repr_html_()}


def _fit_config(config: TensorPrintConfig, value: object) -> TensorPrintConfig:
    """Return `config` without a `dims` or `plane` option that does not fit this value's shape."""
    content = classify(value)
    if not isinstance(content, TensorValue):
        return config
    return drop_unfit_axis_options(config, content.source.shape, content.source.dims)


def _make_view(named: NamedValue, config: TensorPrintConfig, options: ShowOptions) -> View:
    """Return what `show` displays. Unlike `view`, it leaves large lazy tensors unread."""
    lines = _write_text(named, config, options)
    content = classify(named.value)
    if isinstance(content, TreeValue):
        page = write_tree_page(named.name, content, config, read_all=False)
    elif isinstance(content, str) or options.top or _is_scalar_or_records(content.source):
        page = html.write_fragment(html.write_lines(lines), has_script=False)
    else:
        page = write_tensor_page(named.name, content, config, options, read_all=False)
    return View(page, styles.to_text(lines, color=False))


def _is_scalar_or_records(source: Source) -> bool:
    return source.size < 2 or bool(source.dtype.names)


def _write_text(named: NamedValue, config: TensorPrintConfig, options: ShowOptions) -> list[Line]:
    """Return the lines that `show` would print for one value, as the plain-text fallback."""
    config = dataclasses.replace(config, line_width=config.line_width or WIDTH)
    return draw_arguments([named], config, options, color=False)
