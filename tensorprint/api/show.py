"""`show`: one call for whatever is in front of you."""

import dataclasses
import shutil
from collections.abc import Sequence
from typing import IO, Any

from tensorprint.api import notebook
from tensorprint.api.call_names import names_in_call
from tensorprint.api.calls import destination, untraced, write
from tensorprint.config import TensorPrintConfig, resolve
from tensorprint.descriptor import integers
from tensorprint.errors import BadValueError
from tensorprint.formatting import styles
from tensorprint.reports.show.objects import NamedValue, lines_of
from tensorprint.reports.show.tensor import WIDTH, ShowOptions


def show(
    *things: object,
    file: IO[str] | None = None,
    at: Any = None,
    around: Any = None,
    top: int | None = None,
    config: TensorPrintConfig | None = None,
    **options: Any,
) -> None:
    """Show tensors, trees, modules or anything else on one screen, named as the call names them.

    A str before a thing is its label. `top` lists each row's largest values. `at`, `around` and
    `options` are as for `print_tensor`.

    >>> show("w", np.triu(np.arange(1, 10).reshape(3, 3)))
    w: int64[3, 3]
      min 0  max 9  mean 2.89  std 3  █▃▃▃ ▃▃  ▃  zeros 3
      upper triangular
        0 1 2
      0 1 2 3
      1 0 5 6
      2 0 0 9
    """
    _show(things, file, ShowOptions(at, around, top, options.keys()), resolve(config, options))


@untraced
def _show(
    values: Sequence[object], file: IO[str] | None, choice: ShowOptions, config: TensorPrintConfig
) -> None:
    if choice.top is not None and (
        isinstance(choice.top, bool) or integers("top", [choice.top])[0] < 1
    ):
        raise BadValueError(f"top={choice.top!r} is not allowed; use 1 or more")
    things, given = [], None
    for nth, (name, value) in enumerate(zip(names_in_call(show, values), values, strict=True)):
        if (
            isinstance(value, str)
            and given is None
            and not all(isinstance(each, str) for each in values[nth + 1 : nth + 2])
        ):
            given = value
        else:
            things.append(NamedValue(name if given is None else given, value))
            given = None
    if file is None and notebook.is_open():
        notebook.display(things, config, choice)
    elif things:
        out = destination(file)
        write(out, [text_of(things, config, choice, out)])


def text_of(
    things: Sequence[NamedValue], config: TensorPrintConfig, choice: ShowOptions, out: IO[str]
) -> str:
    if config.line_width is None:
        is_terminal = hasattr(out, "isatty") and out.isatty()
        config = dataclasses.replace(
            config, line_width=shutil.get_terminal_size().columns if is_terminal else WIDTH
        )
    color = styles.wants_color(config, out)
    return styles.to_text(lines_of(things, config, choice, color), color)
