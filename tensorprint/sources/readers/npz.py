"""NumPy's .npz: a zip of .npy files, read in place whether they are stored or deflated."""

from __future__ import annotations

import json
import struct
import threading
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorprint.dtypes import Array, parse_dtype
from tensorprint.errors import BadFileError
from tensorprint.sources.base import Source
from tensorprint.sources.readers import npy, unread
from tensorprint.sources.readers.files import Archive, reading, trailing
from tensorprint.sources.readers.stored import FileStore, ReadBytes, Store, check_fits
from tensorprint.sources.views import Masked, Retyped

# A failure dump is an .npz with this member, which gives what .npy cannot: see docs/formats.md.
DUMP_MANIFEST, DUMP_VERSION = "tensorprint.json", 1
_MAX_DEFLATE_RATIO = 1032
_PAGE = 2**18
_MAX_CHECKPOINTS = 256


def read(path: Path) -> Archive:
    members = Archive(ordered=True)
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            name = entry.filename.removesuffix(".npy")
            # Zipping a folder on macOS adds a resource fork for each file.
            if entry.is_dir() or name.startswith("__MACOSX/") or name == DUMP_MANIFEST:
                continue
            if name == entry.filename:
                with archive.open(entry) as other:
                    start = other.read(unread.LONGEST_PROSE + 1)
                members.unread[name] = unread.reason_for(name, start, "not .npy")
                continue
            if name in members:
                raise BadFileError(f"{path} has two members named {name!r}; write it again")
            label = f"{path}, member {name!r}"
            members[name], used = npy.read_store(
                _store(path, file, entry, label), entry.file_size, label
            )
            members.unread |= {
                f"{name}, {what}": why for what, why in trailing(entry.file_size - used).items()
            }
        if DUMP_MANIFEST in archive.namelist():
            with archive.open(DUMP_MANIFEST) as manifest:
                fields = json.loads(manifest.read(2**28))
                members.run = fields.get("trace")
                members.ordered = members.run is not None
                return members.holding(_dumped(path, fields, members))
        if archive.infolist() and not members:
            raise BadFileError(f"{path} is a zip file with no .npy in it; unpack it first")
    return members


def _dumped(path: Path, manifest: Any, members: dict[str, Source]) -> dict[str, Source]:
    if manifest["version"] != DUMP_VERSION:
        raise BadFileError(
            f"{path} is a dump of version {manifest['version']!r}; upgrade tensorprint"
        )
    tensors: dict[str, Source] = {}
    for entry in manifest["tensors"]:
        source = members[entry["member"]]
        if "dtype" in entry:
            source = Retyped(source, parse_dtype(entry["dtype"]))
        tensors[str(entry["name"])] = (
            Masked(source, members[entry["mask"]]) if "mask" in entry else source
        )
    return tensors


def data_start(file: IO[bytes], entry: zipfile.ZipInfo) -> int:
    # The local header's extra field can differ from the directory's.
    file.seek(entry.header_offset + 26)
    return entry.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _store(path: Path, file: IO[bytes], entry: zipfile.ZipInfo, label: str) -> Store:
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadFileError(
            f"{label} is encrypted, or compressed as NumPy never does; unpack it first"
        )
    start = data_start(file, entry)
    check_fits(label, entry.compress_size, path.stat().st_size - start)
    stored = FileStore(path, start)
    if entry.compress_type == zipfile.ZIP_STORED:
        check_fits(label, entry.file_size, entry.compress_size)
        return _Checksummed(stored, entry, label)
    check_fits(label, entry.file_size, entry.compress_size * _MAX_DEFLATE_RATIO)
    return _Deflated(stored, entry, label)


class _Checksummed:
    """A member that is not compressed. Its checksum is verified once as much as all of it has been read."""

    is_plain_file, read_unit = True, 0
    _lock = threading.Lock()  # On the class, so that a member can be sent to a worker.

    def __init__(self, stored: FileStore, entry: zipfile.ZipInfo, label: str) -> None:
        self._stored, self._size, self._wanted = stored, entry.file_size, entry.CRC
        self._label = label
        self._bytes_read = self._summed_up_to = self._checksum = 0

    @contextmanager
    def opened(self) -> Iterator[ReadBytes]:
        with self._stored.opened() as read_unchecked:

            def read(offset: int, size: int) -> Array:
                data = read_unchecked(offset, size)
                with self._lock:
                    self._bytes_read += size
                    if offset <= self._summed_up_to < offset + size:
                        self._add(data[self._summed_up_to - offset :])
                    if self._bytes_read >= self._size:
                        self._verify(read_unchecked)
                return data

            yield read

    def _add(self, data: Array) -> None:
        self._checksum = zlib.crc32(data.data, self._checksum)
        self._summed_up_to += data.size

    def _verify(self, read: ReadBytes) -> None:
        while (left := self._size - self._summed_up_to) > 0:  # what was read out of order
            self._add(read(self._summed_up_to, min(left, _PAGE)))
        if self._checksum != self._wanted:
            raise BadFileError(f"{self._label} fails its checksum; it is damaged")


class _Deflated:
    """Random access to a deflated member. A zip's own backward seek inflates from the start again;
    this resumes from the nearest saved state of the inflater."""

    is_plain_file = False
    # Shared by all members, so that memory does not grow with their number.
    _pages: OrderedDict[tuple[object, int], bytes] = OrderedDict()  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, stored: FileStore, entry: zipfile.ZipInfo, label: str) -> None:
        self._stored, self._entry, self._label, self._key = stored, entry, label, object()
        self._checkpoint_every = max(16, entry.file_size // (_PAGE * _MAX_CHECKPOINTS))
        self.read_unit = _PAGE
        # By page: the inflater, the compressed bytes it has used, and the checksum so far.
        self._states: dict[int, tuple[Any, int, int]] = {0: (zlib.decompressobj(-15), 0, 0)}
        self._latest = 0

    def opened(self) -> AbstractContextManager[ReadBytes]:
        return nullcontext(self._read)

    def _read(self, offset: int, size: int) -> Array:
        with self._lock, reading(self._label, "inflated"):
            pages = [self._page(n) for n in range(offset // _PAGE, -(-(offset + size) // _PAGE))]
        return np.frombuffer(b"".join(pages), np.uint8, size, offset % _PAGE)

    def _page(self, wanted: int) -> bytes:
        if (self._key, wanted) not in self._pages:
            self._pages[self._key, wanted] = self._inflate_up_to(wanted)
            if len(self._pages) > 32:
                self._pages.popitem(last=False)
        return self._pages[self._key, wanted]

    def _inflate_up_to(self, wanted: int) -> bytes:
        entry, start = self._entry, max(number for number in self._states if number <= wanted)
        inflater, used, checksum = self._states[start]
        inflater = inflater.copy()
        with self._stored.opened() as read_compressed:
            for number in range(start, wanted + 1):
                page, size = b"", min(_PAGE, entry.file_size - number * _PAGE)
                while len(page) < size:
                    compressed = read_compressed(used, min(_PAGE, entry.compress_size - used))
                    more = inflater.decompress(compressed, size - len(page))
                    if not more and (inflater.eof or not compressed.size):
                        raise BadFileError(
                            f"{self._label} is shorter than the zip says; it is damaged"
                        )
                    used += compressed.size - len(inflater.unconsumed_tail)
                    page += more
                checksum = zlib.crc32(page, checksum)
                if (number + 1) * _PAGE >= entry.file_size:
                    if checksum != entry.CRC:
                        raise BadFileError(f"{self._label} fails its checksum; it is damaged")
                    return page
                if (number + 1) % self._checkpoint_every == 0:
                    self._states[number + 1] = (inflater.copy(), used, checksum)
        if self._latest % self._checkpoint_every:
            del self._states[self._latest]
        self._latest = wanted + 1
        self._states[self._latest] = (inflater, used, checksum)
        return page
