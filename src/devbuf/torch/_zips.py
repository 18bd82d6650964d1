"""The zip that torch.save writes: where its records lie, and how to frame new ones."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from devbuf import Array, Buffer, asarray, gather

MAGIC = b"PK\x03\x04"
ALIGNMENT = 64
FOLDER = b"archive/"

_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_ZIP64, _FIRST_DAY, _SEE_EXTRA = 45, 0x21, 0xFFFFFFFF


class Record(NamedTuple):
    data: Buffer
    crc: int | None  # None if the file was saved without
    compressed: bool


class Reader(io.RawIOBase):
    """A Buffer as a file object, so that a parser reads the very file that devbuf has open."""

    def __init__(self, file: Buffer) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.nbytes)[whence])
        return self._position

    def readinto(self, target: Any) -> int:
        view = memoryview(target).cast("B")
        part = self._file[self._position : self._position + len(view)]
        part.copy_to(view[: len(part)])
        self._position += len(part)
        return len(part)


def read_records(file: Buffer) -> dict[str, Record]:
    """The records of the zip that fills `file`, by their names within its one folder."""
    try:
        with zipfile.ZipFile(Reader(file)) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, OverflowError, struct.error) as problem:
        raise ValueError(
            f"it is truncated or damaged, as by an unfinished download ({problem})"
        ) from None
    # Only a record's own header has the length of the padding before its bytes.
    starts = [it.header_offset for it in members]
    if not all(0 <= it <= file.nbytes - _LOCAL.size for it in starts):
        raise ValueError("it is damaged: its directory points outside it")
    headers = bytearray(_LOCAL.size * len(starts))
    gather(headers, [file[it : it + _LOCAL.size] for it in starts])

    records = {}
    for it, header in zip(members, _LOCAL.iter_unpack(headers)):
        start = it.header_offset + _LOCAL.size + header[-2] + header[-1]
        if header[0] != MAGIC or start + it.compress_size > file.nbytes:
            raise ValueError(f"it is damaged: the record {it.filename!r} is not where it should be")
        data = file[start : start + it.compress_size]
        compressed = it.compress_type != zipfile.ZIP_STORED
        records[it.filename.partition("/")[2]] = Record(data, it.CRC or None, compressed)
    return records


def frame(records: Iterable[tuple[str, Array, int]]) -> list[Array]:
    """The pieces that make a zip when laid end to end, from each record's name, bytes and CRC-32.

    The last piece is the directory. Sizes always take the 64-bit form, so that there is one layout.
    """
    pieces, directory, position = [], [], 0
    for name, data, crc in records:
        path, size = FOLDER + name.encode(), data.nbytes
        shared = (_ZIP64, 0, 0, 0, _FIRST_DAY, crc, _SEE_EXTRA, _SEE_EXTRA, len(path))
        extra = struct.pack("<2H3Q", 1, 24, size, size, position)
        entry = _CENTRAL.pack(b"PK\1\2", _ZIP64, *shared, len(extra), 0, 0, 0, 0, _SEE_EXTRA)
        directory.append(entry + path + extra)

        padding = -(position + _LOCAL.size + len(path) + 24) % ALIGNMENT
        extra = struct.pack("<2H2Q2sH", 1, 16, size, size, b"FB", padding) + bytes(padding)
        header = _LOCAL.pack(MAGIC, *shared, len(extra)) + path + extra
        pieces += [asarray(header), data]
        position += len(header) + size

    count, listing = len(directory), b"".join(directory)
    size, few = len(listing), min(count, 0xFFFF)
    ends = [
        struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *[_ZIP64] * 2, 0, 0, count, count, size, position),
        struct.pack("<4sIQI", b"PK\6\7", 0, position + size, 1),
        struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, few, few, size, min(position, _SEE_EXTRA), 0),
    ]
    return [*pieces, asarray(b"".join([listing, *ends]))]
