"""The shipped peers, and the driver and devbuf's C interface called from compiled loops."""

import ctypes
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import types
from pathlib import Path

import numpy as np

import devbuf
from devbuf._cli import cases, peers

HERE = Path(__file__).resolve().parent


def noise(size, seed=0):
    return np.asarray(cases.noise(size, seed))


def contents(operand):
    out = np.empty(devbuf.asarray(operand).nbytes, np.uint8)
    devbuf.copy(out, operand)
    return out


def example(name):
    path = HERE.parents[1] / f"docs/examples/{name}.py"
    return types.SimpleNamespace(**runpy.run_path(str(path)))


def compiled(source, loader, *includes):
    flags = [f"-I{each}" for each in includes]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/loops.so"
        subprocess.check_call(
            ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", *flags, HERE / source, "-o", library]
        )
        return loader(library)


class Raw:
    """raw.cpp, on a stream of its own."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self.driver.cuCtxPushCurrent_v2(context)
        self.driver.cuStreamCreate(ctypes.byref(self.stream), 1)
        finder = HERE.parents[1] / "src/cuda/kernels/embed_kernels.py"
        include = subprocess.check_output([sys.executable, finder, "include-dir"], text=True)
        self.include = include.strip()
        self.library = compiled("raw.cpp", ctypes.CDLL, self.include)

    def __getattr__(self, name):
        function = getattr(self.library, f"raw_{name}")

        def call(times, *arguments, wait=False):
            result = function(self.stream, times, wait, *map(ctypes.c_uint64, arguments))
            assert result == 0, f"the driver returned {result}"

        setattr(self, name, call)
        return call


class Peers(peers.Peers):
    """Adds p_x, the address of memory `x`."""

    def __init__(self, options):
        super().__init__(devbuf.default_device())
        self.options = options
        self.start("C", self.start_c)

    def start_c(self):
        raw, foreign = Raw(), ctypes.c_void_p()
        self.idle = raw.driver.cuCtxSynchronize
        raw.driver.cuStreamCreate(ctypes.byref(foreign), 1)
        loops = compiled(
            "table.cpp", ctypes.PyDLL, devbuf.get_include(), sysconfig.get_path("include")
        )
        for name, objects in [("fill", 2), ("copy", 3), ("describe", 1)]:
            signature = ctypes.PYFUNCTYPE(None, ctypes.c_int, *[ctypes.py_object] * objects)
            self.names[f"table_{name}"] = signature((f"table_{name}", loops))
        self.names.update(raw=raw, foreign=devbuf.Stream.wrap(foreign.value))
        self.converters["p_"] = lambda it: devbuf.asarray(it).ptr

    def transfer(self, name, names, sides, dst, expected, **options):
        """A case that is timed to completion."""
        sides = self.waiting(sides)
        return cases.writing(name, names, sides, dst, expected, nbytes=expected.nbytes, **options)
