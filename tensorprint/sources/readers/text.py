"""Reading a tensor from a text file, or from standard input."""

from __future__ import annotations

import math
import sys
from pathlib import Path

from tensorprint.dtypes import DType
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import ArraySource, Source
from tensorprint.sources.readers.files import wrap_read_errors
from tensorprint.sources.suffixes import STANDARD_INPUT
from tensorprint.sources.text import parsing, tokens


def read(
    path: Path, dtype: DType | None = None, shape: list[int] | None = None, *, strict: bool = True
) -> Source:
    """Parse the one tensor in a text file. Plain rows of numbers are reshaped to `shape`.

    With `strict`, a `dtype` or `shape` that contradicts the text is an error. Otherwise it is
    ignored.
    """
    is_piped = str(path) == STANDARD_INPUT
    label = "standard input" if is_piped else path
    try:
        with wrap_read_errors(label):
            if is_piped:
                data = sys.stdin.buffer.read(tokens.MAX_CHARACTERS + 1)
                parsing.check_size(len(data))
            else:
                parsing.check_size(path.stat().st_size)
                data = path.read_bytes()
        array, states_shape = parsing.parse_tensor(parsing.decode(data), dtype, strict=strict)
    except tokens.ParseError as error:
        raise BadFileError(f"{label}, {error}") from None
    except BadValueError as error:
        raise BadFileError(f"{label}: {error}") from None
    if shape is None:
        return ArraySource(array)
    known = -math.prod(shape)  # With one -1 in the shape, this is the product of the other lengths.
    lengths = tuple(array.size // known if n == -1 and known > 0 else n for n in shape)
    fits = math.prod(lengths) == array.size and min(lengths, default=0) >= 0
    if fits and not states_shape:
        return ArraySource(array.reshape(lengths))
    if strict and lengths != array.shape:
        raise BadValueError(
            f"{label} holds text of shape {list(array.shape)}, which is not {shape}"
        )
    return ArraySource(array)
