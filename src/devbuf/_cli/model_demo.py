"""Loads a safetensors model, checks every byte, and prints the rate and what bounded it."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import devbuf
from devbuf import safetensors
from devbuf._checkpoints.index import Index, is_index
from devbuf._checkpoints.paths import some_of
from devbuf._checkpoints.tensors import Progress
from devbuf._cli.cases import MIB
from devbuf._cli.demo import best_seconds, describe
from devbuf.safetensors._checkpoint import EXTENSION, stored_in

CHECKED_AT_ONCE = 32 * MIB


class Timing(NamedTuple):
    rate: float
    seconds: float
    bound: str


def is_model(path: Path) -> bool:
    """What does not exist counts too, since the loader explains a URL or a Hub id."""
    return (
        path.is_dir() or path.name.endswith(EXTENSION) or is_index(path.name) or not path.exists()
    )


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    def draw(done: int, total: int) -> None:
        bar = "#" * (30 * done // max(total, 1))
        sys.stderr.write(f"\r{title:<9}[{bar:<30}] {done / 1e9:.1f} of {total / 1e9:.1f} GB")
        sys.stderr.flush()

    if not sys.stderr.isatty():
        yield None
        return
    try:
        yield draw
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def bytes_read_from_disks() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def bus_rate(device: devbuf.Device) -> float:
    size = 64 * MIB
    with devbuf.Buffer(size, device, kind="pinned") as src, devbuf.Buffer(size, device) as dst:
        return size / best_seconds(lambda: dst.copy_from(src))


def bound_of(rate: float, share_from_disk: float, bus: float | None) -> str:
    if bus and rate >= 0.85 * bus:
        return f"the bus, which carries {bus / 1e9:.1f} GB/s"
    if share_from_disk >= 0.1:
        return f"the disk, which gave {min(share_from_disk, 1):.0%} of the bytes"
    cause = "the host, which copies the bytes out of the page cache"
    return f"{cause}; the bus carries {bus / 1e9:.1f} GB/s" if bus else cause


def comparisons(loaded: Mapping[str, devbuf.Array], path: Path) -> Iterator[tuple[int, bool]]:
    """Compares part after part with what Python's own reads give."""
    shard_of = Index(path).shard_of if is_index(path.name) else dict.fromkeys(loaded, path.name)
    for shard in sorted(set(shard_of.values())):
        with safetensors.open(path.parent / shard) as stored, open(stored.path, "rb") as file:
            file.seek(8 + int.from_bytes(file.read(8), "little"))
            for name in stored:
                if shard_of.get(name) != shard:
                    file.seek(stored[name].nbytes, os.SEEK_CUR)
                    continue
                whole = devbuf.Buffer.wrap(loaded[name])
                for start in range(0, whole.nbytes, CHECKED_AT_ONCE):
                    part = whole[start : start + CHECKED_AT_ONCE].tobytes()
                    yield len(part), part == file.read(len(part))


def announce(device: devbuf.Device, path: Path, size: int, count: int | None = None) -> None:
    if size > (free := device.memory_info()[0]):
        raise ValueError(f"{path} holds {size:,} bytes, but {device} has only {free:,} free")
    describe(device)
    tensors = "" if count is None else f"{count:,} tensors, "
    print(f"model    {tensors}{size:,} bytes, {path}", flush=True)


def timed_load(
    device: devbuf.Device, size: int, load: Callable[[Progress], Any]
) -> tuple[Any, Timing]:
    print(flush=True)
    bus = bus_rate(device) if device.is_cuda else None
    with progress_bar("loading") as progress:
        from_disk, start = bytes_read_from_disks(), time.perf_counter()
        loaded = load(progress)
        seconds, from_disk = time.perf_counter() - start, bytes_read_from_disks() - from_disk
    rate = size / seconds
    return loaded, Timing(rate, seconds, bound_of(rate, from_disk / max(size, 1), bus))


def print_results(timing: Timing, verified: int, count: int, verdict: str = "") -> None:
    """A checksum that does not hold has already ended the load with an error."""
    print(f"load     {timing.rate / 1e9:.1f} GB/s, in {timing.seconds:.3f} s   {verdict}".rstrip())
    print(f"bound    {timing.bound}")
    if not count:
        print("crc32    nothing to verify: the checkpoint holds no tensors")
    elif not verified:
        print(f"crc32    0 of {count:,} tensors verified: the checkpoint has no checksums")
    else:
        rest = "the others have no checksums" if verified < count else "the checksums hold"
        print(f"crc32    {verified:,} of {count:,} tensors verified: {rest}")


def demonstrate_model(device: devbuf.Device, source: Path) -> bool:
    with safetensors.open(source) as model:
        path, count, size = model.path, len(model), sum(it.nbytes for it in model.values())
        stored = stored_in(model)
        verified = len(stored.checksums_of(model))
        # The index may name tensors that no shard has. The others can still be loaded.
        absent = sorted(stored.absent)
        chosen = dict(model) if absent else path
    announce(device, path, size, count)
    if absent:
        print(f"absent   {some_of(absent)}: in the index, but not in the shard that it gives")
    loaded, timing = timed_load(
        device, size, lambda it: safetensors.load(chosen, device, progress=it)
    )
    right, done = True, 0
    with progress_bar("checking") as progress:
        for more, same in comparisons(loaded, path):
            right, done = right and same, done + more
            if progress:
                progress(done, size)
    print_results(timing, verified, count, "every byte checked" if right else "WRONG BYTES")
    return right
