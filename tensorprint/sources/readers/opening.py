"""Opening one file, with what the user says of it: the dtype of raw bits, or a raw dump's layout."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tensorprint import dtypes
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.bits import Bits, PackingError, is_untyped
from tensorprint.sources.readers import formats, raw, shards
from tensorprint.sources.readers.files import Archive, Contents, Refused, wrap_read_errors

# These formats cannot record the types of ml_dtypes.
_NUMPY_TYPES_ONLY = (".npy", ".npz", ".h5", ".hdf5", ".zarr")


class RawOptions(NamedTuple):
    """What a user says about a file that the file does not record itself."""

    bits: Bits | None = None
    shape: Iterable[int] | None = None
    strides: Iterable[int] | None = None
    offset: int = 0
    dequantize: bool = False

    @property
    def has_layout(self) -> bool:
        return self.shape is not None or self.strides is not None or self.offset != 0


def open_path(
    path: Path, options: RawOptions, *, strict: bool = True, whole_model: bool = True
) -> Contents:
    """Open the tensor or the tensors in a file.

    With `strict`, an option that contradicts the file is an error. Without it, options apply only
    where the file needs them. With `whole_model`, a shard opens all of its model. Without it, the
    file is one of a folder's: no other file is opened, and text takes no options.
    """
    by_signature = formats.detect_by_signature(path)
    suffix = by_signature or formats.detect_format(path)
    if not by_signature and _is_text(path, suffix, options):
        return _open_text(path, options if whole_model else RawOptions(), strict)
    # An offset steps over any header, so it asks for the raw bytes whatever the format is.
    wants_raw = strict and options.has_layout and (options.offset or not by_signature)
    if suffix is None or wants_raw:
        return _open_raw(path, options, has_format=suffix is not None)
    contents: Contents
    if whole_model and suffix in formats.SHARDED and (model := shards.open_model_of(path)):
        contents = model.archive
        contents.shards = model.files
    else:
        contents = formats.read_as(path, suffix)
    contents = apply_options(contents, path, suffix, options, strict=strict)
    if strict and options.has_layout and not _matches_shape(contents, options):
        held = "named tensors" if isinstance(contents, Archive) else f"shape {list(contents.shape)}"
        raise BadValueError(
            f"{path} says that it is {suffix}, with {held}; a shape and strides are for raw dumps"
        )
    return contents


def _is_text(path: Path, suffix: str | None, options: RawOptions) -> bool:
    """Return whether a file with no signature should be parsed as text."""
    if formats.is_named_as_text(path):
        return not shards.is_index(path)
    # Any bytes are valid 8-bit integers, and a user who gives strides or an offset means the bytes.
    bits = options.bits
    is_byte_type = bits is not None and bits.dtype.kind in "iu" and bits.dtype.itemsize == 1
    wants_bytes = is_byte_type or options.strides is not None or options.offset != 0
    return suffix is None and not wants_bytes and formats.looks_like_text(path)


def _open_text(path: Path, options: RawOptions, strict: bool) -> Source:
    from tensorprint.sources.readers import text

    if strict and (options.strides is not None or options.offset):
        raise BadValueError(f"{path} is text; strides and an offset are for raw dumps")
    dtype = None if options.bits is None else dtypes.native_dtype(options.bits.dtype)
    shape = None if options.shape is None else raw.parse_shape(options.shape)
    return text.read(path, dtype, shape, strict=strict)


def _open_raw(path: Path, options: RawOptions, *, has_format: bool) -> Source:
    """Open a file as a raw dump, which needs a dtype from the user."""
    if options.bits is None:
        problem = (
            "is read as a raw dump" if has_format else "is in no format that tensorprint knows"
        )
        raise BadValueError(
            f"{path} {problem}; for a raw dump, pass --dtype and --shape"
            " (dtype= and shape= in Python)"
        )
    with wrap_read_errors(path):
        return raw.read(path, options.bits, options.shape, options.strides, options.offset)


def _matches_shape(contents: Contents, options: RawOptions) -> bool:
    """Return whether the user gave only a shape, and the file holds one tensor of that shape."""
    if isinstance(contents, Archive) or options.shape is None or options.strides is not None:
        return False
    shape = raw.parse_shape(options.shape)
    pairs = zip(shape, contents.shape, strict=False)
    return len(shape) == len(contents.shape) and all(given in (-1, own) for given, own in pairs)


def apply_options(
    contents: Contents, path: Path, suffix: str, options: RawOptions, *, strict: bool
) -> Contents:
    """Give untyped tensors the user's dtype, and join quantised weights to their scales if asked."""
    carriers = _carrier_kinds(contents, suffix, options.bits)
    if isinstance(contents, Archive):
        if options.dequantize:
            from tensorprint.sources.readers.scaled import join_scales

            contents = contents.with_tensors(join_scales(contents, path))
        tensors = {
            name: _apply_dtype(source, options.bits, f"{path}, {name!r}", carriers, strict=False)
            for name, source in contents.items()
        }
        return contents.with_tensors(tensors)
    source = _apply_dtype(contents, options.bits, str(path), carriers, strict=strict)
    if isinstance(source, Refused):
        raise BadFileError(source.message)
    source.unread = contents.unread
    return source


def _carrier_kinds(contents: Contents, suffix: str, bits: Bits | None) -> str:
    """Return the kinds of integer ("i", "u") whose elements are taken to hold the user's dtype.

    There are none if the format could have recorded that dtype itself. Signed integers count only
    in NumPy's files, since torch hands NumPy its narrow floats that way. Even there, they are real
    integers if the file also has untyped arrays.
    """
    if bits is None or not _is_unrecordable(suffix, bits):
        return ""
    sources = contents.values() if isinstance(contents, Archive) else [contents]
    is_numpy = suffix in (".npy", ".npz")
    return "iu" if is_numpy and not any(is_untyped(source.dtype) for source in sources) else "u"


def _is_unrecordable(suffix: str, bits: Bits) -> bool:
    """Return whether a format cannot record a dtype. Any format may pack sub-byte values in integers."""
    return dtypes.info(bits.dtype).extension and (suffix in _NUMPY_TYPES_ONLY or bool(bits.width))


def _apply_dtype(
    source: Source, bits: Bits | None, label: str, carriers: str, *, strict: bool
) -> Source:
    """Reinterpret `source` as the user's dtype, if it holds raw bits of the right width.

    With `strict`, any other source of a different dtype is an error. A source that is left untyped
    comes back as `Refused`.
    """
    if isinstance(source, Absent):
        return source
    if bits is not None and bits.dtype != source.dtype:
        type_info = dtypes.info(bits.dtype)
        is_carrier = source.dtype.kind in carriers and (type_info.kind != "int" or bits.width)
        is_raw = is_untyped(source.dtype) or is_carrier
        if strict and not is_raw and bits.fits(source.dtype):
            raise BadValueError(
                f"{label} says that it holds {source.dtype_name}, not {type_info.name};"
                " the dtype is for files that cannot tell theirs, so leave it out"
            )
        if strict:
            return bits.reinterpret(source, label)
        if is_raw and bits.fits(source.dtype):
            try:
                return bits.reinterpret(source, label)
            except PackingError as error:
                return Refused(source.shape, source.dtype, label, error.reason)
    if not is_untyped(source.dtype):
        return source
    itemsize = source.dtype.itemsize
    example = {1: "float8_e4m3fn", 2: "bfloat16"}.get(itemsize, "NAME")
    reason = (
        f"the file does not tell the type of its {itemsize}-byte elements;"
        f" pass --dtype {example} or whichever it is (dtype= in Python)"
    )
    return Refused(source.shape, source.dtype, label, reason)
