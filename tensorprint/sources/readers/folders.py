"""The named tensors of a folder, with an account of every other file in it."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tensorprint import trees
from tensorprint.errors import BadFileError, NeedsPickleError, TensorPrintError
from tensorprint.sources import suffixes
from tensorprint.sources.base import Source
from tensorprint.sources.readers import formats, shards
from tensorprint.sources.readers.files import Archive, Contents, Unopened, reading
from tensorprint.sources.readers.opening import RawOptions, open_path, typed
from tensorprint.sources.readers.unread import NOT_TENSORS, is_document, reason_for_file

_UNNAMED = (["tensor"], ["arr_0"])  # what torch.save and np.savez make of a lone tensor
_TEXT_SUFFIXES = (*suffixes.TEXT, ".json")


def contents_of(path: Path, options: RawOptions, *, strict: bool = False) -> Contents:
    """In a folder, a tensor's name is its file's path without the suffix, then its own name."""
    if formats.signed_format(path) is not None or not path.is_dir():
        return open_path(path, options, strict=strict)
    named = Archive(ordered=True)
    found = list(_opened(path, path, options, named.unread, set()))
    uses = Counter(stem for stem, _, _ in found)
    for stem, file, contents in found:
        prefix = stem if uses[stem] == 1 else file
        members = (
            {f"{prefix}/{name}": each for name, each in contents.in_order().items()}
            if isinstance(contents, Archive)
            else {prefix: contents}
        )
        if clash := members.keys() & named.keys():
            raise BadFileError(
                f"two tensors in {path} would be named {min(clash)!r}; compare their files singly"
            )
        named.update(members)
        named.unread |= {f"{prefix}/{name}": why for name, why in contents.unread.items()}
    if options.dequantize:  # Codes and their scales may be files of their own.
        from tensorprint.sources.readers.scaled import joined

        singles = Archive({stem: named[stem] for stem, _, _ in found if stem in named})
        others = {name: each for name, each in named.items() if name not in singles}
        named = named.holding(others | joined(singles, path))
    if len(found) == 1 and isinstance(only := found[0][2], Archive):
        named.sole_model = named.holding(only.in_order())
    return named


def unwrapped(contents: Contents) -> Contents:
    """An archive of one tensor that was given no name, as that tensor."""
    return (
        lone(contents) if isinstance(contents, Archive) and list(contents) in _UNNAMED else contents
    )


def lone(members: Archive) -> Source:
    """The one tensor, which takes over the account of the rest."""
    source = copy.copy(next(iter(members.values())))
    source.unread = members.unread
    return source


def _opened(
    root: Path, folder: Path, options: RawOptions, unread: dict[str, str], taken: set[Path]
) -> Iterator[tuple[str, str, Contents]]:
    """Each file or sharded model: its name without and with the suffix, and what it holds.

    `taken` gathers the files that are read as parts of another.
    """
    with reading(folder):
        entries = sorted(folder.iterdir(), key=lambda entry: trees.natural_key(entry.name))
    indices = [entry for entry in entries if shards.is_index(entry)]
    taken |= _external_data(entries)
    for entry in (*indices, *(each for each in entries if each not in indices)):
        name = entry.relative_to(root).as_posix()
        stem = name.removesuffix(entry.suffix)
        try:
            if entry in taken:
                continue
            if entry not in indices and (why := _why_not_read(root, entry, options)):
                unread[name] = why
            elif (suffix := formats.format_of(entry)) is None and entry.is_dir():
                yield from _opened(root, entry, options, unread, taken)
            elif model := _model(entry, suffix, indices):
                taken.update(model.files)
                stem = name.removesuffix(entry.name) + model.name
                yield stem, name, typed(model.members, entry, ".json", options, False)
            else:
                contents = open_path(entry, options, strict=False, whole_model=False)
                yield stem, name, unwrapped(contents)
        except NeedsPickleError:
            unread[name] = "needs pickle"
        except TensorPrintError as error:
            if entry.suffix.lower() in _TEXT_SUFFIXES and entry not in indices:
                with reading(entry):
                    unread[name] = reason_for_file(entry, "text that is not one tensor")
            else:
                yield stem, name, Unopened(error)


def _external_data(entries: list[Path]) -> set[Path]:
    files: set[Path] = set()
    for model in (entry for entry in entries if entry.suffix.lower() == ".onnx"):
        from tensorprint.sources.readers.onnx import external_files

        with suppress(TensorPrintError):  # It is reported when the model itself is opened.
            files |= external_files(model) - {model}
    return files


def _model(entry: Path, suffix: str | None, indices: list[Path]) -> shards.Model | None:
    if entry in indices:
        return shards.indexed(entry)
    return shards.model_around(entry, ()) if suffix in formats.SHARDED else None


def _why_not_read(root: Path, entry: Path, options: RawOptions) -> str | None:
    if entry.is_dir():
        target = entry.resolve()
        if entry.parent.resolve().is_relative_to(target):
            # What lies inside the root is read under its own name.
            return NOT_TENSORS if target.is_relative_to(root.resolve()) else "a link back up"
        return NOT_TENSORS if entry.name.startswith(".") or entry.name == "__MACOSX" else None
    if is_document(entry.name):
        return NOT_TENSORS
    suffix = entry.suffix.lower()
    if suffix in suffixes.TENSOR_FILES:
        return None
    if not entry.is_file():
        return "not a regular file"
    return (
        None if options.shape is not None or formats.signed_format(entry) else "in no tensor format"
    )
