"""A chunk of a tensor in a .distcp file, which is a whole zip of torch.save.

Making or parsing such a zip takes about half a millisecond. But chunks of one type and shape differ
only in their elements and the CRC-32 of those, so one zip serves as the pattern for all of them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Optional

import torch

from devbuf import Array, Buffer, gather
from devbuf._checkpoints.checksums import checksums_of
from devbuf.torch import _pickles, _zips
from devbuf.torch._tensors import CPU

# The headers of the record that holds the elements: the local one, and that in the zip's directory.
_LOCAL = re.compile(rb"PK\x03\x04.{22}(..)(..)[^/]*/data/", re.DOTALL)
_CENTRAL = re.compile(rb"PK\x01\x02.{42}[^/]*/data/", re.DOTALL)
_LOCAL_BYTES, _LOCAL_CRC, _CENTRAL_CRC = 30, 14, 16
_MOST_FRAME_BYTES = 4096  # before the elements, and after them

# A chunk's elements and their CRC-32, or None if the chunk is one for PyTorch to read.
Found = Optional[tuple[Array, Optional[int]]]


class Frame(NamedTuple):
    """The bytes before and after a chunk's elements. Joining either pair with the CRC-32 of the
    elements completes it. The padding then keeps the next chunk aligned."""

    head: tuple[bytes, bytes]
    tail: tuple[bytes, bytes]
    padding: bytes


@functools.lru_cache(maxsize=1024)
def frame_for(dtype: torch.dtype, shape: torch.Size) -> Frame:
    # Nothing touches these pages, so they take no memory. In deterministic mode torch.empty would.
    storage = torch.UntypedStorage(shape.numel() * dtype.itemsize, device=CPU)
    records = _pickles.records_of(torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape))
    *names, elements = records
    crcs = checksums_of([records[it] for it in names])
    *before, data, after = _zips.frame(zip([*names, elements], records.values(), [*crcs, 0]))
    head, tail = b"".join(it.tobytes() for it in before), after.tobytes()
    local = _search(_LOCAL, head).start() + _LOCAL_CRC
    central = _search(_CENTRAL, tail).start() + _CENTRAL_CRC
    padding = bytes(-(data.nbytes + len(tail)) % _zips.ALIGNMENT)
    return Frame((head[:local], head[local + 4 :]), (tail[:central], tail[central + 4 :]), padding)


def _search(header: re.Pattern[bytes], text: bytes) -> re.Match[bytes]:
    if found := header.search(text):
        return found
    raise LookupError("the zip has no record of elements there")


class Chunk(NamedTuple):
    name: str
    zip: Buffer
    hint: object  # chunks with different hints are unlikely to share a pattern


@contextlib.contextmanager
def naming(name: str, path: object) -> Iterator[None]:
    """Puts the names of the tensor and its file before the message of a ValueError."""
    try:
        yield
    except ValueError as problem:
        raise ValueError(f"tensor {name!r} of '{path}': {problem}") from None


def find_elements(chunks: Sequence[Chunk], verify: bool) -> list[Found]:
    found: list[Found] = [None] * len(chunks)
    groups = collections.defaultdict(list)
    for number, it in enumerate(chunks):
        groups[it.zip.nbytes, it.hint].append(number)
    for numbers in groups.values():
        while numbers:
            first = chunks[numbers[0]]
            with naming(first.name, first.zip.path):
                pattern = _pattern_of(first.zip, verify)
            if pattern is not None:
                for number, match in zip(numbers, pattern.match([chunks[i].zip for i in numbers])):
                    found[number] = match
            numbers = [it for it in numbers[1:] if found[it] is None]
    return found


class _Pattern:
    """Where the elements and their CRC-32 lie in each zip that has this one's length and pickle."""

    def __init__(self, source: Buffer, stub: _pickles.Stub) -> None:
        head = source[:_MOST_FRAME_BYTES].tobytes()
        local = _search(_LOCAL, head)
        name_and_extra = sum(int.from_bytes(it, "little") for it in local.groups())
        start = local.start() + _LOCAL_BYTES + name_and_extra
        if start > len(head) or _pickles.PICKLE.encode() not in head[:start]:
            raise LookupError("the pickle does not come just before the elements")
        self._end = start + stub.record.data.nbytes
        tail = source[self._end : self._end + _MOST_FRAME_BYTES].tobytes()
        central = _search(_CENTRAL, tail).start()

        crc = local.start() + _LOCAL_CRC
        self._before_crc, self._after_crc = head[:crc], head[crc + 4 : start]
        self._after_crc += tail[central : central + _CENTRAL_CRC]
        self._head = slice(0, start)
        self._entry = slice(self._end + central, self._end + central + _CENTRAL_CRC + 4)
        self._first = start + stub.tensor.storage_offset() * stub.array.itemsize
        self._layout = stub.array.dtype, stub.array.shape, stub.array.strides
        self._whole = stub.whole

    def match(self, zips: list[Buffer]) -> Iterator[Found]:
        step = len(self._before_crc) + len(self._after_crc) + 8
        text = bytearray(step * len(zips))
        gather(text, [part for it in zips for part in (it[self._head], it[self._entry])])
        dtype, shape, strides = self._layout
        skipped = len(self._before_crc) + 4
        for at, it in zip(range(0, len(text), step), zips):
            if text.startswith(self._before_crc, at) and text.startswith(
                self._after_crc, at + skipped
            ):
                # With torch.serialization.set_crc32_options(False), every CRC-32 is 0.
                crc = self._whole and int.from_bytes(text[at + step - 4 : at + step], "little")
                yield it[self._first : self._end].view(dtype, shape, strides=strides), crc or None
            else:
                yield None


def _pattern_of(source: Buffer, verify: bool) -> _Pattern | None:
    """If there is none then PyTorch will read the zip, so all of it is verified here."""
    records = _zips.read_records(source)
    storages = {name: it for name, it in records.items() if name.startswith("data/")}
    if verify:
        _pickles.verify_in_file(source, {it: records[it] for it in records.keys() - storages})
    obj, stubs = _pickles.read_stubs(records) or (None, [])
    if len(stubs) == 1 and obj is stubs[0].tensor:
        with contextlib.suppress(LookupError):
            return _Pattern(source, stubs[0])
    if verify:
        _pickles.verify_in_file(source, storages)
    return None
