"""Reading NumPy's .npz, a zip of .npy files. Members are read in place, even if compressed."""

from __future__ import annotations

import json
import struct
import threading
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tensorprint.dtypes import Array, parse_dtype
from tensorprint.errors import BadFileError
from tensorprint.sources.base import Source
from tensorprint.sources.readers import npy, unread
from tensorprint.sources.readers.files import (
    Archive,
    check_single_zip,
    describe_trailing_bytes,
    wrap_read_errors,
)
from tensorprint.sources.readers.stored import FileStore, ReadBytes, Store, check_fits
from tensorprint.sources.views import Masked, Retyped

# A failure dump is an .npz with this member, which gives what .npy cannot: see docs/formats.md.
DUMP_MANIFEST, DUMP_VERSION = "tensorprint.json", 1
_MAX_MANIFEST = 2**28  # bytes
_MAX_DEFLATE_RATIO = 1032  # Deflate cannot compress by more, so a larger claim is damage.
_PAGE = 2**18  # bytes that are decompressed at a time
_MAX_CACHED_PAGES = 32
# A saved state of the inflater takes about 40 kB, so a member keeps only this many.
_MAX_CHECKPOINTS = 256
_MIN_PAGES_PER_CHECKPOINT = 16


def read(path: Path) -> Archive:
    """Open the arrays of an .npz file, or of a dump or trace that tensorprint wrote."""
    archive = Archive(ordered=True)
    whole_file = FileStore(path)
    with path.open("rb") as file, zipfile.ZipFile(file) as zip_file:
        check_single_zip(path, zip_file)
        for entry in zip_file.infolist():
            name = entry.filename.removesuffix(".npy")
            # Zipping a folder on macOS adds a resource fork for each file.
            if entry.is_dir() or name.startswith("__MACOSX/") or name == DUMP_MANIFEST:
                continue
            if name == entry.filename:
                with zip_file.open(entry) as other:
                    start = other.read(unread.MAX_PROSE_BYTES + 1)
                archive.unread[name] = unread.reason_for(name, start, "not .npy")
                continue
            if name in archive:
                raise BadFileError(f"{path} has two members named {name!r}; write it again")
            label = f"{path}, member {name!r}"
            store = _open_member(whole_file.starting_at(find_data_start(file, entry)), entry, label)
            archive[name], used = npy.open_array(store, entry.file_size, label)
            for what, reason in describe_trailing_bytes(entry.file_size - used).items():
                archive.unread[f"{name}, {what}"] = reason
        if DUMP_MANIFEST in zip_file.namelist():
            with zip_file.open(DUMP_MANIFEST) as manifest_file:
                manifest = json.loads(manifest_file.read(_MAX_MANIFEST))
            archive.run = manifest.get("trace")
            archive.ordered = archive.run is not None
            return archive.with_tensors(_apply_manifest(path, manifest, archive))
        if zip_file.infolist() and not archive:
            raise BadFileError(f"{path} is a zip file with no .npy in it; unpack it first")
    return archive


def _apply_manifest(path: Path, manifest: Any, members: Mapping[str, Source]) -> dict[str, Source]:
    """Return a dump's tensors, with the names, dtypes and masks that its manifest gives them."""
    if manifest["version"] != DUMP_VERSION:
        raise BadFileError(
            f"{path} is a dump of version {manifest['version']!r}; upgrade tensorprint"
        )
    tensors: dict[str, Source] = {}
    for entry in manifest["tensors"]:
        source = members[entry["member"]]
        if "dtype" in entry:
            source = Retyped(source, parse_dtype(entry["dtype"]))
        if "mask" in entry:
            source = Masked(source, members[entry["mask"]])
        tensors[str(entry["name"])] = source
    return tensors


def find_data_start(file: IO[bytes], entry: zipfile.ZipInfo) -> int:
    """Return the offset in a zip file at which a member's data starts."""
    # A local header has 30 bytes, then a name and an extra field. Their lengths are its last four
    # bytes, and can differ from those in the zip's directory.
    file.seek(entry.header_offset + 26)
    name_length, extra_length = struct.unpack("<HH", file.read(4))
    return int(entry.header_offset + 30 + name_length + extra_length)


def _open_member(stored: FileStore, entry: zipfile.ZipInfo, label: str) -> Store:
    """Return a store of a member's uncompressed bytes. `stored` starts at the member's data."""
    is_encrypted = entry.flag_bits & 1
    if is_encrypted or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadFileError(
            f"{label} is encrypted, or compressed as NumPy never does; unpack it first"
        )
    check_fits(label, entry.compress_size, stored.size)
    if entry.compress_type == zipfile.ZIP_STORED:
        check_fits(label, entry.file_size, entry.compress_size)
        return _Checksummed(stored, entry, label)
    check_fits(label, entry.file_size, entry.compress_size * _MAX_DEFLATE_RATIO)
    return _Deflated(stored, entry, label)


class _Checksummed:
    """An uncompressed member. Its CRC is verified once the bytes read add up to its size."""

    is_plain_file = True
    read_unit = 0
    _lock = threading.Lock()  # On the class, so that a member can be pickled for a worker.

    def __init__(self, stored: FileStore, entry: zipfile.ZipInfo, label: str) -> None:
        self._stored, self._label = stored, label
        self._size, self._expected_crc = entry.file_size, entry.CRC
        self._bytes_read = 0
        self._crc = 0
        self._crc_end = 0  # `_crc` covers the bytes before this offset.

    @contextmanager
    def open(self) -> Iterator[ReadBytes]:
        with self._stored.open() as read_unchecked:

            def read(offset: int, size: int) -> Array:
                data = read_unchecked(offset, size)
                with self._lock:
                    self._bytes_read += size
                    if offset <= self._crc_end < offset + size:
                        self._extend_crc(data[self._crc_end - offset :])
                    if self._bytes_read >= self._size:
                        self._verify(read_unchecked)
                return data

            yield read

    def _extend_crc(self, data: Array) -> None:
        self._crc = zlib.crc32(data.data, self._crc)
        self._crc_end += data.size

    def _verify(self, read: ReadBytes) -> None:
        # Bytes that were read out of order are not in the CRC yet, and are read again.
        while (remaining := self._size - self._crc_end) > 0:
            self._extend_crc(read(self._crc_end, min(remaining, _PAGE)))
        if self._crc != self._expected_crc:
            raise BadFileError(f"{self._label} fails its checksum; it is damaged")


class _InflaterState(NamedTuple):
    """A point in a compressed member from which decompression can resume."""

    inflater: Any
    consumed: int  # the compressed bytes before this point
    crc: int  # of the decompressed bytes before this point


class _Deflated:
    """A compressed member, with random access.

    Seeking backwards in a `ZipFile` decompresses from the start again. This resumes from the
    nearest saved state instead.
    """

    is_plain_file = False
    # The cache is shared by all members, so that memory does not grow with their number.
    _pages: OrderedDict[tuple[object, int], bytes] = OrderedDict()  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, stored: FileStore, entry: zipfile.ZipInfo, label: str) -> None:
        self.read_unit = _PAGE
        self._stored, self._entry, self._label = stored, entry, label
        self._cache_key = object()
        self._checkpoint_every = max(
            _MIN_PAGES_PER_CHECKPOINT, entry.file_size // (_PAGE * _MAX_CHECKPOINTS)
        )
        # By the number of the page that comes next. A negative window size means no zlib header.
        self._states = {0: _InflaterState(zlib.decompressobj(-zlib.MAX_WBITS), 0, 0)}
        self._latest = 0  # The state after the last read is kept too, for reads in order.

    def open(self) -> AbstractContextManager[ReadBytes]:
        return nullcontext(self._read)

    def _read(self, offset: int, size: int) -> Array:
        numbers = range(offset // _PAGE, -(-(offset + size) // _PAGE))
        with self._lock, wrap_read_errors(self._label, "inflated"):
            pages = [self._get_page(number) for number in numbers]
        return np.frombuffer(b"".join(pages), np.uint8, size, offset % _PAGE)

    def _get_page(self, number: int) -> bytes:
        key = self._cache_key, number
        if key not in self._pages:
            self._pages[key] = self._inflate_up_to(number)
            if len(self._pages) > _MAX_CACHED_PAGES:
                self._pages.popitem(last=False)
        return self._pages[key]

    def _inflate_up_to(self, wanted: int) -> bytes:
        """Decompress from the nearest saved state up to page number `wanted`, and return that page."""
        start = max(number for number in self._states if number <= wanted)
        state = self._states[start]
        state = state._replace(inflater=state.inflater.copy())
        with self._stored.open() as read_compressed:
            for number in range(start, wanted + 1):
                page, state = self._inflate_page(number, state, read_compressed)
                if (number + 1) * _PAGE >= self._entry.file_size:
                    if state.crc != self._entry.CRC:
                        raise BadFileError(f"{self._label} fails its checksum; it is damaged")
                    return page
                if (number + 1) % self._checkpoint_every == 0:
                    self._states[number + 1] = state._replace(inflater=state.inflater.copy())
        if self._latest % self._checkpoint_every:
            del self._states[self._latest]
        self._latest = wanted + 1
        self._states[self._latest] = state
        return page

    def _inflate_page(
        self, number: int, state: _InflaterState, read_compressed: ReadBytes
    ) -> tuple[bytes, _InflaterState]:
        """Decompress one page, which advances the inflater. Return the page and the state after it."""
        inflater, consumed, crc = state
        size = min(_PAGE, self._entry.file_size - number * _PAGE)
        page = b""
        while len(page) < size:
            compressed = read_compressed(consumed, min(_PAGE, self._entry.compress_size - consumed))
            output = inflater.decompress(compressed, size - len(page))
            if not output and (inflater.eof or not compressed.size):
                raise BadFileError(f"{self._label} is shorter than the zip says; it is damaged")
            consumed += compressed.size - len(inflater.unconsumed_tail)
            page += output
        return page, _InflaterState(inflater, consumed, zlib.crc32(page, crc))
