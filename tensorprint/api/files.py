"""Writing a file atomically, so that it is either complete or absent."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tensorprint.errors import UnreadableFileError


@contextmanager
def write_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` once the block has ended without an error."""
    draft = path.parent / f".tensorprint-{os.urandom(6).hex()}.part"
    try:
        if path.exists() and not path.is_file():  # A device such as /dev/null must not be replaced.
            raise OSError(0, "it is not a regular file")
        try:
            with draft.open("xb") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UnreadableFileError(f"cannot write {path}: {error.strerror or error}") from None
