"""Print N-D tensors, and when two differ, say where, by how much and why."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Each public name loads on first use, because the pytest plugin imports this package in every
# test run and must not bring NumPy with it.
_NAMES_BY_MODULE = {
    "api.compare": "assert_close assert_equal compare format_mismatches print_mismatches",
    "api.loading": "dequantize load",
    "api.notebook": "view",
    "api.parsing": "parse",
    "api.results": "Comparison MismatchError",
    "api.printing": "TensorDescriptor format_descriptor format_tensor print_descriptor print_tensor",
    "api.show": "render show",
    "api.summaries": "Summary format_summary print_summary summarize",
    "comparison.rules": "Bitwise ErrorSpec RelativeL2 Tolerance Ulp",
    "config": "TensorPrintConfig print_options set_print_options",
    "errors": "TensorPrintError",
    "sources.resolve": "register_adapter",
}

if TYPE_CHECKING:  # Type checkers cannot follow the table. A test keeps this list equal to it.
    from tensorprint.api.compare import assert_close as assert_close
    from tensorprint.api.compare import assert_equal as assert_equal
    from tensorprint.api.compare import compare as compare
    from tensorprint.api.compare import format_mismatches as format_mismatches
    from tensorprint.api.compare import print_mismatches as print_mismatches
    from tensorprint.api.loading import dequantize as dequantize
    from tensorprint.api.loading import load as load
    from tensorprint.api.notebook import view as view
    from tensorprint.api.parsing import parse as parse
    from tensorprint.api.printing import TensorDescriptor as TensorDescriptor
    from tensorprint.api.printing import format_descriptor as format_descriptor
    from tensorprint.api.printing import format_tensor as format_tensor
    from tensorprint.api.printing import print_descriptor as print_descriptor
    from tensorprint.api.printing import print_tensor as print_tensor
    from tensorprint.api.results import Comparison as Comparison
    from tensorprint.api.results import MismatchError as MismatchError
    from tensorprint.api.show import render as render
    from tensorprint.api.show import show as show
    from tensorprint.api.summaries import Summary as Summary
    from tensorprint.api.summaries import format_summary as format_summary
    from tensorprint.api.summaries import print_summary as print_summary
    from tensorprint.api.summaries import summarize as summarize
    from tensorprint.comparison.rules import Bitwise as Bitwise
    from tensorprint.comparison.rules import ErrorSpec as ErrorSpec
    from tensorprint.comparison.rules import RelativeL2 as RelativeL2
    from tensorprint.comparison.rules import Tolerance as Tolerance
    from tensorprint.comparison.rules import Ulp as Ulp
    from tensorprint.config import TensorPrintConfig as TensorPrintConfig
    from tensorprint.config import print_options as print_options
    from tensorprint.config import set_print_options as set_print_options
    from tensorprint.errors import TensorPrintError as TensorPrintError
    from tensorprint.sources.resolve import register_adapter as register_adapter
else:  # Hidden from type checkers, so that they still catch a misspelt name.
    __all__ = sorted(name for names in _NAMES_BY_MODULE.values() for name in names.split())

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


def load_ipython_extension(shell: object) -> None:
    """Handle `%load_ext tensorprint`: display a cell's tensor as `show` would."""
    importlib.import_module(f"{__name__}.api.notebook").load_extension(shell)


def unload_ipython_extension(shell: object) -> None:
    """Handle `%unload_ext tensorprint`: restore the earlier display of tensors."""
    importlib.import_module(f"{__name__}.api.notebook").unload_extension(shell)
