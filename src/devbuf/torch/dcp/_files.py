"""Writes one rank's items into .distcp files, several side by side."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from devbuf import Array, Buffer, Stream, copy_batch, crc32_batch
from devbuf._checkpoints.garbage import without_collections
from devbuf.torch._zips import ALIGNMENT
from devbuf.torch.dcp._chunks import frame_for

# Writes to the page cache take turns on their file's lock, so only many files use many cores.
MOST_FILES = 16
MIN_FILE_BYTES = 64 << 20
# One transfer writes this many files side by side. Transfers from a GPU run side by side too.
FILES_PER_TRANSFER = 8


class Entry(NamedTuple):
    """A tensor's elements, or with no `like` some bytes to store as they are."""

    key: object
    data: Array
    like: tuple[torch.dtype, torch.Size] | None
    device: torch.device


class Place(NamedTuple):
    key: object
    file: Path
    offset: int
    length: int


def write_entries(
    entries: list[Entry], paths: Iterator[Path], most_files: int | None, sync: bool
) -> list[Place]:
    """With `most_files` None, each entry gets a file of its own."""
    # A file is written in one unbroken run only if all its bytes come from one device.
    on_device = collections.defaultdict(list)
    for it in entries:
        on_device[it.device].append(it)
    places: list[Place] = []
    for device, some in on_device.items():
        files = _spread(some, most_files) if most_files else [[it] for it in some]
        for at in range(0, len(files), MOST_FILES):
            places += _write(list(zip(files[at : at + MOST_FILES], paths)), device, sync)
    return places


def _spread(entries: list[Entry], most_files: int) -> list[list[Entry]]:
    """Makes the files about equally long, so that they are finished together."""
    total = sum(it.data.nbytes for it in entries)
    count = min(most_files, len(entries), 1 + total // MIN_FILE_BYTES)
    files: list[list[Entry]] = [[] for _ in range(count)]
    lengths = [(0, number) for number in range(count)]
    for it in sorted(entries, key=lambda it: -it.data.nbytes):
        length, number = lengths[0]
        files[number].append(it)
        heapq.heapreplace(lengths, (length + it.data.nbytes + 1, number))
    return files


def _write(files: list[tuple[list[Entry], Path]], device: torch.device, sync: bool) -> list[Place]:
    places: list[Place] = []
    with contextlib.ExitStack() as stack:
        transfers = []
        for at in range(0, len(files), FILES_PER_TRANSFER):
            # On the default stream, the copies of a background save would hold up training.
            stream = Stream(str(device))
            transfer = _Transfer(files[at : at + FILES_PER_TRANSFER], stream)
            transfers.append(transfer)
            places += transfer.places
        buffers = [it for transfer in transfers for it in transfer.start(stack, sync)]
        for transfer in transfers:
            transfer.stream.synchronize()
        for buffer in buffers if sync else ():
            buffer.flush()
    return places


class _Transfer:
    """Lays out some files. The frames between their entries are put on the entries' device."""

    def __init__(self, files: list[tuple[list[Entry], Path]], stream: Stream) -> None:
        self.stream = stream
        self.places: list[Place] = []
        self._files: dict[Path, list[Array | slice]] = {}  # a slice is one of the frames
        arrays = [it.data for entries, _ in files for it in entries]
        crcs = iter(crc32_batch(arrays, stream=stream))
        frames = bytearray()
        with without_collections():
            for entries, path in files:
                self._files[path] = self._lay_out(entries, path, crcs, frames)
        self._frames = Buffer(len(frames), stream=stream)
        self._frames.copy_from(frames, stream=stream)

    def _lay_out(
        self, entries: list[Entry], path: Path, crcs: Iterator[int], frames: bytearray
    ) -> list[Array | slice]:
        pieces: list[Array | slice] = []
        offset, mark = 0, len(frames)
        for (key, data, like, _), crc in zip(entries, crcs):
            if like is None:
                head, tail, padding = b"", b"", bytes(-data.nbytes % ALIGNMENT)
            else:
                frame, join = frame_for(*like), crc.to_bytes(4, "little").join
                head, tail, padding = join(frame.head), join(frame.tail), frame.padding
            frames += head
            pieces += slice(mark, len(frames)), data
            mark = len(frames)
            frames += tail + padding
            length = len(head) + data.nbytes + len(tail)
            self.places.append(Place(key, path, offset, length))
            offset += length + len(padding)
        return [*pieces, slice(mark, len(frames))]

    def start(self, stack: contextlib.ExitStack, sync: bool) -> list[Buffer]:
        buffers: list[Buffer] = []
        dsts: list[Buffer] = []
        srcs: list[Array | Buffer] = []
        stack.callback(dsts.clear)  # a traceback would keep them, and they keep the files open
        for path, pieces in self._files.items():
            parts = [self._frames[it] if isinstance(it, slice) else it for it in pieces]
            ends = list(itertools.accumulate((it.nbytes for it in parts), initial=0))
            # If we must wait for the disk, the page cache only adds a copy.
            file = Buffer.open(path, "x", nbytes=ends[-1], direct=None if sync else False)
            buffers.append(stack.enter_context(file))
            dsts += [file[begin:end] for begin, end in zip(ends, ends[1:])]
            srcs += parts
        copy_batch(dsts, srcs, stream=self.stream)
        return buffers
