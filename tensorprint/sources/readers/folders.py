"""The named tensors of a folder, with an account of every other file in it."""

import copy
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tensorprint import trees
from tensorprint.errors import BadFileError, NeedsPickleError, TensorPrintError
from tensorprint.sources import suffixes
from tensorprint.sources.base import Source
from tensorprint.sources.readers import formats, shards
from tensorprint.sources.readers.files import Contents, Members, Unopened, reading
from tensorprint.sources.readers.opening import RawOptions, open_path, typed

_UNNAMED = (["tensor"], ["arr_0"])  # what torch.save and np.savez make of a lone tensor
NO_FORMAT = "in no tensor format"


def contents_of(path: Path, options: RawOptions, *, strict: bool = False) -> Contents:
    """In a folder, a tensor's name is its file's path without the suffix, then its own name."""
    if formats.signed_format(path) is not None or not path.is_dir():
        return open_path(path, options, strict=strict)
    named = Members(ordered=True)
    found = list(_opened(path, path, options, named.unread))
    uses = Counter(stem for stem, _, _ in found)
    for stem, file, contents in found:
        prefix = stem if uses[stem] == 1 else file
        members = (
            {f"{prefix}/{name}": each for name, each in contents.in_order().items()}
            if isinstance(contents, Members)
            else {prefix: contents}
        )
        if clash := members.keys() & named.keys():
            raise BadFileError(
                f"two tensors in {path} would be named {min(clash)!r}; compare their files singly"
            )
        named.update(members)
        named.unread |= {f"{prefix}/{name}": why for name, why in contents.unread.items()}
    if len(found) == 1 and isinstance(only := found[0][2], Members):
        named.sole_model = named.holding(only.in_order())
    return named


def unwrapped(contents: Contents) -> Contents:
    """An archive of one tensor that was given no name, as that tensor."""
    return (
        lone(contents) if isinstance(contents, Members) and list(contents) in _UNNAMED else contents
    )


def lone(members: Members) -> Source:
    """The one tensor, which takes over the account of the rest."""
    source = copy.copy(next(iter(members.values())))
    source.unread = members.unread
    return source


def _opened(
    root: Path, folder: Path, options: RawOptions, unread: dict[str, str]
) -> Iterator[tuple[str, str, Contents]]:
    """Each file or sharded model: its name without and with the suffix, and what it holds."""
    with reading(folder):
        entries = sorted(folder.iterdir(), key=lambda entry: trees.natural_key(entry.name))
    indices = [entry for entry in entries if shards.is_index(entry)]
    taken: set[Path] = set()
    for entry in (*indices, *(each for each in entries if each not in indices)):
        name = entry.relative_to(root).as_posix()
        stem = name.removesuffix(entry.suffix)
        try:
            if entry in taken:
                continue
            if why := _why_not_read(entry, folder, options, indices):
                unread[name] = why
            elif (suffix := formats.format_of(entry)) is None and entry.is_dir():
                yield from _opened(root, entry, options, unread)
            elif model := _model(entry, suffix, indices):
                taken.update(model.files)
                stem = name.removesuffix(entry.name) + model.name
                yield stem, name, typed(model.members, entry, ".json", options, False)
            else:
                yield (
                    stem,
                    name,
                    unwrapped(open_path(entry, options, strict=False, whole_model=False)),
                )
        except NeedsPickleError:
            unread[name] = "needs pickle"
        except TensorPrintError as error:
            yield stem, name, Unopened(error)


def _model(entry: Path, suffix: str | None, indices: list[Path]) -> shards.Model | None:
    if entry in indices:
        return shards.indexed(entry)
    return shards.model_around(entry, ()) if suffix in formats.SHARDED else None


def _why_not_read(
    entry: Path, folder: Path, options: RawOptions, indices: list[Path]
) -> str | None:
    if entry.name.startswith("."):
        return "hidden"
    if entry.is_dir():
        return "a link back up" if folder.resolve().is_relative_to(entry.resolve()) else None
    suffix = entry.suffix.lower()
    is_raw = suffix in suffixes.RAW or (options.shape is not None and suffix not in suffixes.TEXT)
    if entry in indices or is_raw or (suffix in suffixes.READERS and suffix != ".json"):
        return None
    if not entry.is_file():
        return "not a regular file"
    return None if formats.signed_format(entry) else NO_FORMAT
