"""Reading the datasets of an HDF5 file. Links to other files are not followed."""

import math
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensorprint.dtypes import Array
from tensorprint.nditer import Region
from tensorprint.sources.base import Absent, SlicedSource, Source
from tensorprint.sources.readers.files import (
    ATTRIBUTES,
    Archive,
    FileFingerprint,
    Refused,
    import_optional,
    wrap_read_errors,
)
from tensorprint.sources.resolve import as_source

_EXTERNAL_DATA = "its data lies outside this file, and is not followed; open the file that holds it"


def read(path: Path) -> Archive:
    """Open each dataset under its path in the file. A link to a dataset is a second name for it."""
    h5py = import_optional("h5py", "hdf5", f"reading {path}")
    fingerprint = FileFingerprint(path)
    archive = Archive()
    aliases: dict[str, str] = {}  # the name of a link -> the name of its target
    groups: dict[Any, str] = {}  # the id of a group -> the first name that led to it
    with _open_file(fingerprint) as file:

        def visit(name: str, link: Any) -> None:
            label = f"{path}, dataset {name!r}"
            if isinstance(link, h5py.ExternalLink):
                archive[name] = Refused(None, "link", label, _EXTERNAL_DATA)
            elif isinstance(link, h5py.SoftLink):
                aliases[name] = posixpath.normpath(posixpath.join("/", name, "..", link.path))[1:]
            elif isinstance(node := file[name], h5py.Dataset):
                archive[name] = _open_dataset(fingerprint, node, label)
            elif (first := groups.setdefault(node.id, name)) != name:  # h5py visits it once.
                aliases[name] = first
            if isinstance(link, h5py.HardLink):
                _add_attributes(archive, name, file[name].attrs)

        file.visititems_links(visit)
        _add_attributes(archive, "", file.attrs)
    for name, target in aliases.items():
        if target in archive:
            archive[name] = archive[target]
        else:
            archive.unread[name] = "a link, and not to a dataset"
    return archive


def _add_attributes(archive: Archive, owner: str, attributes: Any) -> None:
    """Add an attribute that is an array of floats as the tensor `owner@key`. Note the others."""
    for key in attributes:
        header = attributes.get_id(key)
        if header.dtype.kind in "fc" and math.prod(header.shape or ()) > 1:
            archive[f"{owner}@{key}"] = as_source(attributes[key])
        else:
            archive.unread |= ATTRIBUTES


@contextmanager
def _open_file(fingerprint: FileFingerprint) -> Iterator[Any]:
    """Open the file for one read. A Python stream avoids HDF5's lock, which the user may hold."""
    with fingerprint.open() as stream, sys.modules["h5py"].File(stream, "r") as file:
        yield file


def _open_dataset(fingerprint: FileFingerprint, dataset: Any, label: str) -> Source:
    """Return a source that opens the file again for each read, and so keeps no handle."""
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    if dataset.external or any(part.file_name != "." for part in parts):
        return Refused(dataset.shape, dataset.dtype, label, _EXTERNAL_DATA)
    source, name = as_source(dataset), dataset.name
    if isinstance(source, Absent):
        return source

    def fetch(region: Region) -> Array:
        with wrap_read_errors(label), _open_file(fingerprint) as file:
            return as_source(file[name]).read(region)

    return SlicedSource(source.shape, source.dtype, fetch, source.chunks)
