"""`show` and `render`: one call for a tensor, a tree or any other object."""

import dataclasses
import functools
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any

from tensorprint.api import notebook
from tensorprint.api.call_names import find_argument_names
from tensorprint.api.calls import ignore_caller_settings, resolve_file, write
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.descriptor import to_integers
from tensorprint.errors import BadTypeError, BadValueError
from tensorprint.formatting import styles
from tensorprint.formatting.axes import drop_unfit_axis_options
from tensorprint.formatting.window import Window
from tensorprint.reports.show.objects import NamedValue, draw_arguments
from tensorprint.reports.show.options import WIDTH, ShowOptions
from tensorprint.reports.show.values import TensorValue, classify


def show(
    *values: object,
    file: IO[str] | None = None,
    at: Any = None,
    around: Any = None,
    top: int | None = None,
    config: TensorPrintConfig | None = None,
    **options: Any,
) -> None:
    """Show tensors, trees, modules or anything else on one screen, named as the call names them.

    A str before a value is its label, and a `TensorPrintConfig` after the values is `config`.
    `top` lists each row's largest values. `at`, `around` and `options` are as for `print_tensor`.
    Under `jax.jit` and JAX's other transformations, it prints each time the values are computed.

    >>> show("w", np.triu(np.arange(1, 10).reshape(3, 3)))
    w: int64[3, 3]
      min 0  max 9  mean 2.89  std 3  █▃▃▃ ▃▃  ▃  zeros 3
      upper triangular
        0 1 2
      0 1 2 3
      1 0 5 6
      2 0 0 9
    """
    _show(values, file, ShowOptions(at, around, top, tuple(options)), config, options)


def render(
    *values: object,
    at: Any = None,
    around: Any = None,
    top: int | None = None,
    config: TensorPrintConfig | None = None,
    **options: Any,
) -> str:
    """Return the text that `show` prints, without the last newline, for a log or a message.

    It is 100 columns wide unless `line_width` is set, and has colour only for `color=True`.

    >>> render("loss", np.float32(2.5))
    'loss: float32[]  2.5'
    """
    return _render(values, ShowOptions(at, around, top, tuple(options)), config, options)


@ignore_caller_settings
def _show(
    values: Sequence[object],
    file: IO[str] | None,
    options: ShowOptions,
    config: TensorPrintConfig | None,
    print_options: Mapping[str, Any],
) -> None:
    arguments, config = _parse_call(show, values, options, config, print_options)
    resolve_file(file)  # A wrong `file` raises now, even if the printing is put off.
    if "jax" in sys.modules:
        from tensorprint.api import jax_tracing

        if jax_tracing.has_tracers(arguments):
            _show_when_computed(arguments, file, config, options)
            return
    if file is None and notebook.is_open():
        notebook.display(arguments, config, options)
    elif arguments:
        _write_text(file, format_for(resolve_file(file), arguments, config, options))


@ignore_caller_settings
def _render(
    values: Sequence[object],
    options: ShowOptions,
    config: TensorPrintConfig | None,
    print_options: Mapping[str, Any],
) -> str:
    arguments, config = _parse_call(render, values, options, config, print_options)
    if "jax" in sys.modules:
        from tensorprint.api import jax_tracing

        arguments = jax_tracing.concretize(arguments)
    return format_for(None, arguments, config, options)


def format_for(
    file: IO[str] | None,
    arguments: Sequence[NamedValue],
    config: TensorPrintConfig,
    options: ShowOptions,
) -> str:
    """Return the text of `show`, in the width and colour that suit `file`.

    `file` is None when the text is to be returned to the user as a string.
    """
    if config.line_width is None:
        is_terminal = file is not None and hasattr(file, "isatty") and file.isatty()
        width = shutil.get_terminal_size().columns if is_terminal else WIDTH
        config = dataclasses.replace(config, line_width=width)
    color = styles.wants_color(config, file)
    return styles.to_text(draw_arguments(arguments, config, options, color), color)


def _parse_call(
    function: object,
    values: Sequence[object],
    options: ShowOptions,
    config: TensorPrintConfig | None,
    print_options: Mapping[str, Any],
) -> tuple[list[NamedValue], TensorPrintConfig]:
    """Return the values of a call to `function` with their names, and the resolved print options."""
    top = options.top
    if top is not None and (isinstance(top, bool) or to_integers("top", [top])[0] < 1):
        raise BadValueError(f"top={top!r} is not allowed; use 1 or more")
    arguments = _apply_labels(find_argument_names(function, values), values)
    # Alone or after a label, a config is a value to show like any other.
    if len(arguments) > 1 and isinstance(last := values[-1], TensorPrintConfig):
        if config is not None:
            raise BadTypeError("the config is given twice: after the values, and as config=")
        arguments, config = arguments[:-1], last
    return arguments, resolve(config, print_options)


def _apply_labels(names: Sequence[str | None], values: Sequence[object]) -> list[NamedValue]:
    """Pair each value with its name. A str before a value that is not a str replaces that name."""
    arguments, label = [], None
    for nth, (name, value) in enumerate(zip(names, values, strict=True)):
        precedes_value = nth + 1 < len(values) and not isinstance(values[nth + 1], str)
        if isinstance(value, str) and precedes_value:
            label = value
        else:
            arguments.append(NamedValue(name if label is None else label, value))
            label = None
    return arguments


def _show_when_computed(
    arguments: Sequence[NamedValue],
    file: IO[str] | None,
    config: TensorPrintConfig,
    options: ShowOptions,
) -> None:
    """Have JAX print traced arguments later, each time that it computes their values."""
    from tensorprint.api import jax_tracing

    is_alone = len(arguments) == 1
    for argument in arguments:
        # A wrong window must raise here. In the callback it would break the compiled program.
        if isinstance(value := classify(argument.value), TensorValue):
            own_config = config if is_alone else drop_unfit_axis_options(config, value.source.shape)
            Window(value.source, own_config, options.at, options.around)
    format_one = functools.partial(_format_one, file, config, options, is_alone)
    jax_tracing.stage(arguments, format_one, functools.partial(_write_text, file))


@ignore_caller_settings
def _format_one(
    file: IO[str] | None,
    config: TensorPrintConfig,
    options: ShowOptions,
    is_alone: bool,
    argument: NamedValue,
) -> str:
    """Return the text of one argument of a call that JAX traced."""
    if not is_alone and isinstance(value := classify(argument.value), TensorValue):
        config = drop_unfit_axis_options(config, value.source.shape, value.source.dims)
    return format_for(resolve_file(file), [argument], config, options)


def _write_text(file: IO[str] | None, text: str) -> None:
    write(resolve_file(file), [text])
