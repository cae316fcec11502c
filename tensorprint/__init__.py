"""Print N-D tensors, and when two differ, say where, by how much and why."""

# Names load on first use: the pytest plugin imports this package in every test run, and must not
# bring numpy with it.
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tensorprint.api.compare import (
        assert_close,
        assert_equal,
        compare,
        format_mismatches,
        print_mismatches,
    )
    from tensorprint.api.loading import dequantize, load
    from tensorprint.api.notebook import view
    from tensorprint.api.parsing import parse
    from tensorprint.api.printing import (
        TensorDescriptor,
        format_descriptor,
        format_tensor,
        print_descriptor,
        print_tensor,
    )
    from tensorprint.api.results import Comparison, MismatchError
    from tensorprint.api.show import show
    from tensorprint.api.summaries import Summary, format_summary, print_summary, summarize
    from tensorprint.comparison.rules import Bitwise, ErrorSpec, RelativeL2, Tolerance, Ulp
    from tensorprint.config import TensorPrintConfig, print_options, set_print_options
    from tensorprint.errors import TensorPrintError
    from tensorprint.sources.resolve import register_adapter

__version__ = "0.2.0"

__all__ = [
    "Bitwise", "Comparison", "ErrorSpec", "MismatchError", "RelativeL2", "Summary",
    "TensorDescriptor", "TensorPrintConfig",
    "TensorPrintError", "Tolerance", "Ulp", "assert_close", "assert_equal",
    "compare", "dequantize", "format_descriptor", "format_mismatches", "format_summary", "format_tensor",
    "load", "parse", "print_descriptor", "print_mismatches", "print_options", "print_summary", "print_tensor",
    "register_adapter", "set_print_options", "show", "summarize", "view",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "api.compare": "assert_close assert_equal compare format_mismatches print_mismatches",
    "api.loading": "dequantize load",
    "api.notebook": "view",
    "api.parsing": "parse",
    "api.results": "Comparison MismatchError",
    "api.printing": "TensorDescriptor format_descriptor format_tensor print_descriptor print_tensor",
    "api.show": "show",
    "api.summaries": "Summary format_summary print_summary summarize",
    "comparison.rules": "Bitwise ErrorSpec RelativeL2 Tolerance Ulp",
    "config": "TensorPrintConfig print_options set_print_options",
    "errors": "TensorPrintError",
    "sources.resolve": "register_adapter",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they still catch a misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext tensorprint`: a tensor as a cell's value is displayed as `show` would."""
    importlib.import_module(f"{__name__}.api.notebook").load_extension(shell)


def unload_ipython_extension(shell: object) -> None:
    importlib.import_module(f"{__name__}.api.notebook").unload_extension(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
