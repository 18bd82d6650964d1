"""Allocates the tensors of a staged copy. Each call returns them, and the bytes of each."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

import torch

from devbuf import Array, Buffer, asarray
from devbuf.torch._tensors import CPU

ALIGNMENT = 512

Kind = tuple[torch.Size, torch.dtype, torch.device]  # of the tensor that is to be copied


def _sizes(kinds: list[Kind]) -> list[int]:
    return [shape.numel() * dtype.itemsize for shape, dtype, _ in kinds]


def pinned(kinds: list[Kind]) -> tuple[list[torch.Tensor], Sequence[Array | Buffer]]:
    """It makes one allocation, since pinning many is slow. Each tensor has a storage of its own in
    that, since torch.save writes whole storages."""
    sizes = _sizes(kinds)
    starts = list(itertools.accumulate((it + -it % ALIGNMENT for it in sizes), initial=0))
    gpu = next((device for _, _, device in kinds if device != CPU), CPU)
    memory = Buffer(starts[-1], str(gpu), kind="pinned")
    parts = [memory[start : start + size] for start, size in zip(starts, sizes)]
    return [
        torch.frombuffer(part, dtype=dtype).resize_(shape)
        if part.nbytes
        else torch.empty(shape, dtype=dtype, device=CPU)
        for part, (shape, dtype, _) in zip(parts, kinds)
    ], parts


def on_devices(kinds: list[Kind]) -> tuple[list[torch.Tensor], Sequence[Array | Buffer]]:
    sizes, copies = _sizes(kinds), []
    try:
        for gpu in {device for _, _, device in kinds} - {CPU}:
            _reserve(gpu, sum(it + ALIGNMENT for it, kind in zip(sizes, kinds) if kind[2] == gpu))
        for shape, dtype, device in kinds:
            copies.append(torch.empty(shape, dtype=dtype, device=device))
    except torch.OutOfMemoryError:
        copies.clear()  # the traceback would keep them from training
        raise torch.OutOfMemoryError(
            f"{device} has no room for a copy of the state, which has {sum(sizes):,} bytes; nothing"
            " was saved, so save with staging='pinned'"
        ) from None
    return copies, list(map(asarray, copies))


def _reserve(gpu: torch.device, size: int) -> None:
    """Leaves one block in PyTorch's cache, which spares a slow cudaMalloc for each tensor."""
    if torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu) < size:
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device=gpu)
