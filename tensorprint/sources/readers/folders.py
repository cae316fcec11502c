"""Opening a folder as one archive, with a record of every file in it that is not read."""

import copy
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorprint import trees
from tensorprint.errors import BadFileError, NeedsPickleError, TensorPrintError
from tensorprint.sources import suffixes
from tensorprint.sources.base import Source
from tensorprint.sources.readers import formats, shards
from tensorprint.sources.readers.files import Archive, Contents, Unopened, wrap_read_errors
from tensorprint.sources.readers.opening import RawOptions, apply_options, open_path
from tensorprint.sources.readers.unread import NOT_TENSORS, is_document, reason_for_file

# The names that a single tensor gets when it is saved with torch.save or np.savez.
_DEFAULT_NAMES = (["tensor"], ["arr_0"])
_TEXT_SUFFIXES = (*suffixes.TEXT, ".json")


class _OpenedFile(NamedTuple):
    """A file or a sharded model in a folder. Both names are relative to the folder."""

    stem: str  # without the suffix
    name: str
    contents: Contents


def open_file_or_folder(path: Path, options: RawOptions, *, strict: bool = False) -> Contents:
    """Open a file or a folder. See `open_path` for `strict`.

    In a folder, a tensor's name is its file's path without the suffix, and then its own name.
    """
    if not os.path.isdir(path) or formats.detect_by_signature(path):  # A zarr store is a folder.
        return open_path(path, options, strict=strict)
    walk = _FolderWalk(path, options)
    files = list(walk.open_files(path))
    archive = Archive(unread=walk.unread, ordered=True)
    stem_counts = Counter(file.stem for file in files)
    for stem, name, contents in files:
        _add_file(archive, stem if stem_counts[stem] == 1 else name, contents, path)
    if options.dequantize:  # The quantised values and their scales may each be a file.
        from tensorprint.sources.readers.scaled import join_scales

        singles = Archive({file.stem: archive[file.stem] for file in files if file.stem in archive})
        others = {name: source for name, source in archive.items() if name not in singles}
        archive = archive.with_tensors(others | join_scales(singles, path))
    if len(files) == 1 and isinstance(model := files[0].contents, Archive):
        archive.sole_model = archive.with_tensors(model.in_order())
    return archive


def is_unnamed_tensor(contents: Contents) -> bool:
    """Return whether this is an archive of one tensor that its writer gave no name."""
    return isinstance(contents, Archive) and list(contents) in _DEFAULT_NAMES


def extract_only_tensor(archive: Archive) -> Source:
    """Return the only tensor of an archive, carrying the archive's record of unread items."""
    source = copy.copy(next(iter(archive.values())))
    source.unread = archive.unread
    return source


def _add_file(archive: Archive, prefix: str, contents: Contents, folder: Path) -> None:
    """Add a file's tensors and unread items to its folder's archive, with names under `prefix`."""
    if isinstance(contents, Archive):
        tensors = {f"{prefix}/{name}": source for name, source in contents.in_order().items()}
    else:
        tensors = {prefix: contents}
    if clashes := tensors.keys() & archive.keys():
        raise BadFileError(
            f"two tensors in {folder} would be named {min(clashes)!r}; compare their files singly"
        )
    archive.update(tensors)
    archive.unread |= {f"{prefix}/{name}": reason for name, reason in contents.unread.items()}


class _FolderWalk:
    """Opens the files under a root folder, and records in `unread` those that it skips."""

    def __init__(self, root: Path, options: RawOptions) -> None:
        self.unread: dict[str, str] = {}
        self._root = root
        self._options = options
        self._parts: set[Path] = set()  # shards and data files, which are read through their model

    def open_files(self, folder: Path) -> Iterator[_OpenedFile]:
        """Yield each file or sharded model in `folder` and in its subfolders."""
        with wrap_read_errors(folder):
            entries = sorted(folder.iterdir(), key=lambda entry: trees.natural_key(entry.name))
        self._parts |= _find_onnx_data_files(entries)
        # Indices go first, so that their shards are known to be parts before they are reached.
        indices = [entry for entry in entries if shards.is_index(entry)]
        for entry in (*indices, *(entry for entry in entries if entry not in indices)):
            if entry in self._parts:
                continue
            name = entry.relative_to(self._root).as_posix()
            try:
                yield from self._open_entry(entry, name, is_index=entry in indices)
            except NeedsPickleError:
                self.unread[name] = "needs pickle"
            except TensorPrintError as error:
                if entry.suffix.lower() in _TEXT_SUFFIXES and entry not in indices:
                    with wrap_read_errors(entry):
                        self.unread[name] = reason_for_file(entry, "text that is not one tensor")
                else:
                    yield _OpenedFile(name.removesuffix(entry.suffix), name, Unopened(error))

    def _open_entry(self, entry: Path, name: str, *, is_index: bool) -> Iterator[_OpenedFile]:
        """Yield what one file or subfolder holds, or record why it is skipped."""
        if not is_index and (reason := self._why_skipped(entry)):
            self.unread[name] = reason
            return
        suffix = formats.detect_format(entry)
        if suffix is None and entry.is_dir():
            yield from self.open_files(entry)
            return
        model = None
        if is_index:
            model = shards.open_indexed(entry)
        elif suffix in formats.SHARDED:
            model = shards.open_numbered(entry)
        if model is not None:
            self._parts.update(model.files)
            contents = apply_options(model.archive, entry, ".json", self._options, strict=False)
            yield _OpenedFile(name.removesuffix(entry.name) + model.name, name, contents)
            return
        contents = open_path(entry, self._options, strict=False, whole_model=False)
        if isinstance(contents, Archive) and is_unnamed_tensor(contents):
            contents = extract_only_tensor(contents)
        yield _OpenedFile(name.removesuffix(entry.suffix), name, contents)

    def _why_skipped(self, entry: Path) -> str | None:
        """Return the reason for not opening a file or subfolder, or None if it should be opened."""
        if entry.is_dir():
            target = entry.resolve()
            if entry.parent.resolve().is_relative_to(target):  # The link makes a loop.
                # A folder inside the root is read anyway, under its own name.
                is_inside = target.is_relative_to(self._root.resolve())
                return NOT_TENSORS if is_inside else "a link back up"
            return NOT_TENSORS if entry.name.startswith(".") or entry.name == "__MACOSX" else None
        if is_document(entry.name):
            return NOT_TENSORS
        if entry.suffix.lower() in suffixes.TENSOR_FILES:
            return None
        if not entry.is_file():
            return "not a regular file"
        if self._options.shape is not None or formats.detect_by_signature(entry):
            return None
        return "in no tensor format"


def _find_onnx_data_files(entries: list[Path]) -> set[Path]:
    """Return the external data files of the ONNX models among `entries`."""
    files: set[Path] = set()
    for model in (entry for entry in entries if entry.suffix.lower() == ".onnx"):
        from tensorprint.sources.readers.onnx import external_files

        with suppress(TensorPrintError):  # The error is reported when the model itself is opened.
            files |= external_files(model) - {model}
    return files
