"""Loads a checkpoint into new tensors, all at once or one after another."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Generator
from typing import Any

import torch

from devbuf import Array
from devbuf._checkpoints.garbage import without_collections
from devbuf._checkpoints.tensors import Progress
from devbuf.safetensors._checkpoint import Source
from devbuf.torch._ahead import ahead
from devbuf.torch._mover import Mover
from devbuf.torch._pickles import tensors_in
from devbuf.torch._sources import Opened, placement
from devbuf.torch._tensors import CPU, DeviceLike, check_floating, dtype_of, floats_as, resolve
from devbuf.torch._to import to


def load(
    source: Source,
    device: DeviceLike | None = None,
    *,
    dtype: torch.dtype | None = None,
    verify: bool = True,
    progress: Progress = None,
) -> Any:
    """Gives what safetensors.torch.load_file() or torch.load(weights_only=True) would.

    `source` is a .safetensors file or a file of torch.save, an index or a folder of either, or a
    mapping of Arrays. Without `device`, tensors go where those calls put them. `dtype` converts the
    floating-point ones. With `verify`, each must match its CRC-32, if the file has one.
    `progress(done, total)` is called with counts of bytes.

        state = devbuf.torch.load("checkpoint.pt", "cuda")
    """
    check_floating(dtype)
    where = None if device is None else resolve(device)
    place = placement(where)
    with contextlib.ExitStack() as stack:
        with without_collections():
            opened = Opened(source, verify, where)
            opened.stored.check_present(opened.stored.absent)
            total = 0 if progress is None else opened.stored_bytes()
            mover = stack.enter_context(Mover(opened.files, progress, total))
            if opened.pickled:
                obj = opened.read("", opened.obj, mover, place, dtype)
            else:
                pairs = opened.obj.items()
                obj = {name: opened.read(name, it, mover, place, dtype) for name, it in pairs}
        mover.finish()
    return obj


def iterate(
    source: Source,
    device: DeviceLike | None = None,
    *,
    dtype: torch.dtype | None = None,
    ahead_bytes: int = 1 << 30,
    verify: bool = True,
) -> Generator[tuple[str, Any], None, None]:
    """Yields the items of load(), and reads at most `ahead_bytes`, or one tensor, ahead of you.

    Each tensor has memory of its own, and is yours to keep.

        model.load_weights(devbuf.torch.iterate("Llama-3.2-1B/", "cuda"))
    """
    check_floating(dtype)
    if operator.index(ahead_bytes) < 0:
        raise ValueError(f"ahead_bytes must not be negative, but is {ahead_bytes}")
    where = None if device is None else resolve(device)
    place = placement(where)
    # What torch.load has to read waits on the host, so that the bound holds on the GPU.
    with without_collections():
        opened = Opened(source, verify, None if where is None else CPU)
    opened.stored.check_present(opened.stored.absent)
    values = dict(opened.mapping())
    opened.obj = None  # it would keep each tensor that takes a stub's place

    def bytes_for(name: str) -> int:
        if type(value := values[name]) is Array:
            return int(value.size * floats_as(dtype, dtype_of(name, value)).itemsize)
        return sum(it.numel() * floats_as(dtype, it.dtype).itemsize for _, it in tensors_in(value))

    def start(name: str, mover: Mover) -> tuple[str, Any]:
        value = opened.read_alone(name, values.pop(name), mover, place, dtype)
        if opened.by_pytorch and where is not None and not getattr(value, "is_meta", False):
            value = to(value, where)
        return name, value

    return ahead(
        ((name, bytes_for(name)) for name in list(values)), start, ahead_bytes, opened.files
    )
