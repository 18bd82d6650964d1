"""Reads and writes the header of one .safetensors file.

A file is a little-endian u64, that many bytes of JSON, and then the tensors, end to end.
"""

from __future__ import annotations

import json
import operator
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from devbuf import Array, Buffer
from devbuf._checkpoints.folders import PICKLE
from devbuf._checkpoints.garbage import without_collections as _without_collections
from devbuf._checkpoints.index import LFS_POINTER, LFS_REMEDY
from devbuf._checkpoints.strict_json import as_dict, parse_json

MOST_HEADER_BYTES = 100_000_000
MOST_AXES = 64
METADATA = "__metadata__"

# For each code: devbuf's type, the bytes in one item, and the elements that an item packs. The
# safetensors library stores tensors in the reverse of this order, which aligns every one.
TYPES = {
    "BOOL": ("bool", 1, 1),
    "F4": ("float4_e2m1fn_x2", 1, 2),
    "F6_E2M3": ("float6_e2m3fn_x4", 3, 4),
    "F6_E3M2": ("float6_e3m2fn_x4", 3, 4),
    "U8": ("uint8", 1, 1),
    "I8": ("int8", 1, 1),
    "F8_E5M2": ("float8_e5m2", 1, 1),
    "F8_E4M3": ("float8_e4m3fn", 1, 1),
    "F8_E8M0": ("float8_e8m0fnu", 1, 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1, 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1, 1),
    "I16": ("int16", 2, 1),
    "U16": ("uint16", 2, 1),
    "F16": ("float16", 2, 1),
    "BF16": ("bfloat16", 2, 1),
    "I32": ("int32", 4, 1),
    "U32": ("uint32", 4, 1),
    "F32": ("float32", 4, 1),
    "C64": ("complex64", 8, 1),
    "F64": ("float64", 8, 1),
    "I64": ("int64", 8, 1),
    "U64": ("uint64", 8, 1),
}
CODES = {name: (code, packs) for code, (name, _, packs) in TYPES.items()}
_PLACES = {name: place for place, name in enumerate(reversed(CODES))}

NUMPY = "it is a NumPy file; read it with numpy.load, and save it as safetensors"
ZIP = b"PK\x03\x04"
# What people pass by mistake, by its first bytes.
IMPOSTORS = {
    LFS_POINTER: LFS_REMEDY,
    b"\x80\x02\x8a": PICKLE,
    b"\x80\x04\x95": PICKLE,
    b"\x93NUMPY": NUMPY,
    b"\x89HDF": "it is an HDF5 file; read it with h5py or Keras, and save it as safetensors",
    b"GGUF": "it is a GGUF file; get the model's safetensors release",
    b"\x1f\x8b\x08": "it is compressed with gzip; unpack it first",
    b"<!doctype": "it is a web page; download the file itself",
    b"<html": "it is a web page; download the file itself",
    b'{"': "it is JSON; the name of an index must end with .index.json",
    b"{\n": "it is JSON; the name of an index must end with .index.json",
    bytes(8): "it starts with zeros, as an unfinished download or save does",
}

_Entry = tuple[int, int, str, str, list[int]]  # begin, end, name, dtype, shape


@_without_collections()
def read(file: Buffer) -> tuple[dict[str, Array], dict[str, str], dict[str, Any]]:
    """The tensors in the order of their bytes, the metadata, and the "crc32" fields as found."""
    start = 8 + _header_length(file)
    header = parse_json(file[8:start].tobytes())
    stored = header.pop(METADATA, None)
    metadata = {} if stored is None else as_dict(stored, METADATA)
    if not all(type(value) is str for value in metadata.values()):
        raise ValueError(f"{METADATA} has a value that is not a string")

    entries = []
    try:
        for name, entry in header.items():
            entries.append(_read_entry(name, entry))
    except ValueError as problem:
        raise ValueError(f"tensor {name!r}: {problem}") from None
    entries.sort(key=operator.itemgetter(0, 1))
    _check_tiling(entries, start, file.nbytes)

    data, tensors = file[start:], {}
    try:
        for begin, end, name, dtype, shape in entries:
            tensors[name] = data[begin:end].view(dtype, shape)
    except (ValueError, OverflowError):  # only an empty tensor can get this far
        raise ValueError(f"tensor {name!r}: its shape is too large") from None
    return tensors, metadata, {name: it["crc32"] for name, it in header.items() if "crc32" in it}


def checked(file: Buffer, crcs: dict[str, Any]) -> dict[str, int]:
    """Refuses a "crc32" field that is no CRC-32. A load that does not verify ignores them all."""
    for name, crc in crcs.items():
        if type(crc) is not int or crc >> 32:
            raise ValueError(
                f"{file.path}: tensor {name!r}: its crc32 {reprlib.repr(crc)} is not a checksum;"
                " load it from Python with verify=False to ignore that"
            )
    return crcs


def _header_length(file: Buffer) -> int:
    first = file[:512].tobytes()
    length = int.from_bytes(first[:8], "little")
    if 0 < length <= min(MOST_HEADER_BYTES, file.nbytes - 8):
        return length
    for magic, cause in IMPOSTORS.items():
        if first[: len(magic)].lower() == magic.lower():
            raise ValueError(cause)
    if first.startswith(ZIP):
        raise ValueError(_kind_of_zip(first))
    if first[8:].lstrip()[:1] not in b"{":
        raise ValueError("it is not a safetensors file; pass one, or its index or folder")
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"its header is over the limit of {MOST_HEADER_BYTES:,} bytes")
    raise _cut_short(file.nbytes, f"at least {8 + length:,}")


def _kind_of_zip(first: bytes) -> str:
    """The name of the archive's first member tells what wrote it."""
    member = first[30 : 30 + int.from_bytes(first[26:28], "little")]
    if member.endswith(b".npy"):
        return NUMPY
    return PICKLE if member.endswith(b".pkl") else "it is a zip archive; unpack it first"


def _cut_short(size: int, needed: str) -> ValueError:
    return ValueError(
        f"it is truncated, as by an unfinished download: it has {size:,} bytes and needs {needed}"
    )


def _read_entry(name: str, entry: Any) -> _Entry:
    try:
        code, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    except KeyError as field:
        raise ValueError(f"its entry has no {field}") from None
    except TypeError:
        raise ValueError("its entry is not an object") from None
    if type(code) is not str or code not in TYPES:
        raise ValueError(f"its dtype {reprlib.repr(code)} is unknown")
    dtype, nbytes, packs = TYPES[code]
    for length in shape if type(shape) is list and len(shape) <= MOST_AXES else [None]:
        if type(length) is not int or length >> 64:
            raise ValueError(f"its shape {reprlib.repr(shape)} is not a list of up to 64 sizes")
        nbytes *= length
    if packs != 1:
        if not shape or shape[-1] % packs:
            raise ValueError(f"the last axis of {code} must be a multiple of {packs}, in {shape}")
        shape = [*shape[:-1], shape[-1] // packs]
        nbytes //= packs
    begin, end = offsets if type(offsets) is list and len(offsets) == 2 else (None, None)
    if type(begin) is not int or type(end) is not int or (begin | end) >> 64:
        raise ValueError(f"its data_offsets {reprlib.repr(offsets)} are not two sizes")
    if end - begin != nbytes:
        raise ValueError(f"its type and shape need {nbytes:,} bytes, but it has {end - begin:,}")
    return begin, end, name, dtype, shape


def _check_tiling(entries: list[_Entry], start: int, size: int) -> None:
    position = 0
    for begin, end, name, _, _ in entries:
        if begin != position:
            fault = "overlaps the one before it" if begin < position else "comes after a gap"
            raise ValueError(f"tensor {name!r} {fault}")
        position = end
    if start + position > size:
        raise _cut_short(size, f"{start + position:,}")
    if start + position < size:
        raise ValueError(f"it has {size - start - position:,} bytes after its last tensor")


def in_stored_order(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Sorts by type and then by name, so that the file equals the safetensors library's."""
    names = sorted(tensors, key=lambda name: (_PLACES.get(tensors[name].dtype, 0), name))
    return {name: tensors[name] for name in names}


def encode(
    tensors: Iterable[tuple[str, Array]],
    metadata: Mapping[str, str] | None,
    crcs: Mapping[str, int],
) -> bytes:
    """All that comes before the tensors, if those follow in this order."""
    header: dict[str, object] = (
        {} if metadata is None else {METADATA: dict(sorted(metadata.items()))}
    )
    end = 0
    for name, array in tensors:
        dtype, shape = array.dtype, array.shape
        if dtype not in CODES:
            raise TypeError(f"tensor {name!r}: safetensors has no type for {dtype}")
        code, packs = CODES[dtype]
        if packs != 1:
            if not shape:
                raise ValueError(f"tensor {name!r}: {dtype} needs at least one axis")
            shape = (*shape[:-1], shape[-1] * packs)
        begin, end = end, end + array.nbytes
        entry = {"dtype": code, "shape": shape, "data_offsets": (begin, end)}
        header[name] = {**entry, "crc32": crcs[name]} if crcs else entry
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)  # which aligns the first tensor
    if len(text) > MOST_HEADER_BYTES:
        raise ValueError(
            f"the header would have {len(text):,} bytes, and the limit is {MOST_HEADER_BYTES:,};"
            " use max_shard_bytes, or less metadata"
        )
    return len(text).to_bytes(8, "little") + text
