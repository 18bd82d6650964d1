"""Compares the CRC-32 that a file holds for a tensor with that of the bytes where they landed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import devbuf
from devbuf import Array
from devbuf._checkpoints.tensors import label

REMEDY = "get the file again, or load it from Python with verify=False to take it as it is"


def checksums_of(arrays: Sequence[Array]) -> list[int]:
    return devbuf.crc32_batch(arrays) if arrays else []


def verify(
    names: Sequence[str], dsts: Sequence[Array], srcs: Sequence[Array], crcs: Sequence[int | None]
) -> None:
    """Passes over each tensor whose CRC is None, or which was converted on the way."""
    chosen = [i for i, crc in enumerate(crcs) if crc is not None and dsts[i].dtype == srcs[i].dtype]
    landed = [dsts[i] if srcs[i].c_contiguous else in_order_of(srcs[i], dsts[i]) for i in chosen]
    for i, found in zip(chosen, checksums_of(landed)):
        if found != crcs[i]:
            raise ValueError(
                f"{label(names[i], srcs[i])} is damaged: its CRC-32 is {found:08x}, but"
                f" {crcs[i]:08x} was saved; {REMEDY}"
            )


def verify_in_files(tensors: Mapping[str, tuple[Array, int | None]]) -> None:
    """For stored tensors that devbuf does not load. Each comes with its CRC."""
    arrays = [array for array, _ in tensors.values()]
    verify(list(tensors), arrays, arrays, [crc for _, crc in tensors.values()])


def in_order_of(model: Array, array: Array) -> Array:
    """Permutes the axes of `array` into the order in which those of `model` lie in memory."""
    strides = model.strides
    return array.transpose(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
