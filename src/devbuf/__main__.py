"""python -m devbuf [FILE]: fills, uploads and downloads, checks every byte and prints the rates."""

from __future__ import annotations

import argparse
import mmap
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import devbuf

MIB = 1 << 20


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
        return file.read(1024 * MIB)


def generate(size: int) -> bytes:
    # An odd period, so that a chunk in the wrong place shows.
    block = random.Random(0).randbytes(MIB + 1)
    return (block * (size // len(block) + 1))[:size]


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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m devbuf", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="the data to move (default: generated)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the first GPU, else cpu)")
    parser.add_argument("--mib", type=int, default=512, help="how much data to generate")
    options = parser.parse_args()
    if options.mib < 1:
        parser.error("--mib must be at least 1")
    try:
        device = devbuf.Device(options.device) if options.device else devbuf.default_device()
        data = load(options.file) if options.file else generate(options.mib * MIB)
        if not data:
            raise ValueError(f"{options.file} is empty")
        describe(device)
        print(f"data     {len(data):,} bytes, {options.file or 'generated'}\n")
        return 0 if run(device, data) else 1
    except (OSError, ValueError, MemoryError, devbuf.CudaError) as problem:
        print(f"devbuf: {problem or 'out of memory'}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
