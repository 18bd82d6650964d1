"""Fills, uploads and downloads, checks every byte and prints the rates."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable
from pathlib import Path

import devbuf
from devbuf._cli.cases import MIB, noise

# What cannot be mapped is read into memory, and it may never end.
PIPE_LIMIT = 1024 * MIB


def describe(device: devbuf.Device) -> None:
    report = device._report()
    print(f"devbuf {devbuf.__version__}")
    print(f"device   {device} ({device.name})")
    if device.is_cuda:
        version = report["driver_version"]
        print(f"driver   CUDA {version // 1000}.{version % 1000 // 10}")
        print(f"routes   driver memset and memcpy; staging on {report['threads']} threads")
        print(f"kernels  {report['kernels']}")
    else:
        print("driver   none in use: running on cpu, so these are the rates of host memory")
        print(f"routes   host copies on {report['threads']} threads")


def load(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as file:
        if path.is_file() and path.stat().st_size:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        data = file.read(PIPE_LIMIT + 1)
    if len(data) > PIPE_LIMIT:
        raise ValueError(f"{path} gives more than 1 GiB, the most for a pipe; save it to a file")
    return data


def best_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def run(device: devbuf.Device, data: bytes | mmap.mmap) -> bool:
    size = len(data)
    buffer = devbuf.Buffer(size, device)
    back = bytearray(size)

    def show(name: str, seconds: float, right: bool) -> bool:
        verdict = "every byte checked" if right else "WRONG BYTES"
        print(f"{name:<18}{size / seconds / 1e9:9.1f} GB/s   {verdict}")
        return right

    filling = best_seconds(lambda: buffer.fill(0xA5))
    right = show("fill", filling, buffer.tobytes().count(0xA5) == size)
    uploading = best_seconds(lambda: buffer.copy_from(data))
    downloading = best_seconds(lambda: buffer.copy_to(back))
    round_trip = back == memoryview(data)
    right &= show("upload, pageable", uploading, round_trip)
    right &= show("download, pageable", downloading, round_trip)
    if device.is_cuda:
        with devbuf.Buffer(size, device, kind="pinned") as pinned:
            downloading = best_seconds(lambda: buffer.copy_to(pinned))
            buffer.fill(0)
            uploading = best_seconds(lambda: buffer.copy_from(pinned))
            round_trip = buffer.copy_to(back) == memoryview(data)
        right &= show("upload, pinned", uploading, round_trip)
        right &= show("download, pinned", downloading, round_trip)
    return right


def demonstrate(device: devbuf.Device, file: Path | None, size: int) -> bool:
    data = load(file) if file else noise(size).tobytes()
    if not data:
        raise ValueError(f"{file} is empty")
    describe(device)
    print(f"data     {len(data):,} bytes, {file or 'generated'}\n")
    return run(device, data)
