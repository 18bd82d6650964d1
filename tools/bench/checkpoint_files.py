"""The checkpoints that the benchmarks use, and the yardstick in C for moving their files."""

import ctypes
import mmap
import os

import numpy as np
from peers import compiled

import devbuf
from devbuf._cli.cases import MIB


def llama_shapes(width=2560, inner=6912, layers=26, words=32000):
    """4.45 GB of bfloat16."""
    layer = {f"self_attn.{it}_proj": (width, width) for it in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner), "input_norm": (width,), "post_norm": (width,)}
    shapes = {f"layers.{i}.{name}.weight": it for i in range(layers) for name, it in layer.items()}
    return {"embed.weight": (words, width), **shapes, "head.weight": (words, width)}


def many_shapes(pairs=3072):
    """9.7 GB in 6144 tensors."""
    pair = {"weight": (2048, 768), "bias": (192,)}
    return {f"layers.{i}.{name}": it for i in range(pairs) for name, it in pair.items()}


def random_tensors(torch, shapes):
    """The same in every process."""
    torch.manual_seed(0)
    return {
        name: torch.rand(it, dtype=torch.bfloat16, device="cuda") for name, it in shapes.items()
    }


def all_equal(torch, got, expected):
    return got.keys() == expected.keys() and all(
        torch.equal(torch.from_dlpack(got[name]), it) for name, it in expected.items()
    )


def cached_share(file):
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), pages.ctypes) == 0
    return (pages & 1).mean()


def evict(paths):
    """Linux keeps the pages that any process has mapped, so this checks that they have gone."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert cached_share(file) < 0.01, f"{path} is still cached"


class Job(ctypes.Structure):
    _fields_ = (
        *[("descriptor", ctypes.c_int), ("threads", ctypes.c_int), ("writing", ctypes.c_bool)],
        *((name, ctypes.c_size_t) for name in ("size", "chunk", "device", "pinned", "streams")),
    )


class PlainThreads:
    """files.cpp, between files and one GPU Buffer. Its pinned memory and streams are made first."""

    def __init__(self, raw, nbytes):
        self.move_file = compiled("files.cpp", ctypes.CDLL, raw.include).move_file
        self.memory, self.pinned = devbuf.Buffer(nbytes), devbuf.Buffer(256 * MIB, kind="pinned")
        self.memory.fill(b"fill")
        self.streams = [devbuf.Stream() for _ in range(32)]
        self.handles = (ctypes.c_void_p * 32)(*(it.handle for it in self.streams))

    def move(self, file, size, threads, chunk):
        places = self.memory.ptr, self.pinned.ptr, ctypes.addressof(self.handles)
        job = Job(file.fileno(), threads, file.writable(), size, chunk, *places)
        assert size <= self.memory.nbytes and self.move_file(ctypes.byref(job)) == 0

    def read(self, paths, direct=False):
        for path in paths:
            with open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", 0) as file:
                self.move(file, os.path.getsize(path), 16, (8 if direct else 4) * MIB)

    def write(self, path, size, direct=False):
        """One thread is enough for the page cache, whose writers take turns on the file's lock."""
        size -= size % 4096
        flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT * direct
        with open(os.open(path, flags), "wb", 0) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            self.move(file, size, *((16, 8 * MIB) if direct else (1, 4 * MIB)))
            if direct:
                os.fsync(file.fileno())
