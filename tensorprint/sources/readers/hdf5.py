"""The datasets of an HDF5 file. Links to other files are not followed."""

from __future__ import annotations

import posixpath
from pathlib import Path
from typing import Any

from tensorprint.sources.base import Absent, Source
from tensorprint.sources.readers.files import Guarded, Refused, library
from tensorprint.sources.resolve import as_source


def read(path: Path) -> dict[str, Source]:
    h5py = library("h5py", "hdf5", f"reading {path}")
    file = h5py.File(path, "r", locking=False)  # A lock would keep its writer out.
    members: dict[str, Source] = {}
    aliases: dict[str, str] = {}
    elsewhere = "its data lies outside this file, and is not followed; open the file that holds it"

    def visit(name: str, link: Any) -> None:
        label = f"{path}, dataset {name!r}"
        if isinstance(link, h5py.ExternalLink):
            members[name] = Refused(None, "link", label, elsewhere)
        elif isinstance(link, h5py.SoftLink):
            aliases[name] = posixpath.normpath(posixpath.join("/", name, "..", link.path))[1:]
        elif isinstance(link, h5py.HardLink) and isinstance(dataset := file[name], h5py.Dataset):
            if dataset.external or dataset.is_virtual:
                members[name] = Refused(dataset.shape, dataset.dtype, label, elsewhere)
            else:
                source = as_source(dataset)
                members[name] = source if isinstance(source, Absent) else Guarded(source, label)

    file.visititems_links(visit)
    return members | {
        name: members[target] for name, target in aliases.items() if target in members
    }
