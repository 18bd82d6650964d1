"""The libraries under comparison, each with a stream of its own, over shared memory."""

import ctypes
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import devbuf

HERE = Path(__file__).resolve().parent
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def noise(size, seed=0):
    """Random bytes with an odd period, which is quicker to make than all random."""
    block = np.random.default_rng(seed).integers(1, 256, min(size, MIB + 1), np.uint8)
    return np.tile(block, -(-size // len(block)))[:size]


def contents(operand):
    out = np.empty(devbuf.asarray(operand).nbytes, np.uint8)
    devbuf.copy(out, operand)
    return out


def size_name(size):
    unit, name = next(
        it for it in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B")] if size >= it[0]
    )
    return f"{size // unit} {name}"


class Raw:
    """raw.cpp, on a stream of its own."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self.driver.cuCtxPushCurrent_v2(context)
        self.driver.cuStreamCreate(ctypes.byref(self.stream), 1)

    def build(self):
        finder = HERE.parents[1] / "src/cuda/kernels/embed_ptx.py"
        include = subprocess.check_output(
            [sys.executable, finder, "include-dir"], text=True
        ).strip()
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/raw.so"
            subprocess.check_call(
                ["c++", "-O2", "-shared", "-fPIC", "-I", include, HERE / "raw.cpp", "-o", library]
            )
            self.library = ctypes.CDLL(library)

    def __getattr__(self, name):
        function = getattr(self.library, f"raw_{name}")

        def call(times, *arguments, wait=False):
            result = function(self.stream, times, wait, *map(ctypes.c_uint64, arguments))
            assert result == 0, f"the driver returned {result}"

        setattr(self, name, call)
        return call


class Peers:
    def __init__(self):
        self.absent = {}
        self.names = {"devbuf": devbuf, "np": np}
        self.has_gpu = bool(devbuf.devices())
        self.idle = lambda: None
        for library, start in [
            ("C", self.start_c),
            ("PyTorch", self.start_torch),
            ("CuPy", self.start_cupy),
            ("cuda.core", self.start_core),
        ]:
            try:
                if not self.has_gpu:
                    raise ImportError("no GPU")
                start()
            except (ImportError, OSError, subprocess.CalledProcessError) as problem:
                self.absent[library] = str(problem)

    def start_c(self):
        raw = Raw()
        self.idle = raw.driver.cuCtxSynchronize
        foreign = ctypes.c_void_p()
        raw.driver.cuStreamCreate(ctypes.byref(foreign), 1)
        self.names.update(raw=raw, s=devbuf.Stream(0), foreign=devbuf.Stream.wrap(foreign.value))
        raw.build()

    def start_torch(self):
        torch = importlib.import_module("torch")
        if not torch.cuda.is_available():
            raise ImportError("built without CUDA")
        stream = torch.cuda.Stream()
        torch.cuda.set_stream(stream)
        self.names.update(torch=torch, ts=stream, ts_wrapped=devbuf.Stream.wrap(stream))

    def start_cupy(self):
        cupy = importlib.import_module("cupy")
        self.names.update(cupy=cupy, cs=cupy.cuda.Stream(non_blocking=True).use())

    def start_core(self):
        core = importlib.import_module("cuda.core")
        device = core.Device(0)
        device.set_current()
        self.names.update(
            core=core,
            core_utils=importlib.import_module("cuda.core.utils"),
            kd=device,
            ks=device.create_stream(),
        )

    def convert(self, prefix, memory):
        if isinstance(memory, list):
            return [self.convert(prefix, each) for each in memory]
        if prefix == "t_":
            return self.names["torch"].from_dlpack(memory)
        array = devbuf.asarray(memory)
        if prefix == "c_":
            return self.names["cupy"].from_dlpack(memory) if array.cuda else np.asarray(memory)
        if prefix == "k_":
            return self.names["core"].Buffer.from_handle(array.ptr, array.nbytes, owner=memory)
        return array.ptr

    def scope(self, **memories):
        """The names for a case. For memory `x`: t_x for PyTorch, c_x for CuPy, k_x for cuda.core,
        and p_x, its address."""
        names = {**self.names, **memories}
        for prefix, library in {
            "t_": "PyTorch",
            "c_": "CuPy",
            "k_": "cuda.core",
            "p_": "C",
        }.items():
            if library not in self.absent:
                names.update(
                    {prefix + name: self.convert(prefix, it) for name, it in memories.items()}
                )
        return names
