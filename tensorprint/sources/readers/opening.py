"""Opening a file with what the user says of it: the type of bare bits, and a raw dump's layout."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tensorprint import dtypes
from tensorprint.errors import BadFileError, BadValueError
from tensorprint.sources.base import Absent, Source
from tensorprint.sources.bits import Bits, is_untyped
from tensorprint.sources.readers import formats, raw, shards
from tensorprint.sources.readers.files import Archive, Contents, Refused, reading

_NUMPY_TYPES_ONLY = (".npy", ".npz", ".h5", ".hdf5", ".zarr")


class RawOptions(NamedTuple):
    """What a user says about a file that does not say it itself."""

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
    """The tensor or tensors in a file. Unless `strict`, options apply only where they are needed.

    Without `whole_model`, it is one file of a folder: no other is opened, and text takes no options.
    """
    signed = formats.signed_format(path)
    suffix = signed or formats.format_of(path)
    if not signed and _is_text(path, suffix, options):
        return _text(path, options if whole_model else RawOptions(), strict)
    # An offset steps over the header, and so asks for the bytes whatever they are.
    if suffix is None or (strict and options.has_layout and (options.offset or not signed)):
        if options.bits is None:
            raise BadValueError(
                f"{path} {'is read as a raw dump' if suffix else 'is in no format that tensorprint knows'};"
                " for a raw dump, pass --dtype and --shape (dtype= and shape= in Python)"
            )
        with reading(path):
            return raw.read(path, options.bits, options.shape, options.strides, options.offset)
    model = shards.model_around(path) if whole_model and suffix in formats.SHARDED else None
    if model is not None:
        model.members.shards = model.files
    contents = typed(
        formats.read_as(path, suffix) if model is None else model.members,
        path,
        suffix,
        options,
        strict,
    )
    if strict and options.has_layout and not _has_shape(contents, options):
        held = "named tensors" if isinstance(contents, Archive) else f"shape {list(contents.shape)}"
        raise BadValueError(
            f"{path} says that it is {suffix}, with {held}; a shape and strides are for raw dumps"
        )
    return contents


def _is_text(path: Path, suffix: str | None, options: RawOptions) -> bool:
    if formats.is_named_as_text(path):
        return not shards.is_index(path)
    # Any bytes are sound 8-bit integers, and whoever gives strides or an offset means the bytes.
    bits = options.bits
    are_bytes = bits is not None and bits.dtype.kind in "iu" and bits.dtype.itemsize == 1
    wants_bytes = are_bytes or options.strides is not None or options.offset != 0
    return suffix is None and not wants_bytes and formats.looks_like_text(path)


def _text(path: Path, options: RawOptions, strict: bool) -> Source:
    from tensorprint.sources.readers import text

    if strict and (options.strides is not None or options.offset):
        raise BadValueError(f"{path} is text; strides and an offset are for raw dumps")
    dtype = None if options.bits is None else dtypes.native_dtype(options.bits.dtype)
    shape = None if options.shape is None else raw.lengths_of(options.shape)
    return text.read(path, dtype, shape, strict=strict)


def _has_shape(contents: Contents, options: RawOptions) -> bool:
    if isinstance(contents, Archive) or options.shape is None or options.strides is not None:
        return False
    shape = raw.lengths_of(options.shape)
    pairs = zip(shape, contents.shape, strict=False)
    return len(shape) == len(contents.shape) and all(given in (-1, own) for given, own in pairs)


def typed(
    contents: Contents, path: Path, suffix: str, options: RawOptions, strict: bool
) -> Contents:
    carriers = _carrier_kinds(contents, suffix, options.bits)
    if isinstance(contents, Archive):
        if options.dequantize:
            from tensorprint.sources.readers.scaled import joined

            contents = contents.holding(joined(contents, path))
        return contents.holding(
            {
                name: _typed(each, options.bits, f"{path}, {name!r}", carriers, insist=False)
                for name, each in contents.items()
            }
        )
    source = _typed(contents, options.bits, str(path), carriers, insist=strict)
    if isinstance(source, Refused):
        raise BadFileError(source.message)
    source.unread = contents.unread
    return source


def _carrier_kinds(contents: Contents, suffix: str, bits: Bits | None) -> str:
    """The kinds of integer that are taken for the bits of a type: none, if the format could have
    stated that type. torch hands NumPy its narrow floats as signed ones, but beside untyped
    members, or in another format, those are real."""
    if bits is None or not _cannot_state(suffix, bits):
        return ""
    members = contents.values() if isinstance(contents, dict) else [contents]
    is_numpy = suffix in (".npy", ".npz")
    return "iu" if is_numpy and not any(is_untyped(each.dtype) for each in members) else "u"


def _cannot_state(suffix: str, bits: Bits) -> bool:
    """Values narrower than a byte are kept packed in integers, in every format."""
    return dtypes.info(bits.dtype).extension and (suffix in _NUMPY_TYPES_ONLY or bool(bits.width))


def _typed(source: Source, bits: Bits | None, label: str, carriers: str, *, insist: bool) -> Source:
    """`source` as that type, if it holds bare bits of its width. To `insist` on another is refused."""
    if isinstance(source, Absent):
        return source
    width = source.dtype.itemsize
    if bits is not None and bits.dtype != source.dtype:
        is_carrier = source.dtype.kind in carriers and (
            dtypes.info(bits.dtype).kind != "int" or bits.width
        )
        is_bare = is_untyped(source.dtype) or is_carrier
        if insist and not is_bare and bits.fits(source.dtype):
            raise BadValueError(
                f"{label} says that it holds {source.dtype_name}, not {dtypes.info(bits.dtype).name};"
                " the dtype is for files that cannot tell theirs, so leave it out"
            )
        if insist or (bits.fits(source.dtype) and is_bare):
            try:
                return bits.reinterpret(source, label)
            except BadValueError as error:
                if insist:
                    raise
                return Refused(
                    source.shape, source.dtype, label, str(error).removeprefix(f"{label}: ")
                )
    if not is_untyped(source.dtype):
        return source
    example = {1: "float8_e4m3fn", 2: "bfloat16"}.get(width, "NAME")
    reason = f"the file does not tell the type of its {width}-byte elements; pass --dtype {example}"
    return Refused(
        source.shape, source.dtype, label, f"{reason} or whichever it is (dtype= in Python)"
    )
