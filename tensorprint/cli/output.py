"""What the command writes: standard output and progress."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tensorprint.api.calls import write
from tensorprint.config import TensorPrintConfig
from tensorprint.formatting import styles, text
from tensorprint.formatting.styles import Line


def emit(chunks: Iterable[str]) -> None:
    """Write the chunks and a newline to standard output. A closed pipe, as by `head`, is no error."""
    try:
        write(sys.stdout, chunks)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # Python flushes again at exit.


def rendered(lines: Iterable[Line], config: TensorPrintConfig) -> str:
    """Return the lines as text, in colour if standard output takes it."""
    return styles.to_text(lines, styles.wants_color(config, sys.stdout))


def terminal_width() -> int | None:
    """Return the width of the terminal, or None if standard output is not one."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def note(message: str) -> None:
    """Write a remark to standard error."""
    print(f"tensorprint: {text.escape_unprintable(message)}", file=sys.stderr)


@contextmanager
def progress_bar(elements: int, *, enabled: bool = True) -> Iterator[None]:
    """On a terminal, show the progress of passes that take over a second."""
    if not enabled or not sys.stderr.isatty():
        yield
        return
    from tqdm import tqdm

    from tensorprint.sources.map_reduce import progress

    with tqdm(total=elements, delay=1, leave=False, unit=" elements", unit_scale=True) as bar:
        token = progress.set(bar.update)
        try:
            yield
        finally:
            progress.reset(token)
