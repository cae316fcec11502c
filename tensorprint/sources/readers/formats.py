"""Telling a file's format, and handing it to the reader of that."""

import importlib
import re
from pathlib import Path

from tensorprint.errors import BadFileError
from tensorprint.sources.readers import zarr
from tensorprint.sources.readers.files import Contents, reading
from tensorprint.sources.suffixes import READERS, STANDARD_INPUT, TEXT

SHARDED = (".safetensors", ".pt", ".pth", ".ckpt", ".gguf")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SIGNATURES = {
    b"\x93NUMPY": ".npy", b"GGUF": ".gguf", _HDF5: ".h5", b"PK\x03\x04": ".npz",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": ".pt",
}  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"
_GLANCE = 4096  # bytes that tell text from binary data
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")
_PARTED_NUMBER = re.compile(rb"(?i)(?:\d\.?|inf|nan|true|false)[\s,;\]})>]")
_HIGH_BYTES = bytes(range(128, 256))
# Of its bytes, text has a few above ASCII in a title, and floats have a quarter or more.
_MOST_HIGH = 0.2


def format_of(path: Path) -> str | None:
    """The usual suffix of a path's format, by what it holds or else by its name."""
    return signed_format(path) or (
        path.suffix.lower() if path.suffix.lower() in READERS and path.is_file() else None
    )


def signed_format(path: Path) -> str | None:
    """The format that a file itself says that it has."""
    if str(path) == STANDARD_INPUT:
        return None
    with reading(path):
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
                    return _zipped_format(path) if suffix == ".npz" else suffix
            if start[8:10] == b'{"' and int.from_bytes(start[:8], "little") < size:
                return ".safetensors"
            for power in range(9, size.bit_length()):  # HDF5 may follow a block of the user's.
                file.seek(2**power)
                if file.read(len(_HDF5)) == _HDF5:
                    return ".h5"
    return None


def is_named_as_text(path: Path) -> bool:
    """A JSON object is not: it may be an index of shards."""
    if path.suffix.lower() == ".json":
        return not _start(path).lstrip().startswith(b"{")
    return str(path) == STANDARD_INPUT or path.suffix.lower() in TEXT


def looks_like_text(path: Path) -> bool:
    """Whether it starts as lines of text with numbers would, and as binary floats hardly can."""
    start = _start(path).removeprefix(b"\xef\xbb\xbf")
    high = len(start) - len(start.translate(None, _HIGH_BYTES))
    if _CONTROL.search(start) or high > _MOST_HIGH * len(start):
        return False
    return b"\n" in start or _PARTED_NUMBER.search(start) is not None


def _start(path: Path) -> bytes:
    with reading(path), path.open("rb") as file:
        return file.read(_GLANCE)


def _zipped_format(path: Path) -> str:
    import zipfile

    if not zipfile.is_zipfile(path):
        return ".pt" if path.suffix.lower() in SHARDED else ".npz"
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if min((entry.header_offset for entry in archive.infolist()), default=0):
            raise BadFileError(
                f"{path} is several zip files end to end, of which only the last can be found; if it is from"
                " torch.distributed.checkpoint, convert it with dcp_to_torch_save"
            )
    if any(name.endswith("/data.pkl") for name in names):
        if any(name.endswith("/constants.pkl") for name in names):
            raise BadFileError(
                f"{path} is a TorchScript program, which is never run; save its state_dict instead"
            )
        return ".pt"
    return ".zarr" if set(names) & set(zarr.MARKERS) else ".npz"


def read_as(path: Path, suffix: str) -> Contents:
    module, function = READERS[suffix].split(".")
    reader = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with reading(path, f"read as {suffix}"):
        contents: Contents = reader(path)
    return contents
