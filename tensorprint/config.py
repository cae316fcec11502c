"""Print options, and the defaults that apply when a call passes none."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from tensorprint.errors import BadTypeError, BadValueError, did_you_mean

FLOAT_FORMATS = ("auto", "fixed", "scientific", "shortest", "hex")
INT_FORMATS = ("decimal", "hex")
_CHOICES = {
    "float_format": FLOAT_FORMATS,
    "int_format": INT_FORMATS,
    "color": ("auto", "always", "never", True, False),
}
_MAX_PRECISION = 1100  # The exact text of any float64 has at most 1074 decimals.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorPrintConfig:
    """How tensors are printed; `docs/printing.md` describes each field.

    >>> TensorPrintConfig(col_limit=4).row_limit
    10
    """

    col_limit: int | None = 10
    row_limit: int | None = 10
    slice_limit: int | None = 8
    row_prefix: str = " "
    row_field_sep: str = " "
    row_skip_val: str = "..."
    matrix_row_skip_val: str = "..."
    float_precision: int = 3
    float_format: Literal["auto", "fixed", "scientific", "shortest", "hex"] = "auto"
    int_format: Literal["decimal", "hex"] = "decimal"
    nan_str: str = "nan"
    inf_str: str = "inf"
    signed_nan: bool = True
    thousands_sep: str = "'"
    line_width: int | None = None
    show_indices: bool = False
    color: bool | Literal["auto", "always", "never"] = "auto"
    heatmap: bool = False
    dims: str | Sequence[str] | None = None
    plane: Sequence[int | str] | None = None
    tile: Sequence[int] | None = None
    long_report: bool = False

    def __new__(cls, *args: Any, **options: Any) -> TensorPrintConfig:
        # Checked here because the generated __init__ would raise a bare TypeError with no hint.
        if args:
            raise BadTypeError(f"options go by keyword, as in col_limit={args[0]!r}")
        known = cls.__dataclass_fields__
        for name in options.keys() - known.keys():
            hint = did_you_mean(name, known) or f"; the options are {', '.join(known)}"
            raise BadTypeError(f"unknown option {name!r}{hint}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in ("col_limit", "row_limit", "slice_limit", "line_width"):
            if getattr(self, name) is not None:
                self._check_int(name, 1, None, "1 or more, or None for no limit")
        self._check_int("float_precision", 0, _MAX_PRECISION, f"0 to {_MAX_PRECISION}")
        for name, field in self.__dataclass_fields__.items():
            expected_type = {"str": str, "bool": bool}.get(str(field.type), object)
            if not isinstance(value := getattr(self, name), expected_type):
                raise BadTypeError(f"{name}={value!r} is not allowed; use a {field.type}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                listed = ", ".join(map(repr, choices))
                raise BadValueError(f"{name}={value!r} is not allowed; use one of {listed}")
        self._check_axis_options()

    def _check_axis_options(self) -> None:
        """Check `dims`, `plane` and `tile`, and store each as a tuple."""
        if self.dims is not None:
            example = "'batch head q k'"
            names = self._parse_sequence("dims", (str,), example)
            is_valid = len(set(names)) == len(names)
            self._store_if_valid("dims", names, is_valid, f"different axes, as in {example}")
        if self.plane is not None:
            example = "(0, 2) or ('head', 'k')"
            axes = self._parse_sequence("plane", (str, numbers.Integral), example)
            is_valid = len(axes) == 2 and axes[0] != axes[1]
            self._store_if_valid("plane", axes, is_valid, f"two different axes, as in {example}")
        if self.tile is not None:
            example = "(16, 8)"
            lengths = self._parse_sequence("tile", (numbers.Integral,), example)
            is_valid = len(lengths) == 2 and min(lengths) > 0
            advice = f"two lengths of 1 or more, as in {example}"
            self._store_if_valid("tile", lengths, is_valid, advice)

    def _parse_sequence(self, name: str, types: tuple[type, ...], example: str) -> tuple[Any, ...]:
        """Return an option's items as a tuple of str and int. A str is split into its words."""
        value = getattr(self, name)
        words = value.replace(",", " ").split() if isinstance(value, str) else value
        if isinstance(words, Iterable):
            items: tuple[Any, ...] = tuple(words)
            if all(isinstance(item, types) and not isinstance(item, bool) for item in items):
                return tuple(item if isinstance(item, str) else int(item) for item in items)
        raise BadTypeError(f"{name}={value!r} is not allowed; give it as in {example}")

    def _store_if_valid(self, name: str, value: object, is_valid: bool, advice: str) -> None:
        if not is_valid:
            raise BadValueError(f"{name}={getattr(self, name)!r} is not allowed; give {advice}")
        object.__setattr__(self, name, value)

    def _check_int(self, name: str, low: int, high: int | None, allowed: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise BadTypeError(f"{name}={value!r} is not an integer; use {allowed}")
        if int(value) < low or (high is not None and int(value) > high):
            raise BadValueError(f"{name}={value} is not allowed; use {allowed}")
        object.__setattr__(self, name, int(value))

    @classmethod
    def unlimited(cls, **options: Any) -> TensorPrintConfig:
        """Return options that show every element.

        >>> TensorPrintConfig.unlimited(float_precision=1).col_limit is None
        True
        """
        no_limits: dict[str, Any] = dict.fromkeys(("col_limit", "row_limit", "slice_limit"))
        return cls(**no_limits | options)


# Kept apart from the ContextVar, because a new thread starts with an empty context.
_process_default = TensorPrintConfig()
_scoped: ContextVar[TensorPrintConfig | None] = ContextVar("tensorprint_options", default=None)


def resolve(config: TensorPrintConfig | None, options: Mapping[str, Any]) -> TensorPrintConfig:
    """Return the print options of one call: `config`, overridden by the keywords in `options`.

    With no `config`, start from the enclosing `print_options` block, or else the process's default.
    """
    if config is None:
        config = _scoped.get() or _process_default
    elif not isinstance(config, TensorPrintConfig):
        raise BadTypeError(f"config must be a TensorPrintConfig, not {type(config).__name__}")
    return dataclasses.replace(config, **options) if options else config


@contextmanager
def print_options(
    config: TensorPrintConfig | None = None, **options: Any
) -> Iterator[TensorPrintConfig]:
    """Change the options inside a `with` block, for this thread or task only.

    >>> with tp.print_options(float_precision=1):
    ...     tp.print_tensor([0.25, 2.0])
    Tensor: shape = [2]
      0.2 2.0
    """
    resolved = resolve(config, options)
    token = _scoped.set(resolved)
    try:
        yield resolved
    finally:
        _scoped.reset(token)


def set_print_options(config: TensorPrintConfig | None = None, **options: Any) -> None:
    """Change the process's default options, as for a debug session.

    >>> tp.set_print_options(col_limit=4)
    >>> tp.print_tensor([1, 2, 3, 4, 5, 6])
    Tensor: shape = [6]
      1 2 ... 5 6
    >>> tp.set_print_options(tp.TensorPrintConfig())  # back to the defaults
    """
    global _process_default
    _process_default = resolve(_process_default if config is None else config, options)
