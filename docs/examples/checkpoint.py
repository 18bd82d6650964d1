"""Loads a .safetensors file into existing parameters, and saves them, with no copy in between."""

import contextlib
import json
import mmap
import os
import struct

import devbuf

DTYPES = {"BF16": "bfloat16", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
for bits in (8, 16, 32, 64):
    DTYPES |= {f"F{bits}": f"float{bits}", f"I{bits}": f"int{bits}", f"U{bits}": f"uint{bits}"}
CODES = {name: code for code, name in DTYPES.items()}


def open_tensors(path):
    """An Array for each tensor, over the file mapped read-only."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    (length,) = struct.unpack_from("<Q", mapping)
    header = json.loads(mapping[8 : 8 + length])
    header.pop("__metadata__", None)
    data = devbuf.Buffer.wrap(mapping)[8 + length :]
    return {
        name: data[slice(*it["data_offsets"])].view(DTYPES[it["dtype"]], it["shape"])
        for name, it in header.items()
    }


def load(parameters, tensors, rank=0, ranks=1):
    """With several ranks, each takes its share of every matrix's columns."""

    def shard(tensor):
        if ranks == 1 or tensor.ndim != 2:
            return tensor
        columns = tensor.shape[1] // ranks
        return tensor[:, rank * columns : (rank + 1) * columns]

    devbuf.copy_batch(parameters.values(), [shard(tensors[name]) for name in parameters])


def save(parameters, path):
    arrays = [devbuf.Array(parameter) for parameter in parameters.values()]
    header, size = {}, 0
    for name, it in zip(parameters, arrays):
        offsets = [size, size := size + it.nbytes]
        header[name] = {"dtype": CODES[it.dtype], "shape": it.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "w+b") as file:
        # Reserved first: a full disk is an OSError here, but a signal in a mapping.
        os.posix_fallocate(file.fileno(), 0, 8 + len(text) + size)
        with mmap.mmap(file.fileno(), 0) as mapping:
            with contextlib.suppress(OSError):  # only advice, which makes new pages cheaper
                mapping.madvise(mmap.MADV_HUGEPAGE)
            devbuf.gather(mapping, [struct.pack("<Q", len(text)), text, *arrays])
