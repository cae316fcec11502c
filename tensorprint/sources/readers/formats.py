"""Detecting a file's format, and calling that format's reader."""

import importlib
import re
from pathlib import Path
from typing import IO

from tensorprint.errors import BadFileError
from tensorprint.sources.readers import zarr
from tensorprint.sources.readers.files import Contents, check_single_zip, wrap_read_errors
from tensorprint.sources.suffixes import READERS, STANDARD_INPUT, TEXT

# The formats in which a model may be split over several files.
SHARDED = (".safetensors", ".pt", ".pth", ".ckpt", ".gguf")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    b"\x93NUMPY": ".npy", b"GGUF": ".gguf", _HDF5: ".h5", b"PK\x03\x04": ".npz",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": ".pt",
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"
_SAMPLE_BYTES = 4096  # the start of a file from which text is told from binary data
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")
_DELIMITED_NUMBER = re.compile(rb"(?i)(?:\d\.?|inf|nan|true|false)[\s,;\]})>]")
_HIGH_BYTES = bytes(range(128, 256))
# Text has a few bytes above ASCII, in a title. In binary floats, a quarter or more are.
_MAX_HIGH_SHARE = 0.2


def detect_format(path: Path) -> str | None:
    """Return the usual suffix of a file's format, going by its contents or else by its name."""
    if suffix := detect_by_signature(path):
        return suffix
    suffix = path.suffix.lower()
    return suffix if suffix in READERS and path.is_file() else None


def detect_by_signature(path: Path) -> str | None:
    """Return the usual suffix of the format that a file's own signature shows, if any."""
    if str(path) == STANDARD_INPUT:
        return None
    with wrap_read_errors(path):
        if path.is_dir():
            return ".zarr" if zarr.is_store(path) else None
        size = path.stat().st_size
        if not path.is_file():
            raise BadFileError(
                f"{path} is a pipe or a device, which cannot be read in parts; save it to a file"
            )
        with path.open("rb") as file:
            start = file.read(32)
            if start.startswith(_LFS_POINTER):
                raise BadFileError(f"{path} is a Git LFS pointer, not the data; run 'git lfs pull'")
            for magic, suffix in _SIGNATURES.items():
                if start.startswith(magic):
                    is_other_zip = suffix == ".npz" and not _starts_with_npy_member(file)
                    return _detect_zip_format(path) if is_other_zip else suffix
            # safetensors has no signature, but starts with a length and then a JSON object.
            if start[8:10] == b'{"' and int.from_bytes(start[:8], "little") < size:
                return ".safetensors"
            for power in range(9, size.bit_length()):  # HDF5 may start after a user block.
                file.seek(2**power)
                if file.read(len(_HDF5)) == _HDF5:
                    return ".h5"
    return None


def is_named_as_text(path: Path) -> bool:
    """Return whether a path's name marks it as text. A JSON object may index shards instead."""
    if path.suffix.lower() == ".json":
        return not _read_start(path).lstrip().startswith(b"{")
    return str(path) == STANDARD_INPUT or path.suffix.lower() in TEXT


def looks_like_text(path: Path) -> bool:
    """Return whether a file starts like lines of text with numbers, and unlike binary floats."""
    start = _read_start(path).removeprefix(b"\xef\xbb\xbf")
    high = len(start) - len(start.translate(None, _HIGH_BYTES))
    if _CONTROL.search(start) or high > _MAX_HIGH_SHARE * len(start):
        return False
    return b"\n" in start or _DELIMITED_NUMBER.search(start) is not None


def _read_start(path: Path) -> bytes:
    with wrap_read_errors(path), path.open("rb") as file:
        return file.read(_SAMPLE_BYTES)


def _starts_with_npy_member(zip_file: IO[bytes]) -> bool:
    """Return whether a zip's first member is an .npy. This is far quicker than listing a large zip."""
    zip_file.seek(26)  # The lengths of the name and of the extra field come just before the name.
    name_length = int.from_bytes(zip_file.read(4)[:2], "little")
    return zip_file.read(name_length).endswith(b".npy")


def _detect_zip_format(path: Path) -> str:
    """Return whether a zip file is a torch checkpoint, a zarr store or an .npz, as a suffix."""
    import zipfile

    if not zipfile.is_zipfile(path):
        return ".pt" if path.suffix.lower() in SHARDED else ".npz"
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        check_single_zip(path, archive)
    if any(name.endswith("/data.pkl") for name in names):
        if any(name.endswith("/constants.pkl") for name in names):
            raise BadFileError(
                f"{path} is a TorchScript program, which is never run; save its state_dict instead"
            )
        return ".pt"
    return ".zarr" if set(names) & set(zarr.MARKERS) else ".npz"


def read_as(path: Path, suffix: str) -> Contents:
    """Open a file with the reader of the format `suffix`."""
    module, function = READERS[suffix].split(".")
    reader = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with wrap_read_errors(path, f"read as {suffix}"):
        contents: Contents = reader(path)
    return contents
