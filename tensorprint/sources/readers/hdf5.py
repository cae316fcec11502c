"""The datasets of an HDF5 file. Links to other files are not followed."""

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
    library,
    reading,
)
from tensorprint.sources.resolve import as_source

_ELSEWHERE = "its data lies outside this file, and is not followed; open the file that holds it"


def read(path: Path) -> Archive:
    h5py, stamp = library("h5py", "hdf5", f"reading {path}"), FileFingerprint(path)
    members = Archive()
    aliases: dict[str, str] = {}
    with _opened(stamp) as file:

        def visit(name: str, link: Any) -> None:
            label = f"{path}, dataset {name!r}"
            if isinstance(link, h5py.ExternalLink):
                members[name] = Refused(None, "link", label, _ELSEWHERE)
            elif isinstance(link, h5py.SoftLink):
                aliases[name] = posixpath.normpath(posixpath.join("/", name, "..", link.path))[1:]
            elif isinstance(node := file[name], h5py.Dataset):
                members[name] = _member(stamp, node, label)
            elif (first := groups.setdefault(node.id, name)) != name:  # It is entered only once.
                aliases[name] = first
            if isinstance(link, h5py.HardLink):
                _add_attributes(members, name, file[name].attrs)

        groups: dict[Any, str] = {}
        file.visititems_links(visit)
        _add_attributes(members, "", file.attrs)
    for name, target in aliases.items():
        if target in members:
            members[name] = members[target]
        else:
            members.unread[name] = "a link, and not to a dataset"
    return members


def _add_attributes(members: Archive, owner: str, attributes: Any) -> None:
    """An array of floats is data, named `owner@key`. The rest describe the data."""
    for key in attributes:
        header = attributes.get_id(key)
        if header.dtype.kind in "fc" and math.prod(header.shape or ()) > 1:
            members[f"{owner}@{key}"] = as_source(attributes[key])
        else:
            members.unread |= ATTRIBUTES


@contextmanager
def _opened(stamp: FileFingerprint) -> Iterator[Any]:
    """For one read, and through a file of Python's, so that it never clashes with the caller's."""
    with stamp.open() as stream, sys.modules["h5py"].File(stream, "r") as file:
        yield file


def _member(stamp: FileFingerprint, dataset: Any, label: str) -> Source:
    parts = dataset.virtual_sources() if dataset.is_virtual else ()
    if dataset.external or any(part.file_name != "." for part in parts):
        return Refused(dataset.shape, dataset.dtype, label, _ELSEWHERE)
    source, name = as_source(dataset), dataset.name
    if isinstance(source, Absent):
        return source

    def fetch(region: Region) -> Array:
        with reading(label), _opened(stamp) as file:
            return as_source(file[name]).read(region)

    return SlicedSource(source.shape, source.dtype, fetch, source.chunks)
